"""Real multi-rank jobs, and traces that others recorded."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab import corpus, require_module

PLANTED = {
    "straggler": ("straggler", [2], "augment"),
    "barriers": ("barrier-storm", [0, 1, 2, 3], "log_metrics"),
    "tiny": ("tiny-messages", [0, 1, 2, 3], "sync_statistics"),
    "pipeline": ("pipeline-imbalance", [1], "layers"),
}
CLEAN = ("clean", "balanced", "ddp")


def test_gloo_jobs_are_diagnosed(explain, tmp_path):
    require_module("torch")
    command = [sys.executable, "-m", "tests.checks.traces.gloo_jobs", tmp_path, *CLEAN, *PLANTED]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], start_new_session=True) as jobs:
        try:
            assert jobs.wait(timeout=600) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(jobs.pid, signal.SIGKILL)
    for name in CLEAN:
        assert explain(tmp_path / name)["findings"] == [], name
    for name, (kind, ranks, region) in PLANTED.items():
        findings = explain(tmp_path / name)["findings"]
        assert [(found["kind"], found["ranks"]) for found in findings] == [(kind, ranks)]
        assert region in findings[0]["message"]
    comparison = explain(tmp_path / "straggler", "--baseline", tmp_path / "clean")["baseline"]
    assert (comparison["rank"], comparison["operations"][0]["name"]) == (2, "augment")


# HolisticTraceAnalysis 0.5.0's idle, compute, non-compute and overlap. For the last three, whose times
# are fractional, with its rounding of each event to whole microseconds turned off.
@pytest.mark.parametrize(
    ("folder", "lane", "expected"),
    [
        ("two-ranks", 0, (321378, 106252, 172428, 11.81)),
        ("two-ranks", 1, (328671, 135548, 136455, 20.05)),
        ("control", 0, (62119, 234760, 86525, 47.03)),
        ("changed", 0, (46910, 429216, 152245, 68.80)),
        ("nccl-metadata", 0, (336420, 76936, 22232, 14.76)),
        ("nanoseconds", 0, (6453, 374738, 3444, None)),
        ("amd", 0, (8763, 110.9, 38.16, None)),
    ],
)
def test_gpu_traces_agree_with_holistic_trace_analysis(explain, folder, lane, expected):
    rank = explain(corpus(f"hta/{folder}"))["ranks"][lane]
    found = (rank["idle_us"], rank["compute_us"], rank["non_compute_us"], rank["overlap_pct"])
    assert found == tuple(value and pytest.approx(value, rel=0.001) for value in expected)
    assert sum(rank["parts_us"].values()) == pytest.approx(rank["wall_us"])


def test_a_trace_without_gpu_activity_has_gaps_not_zeros(explain):
    report = explain(corpus("hta/cpu-only"))
    assert {"no-gpu-activity", "missing-ranks"} <= {gap["kind"] for gap in report["coverage_gaps"]}
    assert [report["ranks"][0][name] for name in ("idle_us", "compute_us", "overlap_pct")] == [None] * 3


def test_real_collectives_have_their_sizes_and_regions(explain):
    report = explain(corpus("hta/nccl-metadata"))
    reduce = next(found for found in report["collectives"] if found["collective"] == "all_reduce")
    assert (reduce["ranks"], reduce["sizes"][0]["size_bytes"]) == (2, 2049000 * 4)
    assert "## backward ##" in [region["region"] for region in report["regions"]]


def test_a_real_regression(explain):
    comparison = explain(corpus("hta/changed"), "--baseline", corpus("hta/control"))["baseline"]
    assert (comparison["outcome"], comparison["parts"][0]["name"]) == ("slower", "compute")
    assert comparison["parts"][0]["change_us"] == pytest.approx((429216 - 234760) / 5, rel=0.01)
    assert any("V100" in difference for difference in comparison["differences"])


def test_dftracer_totals_are_exact(explain):
    categories = explain(corpus("dftracer/cm1"))["categories"]
    assert categories["POSIX"] == {"events": 21348, "total_us": 2932747}
    assert categories["STDIO"] == {"events": 4380, "total_us": 386692}

    report = explain(corpus("dfanalyzer/dlio"))
    assert report["categories"]["POSIX"] == {"events": 10581, "total_us": 130218948}
    assert [report["categories"][name]["events"] for name in ("reader", "data_loader")] == [4008, 1240]
    assert [rank["rank"] for rank in report["ranks"]] == list(range(8))
    assert report["ranks"][0]["communication_us"] is None
    assert "communication-not-shown" in {gap["kind"] for gap in report["coverage_gaps"]}
