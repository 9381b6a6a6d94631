"""Reading in bursts delays no ending and loses no output."""

import gc
import time

import pytest

from railcheck.audit.transport.exchange import Exchange
from railcheck.audit.transport.ssh import bursts
from railcheck.inventory.model import Inventory
from tests.lab.sshd import eventually, lab_sshd

FOR_EVER_S = 600


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with lab_sshd(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def only_a_whole_burst_wakes(monkeypatch):
    monkeypatch.setattr(bursts, "SHORTEST_WAIT_S", FOR_EVER_S)
    monkeypatch.setattr(bursts, "LONGEST_WAIT_S", FOR_EVER_S)


@pytest.mark.parametrize("size", [0, 1, bursts.BURST_BYTES - 100, bursts.BURST_BYTES, 3 * bursts.READ_BYTES])
def test_the_end_wakes_the_reader(lab, only_a_whole_burst_wakes, size):
    began = time.monotonic()
    done = lab.run(f"sleep 0.1; head -c {size} /dev/zero; sleep 0.1; printf end >&2", timeout_s=40)
    assert (done.stdout, done.stderr, done.exit) == ("\0" * size, "end", 0)
    assert time.monotonic() - began < 40


def test_output_that_waited_for_a_burst_survives_the_deadline(lab, only_a_whole_burst_wakes):
    done = lab.run("for n in 1 2 3; do sleep 0.1; echo $n; done; sleep 300", timeout_s=10)
    assert (done.stdout, done.failure.kind) == ("1\n2\n3\n", "timeout")


def test_padding_does_not_count_as_output(lab):
    with lab.transport() as transport:
        done = transport.run(Inventory().node("n1"), "echo small", 60, max_output_bytes=1024)
    assert (done.stdout, done.exit) == ("small\n", 0)


def test_keepalives_are_answered_in_time(tmp_path, monkeypatch):
    monkeypatch.setattr(bursts, "LONGEST_WAIT_S", FOR_EVER_S)
    with lab_sshd(tmp_path, ["ClientAliveInterval 2", "ClientAliveCountMax 3"]) as lab:
        done = lab.run("for n in $(seq 20); do sleep 0.5; printf .; done")
    assert (done.stdout, done.exit) == ("." * 20, 0)


def test_a_finished_connection_does_not_hold_its_output(lab):
    def exchanges():
        return sum(type(each) is Exchange for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = exchanges()
        assert lab.run("echo read").stdout == "read\n"
        assert eventually(lambda: exchanges() <= before)
    finally:
        gc.enable()


def test_a_server_that_changes_keys_is_waited_for_once(tmp_path, monkeypatch):
    monkeypatch.setattr(bursts, "SHORTEST_WAIT_S", 3)
    with lab_sshd(tmp_path, ["RekeyLimit 32K"]) as lab:
        done = lab.run("for n in $(seq 40); do head -c 16000 /dev/zero; sleep 0.01; done", timeout_s=45)
    assert (len(done.stdout), done.exit) == (40 * 16000, 0)
