"""An audit: read every node, then every subnet, and judge."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from railcheck import __version__
from railcheck.audit.collect.fleet import Collector
from railcheck.audit.collect.subnets import Seat, collect_subnets, seats_on
from railcheck.audit.store.runs import new_run_folder
from railcheck.audit.store.snapshots import SnapshotFolder
from railcheck.audit.transport.base import Transport
from railcheck.audit.transport.choose import open_transport
from railcheck.audit.transport.overrides import Connection
from railcheck.audit.workflows.conclude import Run, judge_all, preparing_reports, write_run
from railcheck.audit.workflows.counters import EarlierCounters, find_previous
from railcheck.audit.workflows.progress import Progress
from railcheck.audit.workflows.site import Site
from railcheck.checks.engine.judge import Judge
from railcheck.checks.model.snapshot import Capture, Manifest, Scope


@dataclass(frozen=True)
class AuditRequest:
    site: Site
    nodes: list[str]
    connection: Connection
    job: str = "audit"
    profile: str = "nightly"
    out: Path | None = None
    only: list[str] = field(default_factory=list)
    fail_on: Literal["fail", "warn"] = "fail"
    previous: Path | None = None
    """The run that counters are compared with. By default, the last one."""
    labels: dict[str, str] = field(default_factory=dict)


class Audit:
    """A run in progress, with its connections open."""

    def __init__(
        self, request: AuditRequest, snapshot: SnapshotFolder, transport: Transport, progress: Progress
    ) -> None:
        self.request = request
        self.snapshot = snapshot
        self.transport = transport
        self.collector = Collector(transport, request.site.inventory, request.connection)
        self.progress = progress
        self.judge = Judge(snapshot, request.site.catalogue, request.site.inventory)
        self.earlier = EarlierCounters(request.site.catalogue, find_previous(snapshot, request.previous))
        self._subnet_commands = self.judge.catalogue.commands(Scope.SUBNET, self.judge.checks)
        self._seats: dict[str, list[Seat]] = {}

    def read_nodes(self, names: list[str]) -> None:
        nodes = [self.judge.inventory.node(name) for name in names]
        commands = self.judge.catalogue.commands(Scope.NODE, self.judge.checks)
        with self.progress("Reading nodes", len(nodes)) as tick:

            def store(capture: Capture) -> None:
                self._store(capture)
                self._note_seats(capture)
                tick()

            self.collector.nodes(nodes, commands, store)

    def read_subnets(self) -> None:
        """Each subnet that the nodes read so far have a port in."""
        seats = [seat for name in sorted(self._seats) for seat in self._seats[name]]
        if not seats:
            return
        earlier = self.earlier.previous
        names = earlier.names(Scope.SUBNET) if earlier else []
        labels = {name: earlier.read(Scope.SUBNET, name).labels for name in names if earlier}
        with self.progress("Reading the fabric", 1):
            collect_subnets(self.collector, seats, self._subnet_commands, self._store, labels)

    def conclude(self) -> Run:
        return write_run(self.snapshot.run, judge_all(self.judge, self.progress))

    def _note_seats(self, capture: Capture) -> None:
        node = self.judge.inventory.node(capture.name)
        self._seats[capture.name] = seats_on(node, self.judge.facts_in(capture))

    def _store(self, capture: Capture) -> None:
        self.earlier.add_to(capture)
        self.snapshot.add(capture)


@contextmanager
def start_audit(
    request: AuditRequest, progress: Progress, resumed: SnapshotFolder | None = None
) -> Iterator[Audit]:
    inventory = request.site.inventory
    if request.previous:
        SnapshotFolder.open(request.previous)
    with open_transport(inventory, request.connection) as transport:
        snapshot = resumed or SnapshotFolder.create(
            new_run_folder(request.out, request.job), _manifest(request)
        )
        try:
            yield Audit(request, snapshot, transport, progress)
        except KeyboardInterrupt as stop:
            raise KeyboardInterrupt(f"`railcheck analyze {snapshot.run}` judges what was collected") from stop


def audit(request: AuditRequest, progress: Progress) -> Run:
    with start_audit(request, progress) as running, preparing_reports():
        running.read_nodes(request.nodes)
        running.read_subnets()
    return running.conclude()


def _manifest(request: AuditRequest) -> Manifest:
    return Manifest(
        railcheck=__version__,
        source=request.site.inventory.fake or "live",
        created=datetime.now(timezone.utc),
        inventory=request.site.stored_inventory,
        nodes=request.nodes,
        profile=request.profile,
        only=request.only,
        fail_on=request.fail_on,
        labels=request.labels,
    )
