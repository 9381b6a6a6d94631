"""A real OpenSM and the real infiniband-diags on a fabric that ibsim simulates.

    with IbSim(tmp_path, rail_fabric(["gpu1", "gpu2"], rails=2), opensm=["-P", "partitions.conf"]) as lab:
        lab.run("gpu1 mlx5_0", "smpquery", "-D", "pkeys", "0").stdout

ibsim gives a process one adapter, always named ibsim0. The programs in `lab.shims` turn that into hosts:
with them on PATH and `LAB_NODE` set, `ibstat` lists that host's adapters and `-C mlx5_1` picks one.
"""

import os
import secrets
import shlex
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

from tests.lab import require_tool

MANAGER, STANDBY = "sm1 mlx5_0", "sm2 mlx5_0"
TOOLS = ("ibnetdiscover", "iblinkinfo", "ibqueryerrors", "sminfo", "saquery", "smpquery", "perfquery")
SWITCH_PORTS, FIRST_UPLINK = 36, 19
PATIENCE_S = 60
NEEDED_OPTIONS = {"ibqueryerrors": ["--skip-sl"]}
"""ibsim cuts an answer to one packet. ibqueryerrors reads path records past its end, and may crash."""


@dataclass
class Link:
    """An adapter is named `HOST DEVICE`; any other name is a switch."""

    one: str
    port: int
    two: str
    its_port: int = 1
    mode: str = "4xHDR"


def rail_fabric(hosts, rails, spines=2, bundle=2):
    """Host N's mlx5_R is on port N of leafR, counting hosts from 1. The managers hang off the spines."""
    links = [Link("spine0", SWITCH_PORTS, MANAGER), Link(f"spine{spines - 1}", SWITCH_PORTS - 1, STANDBY)]
    for rail in range(rails):
        links += [Link(f"leaf{rail}", n, f"{host} mlx5_{rail}") for n, host in enumerate(hosts, 1)]
        links += [
            Link(f"leaf{rail}", FIRST_UPLINK + n, f"spine{n // bundle}", 1 + rail * bundle + n % bundle)
            for n in range(spines * bundle)
        ]
    return links


