import random

import pytest

from tests.checks.traces.gpu_job import MIB, GpuJob, data_parallel, pipeline


def only(report, kind):
    assert [finding["kind"] for finding in report["findings"]] == [kind]
    assert report["findings"][0]["times_us"]
    return report["findings"][0]


def kinds(report):
    return {finding["kind"] for finding in report["findings"]}


@pytest.mark.parametrize("seed", range(8))
def test_a_jittery_clean_job_has_no_finding(explain, seed):
    jitter, job = random.Random(seed), GpuJob(4)
    for _ in job.steps(24):
        for rank in job.ranks:
            job.compute(10_000 * jitter.uniform(0.9, 1.1), [rank])
        job.copy(200, [0]) if jitter.random() < 0.5 else None
        job.collective(500 * jitter.uniform(0.6, 1.4))
    assert explain(job)["findings"] == []


@pytest.mark.parametrize("skew_us", [[0, 0, 0, 0], [0, 70_000, -4_000, 3e6]])
def test_a_straggler_is_named_whatever_the_clocks_say(explain, tmp_path, skew_us):
    report = explain(data_parallel(late_us=4000).write(tmp_path / "job", skew_us))
    finding = only(report, "straggler")
    assert (finding["ranks"], finding["cost_us"]) == ([2], 6 * 4000)
    assert finding["evidence"]["operation"] == "slow_kernel"
    assert [rank["clock_offset_us"] for rank in report["ranks"]] == skew_us
    assert [rank["waiting_us"] for rank in report["ranks"]] == [24_000, 24_000, 0, 24_000]
    assert {rank["transferring_us"] for rank in report["ranks"]} == {6 * 500}


def test_the_slow_ranks_of_one_node_are_one_finding(explain):
    job = GpuJob(6)
    for _ in job.steps(5):
        job.compute(10_000)
        job.compute(3000, [4, 5])
        job.collective(300)
    assert only(explain(job), "straggler")["ranks"] == [4, 5]


def test_lateness_that_compute_hides_is_no_finding(explain):
    job = GpuJob(4)
    for _ in job.steps(5):
        job.compute(4000, [1])
        job.collective(3000, hidden=True)
    assert explain(job)["findings"] == []


def test_a_cascade_is_traced_through_other_groups_to_its_origin(explain):
    job = GpuJob(4)
    for step in job.steps(8):
        job.compute(10_000)
        if step == 4:
            job.pause(40_000, "garbage_collection", [3])
        for group in ([2, 3], [1, 2], [0, 1]):
            job.collective(100, ranks=group)
    finding = only(explain(job), "stall-cascade")
    assert finding["ranks"] == [3]
    assert finding["evidence"]["operation"] == "garbage_collection"
    assert [hop["rank"] for hop in finding["evidence"]["path"]] == [3, 2, 1]
    assert finding["evidence"]["waiting_ranks"] == [0, 1, 2]
    assert finding["cost_us"] == pytest.approx(40_000, rel=0.02)


def test_a_barrier_storm_ranks_its_barriers_by_cost(explain):
    job = GpuJob(2)
    for _ in job.steps(4):
        job.compute(5000)
        for region, barriers, length in (("cheap", 5, 20), ("dear", 2, 400)):
            with job.region(region):
                for _ in range(barriers):
                    job.collective(length, "barrier")
    finding = only(explain(job), "barrier-storm")
    sites = [(site["region"], site["cost_us"]) for site in finding["evidence"]["sites"]]
    assert sites == [("dear", 3200), ("cheap", 400)]


def test_a_burst_names_its_region(explain):
    job = GpuJob(2)
    for _ in job.steps(4):
        job.compute(10_000)
        with job.region("optimizer"):
            for _ in range(20):
                job.collective(150, size=MIB)
    report = explain(job)
    assert kinds(report) == {"traffic-burst", "exposed-communication"}
    assert (report["regions"][0]["region"], report["regions"][0]["calls_per_burst"]) == ("optimizer", 20)


@pytest.mark.parametrize(("hidden", "expected"), [(False, {"exposed-communication"}), (True, set())])
def test_transfers_that_fail_to_overlap(explain, hidden, expected):
    job = GpuJob(2)
    for _ in job.steps(4):
        job.compute(5000)
        job.collective(5000, hidden=hidden)
    report = explain(job)
    assert kinds(report) == expected
    assert report["ranks"][0]["overlap_pct"] == 100 * hidden


