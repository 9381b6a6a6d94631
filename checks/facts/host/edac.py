"""The memory controllers' ECC error counters."""

from functools import lru_cache

from msgspec import Struct

from railcheck.checks.facts.sysfs import parse_files, read_files
from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import reads

CONTROLLERS = "/sys/devices/system/edac/mc"

EDAC = Command(
    "edac",
    read_files(
        f"{CONTROLLERS}/mc*/[cu]e_count",
        before=f"""
grep -lsvx 0 {CONTROLLERS}/mc*/*/dimm_[cu]e_count | while read -r file; do
  grep -Hs . "$file" "${{file%/*}}/dimm_label"
done
""",
    ),
    sampled=True,
)


class EccCount(Struct, frozen=True):
    errors: int
    line: str
    dimms: tuple[str, ...]
    """The labels of the modules that have such errors."""


class Edac(Struct, frozen=True):
    corrected: dict[str, EccCount]
    """By controller, since boot. Empty where the kernel has no EDAC driver for the machine."""
    uncorrected: dict[str, EccCount]


@reads(EDAC)
@lru_cache(maxsize=32)
def edac(text: str) -> Edac:
    files = parse_files(text)
    return Edac(_counts(files, "ce_count"), _counts(files, "ue_count"))


def _counts(files: dict[str, str], counter: str) -> dict[str, EccCount]:
    found = {}
    for path, value in files.items():
        folder, _, name = path.rpartition("/")
        if name == counter:
            labels = _labels(files, folder, counter) if int(value) else ()
            found[folder.rpartition("/")[2]] = EccCount(int(value), f"{path}:{value}", labels)
    return found


def _labels(files: dict[str, str], controller: str, counter: str) -> tuple[str, ...]:
    suffix = f"/dimm_{counter}"
    dimms = (x.removesuffix(suffix) for x in files if x.startswith(f"{controller}/") and x.endswith(suffix))
    return tuple(files.get(f"{dimm}/dimm_label", dimm).partition("\n")[0] for dimm in dimms)
