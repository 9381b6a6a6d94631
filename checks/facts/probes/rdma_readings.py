"""Readings from perftest."""

import re
from collections.abc import Iterator

from railcheck.checks.facts.probes.perftest import Test, parse_perftest
from railcheck.checks.facts.probes.plan import Probing, Target, Trial
from railcheck.checks.facts.probes.reading import (
    LOGIN_LIMIT,
    End,
    Reading,
    quoted,
    ran_well,
    why_unfinished,
)
from railcheck.checks.model.snapshot import Capture, Outcome, Record

LATENCY, HOST_MEMORY, GPU_MEMORY = "latency", "bandwidth from host memory", "bandwidth from GPU memory"
METRICS = {"latency": LATENCY, "bandwidth": HOST_MEMORY, "gpu-bandwidth": GPU_MEMORY}
NO_CUDA = "its ib_write_bw cannot use GPU memory. Build github.com/linux-rdma/perftest with CUDA_H_PATH set"


def of_trial(trial: Trial, capture: Capture, probing: Probing) -> Iterator[Reading]:
    """The first node is the client. Each record's argument is `client RAIL` or `server RAIL`."""
    records = {record.argument: record for record in capture.records}
    targets = [probing.target(name) for name in trial.nodes]
    for rail, hops in zip(trial.rails, trial.hops, strict=True):
        reading = Reading(
            "latency" if trial.kind == "latency" else "bandwidth",
            METRICS[trial.kind],
            tuple(_end(target, rail, trial) for target in targets),
            trial,
            due=_due_gbps(targets, rail, trial),
            hops=hops,
            roce=targets[0].rails[rail].roce,
        )
        reading.peers = f"{sorted({target.peers for target in targets})} {reading.due}"
        _fill(reading, records[f"client {rail}"], records[f"server {rail}"], capture.name)
        yield reading


def _end(target: Target, rail: int, trial: Trial) -> End:
    gpu = target.gpu_names(target.rails[rail].gpu) if trial.kind == "gpu-bandwidth" else ()
    return End(target.name, target.rails[rail].name, (*target.rail_names(rail), *gpu))


def _due_gbps(targets: list[Target], rail: int, trial: Trial) -> float | None:
    """Like nodes are due the better rate of the two, so that a port that trained low is not excused."""
    rates = []
    for each in (target.rails[rail] for target in targets):
        gpu_gbps = each.gpu_gbps if trial.kind == "gpu-bandwidth" else each.rate_gbps
        if not (each.rate_gbps and gpu_gbps):
            return None
        rates.append(min(each.rate_gbps, gpu_gbps))
    return max(rates) if targets[0].peers == targets[1].peers else min(rates)


def _fill(reading: Reading, client: Record, server: Record, source: str) -> None:
    tool = "ib_send_lat" if reading.metric == LATENCY else "ib_write_bw"
    test = parse_perftest(client.stdout)[-1]
    if test.closed and ran_well(client) and not test.error:
        _take_row(reading, test, client, source)
        return
    sides = [(reading.ends[0], client, test), (reading.ends[1], server, parse_perftest(server.stdout)[-1])]
    for end, record, its in sides:
        if its.no_memory or its.no_device:
            reading.failure, reading.at_fault = _local_failure(its, reading.metric), end
            reading.evidence = quoted(record, source, [its.error])
            if its.no_memory:
                reading.related = (*LOGIN_LIMIT, *(["gpudirect"] if reading.metric == GPU_MEMORY else []))
            return
        if its.no_cuda or record.outcome is Outcome.NO_TOOL:
            reading.unseen, reading.at_fault = NO_CUDA if its.no_cuda else why_unfinished(record, tool), end
            return
    for _, record, its in sides:
        if its.broken:
            reading.failure, reading.evidence = (
                f"{tool} failed: {its.broken}",
                quoted(record, source, [its.broken]),
            )
            return
    reading.unseen = why_unfinished(server if client.outcome is Outcome.NOT_RUN else client, tool)


def _local_failure(test: Test, metric: str) -> str:
    if test.no_device:
        return f"perftest cannot use the port: {test.no_device}"
    if metric == GPU_MEMORY:
        return f"GPU memory cannot be registered, as happens without GPUDirect RDMA: {test.no_memory}"
    return f"memory cannot be registered, as happens under a low memlock limit: {test.no_memory}"


def _take_row(reading: Reading, test: Test, record: Record, source: str) -> None:
    row = test.row
    reading.value, reading.tail_us, reading.size_bytes = (
        float(f"{row.value:.6g}"),
        row.tail_us,
        row.size_bytes,
    )
    reading.evidence = quoted(record, source, [row.line])
    if not row.value:
        reading.failure = "perftest moved no data"


def of_saved(record: Record, node: str) -> Iterator[Reading]:
    for test in parse_perftest(record.stdout):
        metric = LATENCY if test.latency else GPU_MEMORY if test.from_gpu else HOST_MEMORY
        end = End(node, test.device or None)
        reading = Reading("latency" if test.latency else "bandwidth", metric, (end,))
        if test.rows:
            _take_row(reading, test, record, "")
            reading.peers = str(reading.size_bytes)
            reading.roce = not re.search(r"Link type[ \t]+: IB", record.stdout)
            reading.note = "each way" if test.both_ways else ""
        if test.error:
            reading.failure = (
                f"perftest failed: {test.broken}" if test.broken else _local_failure(test, metric)
            )
            reading.value, reading.evidence = None, reading.evidence + quoted(record, "", [test.error])
        elif not test.closed:
            reading.value, reading.unseen = None, why_unfinished(record, "perftest")
        yield reading
