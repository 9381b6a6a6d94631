"""Which nodes a run takes out of service, and which it gives back."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from railcheck.checks.changes.ledger import Ledger
from railcheck.checks.changes.observation import Observation, Problem
from railcheck.inventory.hosts import fold


@dataclass(frozen=True)
class DrainPlan:
    drain: dict[str, list[Problem]]
    resume: list[str]
    refusal: str | None


def plan_drains(
    run: Observation,
    ledger: Ledger | None,
    in_service: Collection[str],
    held: Mapping[str, Collection[str]],
    limit: int,
    max_share: float,
) -> DrainPlan:
    """`held` gives the checks that each node was drained for. `limit` counts those nodes too.

    With no ledger nothing is resumed, as one run alone cannot rule a finding out.
    """
    if run.source != "live":
        return DrainPlan({}, [], f"Slurm is left alone: the run is {run.source}.")
    failing: dict[str, list[Problem]] = {}
    for problem in sorted(run.problems, key=lambda each: each.symptom):
        if problem.drain and problem.node in run.hosts and problem.node in in_service:
            failing.setdefault(problem.node, []).append(problem)
    resume = _recovered(run, ledger, held) if ledger else []
    if len(failing) > max(1, max_share * len(run.nodes)):
        refusal = (
            f"Not drained: {fold(failing)}. With {len(failing)} of {len(run.nodes)} nodes failing at once, "
            "suspect this machine, its network or the inventory."
        )
        return DrainPlan({}, resume, refusal)
    room = max(0, limit - len(held) + len(resume))
    taken, left = sorted(failing)[:room], sorted(failing)[room:]
    over = f"Not drained: {fold(left)}. The limit of {limit} drained at a time is reached."
    return DrainPlan({node: failing[node] for node in taken}, resume, over if left else None)


def _recovered(run: Observation, ledger: Ledger, held: Mapping[str, Collection[str]]) -> list[str]:
    unsettled = {
        each.problem.node
        for each in ledger.findings
        if each.is_open and (each.problem.drain or each.problem.check in held.get(each.problem.node, ()))
    }
    return [
        node
        for node, checks in sorted(held.items())
        if node in run.hosts and node not in unsettled and all(run.looked_at(each, node) for each in checks)
    ]
