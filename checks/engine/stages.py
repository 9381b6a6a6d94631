"""Running one function of a check, and turning what it yields into results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from railcheck.checks.engine.facts import Facts, internal_error
from railcheck.checks.model.check import Check, Finding, Stage, skipped, unknown
from railcheck.checks.model.fact import Unseen
from railcheck.checks.model.result import PROBLEMS, Evidence, Result, Status
from railcheck.checks.model.snapshot import Record

MAX_EVIDENCE_LINES = 12
MAX_EVIDENCE_CHARS = 400
MAX_MESSAGE_CHARS = 600


@dataclass(frozen=True)
class Step:
    check: Check
    stage: Stage
    threshold_names: frozenset[str]

    @property
    def is_first(self) -> bool:
        return self.stage is self.check.stages[0]

    def run(self, facts: Facts, node: str, thresholds: dict[str, dict[str, float]]) -> list[Result]:
        overrides = thresholds.get(self.check.id, {})
        settings = {name: overrides[name] for name in overrides if name in self.threshold_names}
        results = []
        try:
            for finding in self.stage(*facts.arguments(self.stage), **settings):
                records = facts.records_behind(self.stage) if finding.evidence else []
                results.append(to_result(self.check, finding, node, records))
        except Unseen as cause:
            if self.is_first or not cause.not_asked:
                finding = skipped(cause.cause) if cause.not_asked else unknown(cause)
                results.append(to_result(self.check, finding, node))
        except Exception as error:
            # One faulty check must not lose the run, and must not pass.
            results.append(to_result(self.check, unknown(internal_error(self.stage, error)), node))
        if not results and self.is_first:
            results.append(to_result(self.check, unknown("nothing was seen to judge"), node))
        return results


def to_result(check: Check, finding: Finding, node: str, records: Iterable[Record] = ()) -> Result:
    status = finding.status or check.severity
    return Result(
        check.id,
        status,
        finding.node or node,
        finding.component,
        finding.message[:MAX_MESSAGE_CHARS],
        plain(finding.observed),
        plain(finding.expected),
        tuple(_located(finding.evidence, list(records))) if finding.evidence else (),
        fix=(finding.fix or check.fix) if status in PROBLEMS else finding.fix,
        drain=status is Status.FAIL and (check.drain if finding.drain is None else finding.drain),
        related=tuple(dict.fromkeys(finding.related)),
    )


def plain(value: object) -> object:
    """The value as it will read back from results.json."""
    if value is None or type(value) in (str, int):
        return value
    return msgspec.json.decode(msgspec.json.encode(value))


def _located(lines: Iterable[str | Evidence], records: list[Record]) -> Iterator[Evidence]:
    """Each line with its place. The search goes on from the line before, as lines repeat."""
    current, offset = None, 0
    for _, line in zip(range(MAX_EVIDENCE_LINES), lines, strict=False):
        if isinstance(line, Evidence):
            yield line
            continue
        text = line.strip()
        if not text:
            continue
        position = current.stdout.find(text, offset) if current else -1
        if position < 0:
            current = next((each for each in records if text in each.stdout), None)
            position = current.stdout.find(text) if current else -1
        if current is None:
            yield Evidence(text[:MAX_EVIDENCE_CHARS])
            continue
        offset = position
        source = current.origin or f"{current.command} {current.argument}".strip()
        yield Evidence(text[:MAX_EVIDENCE_CHARS], source, current.stdout.count("\n", 0, position) + 1)
