"""The kernel's messages about GPUs, adapters, PCIe, the IOMMU and memory."""

import re
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timezone
from functools import cache, lru_cache
from typing import NamedTuple

from msgspec import Struct

from railcheck.checks.facts.platform import Platform
from railcheck.checks.model.command import Command, Root, shell
from railcheck.checks.model.fact import Unseen, derives, reads

# These patterns run in awk on the node and in Python on saved logs: keep to what both understand.
TOPICS = (
    "Xid",
    "NVRM|nvidia|NVLink",
    "mlx[45]|infiniband|ib_|rdma",
    "AER|pcieport|PCIe Bus Error|error status.mask|pciehp|DPC:",
    "DMAR|AMD-Vi|smmu|SMMU|iommu: ",
    "mce: |MCE|EDAC|Hardware Error|Machine [Cc]heck|Memory failure",
    "[Oo]ut of memory|oom-kill",
)
# Routine boot messages, and lines that may hold secrets or a user's traffic.
IGNORED = (
    "[Cc]ommand line|Modules linked in|audit:|IN=.* OUT=|enabled with IRQ|Signaling with IRQ"
    "|containment capabilities|pciehp: Slot #|_OSC|iommu group|DMAR-IR: IOAPIC|DRHD base|reg_base_addr"
    "|ACPI: |Giving out device|Rate limit: |E-Switch: |MLX5E: |renamed from|[+]0x[0-9a-f]+.0x"
)
MAX_REPEATS = 25
MAX_LINES_PER_TOPIC = 200
TRAILER = "kernel-log-end"

# Newest first, with a quota for each message and each topic, so that no flood hides another fault.
_TRIM = f"""awk '
BEGIN {{ topics = split("{";".join(TOPICS)}", topic, ";") }}
!/{"|".join(TOPICS)}/ || /{IGNORED}/ {{ next }}
{{
  for (t = 1; t < topics && $0 !~ topic[t]; t++) ;
  key = $0; sub(/^.[ 0-9.]*/, "", key); sub(/,.*/, "", key); gsub(/0x[0-9a-f]+|process [0-9]+/, "", key)
  if (kept[t] < {MAX_LINES_PER_TOPIC} && repeats[key]++ < {MAX_REPEATS}) {{
    kept[t]++; print substr($0, 1, 400)
  }} else omitted++
}}
END {{ printf "{TRAILER} lines=%d omitted=%d\\n", NR, omitted }}'"""

DMESG = Command("dmesg", ("dmesg",), root=Root.PREFERRED, filter=f"tac | {_TRIM}")
JOURNAL = Command(
    "journal",
    (
        *("journalctl", "--quiet", "--no-pager", "--reverse", "--output=short-unix"),
        *("--since=-30d", "--lines=50000", "_TRANSPORT=kernel"),
    ),
    timeout_s=20,
    root=Root.PREFERRED,
    filter=_TRIM,
)
# For a node whose journal does not outlive a boot. The shell's first line gives the time zone.
SYSLOG = Command(
    "syslog",
    shell(f"""
date +%z
for file in /var/log/kern.log /var/log/syslog /var/log/messages; do
  [ -d /var/log/journal ] && break
  [ -r "$file" ] && {{ tail -c 16000000 "$file" | grep -a ' kernel: '; break; }}
done | tac | {_TRIM}
"""),
)

_WANTED = re.compile("|".join((*TOPICS, "IBV_EVENT_")))
_IGNORED = re.compile(IGNORED)
_TRAILER = re.compile(rf"{TRAILER} lines=(\d+) omitted=(\d+)")
_UPTIME = re.compile(r"\[ *(\d+\.\d+)\](?:\[ *[TC]\d+\])? ")
_EPOCH = re.compile(r"(\d+\.\d+) \S+ kernel: ")

