"""The data behind the page's script. What nodes have in common is stored once."""

from collections.abc import Iterable
from typing import Any

import msgspec

from railcheck.checks.model.charts import PairMatrix, ProbeCharts
from railcheck.checks.model.result import GRAVITY, PROBLEMS, UNSETTLED, Result, Results, Status
from railcheck.checks.model.risk import LinkRisk, NodeRisk
from railcheck.checks.topology.outline import Outlines
from railcheck.checks.topology.rail_names import RailNames
from railcheck.inventory.hosts import fold
from railcheck.reports.text import printable

# These keep the page small and quick whatever the fleet's state. results.json has everything.
MAX_FINDINGS = 20_000
MAX_WITH_EVIDENCE = 2_000
MAX_NODES_WITH_FACTORS = 600
MAX_MATRIX_NODES = 40
MAX_CURVES = 24
MAX_CABLES = 50


class Pool:
    """Values by number."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def __call__(self, value: object) -> int:
        return self._numbers.setdefault(msgspec.json.encode(value), len(self._numbers))

    @property
    def values(self) -> list[msgspec.Raw]:
        return [msgspec.Raw(each) for each in self._numbers]


def page_data(results: Results) -> dict[str, Any]:
    pool = Pool()
    by_node: dict[str, list[Result]] = {}
    for result in results.results:
        by_node.setdefault(result.node, []).append(result)
    listed = [
        x for x in results.results if x.status in PROBLEMS or (x.status in UNSETTLED and not x.caused_by)
    ]
    listed.sort(key=lambda each: (each.waived, each.caused_by is not None, -GRAVITY[each.status]))
    charts = results.section("probes", ProbeCharts) or ProbeCharts()
    curves = sorted(charts.curves, key=lambda curve: min((x.retained_pct for x in curve.points), default=100))
    cables = sorted((x for x in results.risk.links if x.kind == "fabric" and x.score), key=_riskiest_first)
    return {
        "nodes": _nodes(results, by_node, pool),
        "heat": _heat_rows(results, by_node),
        "findings": [_finding(x, pool, n < MAX_WITH_EVIDENCE) for n, x in enumerate(listed[:MAX_FINDINGS])],
        "findingsLeftOut": max(0, len(listed) - MAX_FINDINGS),
        "fabric": results.details.get("fabric", {}),
        "cables": [[*each.ends, *_risk(each, True)] for each in cables[:MAX_CABLES]],
        "matrices": [_matrix(each) for each in charts.matrices if each.pairs],
        "curves": curves[:MAX_CURVES],
        "curvesLeftOut": max(0, len(curves) - MAX_CURVES),
        "trends": results.details.get("trends", []),
        "pool": pool.values,
    }


def _riskiest_first(risk: NodeRisk | LinkRisk) -> float:
    return -(risk.score or 0)


def _finding(result: Result, pool: Pool, with_evidence: bool) -> list[object]:
    cause = result.caused_by and f"{result.caused_by.check} {result.caused_by.component or ''}".strip()
    evidence = [[printable(x.text), x.command, x.line] for x in result.evidence] if with_evidence else None
    details = [result.observed, result.expected, evidence] if with_evidence else [None] * 3
    message = printable(result.message)
    texts = (
        result.status,
        result.check,
        result.component,
        message,
        result.fix,
        cause,
        result.waiver,
        details,
    )
    return [result.node, *map(pool, texts)]


def worst(results: Iterable[Result]) -> Status:
    return max((x.status for x in results if not x.waived), key=GRAVITY.__getitem__, default=Status.SKIP)


def _risk(risk: NodeRisk | LinkRisk, with_factors: bool) -> list[object]:
    scores = [None if each is None else round(each) for each in (risk.score, risk.predicted, risk.measured)]
    return [*scores, risk.basis, [each.detail for each in risk.factors] if with_factors else []]


def _nodes(results: Results, by_node: dict[str, list[Result]], pool: Pool) -> list[list[object]]:
    outlines = results.section("topology", Outlines) or Outlines([], {})
    shapes = [pool(shape) for shape in outlines.shapes]
    risks = {each.node: each for each in results.risk.nodes}
    explained = {each.node for each in sorted(risks.values(), key=_riskiest_first)[:MAX_NODES_WITH_FACTORS]}
    links: dict[str | None, list[LinkRisk]] = {}
    for link in results.risk.links:
        links.setdefault(link.node, []).append(link)
    rows: list[list[object]] = []
    for node in results.nodes:
        name, said = node.name, by_node.get(node.name, [])
        statuses = {each.check: each.status for each in sorted(said, key=lambda each: GRAVITY[each.status])}
        own_links = [
            pool(
                [
                    x.kind,
                    *(end.removeprefix(name).lstrip(": ") for end in x.ends),
                    *_risk(x, name in explained),
                ]
            )
            for x in links.get(name, ())
            if x.kind != "fabric"
        ]
        rows.append(
            [
                name,
                worst(said),
                pool([node.hardware, node.peers]),
                pool(sorted(statuses.items())),
                shapes[outlines.nodes[name]] if name in outlines.nodes else pool([]),
                pool(_risk(risks[name], name in explained) if name in risks else None),
                pool(own_links),
            ]
        )
    return rows


def _heat_rows(results: Results, by_node: dict[str, list[Result]]) -> list[dict[str, object]]:
    """One row for all the nodes that look the same, worst first."""
    rail_names = results.section("rails", RailNames) or RailNames([], {})
    risks = {each.node: each for each in results.risk.nodes}
    alike: dict[tuple[Any, ...], list[str]] = {}
    for node in results.nodes:
        said, risk = by_node.get(node.name, []), risks.get(node.name)
        unsettled = [each for each in said if each.status in UNSETTLED]
        scores = {each.port: each.score for each in risk.rails} if risk else {}
        cells = tuple(
            (names[0], _rail_status(names, unsettled), _rounded(scores.get(names[0])))
            for names in rail_names.of(node.name)
        )
        key = (worst(said), _rounded(risk.score) if risk else None, risk.basis if risk else None, cells)
        alike.setdefault(key, []).append(node.name)
    ordered = sorted(alike, key=lambda key: (-GRAVITY[key[0]], -(key[1] or 0), len(alike[key])))
    fields = ("status", "score", "basis", "cells")
    return [dict(zip(fields, key, strict=True), label=fold(alike[key]), nodes=alike[key]) for key in ordered]


def _rail_status(names: list[str], unsettled: list[Result]) -> Status:
    """What was not seen may concern any rail, so no rail is shown as passing beside it."""
    status = worst(each for each in unsettled if each.component in names)
    if status is not Status.SKIP:
        return status
    blind = any(x.status is Status.UNKNOWN and x.component is None and not x.waived for x in unsettled)
    return Status.UNKNOWN if blind else Status.PASS


def _rounded(score: float | None) -> int | None:
    return None if score is None else round(score)


def _matrix(matrix: PairMatrix) -> dict[str, object]:
    worst_first = sorted(matrix.pairs, key=lambda each: -GRAVITY[each.status])
    names = list(dict.fromkeys(name for pair in worst_first for name in (pair.a, pair.b)))
    shown = set(names[:MAX_MATRIX_NODES])
    return {
        "title": matrix.title,
        "unit": matrix.unit,
        "names": sorted(shown),
        "leftOut": len(names) - len(shown),
        "pairs": [each for each in matrix.pairs if each.a in shown and each.b in shown],
    }
