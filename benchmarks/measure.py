"""Time and peak memory of a command with all its child processes."""

import os
import resource
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Run:
    stdout: str
    wall_s: float
    cpu_s: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.wall_s:6.2f} s wall, {self.cpu_s:6.2f} s CPU, {self.peak_mib:6.0f} MiB"


def _tree_kib(pid: int) -> int:
    """Proportional set size, so that pages which forked workers share count once."""
    with suppress(OSError, IndexError):
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        lists = (task.read_text() for task in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(_tree_kib(int(child)) for text in lists for child in text.split())
    return 0


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(*command: object, ok_exits: tuple[int, ...] = (0,), **environment: str) -> Run:
    done, samples_kib = threading.Event(), [0]

    def watch(pid: int) -> None:
        while not done.wait(0.1):
            samples_kib.append(_tree_kib(pid))

    with tempfile.TemporaryFile("w+") as errors:
        cpu_s, began = _children_cpu_s(), time.perf_counter()
        with subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | environment,
        ) as process:
            threading.Thread(target=watch, args=[process.pid], daemon=True).start()
            stdout = process.communicate()[0]
        done.set()
        if process.returncode not in ok_exits:
            errors.seek(0)
            raise SystemExit(f"{command[0]} failed:\n{errors.read()[-2000:]}")
    return Run(stdout, time.perf_counter() - began, _children_cpu_s() - cpu_s, max(samples_kib) / 1024)
