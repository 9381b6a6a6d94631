"""The real ibstat and perfquery, on a simulated fabric."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from railcheck.checks.facts.rdma.adapters import ADAPTERS
from railcheck.checks.facts.rdma.listings import sysfs
from tests.judging import judge_saved, said
from tests.lab import SEARCH_PATH, missing, require_tool

NET = 'Switch 8 "S1"\n[1] "H1"[1]\n\nHca 1 "H1"\n[1] "S1"[1]\n'


@pytest.fixture
def run(tmp_path):
    """Runs a command on the fabric's one host."""
    shim = next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"), None) or missing(
        "umad2sim is not installed"
    )
    (tmp_path / "net").write_text(NET)
    name = f"railcheck-rdma-{os.getpid()}"
    env = {
        "PATH": SEARCH_PATH,
        "IBSIM_SOCKNAME": name,
        "SIM_HOST": "H1",
        "OSM_CACHE_DIR": ".",
        "OSM_TMP_DIR": ".",
    }

    def run(*argv):
        on_fabric = env | {"LD_PRELOAD": str(shim)}
        return subprocess.run(
            argv, env=on_fabric, cwd=tmp_path, capture_output=True, text=True, timeout=60
        ).stdout

    argv = [require_tool("ibsim"), "-s", "-n", "net"]
    with subprocess.Popen(argv, env=env, cwd=tmp_path, stdout=subprocess.DEVNULL) as ibsim:
        deadline = time.monotonic() + 30
        while name not in Path("/proc/net/unix").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        try:
            yield run
        finally:
            ibsim.kill()


def test_a_port_waits_for_its_subnet_manager(run):
    if any(Path("/sys/class/infiniband").glob("*")):
        pytest.skip("this machine has RDMA devices of its own")
    assert [port.state for port in sysfs(run(*ADAPTERS.argv)).ports] == ["Initializing"]
    assert "subnet manager" in said(judge_saved(run(require_tool("ibstat"))), "rdma.port", "fail")[0].message
    run(require_tool("opensm"), "--once", "--log_file", "opensm.log")
    assert [port.state for port in sysfs(run(*ADAPTERS.argv)).ports] == ["Active"]
    (counters,) = said(judge_saved(run(require_tool("perfquery"))), "rdma.counters")
    assert (counters.status, counters.observed["ports"]) == ("pass", 1)
