"""The first round of an audit with nothing judged: what `benchmarks.collect` times beside its peers.

python -m benchmarks.collect_only FLEET_FOLDER HOST,HOST,... CONCURRENCY
"""

import sys
from pathlib import Path

from railcheck.audit.cli.main import rare_collections

PATIENCE_S = 900


def collect(folder: Path, names: list[str], concurrency: int) -> None:
    # Imported late, as the command line does.
    from railcheck.audit.collect.fleet import Collector
    from railcheck.audit.store.snapshots import SnapshotFolder
    from railcheck.audit.transport.choose import open_transport
    from railcheck.audit.transport.overrides import Connection
    from railcheck.checks.engine.catalogue import builtin
    from railcheck.checks.model.snapshot import Capture, Manifest, Outcome, Scope
    from railcheck.inventory.model import Inventory

    inventory = Inventory()
    connection = Connection(
        config_file=str(folder / "ssh_config"),
        concurrency=concurrency,
        **dict.fromkeys(("connect_timeout_s", "command_timeout_s", "node_timeout_s"), PATIENCE_S),
    )
    manifest = Manifest(railcheck="", source="live", created=None, inventory={}, nodes=names)
    snapshot = SnapshotFolder.create(folder / "run", manifest)

    def store(capture: Capture) -> None:
        assert not capture.failure, capture.failure
        assert {each.outcome for each in capture.records} <= {Outcome.FINISHED, Outcome.NO_TOOL}
        snapshot.add(capture)

    with open_transport(inventory, connection) as transport:
        collector = Collector(transport, inventory, connection)
        collector.nodes(map(inventory.node, names), builtin().commands(Scope.NODE), store)


if __name__ == "__main__":
    with rare_collections():
        collect(Path(sys.argv[1]), sys.argv[2].split(","), int(sys.argv[3]))
