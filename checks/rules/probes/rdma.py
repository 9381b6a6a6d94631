"""RDMA latency and bandwidth, rail by rail."""

from collections.abc import Iterator
from dataclasses import replace

from railcheck.checks.facts.probes.plan import Target
from railcheck.checks.facts.probes.rdma_readings import GPU_MEMORY, HOST_MEMORY, LATENCY
from railcheck.checks.facts.probes.reading import Reading
from railcheck.checks.facts.probes.readings import Readings
from railcheck.checks.model.check import FAIL, PASS, WARN, Finding, check
from railcheck.checks.model.fact import Unseen
from railcheck.checks.rules.probes import causes
from railcheck.checks.rules.probes.blame import Graded, against_floor, medians, share
from railcheck.checks.rules.probes.findings import asked_for, judged, not_seen
from railcheck.checks.rules.probes.overrides import by_node
from railcheck.inventory.model import Inventory

CABLE_US_PER_M = 0.005
SMALL_BYTES, LARGE_BYTES = 64, 65536
"""Saved output is held to a limit only at the sizes that the limits are meant for."""
GPUDIRECT_FIX = (
    "Host memory is fast and GPU memory is not: check that nvidia_peermem or DMA-BUF is available, that ACS "
    "and the IOMMU do not redirect peer traffic, and the GPU's own PCIe link."
)


@by_node("probe.latency")
def grade_latency(
    readings: list[Reading],
    inventory: Inventory,
    one_switch_us: float,
    further_switch_us: float,
    cable_m: float,
    roce_switch_us: float,
    assumed_switches: float,
    fail_ratio: float,
    tail_ratio: float,
) -> list[Graded]:
    usual = medians(((each.peers, each.hops), each.value) for each in readings)
    graded = []
    for reading in readings:
        switches = assumed_switches if reading.hops is None else max(reading.hops, 1)
        due_us = one_switch_us + (switches - 1) * (further_switch_us + cable_m * CABLE_US_PER_M)
        due_us += switches * roce_switch_us if reading.roce else 0
        applies = bool(reading.due) if reading.trial else reading.size_bytes <= SMALL_BYTES
        limits = {WARN: due_us, FAIL: fail_ratio * due_us} if applies else {}
        if peers_us := usual.get((reading.peers, reading.hops)):
            limits[FAIL] = min(fail_ratio * peers_us, limits.get(FAIL, float("inf")))
        each = against_floor(reading, (), "us")
        each.limit, each.higher_is_better = min(limits.values(), default=None), False
        if reading.value is not None and each.limit:
            over = [status for status in (FAIL, WARN) if reading.value > limits.get(status, float("inf"))]
            if over:
                each.status, each.problem = over[0], "latency is high"
            elif (reading.tail_us or 0) > tail_ratio * each.limit:
                each.status, each.problem = WARN, f"its 99th percentile of latency is {reading.tail_us:g} us"
        graded.append(each)
    return graded


@by_node("probe.bandwidth")
def grade_bandwidth(
    readings: list[Reading], inventory: Inventory, line_rate_pct: float, peers_pct: float
) -> list[Graded]:
    usual = medians(((each.metric, each.peers), each.value) for each in readings)
    graded = []
    for reading in readings:
        promised = min(inventory.node(end.node).profile.floors.rdma_gbps or 0 for end in reading.ends)
        floor = promised if promised and reading.size_bytes >= LARGE_BYTES else None
        peers = share(peers_pct, usual.get((reading.metric, reading.peers)))
        graded.append(against_floor(reading, (floor or share(line_rate_pct, reading.due), peers), "Gb/s"))
    return graded


def _owed(target: Target, *metrics: str) -> list[tuple[str, str | None, bool]] | str:
    if target.rails_unread:
        raise Unseen(target.rails_unread)
    return [(metric, rail.name, True) for metric in metrics for rail in target.rails] or "no RDMA adapter"


@check(
    "probe.latency",
    severity=FAIL,
    follows=(*causes.RAIL, "fabric.rails"),
    fix="Check the CPU governor and C-states, then the port's counters and cable. Run the probe again.",
)
def latency(
    readings: Readings,
    inventory: Inventory,
    *,
    one_switch_us: float = 1.5,
    further_switch_us: float = 0.13,
    cable_m: float = 30,
    roce_switch_us: float = 1.0,
    assumed_switches: float = 5,
    fail_ratio: float = 2.1,
    tail_ratio: float = 3,
) -> Iterator[Finding]:
    """Every rail's RDMA latency suits the length of its path.

    `ib_send_lat` gives half the round trip of 2 bytes. `one_switch_us` is due within a leaf. Each further
    switch adds `further_switch_us` and `cable_m` of cable, and on RoCE each switch adds `roce_switch_us`.
    Where the fabric was not read, `assumed_switches` are allowed for. It warns above that sum, or with a
    99th percentile above `tail_ratio` times it, and fails above `fail_ratio` times the sum or the peers'
    median. A port is blamed only if it is slow with two partners that are fast with others. Saved output of
    `osu_latency` is read too.
    """
    asked_for(readings, "latency")
    limits = (one_switch_us, further_switch_us, cable_m, roce_switch_us, assumed_switches)
    graded = grade_latency(readings.of("latency"), inventory, *limits, fail_ratio, tail_ratio)
    yield from judged(graded, readings.probing)
    yield from not_seen(readings, "latency", ["pairs"], lambda target: _owed(target, LATENCY))


@check(
    "probe.bandwidth",
    severity=FAIL,
    drain=True,
    follows=(*causes.RAIL, *causes.GPUDIRECT),
    fix="Reseat or swap the port's cable, then the adapter, and run the probe again after each.",
)
def bandwidth(
    readings: Readings, inventory: Inventory, *, line_rate_pct: float = 85, peers_pct: float = 93
) -> Iterator[Finding]:
    """Every rail writes at its rate, from host memory and from GPU memory.

    `ib_write_bw` runs on one rail at a time. It fails under the profile's `floors.rdma_gbps` (with none,
    under `line_rate_pct` of the port's rate), under `peers_pct` of the peers' median, and on any error.
    A rail that is fast from host memory and slow from GPU memory has no working GPUDirect RDMA. A port is
    blamed only if it is slow with two partners that are fast with others; a pair that alone is slow is
    repeated, and reported as a path. Saved output of `osu_bw` is read too.
    """
    asked_for(readings, "bandwidth")
    graded = grade_bandwidth(readings.of("bandwidth"), inventory, line_rate_pct, peers_pct)
    fast = {x[:2] for each in graded if each.status is PASS for x in each.reading.ends if _from_host(each)}
    for finding in judged(graded, readings.probing):
        only_gpu = (finding.node, finding.component) in fast and "GPU memory" in finding.message
        yield replace(finding, fix=GPUDIRECT_FIX) if only_gpu and finding.status is FAIL else finding

    def owed(target: Target) -> list[tuple[str, str | None, bool]] | str:
        return _owed(target, HOST_MEMORY, *([GPU_MEMORY] if target.gpus or target.gpus_unread else []))

    yield from not_seen(readings, "bandwidth", ["pairs"], owed)


def _from_host(each: Graded) -> bool:
    return each.reading.metric == HOST_MEMORY