_CLOCK = r"\d\d:\d\d:\d\d"
_ISO = rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:[.,]\d{{1,9}})?(?:Z|[+-]\d\d:?\d\d)?"
_MONOTONIC = r"\[ {0,8}\d{1,9}\.\d{6}\](?:\[ {0,8}[TC]\d{1,8}\])?"
_NAME = r"\w{1,5}\.?"  # of a day or a month, in any language
_SYSLOG_TIME = (
    rf"{_NAME} [ \d]?\d (?:\d{{4}} )?{_CLOCK}(?:\.\d{{1,9}})?|(?:\w{{3}} )?{_ISO}(?: [A-Z]{{2,5}})?"
    rf"|\d{{10}}\.\d{{6}}|{_MONOTONIC}"
)
_DMESG_TIMES = (
    _MONOTONIC,
    rf"\[{_NAME} {{1,2}}{_NAME} [ \d]?\d {_CLOCK} \d{{4}}\]",  # -T
    r"\[(?: {0,8}\d{1,9}\.\d{6} )?< {0,8}\d{1,9}\.\d{6}>\]",  # -d
    r"\[(?:\w{3} ?[ \d]\d \d\d:\d\d| {0,4}\+\d{1,4}\.\d{6})\]",  # -H
    rf"\d{{4}}-\d\d-\d\dT{_CLOCK},\d{{6}}[+-]\d\d:?\d\d",  # --time-format iso
)
_DMESG = rf"(?:kern {{0,2}}:\w{{3,6}} {{0,3}}: )?(?:{'|'.join(_DMESG_TIMES)}) "
_SYSLOG = rf"(?:{_SYSLOG_TIME}) (?:\S{{1,253}} )?(?:kern\.\w{{3,7}} )?kernel: ?(?:{_DMESG})?"
# What `grep -Hn` puts before a line, and then the priority of `dmesg -r` or a log server.
_LEAD = r"(?:[\w./-]{1,200}:(?:\d{1,9}:)?)??(?:<\d{1,3}>)?"
_BARE = r"(?=NVRM: |nvidia-nvswitch\d{1,3}: |mlx5_core [0-9a-f]{4}:|pcieport [0-9a-f]{4}:|mce: \[)"
_RFC_5424 = rf"1 {_ISO} \S{{1,253}} kernel - - - (?:{_DMESG})?"
_SAVED_LINE = re.compile(rf"^[ \t]{{0,8}}(?:{_LEAD}(?:{_SYSLOG}|{_RFC_5424}|{_DMESG})|{_BARE})", re.MULTILINE)
# It has a time or a long number, and ends as no sentence or typed command would.
_STAMP_LIKE = r"(?=.{0,200}?\d[\d:.]\d\d).{1,200}?(?:[\d\])>;|,]:?|kernel:?)"
_ANY_STAMP = re.compile(rf"(?:kernel:|{_STAMP_LIKE})\s{{0,8}}{_BARE}")
_GREPPED_FILE = re.compile(rf"(?!\d+:)([\w./-]{{1,200}}):(?:\d{{1,9}}:)?(?:{_SYSLOG}|{_DMESG})")
_SYSLOG_LINE = re.compile(
    rf"{_LEAD}(?:1 )?(?:{_SYSLOG_TIME}) ([\w.-]{{1,253}}) (?:\w{{3,8}}\.\w{{3,7}} )?([^\s:]{{1,99}})(?::| - )"
)
_SYSLOG_STAMP = re.compile(
    rf"(?:(\w{{3}}) ([ \d]\d {_CLOCK})|([\d-]{{10}}T{_CLOCK})[.\d]{{0,10}}(Z|[+-]\d\d:\d\d))"
    rf" \S{{1,253}} kernel: (?:{_MONOTONIC} )?"
)
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"
_NEW_BOOT = re.compile(r"-- (?:Reboot|Boot \w+) --")


class LogEntry(NamedTuple):
    text: str
    """The message, without its time, host or tag."""
    line: str
    """The line as it was printed, for evidence."""
    age_s: float | None
    """None in saved output, which does not say when it was saved."""
    current_boot: bool


