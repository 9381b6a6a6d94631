"""Collectives on one node, on pairs and on groups."""

from collections.abc import Iterator

from railcheck.checks.facts.probes.collective_readings import METRICS
from railcheck.checks.facts.probes.nccl_tests import ALL_REDUCE, ALL_TO_ALL
from railcheck.checks.facts.probes.plan import Stage, Target
from railcheck.checks.facts.probes.reading import Reading
from railcheck.checks.facts.probes.readings import Readings
from railcheck.checks.model.check import FAIL, Finding, check
from railcheck.checks.rules.probes import causes
from railcheck.checks.rules.probes.blame import Graded, against_floor, medians, share
from railcheck.checks.rules.probes.findings import asked_for, gpus_of, judged, not_seen
from railcheck.checks.rules.probes.overrides import by_node
from railcheck.inventory.model import Inventory

FLOORS_FROM_BYTES = 2**30
ALLTOALL_PCT_OF_ALLREDUCE = 60
STAGES: tuple[Stage, ...] = ("single-node", "pairs", "groups")


def _floor(reading: Reading, inventory: Inventory, allreduce_pct: float, alltoall_pct: float) -> float | None:
    """The contract's, or else what follows from the rails."""
    profile = inventory.node(reading.ends[0].node).profile
    floors, alone = profile.floors, len(reading.ends) == 1
    if reading.size_bytes < FLOORS_FROM_BYTES or profile.gpu.count not in (None, reading.ranks_per_node):
        return None
    if reading.metric == METRICS[ALL_REDUCE]:
        if alone:
            return floors.allreduce_gbyte_s
        return floors.cluster_allreduce_gbyte_s or share(allreduce_pct, reading.due)
    if reading.metric != METRICS[ALL_TO_ALL]:
        return None
    if alone:
        return floors.alltoall_gbyte_s or share(ALLTOALL_PCT_OF_ALLREDUCE, floors.allreduce_gbyte_s)
    return floors.cluster_alltoall_gbyte_s or share(
        alltoall_pct / max(1, reading.ranks_per_node), reading.due
    )


@by_node("probe.allreduce")
def grade_collectives(
    readings: list[Reading],
    inventory: Inventory,
    allreduce_rails_pct: float,
    alltoall_rails_pct: float,
    peers_pct: float,
) -> list[Graded]:
    usual = medians(((x.metric, x.peers), x.value) for x in readings if not x.failure)
    return [
        against_floor(
            each,
            (
                _floor(each, inventory, allreduce_rails_pct, alltoall_rails_pct),
                share(peers_pct, usual.get((each.metric, each.peers))),
            ),
            "GB/s",
        )
        for each in readings
    ]


@check(
    "probe.allreduce",
    severity=FAIL,
    drain=True,
    follows=(
        *("probe.bandwidth", "probe.p2p", "probe.burn-in", "stack.env", "stack.libraries"),
        *(*causes.NVLINK, *causes.GPU, *causes.RAIL, *causes.GPUDIRECT),
    ),
    fix="Read NCCL's log in the snapshot. After a repair: `railcheck triage NODE --probe --partner GOOD`.",
)
def allreduce(
    readings: Readings,
    inventory: Inventory,
    *,
    allreduce_rails_pct: float = 70,
    alltoall_rails_pct: float = 50,
    peers_pct: float = 90,
) -> Iterator[Finding]:
    """All-reduce and all-to-all are right and fast on each node, on pairs and on groups.

    nccl-tests runs on every GPU, and its bus bandwidth at the largest size is judged. It fails on wrong
    results, on a fallback to TCP sockets, under `peers_pct` of the median of groups of the same size, and
    under the profile's floor. Without a floor, groups of NVLink nodes are due `allreduce_rails_pct` of one
    node's rails together, and `alltoall_rails_pct` of one GPU's share of them. A slow group is halved until
    a node is found; a pair or group whose members all do well elsewhere is reported with no node blamed.
    """
    asked_for(readings, "allreduce")
    probing, limits = readings.probing, (allreduce_rails_pct, alltoall_rails_pct, peers_pct)
    yield from judged(grade_collectives(readings.of("allreduce"), inventory, *limits), probing)

    def owed(target: Target) -> list[tuple[str, str | None, bool]] | str:
        gpus = gpus_of(target)
        alone = [(METRICS[tool], None, False) for tool in (ALL_REDUCE, ALL_TO_ALL) if gpus > 1]
        return [*alone, (METRICS[ALL_REDUCE], None, True)] if gpus else "no GPU"

    yield from not_seen(readings, "allreduce", STAGES, owed)
