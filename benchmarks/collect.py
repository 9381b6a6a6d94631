"""Collection through a real sshd, beside pdsh, clush, Ansible and bare ssh.

    python -m benchmarks.collect fleet --nodes 256
    python -m benchmarks.collect ansible --nodes 4
    python -m benchmarks.collect triage

The nodes are simulated HGX H100s behind one sshd on this machine, so their work competes with the
controller's for its cores. pdsh, clush and ssh run our own collector script and throw its output away;
railcheck also starts Python, splits the output into records and writes the snapshot. All use one key exchange
and one cipher. CPU time is that of the controller and its children.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from railcheck.audit.collect.fleet import Collector
from railcheck.audit.collect.script import collector_script, steps_of
from railcheck.audit.store.snapshots import SnapshotFolder
from railcheck.audit.transport.choose import open_transport
from railcheck.audit.transport.overrides import Connection
from railcheck.checks.engine.catalogue import builtin
from railcheck.checks.model.command import EACH, Command
from railcheck.checks.model.snapshot import Capture, Manifest, Outcome, Scope
from railcheck.inventory.model import Inventory

SAME_ALGORITHMS = "KexAlgorithms curve25519-sha256@libssh.org\nCiphers aes128-gcm@openssh.com\n"
PATIENCE_S = 900
TRIAGE_REPEATS = 5

# A fake node runs only railcheck's own exec. This lets the peers in.
PEER_LOGIN = """case $SSH_ORIGINAL_COMMAND in
  'exec sh -s') ;;
  node | subnet) PATH=$FAKE_ROOT/bin:$PATH exec /bin/sh "$FAKE_ROOT/$SSH_ORIGINAL_COMMAND.sh" ;;
  *) exec /bin/sh -c "$SSH_ORIGINAL_COMMAND" ;;
