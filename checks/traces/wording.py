"""Quantities as findings print them."""

from collections.abc import Iterable
from itertools import groupby


def duration(us: float) -> str:
    if abs(us) >= 1e6:
        return f"{us / 1e6:,.2f} s"
    return f"{us / 1e3:.1f} ms" if abs(us) >= 1e3 else f"{us:.0f} µs"


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def rank_list(ranks: Iterable[int]) -> str:
    """`rank 3`, `ranks 0-2, 7`."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0])]
    folded = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {folded}" if len(ordered) == 1 else f"ranks {folded}"


def shortened(name: str, limit: int = 100) -> str:
    """Kernel names run to thousands of characters of template arguments."""
    return name if len(name) <= limit else name[: limit - 1] + "…"
