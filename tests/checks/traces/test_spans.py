import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from railcheck.checks.traces.spans import Spans, innermost

INTERVALS = st.lists(st.tuples(st.integers(0, 200), st.integers(0, 12)), max_size=40)


def both(intervals):
    spans = Spans.of([start for start, _ in intervals], [start + length for start, length in intervals])
    return spans, {tick for start, length in intervals for tick in range(start, start + length)}


def ticks(spans):
    return [
        tick
        for start, end in zip(spans.start, spans.end, strict=True)
        for tick in range(int(start), int(end))
    ]


@given(INTERVALS, INTERVALS)
def test_spans_behave_as_sets_of_moments(left, right):
    (a, a_ticks), (b, b_ticks) = both(left), both(right)
    assert ticks(a | b) == sorted(a_ticks | b_ticks)
    assert ticks(a & b) == sorted(a_ticks & b_ticks)
    assert ticks(a - b) == sorted(a_ticks - b_ticks)
    assert a.within(b.start, b.end).sum() == len(a_ticks & b_ticks)


@given(INTERVALS, st.integers(2, 10))
def test_packing_keeps_the_total(intervals, limit):
    spans, moments = both(intervals)
    packed = spans.packed(limit)
    assert len(packed) <= limit
    assert len(set(ticks(packed))) == packed.total_us == pytest.approx(len(moments))


def test_the_innermost_interval_holds_a_moment():
    found = innermost(np.array([2.0, 0.0]), np.array([4.0, 10.0]), np.array([11.0, 3.0, 1.0]))
    assert found.tolist() == [-1, 0, 1]
