"""Findings, errors and risk over a series of runs."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime

from msgspec import Struct

from railcheck.checks.changes.ledger import Measures
from railcheck.checks.model.charts import Trend
from railcheck.checks.model.result import Status
from railcheck.checks.model.vitals import ERROR_KINDS

FINDING_TITLES = {Status.FAIL: "Failures", Status.WARN: "Warnings", Status.UNKNOWN: "Unknowns"}
RISK = "Coupling risk"
RISING_RUNS = 7
MIN_NEW_ERRORS = 10
MIN_RISK_RISE = 5

Series = Iterable[tuple[datetime, Measures]]


class Rise(Struct, frozen=True):
    """A node that stands clearly higher in the last run than in the first of the last few."""

    node: str
    title: str
    before: float
    now: float
    since: datetime


def trends(series: Series, nodes: Collection[str] | None = None) -> list[Trend]:
    """Of these nodes, or of all. A quantity that no run saw is left out."""
    found: dict[str, Trend] = {}
    for at, measures in series:
        for title, unit, value in _values(measures, nodes):
            found.setdefault(title, Trend(title, unit, [])).points.append((at, value))
    return [each for each in found.values() if any(value is not None for _, value in each.points)]


def _values(measures: Measures, nodes: Collection[str] | None) -> Iterator[tuple[str, str, float | None]]:
    def among(values: Mapping[str, float]) -> Collection[float]:
        return values.values() if nodes is None else [values[node] for node in nodes if node in values]

    took_part = nodes is None or any(node in nodes for node in measures.judged)
    for status, title in FINDING_TITLES.items():
        yield title, "", sum(among(measures.findings.get(status, {}))) if took_part else None
    for kind, title in ERROR_KINDS.items():
        counts = among(measures.errors.get(kind, {}))
        yield title, "new in each run", sum(counts) if counts else None
    yield RISK, "highest, 0-100", max(among(measures.risk), default=None)


def rises(series: Series) -> list[Rise]:
    """Errors first, then risk; of each, the steepest first."""
    first: dict[tuple[str, str], tuple[datetime, float]] = {}
    last: dict[tuple[str, str], float] = {}
    for at, measures in series:
        quantities: dict[str, Mapping[str, float]] = {RISK: measures.risk}
        quantities |= {title: measures.errors.get(kind, {}) for kind, title in ERROR_KINDS.items()}
        for title, values in quantities.items():
            for node, value in values.items():
                first.setdefault((node, title), (at, value))
                last[node, title] = value
    found = (Rise(*key, before, last[key], at) for key, (at, before) in first.items() if last[key] > before)
    return sorted(filter(_is_clear, found), key=lambda each: (each.title == RISK, each.before - each.now))


def _is_clear(rise: Rise) -> bool:
    if rise.title == RISK:
        return rise.now - rise.before >= MIN_RISK_RISE
    return rise.now >= max(MIN_NEW_ERRORS, 2 * rise.before)
