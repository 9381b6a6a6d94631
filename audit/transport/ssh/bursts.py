"""Reading a connection in bursts.

A node answers in many small packets, and waking for one costs several times as much as decrypting it.
"""

import select
import socket

BURST_BYTES = 2**15
LONGEST_WAIT_MS = 2000
READ_BYTES = 2**17


class BurstSocket(socket.socket):
    """A TCP socket with one reader."""

    expects_burst = False
    """Set while at least `BURST_BYTES` are still to come, and nobody is waiting to see them."""
    _arrived = b""
    _taken = 0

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
        poller = select.poll()
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, BURST_BYTES)
        poller.register(self, select.POLLIN)
        poller.poll(LONGEST_WAIT_MS)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
