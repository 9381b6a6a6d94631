"""Sets of time intervals. Events nest and overlap, so time is always measured on their union."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Spans:
    """Sorted, disjoint intervals in µs. Build one with `of`."""

    start: Floats = field(default_factory=lambda: np.empty(0))
    end: Floats = field(default_factory=lambda: np.empty(0))

    @staticmethod
    def of(start: ArrayLike, end: ArrayLike) -> "Spans":
        starts, ends = np.asarray(start, np.float64), np.asarray(end, np.float64)
        real = np.flatnonzero(ends > starts)
        if not len(real):
            return Spans()
        order = real[np.argsort(starts[real], kind="stable")]
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        breaks = starts[1:] > reach[:-1]
        return Spans(starts[np.append(True, breaks)], reach[np.append(breaks, True)])

    @staticmethod
    def union(sets: Iterable["Spans"]) -> "Spans":
        parts = [Spans(), *sets]
        return Spans.of(np.concatenate([p.start for p in parts]), np.concatenate([p.end for p in parts]))

    def __len__(self) -> int:
        return len(self.start)

    def __or__(self, other: "Spans") -> "Spans":
        return Spans.union([self, other])

    def __and__(self, other: "Spans") -> "Spans":
        first = np.searchsorted(other.end, self.start, side="right")
        counts = np.searchsorted(other.start, self.end, side="left") - first
        mine = np.repeat(np.arange(len(self)), counts)
        theirs = np.arange(len(mine)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        return Spans(
            np.maximum(self.start[mine], other.start[theirs]), np.minimum(self.end[mine], other.end[theirs])
        )

    def __sub__(self, other: "Spans") -> "Spans":
        return self & Spans(np.append(-np.inf, other.end), np.append(other.start, np.inf))

    @property
    def total_us(self) -> float:
        return float((self.end - self.start).sum())

    def shifted(self, by_us: float) -> "Spans":
        return Spans(self.start + by_us, self.end + by_us)

    def within(self, start: ArrayLike, end: ArrayLike) -> Floats:
        """The time that this set covers in each of the given windows."""
        if not len(self):
            return np.zeros(np.shape(start))
        before = np.append(0, np.cumsum(self.end - self.start))

        def until(moment: ArrayLike) -> Floats:
            moments = np.asarray(moment, np.float64)
            last = np.maximum(np.searchsorted(self.start, moments, side="right") - 1, 0)
            inside = np.clip(moments, self.start[last], self.end[last]) - self.start[last]
            return np.asarray(before[last] + inside)

        return until(end) - until(start)

    def packed(self, limit: int) -> "Spans":
        """At most `limit` intervals with the same total: neighbours are pushed together.

        The widest gaps stay open, because that is where other kinds of work happen.
        """
        if len(self) <= limit:
            return self
        half = limit // 2
        widest = np.argpartition(self.start[1:] - self.end[:-1], -half)[-half:] + 1
        heads = np.union1d(widest, np.arange(0, len(self), len(self) // half + 1))
        return Spans(self.start[heads], self.start[heads] + np.add.reduceat(self.end - self.start, heads))


def innermost(start: Floats, end: Floats, moments: Floats) -> Ints:
    """For each moment, the index of the shortest interval that holds it, or -1."""
    order = np.argsort(moments, kind="stable")
    first = np.searchsorted(moments[order], start, side="left")
    past = np.searchsorted(moments[order], end, side="left")
    found = np.full(len(moments), -1, np.int64)
    holders = np.flatnonzero(past > first)
    for index in holders[np.argsort((start - end)[holders], kind="stable")]:
        found[order[first[index] : past[index]]] = index
    return found
