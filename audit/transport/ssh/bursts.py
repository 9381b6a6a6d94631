"""Reading a connection in bursts.

A node answers in many small packets, and waking for one costs several times as much as decrypting it.
"""

import select
import socket
import time
from typing import Any

import paramiko
from paramiko.common import MSG_CHANNEL_DATA, MSG_KEXINIT
from paramiko.packet import Packetizer

from railcheck.audit.transport.base import OnOutput

BURST_BYTES = 2**16
READ_BYTES = BURST_BYTES * 3 // 2
SHORTEST_WAIT_S, LONGEST_WAIT_S = 1, 8
DATA_HEADER_BYTES = 8
"""The channel's number and the data's length."""


class BurstPacketizer(Packetizer):
    def __init__(self, sock: Any) -> None:
        super().__init__(sock)
        self.can_burst = isinstance(sock, socket.socket) and sock.family != socket.AF_UNIX
        self.take_burst: OnOutput | None = None
        """Gets the only channel's data. Set it only while at least `BURST_BYTES` are still to come."""
        self._socket = sock
        self._arrived, self._taken = b"", 0
        self._sent_at = 0.0

    def read_message(self) -> tuple[int, paramiko.Message]:
        while self.can_burst and (take := self.take_burst):
            if self._taken >= len(self._arrived):
                self._arrived, self._taken = self._next_burst(), 0
            kind, message = super().read_message()
            if kind != MSG_CHANNEL_DATA:
                # A server that changes keys holds its output back until it has an answer, and will again.
                self.can_burst = kind != MSG_KEXINIT
                return kind, message
            take(message.asbytes()[DATA_HEADER_BYTES:])
        return super().read_message()

    def read_all(self, n: int, check_rekey: bool = False) -> bytes:
        piece = self._arrived[self._taken : self._taken + n]
        self._taken += n
        if len(piece) == n:
            return piece
        self._arrived = b""
        return piece + super().read_all(n - len(piece), check_rekey and not piece)

    def write_all(self, out: Any) -> None:
        self._sent_at = time.monotonic()
        super().write_all(out)

    def start_handshake(self, timeout: float) -> None:
        """The login has its own deadline. This timer would be a thread, cancelled anew for each packet."""

    def _next_burst(self) -> bytes:
        """The end of the connection ends the wait too."""
        # A server that has put up with this much silence gives at least as long to answer a keepalive.
        silent_s = time.monotonic() - self._sent_at
        poller = select.poll()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, BURST_BYTES)
        poller.register(self._socket, select.POLLIN)
        poller.poll(1000 * min(max(silent_s, SHORTEST_WAIT_S), LONGEST_WAIT_S))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        burst: bytes = self._socket.recv(READ_BYTES)
        return burst
