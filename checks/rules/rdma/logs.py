import re
from collections.abc import Iterator

from msgspec import Struct

from railcheck.checks.facts.host.kernel_log import KernelLog, LogEntry, ago
from railcheck.checks.facts.rdma.adapters import Adapters
from railcheck.checks.facts.rdma.rails import without_rdma
from railcheck.checks.model.check import FAIL, WARN, Finding, check, passed, skipped
from railcheck.checks.model.result import Status
from railcheck.checks.model.snapshot import Manifest

CABLE_FIX = "Reseat or replace the cable, and read the switch's log for the same time."
FIRMWARE_FIX = (
    "Power-cycle the node and update the adapter's firmware. If it happens again, replace the adapter."
)


class _Kind(Struct, frozen=True):
    pattern: re.Pattern[str]
    words: str
    fix: str
    status: Status = WARN
    lasting: bool = False
    """It is logged once, and holds until the next boot."""


_KINDS = (
    _Kind(
        re.compile(
            r"health compromised|Fatal error \d+ detected|firmware internal error|[Ii]nternal error detected"
        ),
        "reported a firmware failure",
        FIRMWARE_FIX,
        FAIL,
    ),
    _Kind(
        re.compile(r"timeout\. Will cause a leak|Health issue observed"), "had firmware trouble", FIRMWARE_FIX
    ),
    _Kind(
        re.compile("High [Tt]emperature"),
        "or its transceiver overheated",
        "Check the fans, the air baffles and the inlet temperature.",
    ),
    _Kind(re.compile(r"Port module event\[error\]"), "reported a cable error", CABLE_FIX),
    _Kind(
        re.compile("insufficient power on the PCIe slot"),
        "found too little power on its PCIe slot",
        "Move it to a slot that supplies 75 W, or update the BIOS. Some servers understate it: "
        "if the vendor confirms that, waive this finding.",
        lasting=True,
    ),
    _Kind(re.compile("IBV_EVENT_(?:PORT_ERR|DEVICE_FATAL)"), "had a port error", CABLE_FIX),
)
_ABOUT_RDMA = re.compile("mlx[45]|infiniband|IBV_EVENT_")
_LINK = re.compile(r"\bLink (?:is )?(?:([Dd]own|DOWN)|[Uu]p|ACTIVE)\b")
_ADDRESS = re.compile(r"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b")
_NAME = re.compile(r"\bmlx[45]_(?:bond_)?\d+\b")
_FLAPS = _Kind(_LINK, "lost its link", CABLE_FIX)


@check(
    "rdma.logs",
    severity=WARN,
    fix=CABLE_FIX,
    follows=("rdma.port", "rdma.stack", "rdma.counters", "rdma.cable", "fabric.errors"),
    unless=without_rdma,
)
def logs(
    log: KernelLog, adapters: Adapters | None, manifest: Manifest, *, recent_hours: float = 72, flaps: int = 3
) -> Iterator[Finding]:
    """The kernel log holds no recent trouble with an RDMA adapter.

    It fails for an adapter whose firmware has failed since the last boot. It warns of such a failure before
    that boot, port errors, cable errors, overheating, too little slot power, and a link that went down at
    least `flaps` times. Messages older than `recent_hours` are left out, except that of slot power, which
    is logged once at boot. Those in a saved log have no known age, and all count.
    """
    if manifest.saved and not log.matching(_ABOUT_RDMA):
        yield skipped("the saved kernel log holds no message of an RDMA driver")
        return
    by_address = {each.address: each for each in adapters.adapters.values()} if adapters else {}
    for (device, kind), entries in _events(log, recent_hours * 3600).items():
        if kind is _FLAPS and len(entries) < flaps:
            continue
        adapter = by_address.get(device) or (adapters.adapters.get(device) if adapters else None)
        name = adapter.name if adapter else device
        times = f" {len(entries)} times, last" if kind is _FLAPS else ""
        yield Finding(
            f"{name or 'an adapter'} {kind.words}{times} {ago(entries[-1].age_s)}",
            name or None,
            observed=len(entries),
            expected=0,
            evidence=[each.line for each in entries[-6:]],
            status=kind.status if entries[-1].current_boot else WARN,
            related=[adapter.address, *(port.name for port in adapter.ports)]
            if adapter
            else [device or "RDMA"],
            fix=kind.fix,
        )
    yield passed(f"no recent adapter trouble in the kernel log{f'; {log.gap}' if log.gap else ''}")


def _events(log: KernelLog, recent_s: float) -> dict[tuple[str, _Kind], list[LogEntry]]:
    events: dict[tuple[str, _Kind], list[LogEntry]] = {}
    linked: set[str] = set()
    for entry, _ in log.matching(_ABOUT_RDMA):
        named = _ADDRESS.search(entry.text) or _NAME.search(entry.text)
        device = named[0] if named else ""
        kind = next((each for each in _KINDS if each.pattern.search(entry.text)), None)
        if "firmware version:" in entry.text:
            linked.discard(device)
        elif link := _LINK.search(entry.text):
            # The driver says "Link down" whenever it starts, so only a link that was up can flap.
            kind = _FLAPS if link[1] and device in linked else kind
            (linked.discard if link[1] else linked.add)(device)
        if kind and (entry.current_boot if kind.lasting else (entry.age_s or 0) <= recent_s):
            events.setdefault((device, kind), []).append(entry)
    return events
