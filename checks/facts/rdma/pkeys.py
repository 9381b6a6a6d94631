"""The InfiniBand partitions that each port belongs to."""

from msgspec import Struct

from railcheck.checks.facts.rdma.adapters import by_device, number_in
from railcheck.checks.facts.rdma.shell import for_linked_ports
from railcheck.checks.facts.sysfs import read_files
from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import reads

FULL_MEMBER = 0x8000
DEFAULT_PARTITION = 0x7FFF

# Nearly all of a port's 128 entries are empty.
PKEYS = Command(
    "rdma-pkeys", read_files(before=for_linked_ports('grep -Hsv "0x[08]000" "$p"/pkeys/*', "InfiniBand"))
)


class Partitions(Struct, frozen=True):
    keys: dict[str, frozenset[int]]
    """Each port's keys, with their membership bit."""
    lines: dict[str, list[str]]


@reads(PKEYS)
def partitions(text: str) -> Partitions:
    found = Partitions({}, {})
    for adapter, files in by_device(text).items():
        for path, value in files.items():
            if path.startswith("ports/") and (key := number_in(value, 16)):
                port = f"{adapter}/{path.split('/')[1]}"
                found.keys[port] = found.keys.get(port, frozenset()) | {key}
                found.lines.setdefault(port, []).append(f"{adapter}/{path}:{value}")
    return found
