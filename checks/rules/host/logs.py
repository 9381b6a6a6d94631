import re
from collections.abc import Iterator

from msgspec import Struct

from railcheck.checks.facts.host.bmc_log import BmcEvent, BmcLog
from railcheck.checks.facts.host.kernel_log import KernelLog, LogEntry, ago
from railcheck.checks.facts.platform import Platform
from railcheck.checks.model.check import FAIL, WARN, Finding, check, passed

HARDWARE_FIX = "Find the DIMM or CPU with `ras-mc-ctl --errors` or in the BMC's log, and have it replaced."


class Trouble(Struct, frozen=True):
    component: str
    what: str
    pattern: str
    fix: str


UNCORRECTED = Trouble(
    "machine-check",
    "an uncorrected hardware error",
    r"Machine Check Exception|Uncorrected hardware memory error|Memory failure: 0x|EDAC .{0,20}: \d+ UE "
    r"|MC\d+_STATUS\[[\w-]*\|UE\||Fatal (?:local )?machine check|due to hardware memory corruption",
    HARDWARE_FIX,
)
IOMMU = Trouble(
    "iommu",
    "an IOMMU fault",
    r"DMAR: ?\[(?:DMA|INTR-REMAP)|AMD-Vi: Event logged"
    r"|smmu.{0,60}(?:event 0x\w+ received|Unhandled context fault)",
    "Check the IOMMU mode and ACS (host.iommu, pcie.acs); if they are right, update the device's driver.",
)
# In order: the first that matches a line claims it.
TROUBLES = (
    UNCORRECTED,
    Trouble(
        "machine-check",
        "an uncorrected hardware error that firmware recorded",
        # The first hex digit of a bank's status holds its valid and uncorrected bits.
        r"event severity: (?:fatal|recoverable)|Machine Check: \w+ Bank \d+: [abef]|Deferred error",
        HARDWARE_FIX,
    ),
    Trouble(
        "corrected-errors",
        "a corrected hardware error",
        r"Machine check events logged|event severity: corrected|EDAC .{0,20}: \d+ CE |Machine Check: \w+ Bank"
        r"|Hardware Error\]: Corrected error",
        "If it recurs, find the DIMM or CPU with `ras-mc-ctl --errors`, and plan its replacement.",
    ),
    IOMMU,
    Trouble(
        "oom",
        "an OOM kill, with the whole node out of memory,",
        r"^Out of memory(?: \(\w+\))?: Kill",
        "Confine jobs with cgroup memory limits, and keep some memory back for the system.",
    ),
)
_TROUBLE = re.compile("|".join(f"({each.pattern})" for each in TROUBLES))
_ADDRESS = re.compile(r"\b(?:([0-9a-f]{4}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])\b")
_GRAVE_BMC_EVENT = re.compile(
    r"Uncorrectable|IERR|Thermal Trip|Machine Check|Bus Fatal|PCI [PS]ERR|logging limit reached"
    r"|Memory Device Disabled|Failure detected|Non-recoverable|Configuration Error",
    re.IGNORECASE,
)


@check("host.logs", severity=WARN, fix=HARDWARE_FIX, follows=("host.memory", "host.iommu", "pcie.acs"))
def logs(log: KernelLog, bmc: BmcLog | None, *, max_age_days: float = 7) -> Iterator[Finding]:
    """The kernel and the BMC have logged no machine check, IOMMU fault or OOM kill lately.

    It reads dmesg, earlier boots from the journal or else from syslog's file,
    and the last 100 events of the BMC where the node
    has one and ipmitool is installed. An uncorrected hardware error in the running boot fails and
    drains the node, however old it is. All else warns for `max_age_days`, as the part may have been
    replaced since. A job that was killed at its own cgroup's memory limit is no fault of the node,
    and is only counted.
    """
    groups: dict[tuple[Trouble, str], list[LogEntry]] = {}
    for entry, match in log.matching(_TROUBLE):
        trouble = TROUBLES[(match.lastindex or 1) - 1]
        if (entry.age_s or 0) <= max_age_days * 86400 or (trouble is UNCORRECTED and entry.current_boot):
            device = _ADDRESS.search(entry.text) if trouble is IOMMU else None
            component = f"{device[1] or '0000'}:{device[2]}" if device else trouble.component
            groups.setdefault((trouble, component), []).append(entry)
    for (trouble, component), entries in groups.items():
        yield _finding(trouble, component, entries)
    killed = sum(entry.text.startswith("Memory cgroup out of memory: Kill") for entry in log.entries)
    notes = [
        "no machine check, IOMMU fault or node-wide OOM kill",
        killed and f"processes killed at their own memory limit: {killed}",
        log.gap,
        bmc and bmc.missing and f"no BMC log: {bmc.missing}",
    ]
    yield passed("; ".join(str(note) for note in notes if note))


def _finding(trouble: Trouble, component: str, entries: list[LogEntry]) -> Finding:
    last = entries[-1]
    grave = trouble is UNCORRECTED and last.current_boot
    when = ago(last.age_s) + ("" if last.current_boot else ", in an earlier boot")
    count = f" ({len(entries)} messages)" if len(entries) > 1 else ""
    return Finding(
        f"the kernel logged {trouble.what} {when}{count}",
        component,
        {"messages": len(entries), "age_s": None if last.age_s is None else round(last.age_s)},
        evidence=[entry.line for entry in entries[-4:]],
        status=FAIL if grave else WARN,
        related=["iommu"] if trouble is IOMMU else [] if trouble.component == "oom" else ["ecc"],
        fix=trouble.fix,
        drain=grave,
    )


@logs.also
def bmc_events(log: BmcLog, node: Platform | None, *, max_age_days: float = 7) -> Iterator[Finding]:
    standing: dict[tuple[str, str], BmcEvent] = {}
    for event in log.events:
        if event.asserted and _GRAVE_BMC_EVENT.search(event.what):
            standing[event.sensor, event.what] = event
        elif not event.asserted and event.sensor.startswith("Power"):
            standing.pop((event.sensor, event.what), None)
    for event in standing.values():
        age_s = max(0.0, node.now - event.at) if node and event.at else None
        if node is None or (age_s is not None and age_s <= max_age_days * 86400):
            yield Finding(
                f"the BMC logged {event.what} for {event.sensor} {ago(age_s)}",
                event.sensor,
                event.what,
                evidence=[event.line],
                related=["ecc", "memory"] if event.sensor.startswith("Memory") else [],
                fix="Name the part with `ipmitool sel elist` or the BMC's own pages, and have it checked.",
            )
    if node is None:
        yield passed(f"no hardware fault among {len(log.events)} BMC events")
