"""Three ways to a server's port: straight, through a ProxyCommand, and through a jump host."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paramiko
from cryptography.exceptions import InvalidTag
from paramiko.common import MSG_CHANNEL_CLOSE, MSG_CHANNEL_FAILURE, MSG_CHANNEL_WINDOW_ADJUST

from railcheck.audit.transport.diagnose import diagnose, diagnose_through_proxy, was_shed
from railcheck.audit.transport.exchange import NotReachedError, Stoppable
from railcheck.audit.transport.ssh.bursts import BurstPacketizer
from railcheck.audit.transport.ssh.target import Target
from railcheck.checks.model.snapshot import FailureKind

BROKEN = (paramiko.SSHException, EOFError, OSError, InvalidTag)
"""What a broken connection raises. Paramiko passes on the cipher's own error for a garbled packet."""
ANSWER_POLL_S = 2

_KIND_OF_ERRNO: dict[int | None, FailureKind] = {
    errno.ECONNREFUSED: "refused",
    errno.EHOSTUNREACH: "no-route",
    errno.EHOSTDOWN: "no-route",
    errno.ENETUNREACH: "no-route",
    errno.ETIMEDOUT: "timeout",
    errno.ECONNRESET: "dropped",
    None: "timeout",
}


class ShedError(NotReachedError):
    """The server hung up before its greeting, as sshd does above MaxStartups. Worth another try."""


@dataclass(frozen=True)
class Route:
    socket: socket.socket | paramiko.Channel
    cut: Callable[[], object]
    """Ends whatever is blocked on the socket, without blocking itself."""
    close: Callable[[], object]
    silence: Callable[[], NotReachedError]
    """Why no greeting came."""


class _Answer(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        """Paramiko would look ten times a second, though it sets this when the connection ends too."""
        return super().wait(ANSWER_POLL_S)


class Client(paramiko.Transport):
    """Paramiko's transport, with what it does not let a caller choose or learn, and without one race."""

    packetizer: BurstPacketizer

    def __init__(self, sock: Any, host_key_algorithms: tuple[str, ...]) -> None:
        self._host_key_algorithms = host_key_algorithms
        self._opening = threading.local()
        self._refusals: dict[int, str] = {}
        self._sending = threading.Lock()
        self._closed_channels: set[bytes] = set()
        """By the server's numbers, as they are sent."""
        super().__init__(sock, packetizer_class=BurstPacketizer)

    @property
    def preferred_keys(self) -> tuple[str, ...]:
        return self._host_key_algorithms

    def start_client(self, event: threading.Event | None = None, timeout: float | None = None) -> None:
        super().start_client(negotiated := _Answer())
        while not negotiated.wait() and self.is_active():
            pass
        if not self.is_active():
            raise self.get_exception() or paramiko.SSHException("the negotiation failed")

    def auth_publickey(self, username: str, key: paramiko.PKey, event: Any = None) -> list[str]:
        super().auth_publickey(username, key, answered := _Answer())
        assert self.auth_handler
        return self.auth_handler.wait_for_response(answered)

    def last_refusal(self) -> str:
        """The server's reason for refusing the channel that this thread last asked for."""
        return self._refusals.pop(getattr(self._opening, "channel", -1), "")

    def _next_channel(self) -> int:
        number: int = super()._next_channel()  # type: ignore[misc]
        self._opening.channel = number
        return number

    def _send_message(self, data: paramiko.Message) -> None:
        """One thread can send on a channel that another has just closed.

        sshd answers that by ending the connection, and with it every node behind a jump host.
        """
        message = data.asbytes()
        kind, channel = message[0], message[1:5]
        with self._sending:
            if MSG_CHANNEL_WINDOW_ADJUST <= kind <= MSG_CHANNEL_FAILURE and channel in self._closed_channels:
                return
            if kind == MSG_CHANNEL_CLOSE:
                self._closed_channels.add(channel)
            super()._send_message(data)  # type: ignore[misc]

    def _log(self, *message: object) -> None:
        """Nobody reads it."""

    def _parse_debug(self, message: paramiko.Message) -> None:
        """Paramiko would escape it byte by byte, for a log that nobody reads."""

    def _parse_channel_open_success(self, message: paramiko.Message) -> None:
        self._closed_channels.discard(message.get_remainder()[4:8])
        super()._parse_channel_open_success(message)  # type: ignore[misc]

    def _parse_channel_open_failure(self, message: paramiko.Message) -> None:
        fields = paramiko.Message(message.get_remainder())
        number, _, reason = fields.get_int(), fields.get_int(), fields.get_string()
        self._refusals[number] = reason.decode(errors="replace")
        super()._parse_channel_open_failure(message)  # type: ignore[misc]


def direct(target: Target, work: Stoppable, timeout_s: float) -> Route:
    try:
        addresses = socket.getaddrinfo(target.hostname, target.port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise NotReachedError("dns", f"{target.hostname}: {error.args[-1]}") from error
    errors = []
    for family, _, _, _, address in addresses:
        try:
            sock = _connect(family, address, work, timeout_s / len(addresses))
        except OSError as error:
            errors.append(error)
        else:
            return Route(sock, lambda: sock.shutdown(socket.SHUT_RDWR), sock.close, lambda: _shed(target))  # noqa: B023
    # Any other error, such as too many open files, is this machine's and says nothing of the node.
    telling = next((each for each in reversed(errors) if each.errno in _KIND_OF_ERRNO), errors[-1])
    kind = _KIND_OF_ERRNO.get(telling.errno, "not-seen")
    raise NotReachedError(kind, f"{target}: {telling.strerror or 'no answer'}")


def _connect(family: int, address: Any, work: Stoppable, timeout_s: float) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.settimeout(timeout_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with work.interruptible(lambda: sock.shutdown(socket.SHUT_RDWR)):
            sock.connect(address)
    except BaseException:
        sock.close()
        raise
    return sock


def _shed(target: Target) -> ShedError:
    return ShedError("dropped", f"{target} closed the connection before its SSH greeting")


def through_command(command: str) -> Route:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            ["/bin/sh", "-c", f"exec {command}"],
            stdin=theirs.fileno(),
            stdout=theirs.fileno(),
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    assert process.stderr
    stderr = process.stderr

    def close() -> None:
        ours.close()
        if process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        stderr.close()

    def silence() -> NotReachedError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        os.set_blocking(stderr.fileno(), False)
        said = (stderr.read() or b"").decode(errors="replace")
        failure = diagnose_through_proxy(said)
        error = ShedError if was_shed(said) else NotReachedError
        return error(
            failure.kind, f"ProxyCommand: {failure.detail or 'it ended with no greeting from the node'}"
        )

    return Route(ours, lambda: ours.shutdown(socket.SHUT_RDWR), close, silence)


def through_jump(jump: Client, target: Target, timeout_s: float) -> Route:
    try:
        channel = jump.open_channel(
            "direct-tcpip", (target.hostname, target.port), ("127.0.0.1", 0), timeout=timeout_s
        )
    except BROKEN as error:
        reason = jump.last_refusal()
        failure = diagnose(reason)
        detail = f"{target.jump} could not connect to {target}: {reason or error}"
        raise NotReachedError(failure.kind if failure else "jump", detail) from error

    def cut() -> None:
        # Closing a channel writes to the jump host, which may have stalled.
        threading.Thread(target=close, daemon=True).start()

    def close() -> None:
        with contextlib.suppress(*BROKEN):
            channel.close()

    return Route(channel, cut, close, lambda: _shed(target))
