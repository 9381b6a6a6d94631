"""Reading a connection in bursts.

A node answers in many small packets, and waking for one costs several times as much as decrypting it.
"""

import select
import socket
import time
from typing import Any

BURST_BYTES = 2**16
READ_BYTES = BURST_BYTES * 3 // 2
SHORTEST_WAIT_S, LONGEST_WAIT_S = 1, 8


class BurstSocket(socket.socket):
    """A TCP socket with one reader."""

    expects_burst = False
    """Set while at least `BURST_BYTES` are still to come, and nobody is waiting to see them."""
    _arrived = b""
    _taken = 0
    _sent_at = 0.0

    def send(self, data: Any, flags: int = 0, /) -> int:
        self._sent_at = time.monotonic()
        return super().send(data, flags)

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        if self._taken >= len(self._arrived):
            self._arrived, self._taken = super().recv(READ_BYTES, flags), 0
        piece = self._arrived[self._taken : self._taken + size]
        self._taken += len(piece)
        return piece

    def close(self) -> None:
        self._arrived = b""
        super().close()

    def await_burst(self) -> None:
        """Call between packets. The end of the connection ends the wait too."""
        if not self.expects_burst or self._taken < len(self._arrived):
            return
        # A server that has put up with this much silence gives at least as long to answer a keepalive.
        silent_s = time.monotonic() - self._sent_at
        poller = select.poll()
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, BURST_BYTES)
        poller.register(self, select.POLLIN)
        poller.poll(1000 * min(max(silent_s, SHORTEST_WAIT_S), LONGEST_WAIT_S))
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