class IbSim:
    def __init__(self, folder, links, opensm=(), managers=(MANAGER,), guid_base=0x0002C90300000000):
        """`opensm` is added to the command line of each manager, which runs in `folder`."""
        self.folder, self.links, self.shims = folder, links, folder / "shims"
        self._opensm, self._wanted_managers = list(opensm), managers
        names = dict.fromkeys(name for link in links for name in (link.one, link.two))
        self.guids = {name: guid_base + (number << 8) for number, name in enumerate(names, 1)}
        """Of each switch and adapter. An adapter's port has the next GUID up."""
        self._environment = os.environ | {"IBSIM_SOCKNAME": f"railcheck-{secrets.token_hex(6)}"}
        self._managers = {}
        self._lock = threading.Lock()
        self._preload = require_tool("ibsim-run")
        self._tools = {name: require_tool(name) for name in ("ibsim", "opensm", "ibstat", *TOOLS)}

    def __enter__(self):
        self.shims.mkdir(parents=True)
        (self.folder / "net").write_text(self._net_file())
        self._write_shims()
        self._log = self.folder / "ibsim.log"
        with self._log.open("w") as log:
            self._simulator = subprocess.Popen(
                [self._tools["ibsim"], "-s", "net"],
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
            )
        try:
            self.console()
            for rank, adapter in enumerate(self._wanted_managers):
                self.start_manager(adapter, priority=15 - rank)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for process in (*self._managers.values(), self._simulator):
            process.kill()
            process.wait()
        self._simulator.stdin.close()

    def run(self, adapter, tool, *arguments):
        """A real tool's run on an adapter."""
        program = self._tools.get(tool) or require_tool(tool)
        return subprocess.run(
            [self._preload, program, *NEEDED_OPTIONS.get(tool, ()), *arguments],
            cwd=self.folder,
            env=self._environment | {"SIM_HOST": adapter},
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    def console(self, *commands):
        """Give ibsim commands, and return once it has carried them out."""
        with self._lock:
            answers = self._log.read_text().count("verbose level")
            self._simulator.stdin.write("".join(f"{each}\n" for each in (*commands, "Verbose")))
            self._simulator.stdin.flush()
            _wait_for(lambda: self._log.read_text().count("verbose level") > answers, "ibsim's console")

    def start_manager(self, adapter=MANAGER, priority=15):
        cache = self.folder / adapter.replace(" ", "-")
        cache.mkdir(exist_ok=True)
        options = ["-F", os.devnull, "-f", str(cache / "opensm.log"), "-p", str(priority), "-s", "1"]
        self._managers[adapter] = subprocess.Popen(
            [self._preload, self._tools["opensm"], *options, *self._opensm],
            cwd=self.folder,
            env=self._environment | {"SIM_HOST": adapter, "OSM_CACHE_DIR": cache, "OSM_TMP_DIR": cache},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.settle()

    def stop_manager(self, adapter=MANAGER):
        process = self._managers.pop(adapter)
        process.terminate()
        try:
            process.wait(PATIENCE_S)
        finally:
            process.kill()

    def reload_manager(self, adapter=MANAGER):
        """Have it read its files again and sweep. The sweep goes on after this returns."""
        self._managers[adapter].send_signal(signal.SIGHUP)

    def settle(self):
        """Wait until every link is active and the master knows every manager."""
        seat = next(iter(self._managers))

        def is_settled():
            links = self.run(seat, "iblinkinfo").stdout
            if not 0 < links.count("Active/") == links.count("LinkUp)"):
                return False
            states = [
                line[-1] for line in self.run(seat, "saquery", "SMIR").stdout.split() if "SMState" in line
            ]
            return sorted(states) == ["2"] * (len(self._managers) - 1) + ["3"]

        _wait_for(is_settled, "OpenSM")

    def pull(self, name, port=1):
        self.console(f'Unlink "{name}"[{port}]')

    def swap(self, one, two):
        """Swap the cables of two adapters."""
        first, second = (next(link for link in self.links if link.two == name) for name in (one, two))
        first.two, second.two = two, one
        relinks = (f'Link "{link.two}"[1] "{link.one}"[{link.port}]' for link in (first, second))
        self.console(f'Unlink "{one}"[1]', f'Unlink "{two}"[1]', *relinks)

    def count(self, name, port, counter, value):
        self.console(f'PerformanceSet "{name}"[{port}] PortCounters.{counter}={value}')

    @contextmanager
    def growing(self, name, port, counter):
        """Raise a counter by some 100 a second."""
        done = threading.Event()

        def grow():
            value = 0
            while not done.wait(0.2):
                value += 20
                self.count(name, port, counter, value)

        thread = threading.Thread(target=grow)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _net_file(self):
        blocks = {
            name: f'caguid={guid:#x}\nCa\t1 "{name}"\n'
            if " " in name
            else f'switchguid={guid:#x}\nSwitch\t{SWITCH_PORTS} "{name}"\n'
            for name, guid in self.guids.items()
        }
        for link in self.links:
            blocks[link.one] += f'[{link.port}]\t"{link.two}"[{link.its_port}]\t\t# lid 0 {link.mode}\n'
            blocks[link.two] += f'[{link.its_port}]\t"{link.one}"[{link.port}]\t\t# lid 0 {link.mode}\n'
        return "\n".join(blocks.values())

    def _write_shims(self):
        """Each runs the real tool, and changes only the adapter's name."""
        head = (
            f"#!/bin/sh\ncd {shlex.quote(str(self.folder))} || exit\n"
            f"export IBSIM_SOCKNAME={self._environment['IBSIM_SOCKNAME']}\n"
        )
        scripts = {
            tool: 'device=mlx5_0\n[ "$1" = -C ] && { device=$2; shift 2; }\n'
            f'SIM_HOST="$LAB_NODE $device" exec {self._preload} {self._tools[tool]} -C ibsim0 "$@"\n'
            for tool in TOOLS
        }
        scripts["ibstat"] = (
            r"""for device in $(sed -n "s/^Ca.*\"$LAB_NODE \(.*\)\"/\1/p" net); do"""
            f'\n  SIM_HOST="$LAB_NODE $device" {self._preload} {self._tools["ibstat"]}'
            ' | sed "s/ibsim0/$device/"\ndone\n'
        )
        for tool, script in scripts.items():
            (self.shims / tool).write_text(head + script)
            (self.shims / tool).chmod(0o755)


def _wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} did not settle within {PATIENCE_S} s")
        time.sleep(0.1)
