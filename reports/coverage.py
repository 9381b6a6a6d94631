"""How each check fared across the fleet."""

from collections import Counter
from dataclasses import dataclass, field

from railcheck.checks.model.result import GRAVITY, Results, Status


@dataclass
class Coverage:
    check: str
    nodes: Counter[str] = field(default_factory=Counter)
    """How many nodes have each status as their worst."""
    skip_reason: str = ""


def coverage(results: Results) -> list[Coverage]:
    worst: dict[tuple[str, str], Status] = {}
    rows: dict[str, Coverage] = {}
    for result in results.results:
        key = (result.check, result.node)
        if key not in worst or GRAVITY[result.status] > GRAVITY[worst[key]]:
            worst[key] = result.status
        row = rows.get(result.check) or rows.setdefault(result.check, Coverage(result.check))
        if result.status is Status.SKIP:
            row.skip_reason = result.message
    for (check, _), status in worst.items():
        rows[check].nodes[status.value] += 1
    return [rows[check] for check in sorted(rows)]
