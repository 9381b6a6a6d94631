"""The live transport: each node is reached in the way that its settings name."""

import threading

from railcheck.audit.transport.base import MAX_OUTPUT_BYTES, Completed, OnOutput, Transport
from railcheck.audit.transport.exchange import Carrier, Exchange, NotReachedError
from railcheck.audit.transport.overrides import Connection
from railcheck.audit.transport.process import LocalCarrier
from railcheck.checks.model.snapshot import Failure
from railcheck.inventory.model import Inventory, Node

CANCELLED = Failure("not-seen", "the run was stopped first")


def open_transport(inventory: Inventory, connection: Connection) -> Transport:
    """The command line wins over the inventory, and the inventory over the SSH configuration."""
    return LiveTransport(connection)


class LiveTransport(Transport):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._carriers: dict[str, Carrier] = {}
        self._running: set[Exchange] = set()
        self._cancelled = False

    def run(
        self,
        node: Node,
        script: str,
        timeout_s: float,
        *,
        on_output: OnOutput | None = None,
        tethered: bool = True,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
    ) -> Completed:
        settings = self._connection.over(node.ssh)
        exchange = Exchange(script, timeout_s, tethered, on_output, max_output_bytes)
        with self._lock:
            if self._cancelled:
                return Completed(failure=CANCELLED, started=False)
            carrier = self.carrier(settings.transport)
            self._running.add(exchange)
        try:
            with exchange.within(timeout_s, Failure("timeout", f"it did not finish within {timeout_s:g} s")):
                carrier.carry(node.name, settings, exchange)
        except NotReachedError as error:
            exchange.stop(error.failure)
        finally:
            with self._lock:
                self._running.discard(exchange)
        return exchange.result()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for exchange in self._running:
                exchange.stop(CANCELLED)
            for carrier in self._carriers.values():
                carrier.close()

    def carrier(self, kind: str) -> Carrier:
        with self._lock:
            if kind not in self._carriers:
                self._carriers[kind] = LocalCarrier()
            return self._carriers[kind]