class KernelLog(Struct, frozen=True):
    entries: tuple[LogEntry, ...]
    """Oldest first. Empty if the log was read and holds no such message."""
    omitted: int = 0
    """Older repeats that were left on the node: with any, a count of entries is a lower bound."""
    gap: str | None = None
    """What could not be read, such as earlier boots. The current boot's log always was."""

    def matching(self, pattern: re.Pattern[str]) -> list[tuple[LogEntry, re.Match[str]]]:
        search = _remembering_search(pattern)
        return [(entry, match) for entry in self.entries if (match := search(entry.text))]


@cache
def _remembering_search(pattern: re.Pattern[str]) -> Callable[[str], re.Match[str] | None]:
    """Nodes of one kind log mostly the same messages."""
    return lru_cache(maxsize=1024)(pattern.search)


class RingBuffer(Struct, frozen=True):
    lines: list[str]
    omitted: int


class Journal(Struct, frozen=True):
    lines: list[str]
    omitted: int


class Syslog(Struct, frozen=True):
    lines: list[str]
    zone: str


def _trimmed(text: str, name: str) -> tuple[list[str], int]:
    *lines, last = text.rstrip("\n").split("\n")
    trailer = _TRAILER.fullmatch(last)
    if not trailer:
        raise Unseen(f"the output of {name} is cut short or unrecognised")
    if trailer[1] == "0":
        raise Unseen(f"{name} showed no kernel messages at all")
    return lines[::-1], int(trailer[2])


@reads(DMESG)
def ring_buffer(text: str) -> RingBuffer:
    return RingBuffer(*_trimmed(text, "dmesg"))


@reads(JOURNAL)
def journal(text: str) -> Journal:
    return Journal(*_trimmed(text, "journalctl"))


@reads(SYSLOG)
def syslog(text: str) -> Syslog:
    zone, _, rest = text.partition("\n")
    no_file = rest.startswith(f"{TRAILER} lines=0 ")
    return Syslog([] if no_file else _trimmed(rest, "syslog")[0], zone)


@derives
def kernel_log(
    ring: RingBuffer | Unseen, journal: Journal | Unseen, files: Syslog | None, node: Platform
) -> KernelLog:
    log = _of_kernel(ring, journal, node)
    if files is None or not all(entry.current_boot for entry in log.entries):
        return log
    earlier = _of_earlier_boots(files, node)
    return KernelLog((*earlier, *log.entries), log.omitted, None if earlier else log.gap)


def _of_earlier_boots(files: Syslog, node: Platform) -> list[LogEntry]:
    """Any user can write a line like the kernel's to syslog, so it never speaks for the running boot."""
    entries = []
    for line in files.lines:
        stamp = _SYSLOG_STAMP.match(line)
        if stamp and (age_s := _age_s(stamp, files.zone, node.now)) > node.uptime_s + 5:
            entries.append(LogEntry(line[stamp.end() :], line, age_s, False))
    return entries


def _age_s(stamp: re.Match[str], zone: str, now: float) -> float:
    """0 if it is unreadable. The old format has no year: it is the latest that is not in the future."""
    month, day_and_time, iso, iso_zone = stamp.groups()
    year = datetime.fromtimestamp(now + 86400, timezone.utc).year
    number = _MONTHS.find(month or "") // 3 + 1
    guesses = (f"{each}-{number}-{day_and_time.lstrip()}{zone}" for each in (year, year - 1))
    for text in [iso.replace("T", " ") + iso_zone] if iso else guesses:
        try:
            age_s = now - datetime.strptime(text, "%Y-%m-%d %H:%M:%S%z").timestamp()
        except ValueError:
            continue
        if age_s > -86400:
            return age_s
    return 0


