import os
import signal
from collections import Counter

import pytest

from tests.audit.acceptance.floor import Killed, is_kind


def second(matches):
    seen = []
    return lambda event: matches(event) and (seen.append(event) or len(seen) == 2)


def reading_after(floor, kind):
    return second(lambda event: isinstance(event, str) and floor.loaded(kind))


def assert_nothing_passes(floor, railcheck):
    judged = railcheck("analyze", floor.folder / "run", "--json").json
    assert judged["verdict"] != "pass"
    unknown = {x["node"] for x in judged["results"] if (x["check"], x["status"]) == ("probe.soak", "unknown")}
    assert unknown == set(floor.cluster.by_name)
    assert not (floor.folder / "run" / "signoff.md").exists()


@pytest.mark.parametrize("error", [KeyboardInterrupt, pytest.param(Killed, marks=pytest.mark.full)])
def test_stopped_in_every_stage_it_repeats_no_trial_and_ends_as_if_it_never_was(floor, railcheck, error):
    floor.plant("gpu002", "rail-weak")
    floor.plant("gpu005", "rail-weak-under-load")
    assert floor.audit(out="unbroken").status == 1
    unbroken = Counter(floor.trials)
    floor.trials.clear()
    stops = [
        second(lambda event: isinstance(event, str)),
        second(is_kind("p2p")),
        second(is_kind("burn-in")),
        reading_after(floor, "burn-in"),
        second(is_kind("gpu-bandwidth")),
        is_kind("alltoall", size=3),
        second(is_kind("coupling")),
        reading_after(floor, "coupling"),
    ]
    for number, when in enumerate(stops):
        floor.stop_at(when, error)
        try:
            done = floor.audit(*(["--resume"] if number else []))
            assert done.status == 4 and f"--resume {floor.folder / 'run'}" in done.stderr
        except Killed:
            pass
        assert not floor.hooks
        if error is Killed or number == len(stops) - 1:
            assert_nothing_passes(floor, railcheck)
    assert floor.audit("--resume").status == 1
    assert Counter(floor.trials) == unbroken
    assert floor.roots("fail", "warn") == {("gpu002", "probe.bandwidth"), ("gpu005", "probe.coupling")}
    assert floor.roots("unknown") == floor.roots("unknown", run="unbroken")
    assert "resumed 8 times" in floor.text("signoff.md")


def test_after_a_real_kill_the_last_unfinished_test_is_found_and_its_soak_goes_on(floor):
    floor.once(is_kind("latency", cycle=1), lambda: os.kill(os.getpid(), signal.SIGKILL))
    if (child := os.fork()) == 0:
        try:
            floor.audit("--soak", "9m", "--probes", "burn-in,latency", out=None)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    floor.hooks.clear()
    floor.cluster.now += 86_400
    done = floor.audit("--resume", "--json", out=None)
    assert (done.status, floor.trials[0].kind, floor.trials[0].cycle) == (0, "latency", 1)
    (attempt,) = done.json["details"]["acceptance"]
    assert (attempt["passes"], attempt["soak_s"]) == (2, 540) and 540 <= attempt["probed_s"] < 1080


def test_a_restart_in_the_pause_is_no_failure_and_no_pass(floor):
    floor.stop_at(is_kind("latency"))
    floor.audit("--probes", "burn-in,latency")
    floor.cluster.by_name["gpu004"].booted = floor.cluster.now
    assert floor.audit("--resume").status == 3
    assert floor.roots("unknown", "fail") == {("gpu004", "probe.soak")}


@pytest.mark.full
def test_a_resumed_test_keeps_its_terms_and_its_folder_to_itself(floor):
    meanwhile = []
    floor.once(is_kind("host-copy"), lambda: meanwhile.extend([floor.audit("--resume"), floor.audit()]))
    floor.stop_at(is_kind("p2p"))
    floor.audit("--soak", "1s", "--probes", "host-copy,p2p")
    assert [(each.status, "still at work" in each.stderr) for each in meanwhile] == [(2, True)] * 2
    for options in (["--soak", "2h"], ["--pairs", "full"], ["--probes", "p2p"], ["-w", "gpu001"]):
        assert floor.audit("--resume", *options).status == 2
    assert "--resume it first" in floor.retest().stderr
    floor.write_inventory(thresholds={"gpu.thermal": {"min_margin_c": 1}})
    assert "changed after the test began" in floor.audit("--resume").stderr
    floor.trials.clear()
    assert (floor.audit("--resume").status, floor.trials) == (0, [])


def test_without_its_journal_a_test_neither_passes_nor_resumes(floor, railcheck):
    floor.audit("--probes", "burn-in")
    (journal,) = (floor.folder / "run").glob("snapshot/probe/acceptance.*")
    journal.unlink()
    assert railcheck("analyze", floor.folder / "run").status == 3
    assert "begin the test again" in floor.audit("--resume").stderr
