"""Readings from within one node: copies and burn-in."""

from collections.abc import Iterator
from itertools import permutations

from railcheck.checks.facts.probes import gpu_copies
from railcheck.checks.facts.probes.burn_in import DCGMI, diagnosis, parse_matmul
from railcheck.checks.facts.probes.gpu_copies import HOST_TESTCASES, ONE_WAY, Copies
from railcheck.checks.facts.probes.plan import Target, Trial
from railcheck.checks.facts.probes.reading import End, Reading, quoted, ran_well, why_unfinished
from railcheck.checks.model.fact import Unseen
from railcheck.checks.model.snapshot import Record

MATMUL_TFLOPS, DIAGNOSTIC, NO_PEER_ACCESS = "matrix multiplication", "dcgmi diag", "no peer access"
COPY_PARSERS = {
    each.command.name: each
    for each in (gpu_copies.nvbandwidth, gpu_copies.p2p_test, gpu_copies.bandwidth_test)
    if each.command
}


def gpu_end(target: Target, index: int | None) -> End:
    if index is None:
        return End(target.name, None, target.all_gpu_names)
    return End(target.name, f"GPU{index}", target.gpu_names(index))


def _probe_of(what: str) -> str:
    return "host-copy" if what in HOST_TESTCASES.values() else "p2p"


def copies(record: Record, target: Target, trial: Trial | None, source: str) -> Iterator[Reading]:
    parser, node = COPY_PARSERS[record.command], (gpu_end(target, None),)
    tool = parser.command.argv[0] if parser.command else record.command
    probe = trial.kind if trial else "p2p" if parser is gpu_copies.p2p_test else "host-copy"
    try:
        found = parser(record.stdout)
    except Unseen as cause:
        why = str(cause) if ran_well(record) else why_unfinished(record, tool)
        yield Reading(probe, tool, node, trial, unseen=why)
        return
    ends = {gpu: gpu_end(target, gpu) for copy in found.copies for gpu in copy.gpus}
    evidence = {copy.line: quoted(record, source, [copy.line]) for copy in found.copies}
    for copy in found.copies:
        yield Reading(
            _probe_of(copy.what),
            copy.what,
            tuple(ends[gpu] for gpu in copy.gpus),
            trial,
            f"{target.peers} {tool}",
            copy.gbyte_s,
            note="" if copy.gbyte_s is not None else NO_PEER_ACCESS,
            evidence=evidence[copy.line],
        )
    if found.errors:
        failure, lines = f"{tool} failed: {found.errors[0]}", quoted(record, source, found.errors[:4])
        yield Reading(probe, tool, node, trial, failure=failure, evidence=lines)
    elif not ran_well(record):
        yield Reading(probe, tool, node, trial, unseen=why_unfinished(record, tool))
    else:
        for what in dict.fromkeys([*found.unfinished, *_lacking(found, target, trial)]):
            yield Reading(_probe_of(what), tool, node, trial, unseen=f"{tool} has no whole table for {what}")


def _lacking(found: Copies, target: Target, trial: Trial | None) -> Iterator[str]:
    """What a run of ours asked for, and did not get for every GPU."""
    seen, gpus = {(copy.what, copy.gpus) for copy in found.copies}, range(len(target.gpus))
    if trial and trial.kind == "p2p":
        yield from (ONE_WAY for pair in permutations(gpus, 2) if (ONE_WAY, pair) not in seen)
    elif trial:
        yield from (what for what in HOST_TESTCASES.values() for gpu in gpus if (what, (gpu,)) not in seen)


def burn_in(record: Record, target: Target, trial: Trial | None, source: str) -> Iterator[Reading]:
    yield from (_diagnostic if record.command == DCGMI.name else _matmul)(record, target, trial, source)


def _diagnostic(record: Record, target: Target, trial: Trial | None, source: str) -> Iterator[Reading]:
    node = (gpu_end(target, None),)
    try:
        verdicts = diagnosis(record.stdout).verdicts
    except Unseen:
        yield Reading("burn-in", DIAGNOSTIC, node, trial, unseen=why_unfinished(record, DIAGNOSTIC))
        return
    problems = [each for each in verdicts if each.result in ("Fail", "Warn")]
    for each in problems:
        yield Reading(
            "burn-in",
            DIAGNOSTIC,
            (gpu_end(target, each.gpu),),
            trial,
            failure=f"the {each.test} test of dcgmi diag says {each.result}",
            evidence=quoted(record, source, each.lines),
            note=each.result,
        )
    ran = {each.test for each in verdicts if each.result == "Pass"}
    stressed = any(
        word in test.lower() for test in ran for word in ("stress", "power", "diagnostic", "memory")
    )
    if not problems and ran_well(record) and stressed:
        yield Reading("burn-in", DIAGNOSTIC, node, trial, value=len(ran))
    elif not problems:
        idle = "dcgmi diag ran no test that loads the GPUs"
        why = idle if ran_well(record) else why_unfinished(record, DIAGNOSTIC)
        yield Reading("burn-in", DIAGNOSTIC, node, trial, unseen=why)


def _matmul(record: Record, target: Target, trial: Trial | None, source: str) -> Iterator[Reading]:
    results = parse_matmul(record.stdout)
    for each in results:
        yield Reading(
            "burn-in",
            MATMUL_TFLOPS,
            (gpu_end(target, each.gpu),),
            trial,
            target.peers,
            None if each.wrong else each.tflops,
            failure=f"{each.wrong} matrix products came out wrong" if each.wrong else "",
            evidence=quoted(record, source, [each.line]),
        )
    if len(results) < len(target.gpus) or not ran_well(record):
        why = why_unfinished(record, "the matrix multiplication")
        yield Reading("burn-in", MATMUL_TFLOPS, (gpu_end(target, None),), trial, unseen=why)
