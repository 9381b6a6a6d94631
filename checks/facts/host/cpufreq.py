"""CPU frequency governors."""

from msgspec import Struct

from railcheck.checks.facts.sysfs import parse_files, read_files
from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import reads

GOVERNOR_FILES = "/sys/devices/system/cpu/cpufreq/policy*/scaling_governor"

CPUFREQ = Command(
    "cpufreq",
    read_files(before=f"cat {GOVERNOR_FILES} 2>/dev/null | sort | uniq -c | sed 's/^ */governor:/'"),
)


class CpuFreq(Struct, frozen=True):
    policies: dict[str, int]
    """How many policies run under each governor. Empty where the kernel does not scale frequency."""


@reads(CPUFREQ)
def cpufreq(text: str) -> CpuFreq:
    rows = (line.partition(" ") for line in parse_files(text).get("governor", "").splitlines())
    return CpuFreq({governor: int(count) for count, _, governor in rows if count.isdecimal()})
