import msgspec
import pytest

from railcheck.fakes.sim.probes import formats
from tests.audit.acceptance.floor import is_kind, open_floor


@pytest.fixture
def floor(tmp_path, railcheck, monkeypatch):
    return open_floor(tmp_path, railcheck, monkeypatch, nodes=6)


def test_after_repairs_only_the_failed_and_unseen_are_tested_and_the_record_can_be_signed(floor, railcheck):
    floor.plant("gpu002", "rail-weak")
    floor.plant("gpu006", "node-down")
    assert floor.audit().status == 1
    first = floor.text("results.json")
    floor.repair("gpu002").gpus[0].serial = "1659999999999"
    floor.repair("gpu006")
    done = floor.retest("--json")
    assert (done.status, len(done.json["nodes"])) == (0, 6) and "READY TO SIGN\n" in done.stderr
    assert floor.loaded("host-copy", "burn-in") == {"gpu002", "gpu006"}
    assert not [each for each in done.json["results"] if "@" in each["node"] and each["status"] != "skip"]
    assert floor.text("results.json") == first
    signoff = floor.text("signoff.md", "retest")
    earlier = signoff.partition("## Before the retests")[2]
    assert "probe.bandwidth | gpu002 mlx5_" in earlier and "host.reachable | gpu006" in earlier
    assert "| gpu GPU0 | 1650000001000 | 1659999999999 |" in earlier
    assert "MISSED" not in signoff and "no value for" not in signoff
    assert railcheck("analyze", floor.folder / "retest").status == 0


@pytest.mark.full
def test_a_node_that_is_still_broken_fails_alone_and_passes_at_the_third_attempt(floor):
    floor.plant("gpu003", "rail-weak-under-load")
    floor.audit("--probes", "coupling")
    assert floor.retest().status == 1
    assert len(floor.loaded()) == 4
    assert floor.roots("fail", "warn", "unknown", run="retest") == {("gpu003", "probe.coupling")}
    floor.repair("gpu003")
    assert floor.retest(run="retest", out="third").status == 0
    assert len(floor.results("third")["details"]["acceptance"]) == 3


def test_old_results_neither_pass_nor_blame_a_node_that_could_not_be_retested(floor):
    floor.plant("gpu003", "rail-weak-under-load")
    floor.audit("--probes", "burn-in,latency,coupling")
    floor.repair("gpu003")
    floor.busy.add("gpu003")
    assert floor.retest().status == 3
    its = [x for x in floor.results("retest")["results"] if x["node"] == "gpu003" and "probe." in x["check"]]
    assert [each["status"] for each in its] == ["unknown"] * 4
    assert {node for node, _ in floor.roots("unknown", run="retest")} == {"gpu003"}


@pytest.mark.parametrize(
    "options", [["-w", "gpu001"], pytest.param(["-x", "gpu004"], marks=pytest.mark.full)]
)
def test_a_node_that_awaits_its_part_keeps_its_failure_and_is_not_loaded(floor, options):
    floor.plant("gpu001", "gpu-slow-peer-copy")
    floor.plant("gpu004", "rail-weak")
    floor.audit("--probes", "p2p,bandwidth")
    floor.repair("gpu001")
    assert floor.retest(*options).status == 1
    assert "gpu004" not in floor.loaded()
    assert floor.roots("fail", "warn", run="retest") == {("gpu004", "probe.bandwidth")}
    assert {node for node, _ in floor.roots("unknown", run="retest")} == {"gpu004"}


@pytest.mark.full
def test_an_interrupted_retest_resumes_and_soaks_as_long_as_the_first_attempt(floor):
    floor.plant("gpu001", "cable-dirty")
    floor.audit("--soak", "1s", "--probes", "bandwidth")
    floor.repair("gpu001")
    floor.stop_at(is_kind("bandwidth", cycle=1))
    assert floor.retest().status == 4
    assert floor.audit("--resume", out="retest").status == 0
    assert len(floor.trials) == len(set(floor.trials))
    assert floor.results("retest")["details"]["acceptance"][1]["soak_s"] == 1
    assert floor.retest(out="run").status == 2


@pytest.mark.full
def test_a_fault_between_switches_is_retested_under_the_load_of_all_nodes(floor):
    floor.plant("gpu001", "uplink-errors")
    assert floor.audit("--probes", "burn-in,allreduce").status == 1
    floor.repair("gpu001")
    floor.cluster._states.clear()
    assert floor.retest().status == 0
    assert {each.kind for each in floor.trials} == {"allreduce", "alltoall"} and len(floor.loaded()) == 6


@pytest.mark.full
def test_a_slow_path_stands_until_that_very_pair_has_done_well(floor):
    def slow_path(trial, records):
        if trial.kind != "bandwidth" or set(trial.nodes) != {"gpu001", "gpu002"}:
            return records
        slow = formats.write_bandwidth("mlx5_3", False, 100, False)
        return [msgspec.structs.replace(x, stdout=slow) if x.argument == "client 3" else x for x in records]

    floor.doctor = slow_path
    floor.audit("--probes", "bandwidth")
    assert floor.roots("fail") == {("(fleet)", "probe.bandwidth")}
    floor.retest()
    assert floor.roots("fail", "unknown", run="retest") == {("(fleet)", "probe.bandwidth")}
    floor.doctor, floor.busy = None, {"gpu002"}
    floor.retest(run="retest", out="third")
    assert floor.roots("fail", run="third") == {("(fleet)", "probe.bandwidth")}
    floor.busy = set()
    assert floor.retest(run="third", out="fourth").status == 0
