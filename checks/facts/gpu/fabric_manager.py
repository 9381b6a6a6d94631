"""Fabric Manager, the service that sets up NVSwitches, and the errors in its log."""

import re
from datetime import datetime

from msgspec import Struct

from railcheck.checks.facts.gpu.device import pci_address
from railcheck.checks.facts.gpu.smi import ADDRESS
from railcheck.checks.facts.sysfs import parse_files, read_files
from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import Unseen, reads

LOG = "/var/log/fabricmanager.log"
LOG_TIME = "%b %d %Y %H:%M:%S"

# The process is sought as well as the unit: under Kubernetes it runs in the driver's container.
FABRIC_MANAGER = Command(
    "fabric-manager",
    read_files(
        before=rf"""
for d in /proc/driver/nvidia-nvswitch/devices/*; do [ -e "$d" ] && echo "switch:${{d##*/}}"; done
echo "unit:$(systemctl is-active nvidia-fabricmanager 2>/dev/null)"
[ -r /proc/1/comm ] && echo "processes:$(cat /proc/[0-9]*/comm 2>/dev/null | grep -c '^nv-fabricmanage')"
nv-fabricmanager --version 2>/dev/null | sed 's/^/version:/'
echo "now:$(date '+{LOG_TIME}')"
tail -c 4000000 {LOG} 2>/dev/null | grep -a 'detected NVSwitch' | tail -n 50 | cut -c 1-300 | sed 's/^/log:/'
"""
    ),
)
SAVED_LOG = Command("fabric-manager-log", ("cat", LOG), collected=False)

_STAMP = r"[ \t]{0,16}\[(\w{3} \d\d \d{4} \d\d:\d\d:\d\d)\]"
_LOG_LINE = re.compile(rf"^{_STAMP} \[[A-Z]{{4,8}}\] \[tid \d{{1,10}}\] ", re.MULTILINE)
_SWITCH_ERROR = re.compile(
    rf"^{_STAMP} [^\n]{{0,40}}detected NVSwitch (non-)?fatal error (\d{{1,6}}) "
    rf"[^\n]{{0,60}}?bus id ({ADDRESS})(?: physical id \d{{1,4}} port (\d{{1,3}}))?",
    re.MULTILINE,
)
_VERSION = re.compile(r"version is ?: (\d[\d.]{1,20})")
_MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"


class FabricManager(Struct, frozen=True):
    switches: int
    """NVSwitches that the driver holds. Those of Blackwell are not on the PCI bus, and count 0."""
    running: bool | None
    """None if the unit is not active and other users' processes are hidden."""
    unit: str
    """As `systemctl is-active` says."""
    version: str


class SwitchError(Struct, frozen=True):
    address: str
    code: int
    fatal: bool
    port: int | None
    age_s: float | None
    line: str


class FabricLog(Struct, frozen=True):
    errors: tuple[SwitchError, ...]


@reads(FABRIC_MANAGER)
def fabric_manager(text: str) -> FabricManager:
    files = parse_files(text)
    unit, processes = files.get("unit", ""), files.get("processes")
    running = unit == "active" or processes not in (None, "0")
    version = _VERSION.search(files.get("version", ""))
    return FabricManager(
        switches=len(files.get("switch", "").split()),
        running=running if running or processes or unit == "failed" else None,
        unit=unit,
        version=version[1] if version else "",
    )


@reads(FABRIC_MANAGER)
def fabric_log(text: str) -> FabricLog:
    files = parse_files(text)
    return _errors_in(files["log"], _time(files.get("now", ""))) if "log" in files else FabricLog(())


@reads(SAVED_LOG, recognise=_LOG_LINE.search)
def saved_fabric_log(text: str) -> FabricLog:
    if not _LOG_LINE.search(text):
        raise Unseen("no line of Fabric Manager's log was recognised")
    return _errors_in(text, None)


def _errors_in(log: str, now: datetime | None) -> FabricLog:
    errors = []
    for match in _SWITCH_ERROR.finditer(log):
        stamp, harmless, code, address, port = match.groups()
        then = _time(stamp)
        age_s = max(0.0, (now - then).total_seconds()) if now and then else None
        port = int(port) if port else None
        errors.append(SwitchError(pci_address(address), int(code), not harmless, port, age_s, match[0]))
    return FabricLog(tuple(errors))


def _time(text: str) -> datetime | None:
    """Month names are English whatever our locale, so `%b` would not do."""
    try:
        return datetime.strptime(f"{_MONTHS.index(text[:3]) // 3 + 1}{text[3:]}", "%m %d %Y %H:%M:%S")
    except ValueError:
        return None