def test_copies_that_fail_to_overlap(explain):
    job = GpuJob(1)
    for _ in job.steps(4):
        job.copy(2000, blocking=True)
        job.compute(8000)
    assert only(explain(job), "exposed-copies")["cost_pct"] == 20


def copying_job(size_with_copies):
    job = GpuJob(2)
    for step in job.steps(10):
        job.compute(20_000)
        if step in (0, 1, 4, 6, 9):
            job.copy(900, [1])
            job.collective(900, size=size_with_copies)
        else:
            job.collective(500)
    return job


def test_a_collective_that_copies_slow_down(explain):
    report = explain(copying_job(16 * MIB))
    finding = only(report, "dma-nic-conflict")
    assert (finding["ranks"], finding["cost_us"]) == ([1], 5 * 400)
    assert [row["strategy"] for row in report["proposals"] if row["basis"] == "measured"] == [
        "Compute/communication overlap"
    ]


def test_a_larger_message_is_no_conflict(explain):
    assert explain(copying_job(32 * MIB))["findings"] == []


def test_a_feedback_loop(explain):
    job, delay_us = GpuJob(2), 300
    for _ in job.steps(24):
        # A slow exchange makes the next launch late, and a late launch misses the congestion.
        launch_us = 20_000 + delay_us / 3
        delay_us = 300 if launch_us > 21_000 else 9000
        job.compute(launch_us)
        job.collective(delay_us)
    finding = next(f for f in explain(job)["findings"] if f["kind"] == "timing-feedback")
    assert finding["evidence"]["period_steps"] == 2
    assert (finding["evidence"]["delay_to_launch"], finding["evidence"]["launch_to_delay"]) == (1, -1)


@pytest.mark.parametrize("period", [2, 5])
@pytest.mark.parametrize("ranks", [[0], [0, 1]])
@pytest.mark.parametrize("name", ["save_checkpoint", "evaluate"])
def test_a_periodic_checkpoint_is_no_feedback_loop(explain, period, ranks, name):
    job = GpuJob(2)
    for step in job.steps(25):
        job.compute(10_000)
        job.collective(500)
        if step % period == 1:
            job.pause(30_000, name, ranks)
    finding = only(explain(job), "periodic-pause")
    assert finding["ranks"] == ranks
    assert (finding["evidence"]["period_steps"], finding["evidence"]["operation"]) == (period, name)
    assert finding["evidence"]["io"] == (name == "save_checkpoint")


@pytest.mark.parametrize("freed_first", [False, True])
def test_memory_held_through_a_wait(explain, freed_first):
    job = GpuJob(2)
    for _ in job.steps(4):
        job.allocate(3000 * MIB)
        job.compute(5000)
        job.compute(5000, [1])
        if freed_first:
            job.allocate(1000 * MIB)
        job.collective(100)
        job.allocate(1000 * MIB)
        job.compute(100)
    held = [f["evidence"]["held_bytes"] for f in explain(job)["findings"] if f["kind"] == "memory-held"]
    assert held == ([] if freed_first else [2000 * MIB])


def test_a_balanced_pipeline_has_bubbles_but_no_finding(explain):
    report = explain(pipeline())
    assert report["findings"] == []
    assert [stage["peers"] for stage in report["stages"]] == [[1], [0, 2], [1, 3], [2]]
    assert report["stages"][3]["bubble_pct"] > 20


def test_a_heavy_stage(explain):
    finding = only(explain(pipeline(stage_us=(1000, 1000, 2500, 1000))), "pipeline-imbalance")
    assert (finding["ranks"], finding["evidence"]["ratio"]) == ([2], pytest.approx(2.5, rel=0.05))


def test_a_weak_boundary(explain):
    report = explain(pipeline(transfer_us=(20, 200, 20), hosts=["a", "a", "b", "b"]))
    finding = only(report, "weak-boundary")
    assert (finding["ranks"], finding["evidence"]["hosts"]) == ([1, 2], ["a", "b"])
    assert (report["proposals"][0]["strategy"], report["proposals"][0]["basis"]) == (
        "Rank placement",
        "measured",
    )


def test_a_stage_whose_trace_ends_early_is_not_taken_for_busy(explain):
    job = pipeline(transfer_us=(400,) * 3)
    job.events[2] = [event for event in job.events[2] if event["ts"] < job.now[2] / 4]
    assert "pipeline-imbalance" not in kinds(explain(job))
