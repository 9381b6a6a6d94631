"""A few nodes' subnets are read while the nodes still are."""

import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from railcheck.audit.collect.fleet import Collector
from railcheck.audit.collect.frames import Frames
from railcheck.audit.collect.preview import Preview, Previewer
from railcheck.audit.collect.script import steps_of
from railcheck.audit.store.snapshots import SnapshotFolder
from railcheck.checks.model.command import Command
from railcheck.checks.model.snapshot import Scope
from railcheck.fakes.sim.cluster import Cluster
from railcheck.fakes.sim.simulator import snapshot_of
from railcheck.inventory.model import Inventory
from tests.lab.sshd import fake_fleet

NODE = Inventory().node("n1")
STEPS = steps_of([Command(name, ("true",)) for name in "abc"], NODE.profile, NODE.ssh)


def frame(number):
    return f"T frame ran {number}.0.0 1 2 0\né{number}\nT stderr\nT exit 0\nT end\n".encode()


@given(st.permutations(range(3)), st.integers(1, 200))
def test_a_preview_comes_once_with_its_last_frame_however_output_is_split(order, size):
    output, previews = b"".join(map(frame, order)), []
    previewer = Previewer(Preview(frozenset("ab"), previews.append), "n1", STEPS, "T")
    needed = max(output.index(frame(number)) + len(frame(number)) for number in (0, 1))
    for start in range(0, len(output), size):
        previewer.take(output[start : start + size])
        assert len(previews) == (start + size >= needed)
    assert previews[0].records == Frames(output.decode(), "T").records(STEPS[:2])
    assert [each.stdout for each in previews[0].records] == ["é0\n", "é1\n"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with fake_fleet(snapshot_of(Cluster(2)), tmp_path_factory.mktemp("fleet")) as served:
        yield served


def test_the_subnet_is_read_once_and_does_not_wait_for_the_nodes(railcheck, fleet, tmp_path, monkeypatch):
    real, sweeping, sweeps = Collector.one, threading.Event(), []

    def one(collector, node, commands, preview=None):
        if commands[0].scope is Scope.SUBNET:
            sweeps.append(node.name)
            sweeping.set()
        capture = real(collector, node, commands, preview)
        assert sweeping.wait(60)
        return capture

    monkeypatch.setattr(Collector, "one", one)
    assert railcheck("triage", "gpu[001-002]", "-F", fleet.ssh_config, "--out", tmp_path / "run").status == 0
    assert sweeps == ["gpu001"]
    assert len(SnapshotFolder.open(tmp_path / "run").names(Scope.SUBNET)) == 1


def test_a_node_that_never_answers_does_not_keep_the_subnet_from_being_read(railcheck, fleet):
    results = railcheck("triage", "gpu001", "nowhere", "-F", fleet.ssh_config, "--json").json["results"]
    statuses = {(each["check"], each["node"]): each["status"] for each in results}
    assert statuses["host.reachable", "nowhere"] == "fail"
    assert {status for (check, _), status in statuses.items() if check == "fabric.sm"} == {"pass"}
