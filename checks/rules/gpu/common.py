"""What the GPU checks share."""

from collections.abc import Iterable, Iterator

from railcheck.checks.facts.gpu.device import Gpu
from railcheck.checks.model.check import UNKNOWN, Finding

RESET = "Drain the node and reset the GPU with `nvidia-smi -r -i ADDRESS`, or reboot."
RETURN = "Drain the node, save `nvidia-bug-report.sh` and ask the vendor to replace the GPU."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listed(names: Iterable[str], at_most: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - at_most} more" if len(names) > at_most else ""
    return ", ".join(names[:at_most]) + more


def unread(gpu: Gpu, what: str, component: str | None = None) -> Iterator[Finding]:
    """`unknown` for a GPU whose description lacks what a check reads."""
    why = f": {' '.join(gpu.errors[0].split())}" if gpu.errors else ""
    message = f"nvidia-smi does not show the {what} of {gpu.label}{why}"
    yield Finding(message, component or gpu.label, status=UNKNOWN, related=gpu.names)
