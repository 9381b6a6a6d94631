from railcheck.audit.store.runs import load_results, runs_folder
from railcheck.checks.model.charts import Trend
from railcheck.checks.model.snapshot import Failure
from railcheck.fakes.sim.areas.rdma.counters import PortErrors
from railcheck.fakes.sim.cluster import Cluster

HOUR_S = 3600


def reboot(machine):
    machine.booted = machine.cluster.now + 12 * HOUR_S


def events(cluster):
    """What happens in the day before each night."""
    _, cabled, rebooted, swapped, *rack = cluster.machines
    cabled.faults.append("a cable that wears out")

    def errors_per_hour(rate):
        return lambda: cabled.state(PortErrors).grow("mlx5_3", "symbol_error", rate)

    def swap_nic():
        swapped.nics[5].guid += 0x10000000
        reboot(swapped)

    def rack_fails(failure):
        return lambda: [setattr(machine, "failure", failure) for machine in (cabled, *rack)]

    return {
        3: errors_per_hour(2),
        5: errors_per_hour(6),
        7: errors_per_hour(30),
        9: lambda: reboot(rebooted),
        11: errors_per_hour(80),
        13: swap_nic,
        16: rack_fails(Failure("no-route", "No route to host")),
        18: rack_fails(None),
        20: errors_per_hour(300),
        29: errors_per_hour(0),
    }


def test_each_event_is_announced_once_on_its_night(nights_of, railcheck, webhook, tmp_path):
    cluster = Cluster(6)
    nights = nights_of(tmp_path, cluster, name="east", webhook=webhook.url, keep_runs_days=10)
    script, told, reminders = events(cluster), {}, []
    for night in range(1, 31):
        script.get(night, lambda: None)()
        outcome = nights.audit("--quiet", "--json")
        assert outcome.stderr == ""
        assert outcome.status == (1 if night in (16, 17, *range(20, 29)) else 0), night
        if outcome.stdout:
            told[night] = [
                (x["kind"], x["node"], x["check"] or x["component"]) for x in outcome.json["changes"]
            ]
            reminders += [night] * bool(outcome.json["open"])
        assert len(webhook.texts) == len(told)
    out = ("gpu002", "gpu005", "gpu006")
    assert told == {
        7: [("new", "gpu002", "rdma.counters")],
        9: [("rebooted", "gpu003", None)],
        13: [("replaced", "gpu004", "mlx5_5"), ("rebooted", "gpu004", None)],
        16: [("new", node, "host.reachable") for node in out],
        18: [("fixed", node, "host.reachable") for node in out],
        20: [("new", "gpu002", "fabric.errors")],
        27: [],
        29: [("fixed", "gpu002", "fabric.errors")],
    }
    assert reminders == [27]
    assert "FAIL host.reachable gpu[002,005-006]: there is no route to it" in webhook.texts[3]
    assert all("SIMULATED" in text for text in webhook.texts)

    folders = sorted(runs_folder().iterdir(), key=lambda each: load_results(each).created)
    assert len(folders) == 12
    drawn = {each.title: each for each in load_results(folders[-1]).section("trends", list[Trend])}
    errors = [value for _, value in drawn["RDMA link errors"].points]
    assert (errors[0], errors[1], errors[7], errors[21], errors[29]) == (None, 0, 30 * 24, 300 * 24, 0)

    review = railcheck("history", "--json").json
    assert (len(review["runs"]), review["open"]) == (30, [])
    assert len(review["changes"]) == sum(map(len, told.values()))
    across = railcheck("diff", "1", "21", "--json").json["changes"]
    assert {"new", "replaced", "rebooted"} == {each["kind"] for each in across}
    assert "REPLACED    gpu004 mlx5_5: nic 0xa088c20300000314 is now" in railcheck("history", "gpu004").stdout
