from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from railcheck.checks.facts.rates import Window, growths
from railcheck.checks.model.fact import Sample, Samples

NOW, DAY = 1_000_000, 86400


def growth(*readings, uptime_s=10 * DAY, **options):
    """Each reading is its age in seconds and its count."""
    reads = Samples(Sample({"errors": count}, NOW - age, age > 60) for age, count in readings)
    return growths(reads, dict, SimpleNamespace(now=NOW, uptime_s=uptime_s), **options)["errors"]


def test_an_old_count_does_not_grow():
    assert growth((DAY, 900), (5, 900), (0, 900)).over(0) is None


def test_one_reading_has_no_window():
    assert growth((0, 900)).longest is None


def test_one_error_in_five_seconds_is_not_extrapolated():
    assert growth((5, 0), (0, 1)).over(120) is None


def test_the_longest_window_is_preferred_but_does_not_dilute_a_burst():
    assert str(growth((DAY, 0), (5, 5000), (0, 5050)).over(120)) == "5050 in 24 h"
    assert str(growth((DAY, 0), (5, 0), (0, 50)).over(120)) == "50 in 5 s"


def test_readings_from_before_a_reboot_or_a_reset_are_left_out():
    assert growth((DAY, 1), (5, 7), (0, 8), uptime_s=3600).windows == (Window(1, 5),)
    assert growth((DAY, 500), (5, 7), (0, 8)).windows == (Window(1, 5),)
    assert growth((DAY, 1), (5, 500), (0, 8)).windows == ()


def test_a_clock_that_stepped_back_gives_no_window():
    assert growth((-30, 0), (0, 50)).windows == ()


@pytest.mark.parametrize(("boot", "windows"), [("a", (Window(50, 5),)), ("b", ())])
def test_uptime_overrules_the_clock(boot, windows):
    reads = Samples([Sample((0, ("a", 100.0)), NOW, False), Sample((50, (boot, 105.0)), NOW - 999, False)])
    assert growths(reads, lambda x: {0: x[0]}, uptime=lambda x: x[1])[0].windows == windows


def test_a_counter_at_its_ceiling_is_saturated():
    assert growth((5, 255), (0, 255), ceiling=lambda _: 255).saturated
    assert not growth((5, 255), (0, 256), ceiling=lambda _: 255).saturated


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(-DAY, DAY), st.integers(0, 99)), min_size=1, max_size=4))
def test_no_readings_give_a_negative_or_infinite_rate(readings):
    found = growth(*readings)
    assert all(0 <= each.grew <= found.total and each.seconds > 0 for each in found.windows)