def _of_kernel(ring: RingBuffer | Unseen, journal: Journal | Unseen, node: Platform) -> KernelLog:
    if isinstance(journal, Unseen):
        if isinstance(ring, Unseen):
            raise Unseen(f"the kernel log is unreadable: {ring}; {journal}", ring.not_asked)
        return KernelLog(tuple(_of_ring(ring, node)), ring.omitted, f"earlier boots were not read: {journal}")
    if isinstance(ring, Unseen):
        return KernelLog(tuple(_of_journal(journal, node)), journal.omitted)
    recent = _of_ring(ring, node)
    # The journal adds earlier boots, and what the ring buffer has already overwritten.
    repeated = Counter(entry.text for entry in recent)
    older = []
    for entry in reversed(_of_journal(journal, node)):
        if entry.current_boot and repeated[entry.text] > 0:
            repeated[entry.text] -= 1
        else:
            older.append(entry)
    entries = sorted([*reversed(older), *recent], key=lambda each: -(each.age_s or 0))
    return KernelLog(tuple(entries), max(ring.omitted, journal.omitted))


def _of_ring(ring: RingBuffer, node: Platform) -> list[LogEntry]:
    return [
        LogEntry(line[stamp.end() :], line, max(0.0, node.uptime_s - float(stamp[1])), True)
        if (stamp := _UPTIME.match(line))
        else LogEntry(line.strip(), line, None, True)
        for line in ring.lines
    ]


def _of_journal(journal: Journal, node: Platform) -> list[LogEntry]:
    entries = []
    for line in journal.lines:
        if stamp := _EPOCH.match(line):
            age_s = max(0.0, node.now - float(stamp[1]))
            # The margin covers the moments between reading the clock and reading the uptime.
            entries.append(LogEntry(line[stamp.end() :], line, age_s, age_s <= node.uptime_s + 5))
    return entries


def _split_by_host(text: str) -> dict[str, str]:
    """A log server's file holds many nodes. One node's file is left whole."""
    by_host: dict[str, list[str]] = {}
    for line in text.split("\n") if " kernel" in text else ():
        if (match := _SYSLOG_LINE.match(line)) and (match[2] == "kernel" or "IBV_EVENT_" in line):
            by_host.setdefault(match[1], []).append(line)
    # A node logs as localhost until it has learnt its name.
    if len({host.partition(".")[0] for host in by_host} - {"localhost"}) < 2:
        return {}
    return {host: "\n".join([*lines, ""]) for host, lines in by_host.items()}


SAVED_LOG = Command("kernel-log", ("dmesg",), collected=False, by_host=_split_by_host)


def _message(line: str) -> str:
    """Empty unless the kernel said it. A driver's message counts even behind a stamp of unknown form."""
    prefix = _SAVED_LINE.match(line)
    if not prefix and (tagged := _SYSLOG_LINE.match(line)) and not tagged[2].startswith("kernel"):
        return line[tagged.end() :].strip() if "IBV_EVENT_" in line else ""
    prefix = prefix or _ANY_STAMP.match(line)
    return line[prefix.end() :].strip() if prefix else ""


@reads(SAVED_LOG, recognise=_SAVED_LINE.search)
def saved_kernel_log(text: str) -> KernelLog:
    boots, found = Counter[str](), []
    if not _SAVED_LINE.search(text):
        raise Unseen("no kernel messages were recognised")
    for line in text.split("\n"):
        message = _message(line)
        # Under `grep -H`, the files may be those of several hosts.
        file = named[1] if message and (named := _GREPPED_FILE.match(line)) else ""
        if message.startswith("Linux version ") or _NEW_BOOT.match(line):
            boots[file] += 1
        elif _WANTED.search(message) and not _IGNORED.search(message[:400]):
            found.append((message[:1000], line, file, boots[file]))
    return KernelLog(
        tuple(LogEntry(text, line, None, boot == boots[file]) for text, line, file, boot in found)
    )


def ago(age_s: float | None) -> str:
    """An entry's age in words, such as `3 h ago`."""
    if age_s is None:
        return "at an unknown time"
    if age_s < 7200:
        return f"{age_s / 60:.0f} min ago"
    return f"{age_s / 3600:.0f} h ago" if age_s < 172800 else f"{age_s / 86400:.0f} days ago"