esac
"""


def script_of(commands: list[Command]) -> str:
    node = Inventory().node("any")
    steps = steps_of(commands, node.profile, Connection(command_timeout_s=PATIENCE_S).over(node.ssh))
    return collector_script(steps, "auto", "0" * 24)


@contextmanager
def served(nodes: int) -> Iterator[tuple]:
    from railcheck.audit.transport.fake_fleet import serve
    from railcheck.fakes.sim.cluster import Cluster
    from railcheck.fakes.sim.simulator import snapshot_of

    snapshot = snapshot_of(Cluster(nodes))
    of_nodes, of_subnets = map(builtin().commands, (Scope.NODE, Scope.SUBNET))
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(snapshot, of_nodes + of_subnets, Path(folder)) as fleet,
    ):
        (fleet.folder / "node.sh").write_text(script_of(of_nodes))
        (fleet.folder / "subnet.sh").write_text(
            script_of([x.bound(device="mlx5_0", port="1") for x in of_subnets])
        )
        fleet.ssh_config.write_text(SAME_ALGORITHMS + fleet.ssh_config.read_text())
        for name in fleet.nodes:
            (fleet.node_folder(name) / "login").write_text(PEER_LOGIN)
        records = snapshot.read(Scope.NODE, fleet.nodes[0]).records
        size_kib = sum(len(each.stdout) for each in records) / 1024
        print(f"{nodes} nodes, each with {len(records)} executions and {size_kib:.0f} KiB of output")
        yield fleet, records


def measure(label: str, argv: list, **environment: str) -> tuple[float, float]:
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    subprocess.run(list(map(str, argv)), env=os.environ | environment, check=True, **quiet)
    wall_s, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{label:10} {wall_s:7.2f} s wall {cpu_s:7.2f} s CPU   load {os.getloadavg()[0]:.1f}", flush=True)
    return wall_s, cpu_s


def ours(fleet, concurrency: int) -> tuple[float, float]:
    argv = [sys.executable, "-m", __spec__.name, "child", "--concurrency", concurrency]
    return measure("railcheck", [*argv, "--folder", fleet.folder, "--hosts", ",".join(fleet.nodes)])


def child(options: argparse.Namespace) -> None:
    """The first round of an audit, with nothing judged."""
    inventory, names = Inventory(), options.hosts.split(",")
    connection = Connection(
        config_file=f"{options.folder}/ssh_config",
        concurrency=options.concurrency,
        **dict.fromkeys(("connect_timeout_s", "command_timeout_s", "node_timeout_s"), PATIENCE_S),
    )
    manifest = Manifest(railcheck="", source="live", created=None, inventory={}, nodes=names)
    snapshot = SnapshotFolder.create(Path(options.folder, "run"), manifest)

    def store(capture: Capture) -> None:
        assert not capture.failure, capture.failure
        assert {each.outcome for each in capture.records} <= {Outcome.FINISHED, Outcome.NO_TOOL}
        snapshot.add(capture)

    with open_transport(inventory, connection) as transport:
        collector = Collector(transport, inventory, connection)
        collector.nodes(map(inventory.node, names), builtin().commands(Scope.NODE), store)


def against_parallel_shells(options: argparse.Namespace) -> None:
    with served(options.nodes) as (fleet, _):
        targets, config = ["-f", options.concurrency, "-w", ",".join(fleet.nodes)], f"-F {fleet.ssh_config}"
        wall_s, cpu_s = ours(fleet, options.concurrency)
        peers = [
            measure("pdsh", ["pdsh", "-S", "-R", "ssh", *targets, "node"], PDSH_SSH_ARGS_APPEND=config),
            measure("clush", ["clush", "-S", "-n", "-t", PATIENCE_S, "-o", config, *targets, "node"]),
        ]
    peer_wall_s, peer_cpu_s = min(peers)
    print(f"wall {wall_s / peer_wall_s:.2f} (target 1), CPU {cpu_s / peer_cpu_s:.2f} (0.5) of the faster")


def against_ansible(options: argparse.Namespace) -> None:
    """Ansible at its best: pipelining, shared connections, and no facts, sudo or pause between samples."""
    commands = {each.name: each for each in builtin().commands(Scope.NODE)}
    with served(options.nodes) as (fleet, records):
        tasks = []
        for record in (each for each in records if each.outcome is Outcome.FINISHED):
            if commands[record.command].each and not record.argument:
                continue
            program, *arguments = (
                x.replace(EACH, record.argument or EACH) for x in commands[record.command].argv
            )
            argv = [str(fleet.folder / "bin" / program), *arguments]
            step = {"RAILCHECK_STEP": f"{record.command}.{record.sample}"}
            wanted = {"argv": [f"{{% raw %}}{word}{{% endraw %}}" if "{" in word else word for word in argv]}
            tasks.append({"command": wanted, "environment": step, "failed_when": False})
        playbook = fleet.folder / "playbook.json"
        playbook.write_text(json.dumps([{"hosts": "all", "gather_facts": False, "tasks": tasks}]))
        wall_s, _ = ours(fleet, options.concurrency)
        ansible_s, _ = measure(
            f"ansible, {len(tasks)} tasks",
            ["ansible-playbook", "-f", options.concurrency, "-i", ",".join([*fleet.nodes, ""]), playbook],
            ANSIBLE_PIPELINING="1",
            ANSIBLE_PYTHON_INTERPRETER="/usr/bin/python3",
            ANSIBLE_HOME=str(fleet.folder / "ansible"),
            ANSIBLE_SSH_CONTROL_PATH_DIR=str(fleet.folder),
            ANSIBLE_SSH_ARGS=f"-F {fleet.ssh_config} -o ControlMaster=auto -o ControlPersist=5s",
        )
    print(f"{ansible_s / wall_s:.1f} times faster than Ansible (target 10)")


def against_bare_ssh(options: argparse.Namespace) -> None:
    """Triage reads the node and then its subnet, so ssh runs both scripts."""
    with served(1) as (fleet, _):
        (node,), extras_s = fleet.nodes, []
        triage = [sys.executable, "-m", "railcheck", "triage", node, "-F", fleet.ssh_config]
        ssh = ["ssh", "-F", fleet.ssh_config, node]
        for _ in range(TRIAGE_REPEATS):
            triage_s, _ = measure("triage", triage, XDG_STATE_HOME=str(fleet.folder / "state"))
            ssh_s = sum(measure(f"ssh {script}", [*ssh, script])[0] for script in ("node", "subnet"))
            extras_s.append(triage_s - ssh_s)
    print(f"triage takes {statistics.median(extras_s):.2f} s more than ssh, as the median (target 1)")


def main() -> None:
    jobs = {
        "fleet": against_parallel_shells,
        "ansible": against_ansible,
        "triage": against_bare_ssh,
        "child": child,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--nodes", type=int, default=256)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    parser.add_argument("--hosts", help=argparse.SUPPRESS)
    options = parser.parse_args()
    jobs[options.job](options)


if __name__ == "__main__":
    main()
