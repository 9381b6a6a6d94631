"""One measurement, in the shape that every probe shares, and why there may be none."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from railcheck.checks.facts.probes.plan import Trial
from railcheck.checks.facts.probes.staged import Curve
from railcheck.checks.model.result import Evidence
from railcheck.checks.model.snapshot import Outcome, Record

MAX_QUOTE_CHARS = 200
_SET_PATH = "or say where it is under probes.tools or probes.path"
_NCCL_TESTS = "Build github.com/NVIDIA/nccl-tests with `make MPI=1`"
HOW_TO_INSTALL = {
    "perftest": "perftest is not installed. Install the perftest package",
    "nvbandwidth": "nvbandwidth is not installed. Build github.com/NVIDIA/nvbandwidth",
    "p2p-test": "neither nvbandwidth nor p2pBandwidthLatencyTest is installed. "
    "Build github.com/NVIDIA/nvbandwidth",
    "nccl-tests": f"nccl-tests or its launcher is not installed. {_NCCL_TESTS}",
    "dcgmi-diag": "dcgmi is not installed. Install the datacenter-gpu-manager package",
    "matmul": "neither dcgmi nor PyTorch is installed. Install datacenter-gpu-manager or `pip install torch`",
    "staged": f"it needs Python 3 with nccl-tests or PyTorch. {_NCCL_TESTS}, or `pip install torch`",
}
LOGIN_LIMIT = ("login",)
"""The component of host.memlock that probes inherit their limit from."""

_UNFIT = re.compile(
    "driver version is insufficient|no kernel image is available|unsupported toolchain|invalid device ordinal"
    "|invalid device function|forward compatibility was attempted|out of memory|CUDA driver is a stub library"
    "|CUDA_ERROR_(?:NO_BINARY_FOR_GPU|UNSUPPORTED_PTX_VERSION|OUT_OF_MEMORY|STUB_LIBRARY|COMPAT_NOT_SUPPORTED)"
)


class End(NamedTuple):
    node: str
    component: str | None = None
    related: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.node} {self.component}" if self.component else self.node


@dataclass(slots=True)
class Reading:
    """It has a `value`, a `failure` or a cause in `unseen`."""

    probe: str
    metric: str
    ends: tuple[End, ...]
    trial: Trial | None = None
    """None for saved output."""
    peers: str = ""
    """What it has in common with the readings of this metric that it can be compared with."""
    value: float | None = None
    failure: str = ""
    unseen: str = ""
    at_fault: End | None = None
    """The end that the failure or the cause is known to belong to."""
    due: float | None = None
    """What the links could carry."""
    evidence: tuple[Evidence, ...] = ()
    size_bytes: int = 0
    ranks_per_node: int = 0
    tail_us: float | None = None
    hops: int | None = None
    roce: bool = False
    note: str = ""
    related: tuple[str, ...] = ()
    """Settings that would explain it, as the passive checks name them."""
    curve: Curve | None = None

    @property
    def cycle(self) -> int:
        return self.trial.cycle if self.trial else 0


def quoted(record: Record, source: str, lines: Iterable[str]) -> tuple[Evidence, ...]:
    """These lines of a record, each with its place."""
    found = []
    for line in filter(None, map(str.strip, lines)):
        position = record.stdout.find(line)
        number = record.stdout.count("\n", 0, position) + 1 if position >= 0 else None
        found.append(Evidence(line[:400], record.origin or source, number))
    return tuple(found)


def why_unfinished(record: Record, tool: str) -> str:
    """Why a record holds no result, for one that does not."""
    lines = (line.strip(" -*\t") for line in reversed(record.stdout.split("\n")))
    last = next((line for line in lines if line and "NCCL INFO" not in line and line[0] not in "#{"), "")
    said = f": {last[:MAX_QUOTE_CHARS]}" if last else ""
    if record.outcome is Outcome.NO_TOOL:
        return f"{HOW_TO_INSTALL[record.command]}, {_SET_PATH}" + (f" ({said[2:]})" if last else "")
    if record.outcome is Outcome.TIMEOUT:
        return f"{tool} timed out"
    if record.outcome is Outcome.NOT_RUN:
        return f"{tool} was not run: {record.stderr}"
    if record.outcome is Outcome.FINISHED and record.exit:
        return f"{tool} exited with {record.exit}{said}"
    return f"the output of {tool} ends before its result" + (f": {record.stderr}" if record.stderr else "")


def why_unfit(errors: Iterable[str], tool: str) -> str:
    """Why a tool could not run, if its errors speak of its build or its room and not of the hardware."""
    line = next(filter(_UNFIT.search, errors), "")
    return line and (
        f"{tool} does not suit this driver or these GPUs, or others are using them: {line[:MAX_QUOTE_CHARS]}"
    )


def ran_well(record: Record) -> bool:
    return record.outcome is Outcome.FINISHED and not record.exit
