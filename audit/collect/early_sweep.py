"""The subnet round, begun while a few nodes are still being read."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from railcheck.audit.collect.fleet import SIGNAL_POLL_S, Collector
from railcheck.audit.collect.subnets import Reads
from railcheck.audit.transport.base import Transport
from railcheck.audit.transport.exchange import ABANDONED
from railcheck.checks.model.command import Command
from railcheck.checks.model.snapshot import Capture
from railcheck.inventory.model import Node


class EarlySweep:
    """Calls `sweep` in a thread of its own, once it has heard of every node. A context manager."""

    def __init__(
        self, collector: Collector, transport: Transport, names: Iterable[str], sweep: Callable[[Reads], None]
    ) -> None:
        self._collector, self._transport, self._sweep = collector, transport, sweep
        self._unheard = set(names)
        self._lock, self._thread = threading.Lock(), ThreadPoolExecutor(1)
        self._sweeping: Future[None] | None = None

    def __enter__(self) -> "EarlySweep":
        return self

    def __exit__(self, *error: object) -> None:
        if not (self._sweeping and self._sweeping.done()):
            self._transport.cancel()
        self._thread.shutdown()

    def hear_of(self, capture: Capture) -> None:
        """A node's preview, or all of it. Safe from several threads."""
        if capture.failure:
            # If the node has frozen, its sweep would wait out timeouts that are meant for a large fabric.
            self._transport.abandon(capture.name)
        with self._lock:
            self._unheard.discard(capture.name)
            if not self._unheard and not self._sweeping:
                self._sweeping = self._thread.submit(self._sweep, self)

    def one(self, node: Node, commands: Iterable[Command]) -> Capture:
        asked = list(commands)
        answer = self._collector.one(node, asked)
        return self._collector.one(node, asked) if answer.failure == ABANDONED else answer

    def finish(self) -> None:
        assert self._sweeping
        while not wait([self._sweeping], SIGNAL_POLL_S).done:
            pass
        self._sweeping.result()
