"""The sources of `Adapters`: sysfs, and what ibstat, ibstatus and ibv_devinfo print."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from railcheck.checks.facts.rdma.adapters import (
    ADAPTERS,
    INFINIBAND,
    RDMA_MTUS,
    SOFTWARE_PREFIXES,
    Adapter,
    Adapters,
    Port,
    from_sysfs,
    link_layer_in,
    listed,
    number_in,
    rate_in,
    split_gid,
    state_in,
)
from railcheck.checks.model.command import Command
from railcheck.checks.model.fact import Unseen, reads
from railcheck.checks.model.snapshot import Record
from railcheck.checks.model.usable import complaint

IBSTAT = Command("ibstat", ("ibstat",), collected=False)
IBSTATUS = Command("ibstatus", ("ibstatus",), collected=False)
IBV_DEVINFO = Command("ibv_devinfo", ("ibv_devinfo",), collected=False)
VERBS = Command("rdma-verbs", ("ibv_devinfo",), ok_exits=None, may_be_empty=True)

_IBSTAT_HEAD = re.compile(r"CA:? '([\w.-]{1,64})'")
_IBSTATUS_HEAD = re.compile(r"Infiniband device '([\w.-]{1,64})' port (\d{1,3}) status:")
_DEVINFO_HEAD = re.compile(r"hca_id:\s*([\w.-]{1,64})")
_ANY_HEAD = ("CA '", "CA: '", "Infiniband device '", "hca_id:")
_PORT_HEAD = re.compile(r"Port (\d{1,3}):|port:\s+(\d{1,3})")
_COMPLAINTS = ("ibpanic:", "Fatal error:", "Failed to open device", "Failed to query")
_LANES = re.compile(r"(\d{1,2})X \(")
_LANE_SPEED = re.compile(r"(\d{1,3}(?:\.\d)?) Gbps \(")


@dataclass
class _Block:
    name: str
    head: str
    fields: dict[str, str] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)
    ports: list["_Block"] = field(default_factory=list)

    def __getitem__(self, key: str) -> str:
        return self.fields.get(key, "")

    def shown(self, *keys: str) -> tuple[str, ...]:
        return tuple(self.lines[key] for key in keys if key in self.lines)


def _blocks(text: str, head: re.Pattern[str], gaps: list[str]) -> list[_Block]:
    """One block for each device. The first value of a key stands, so foreign lines below change nothing."""
    blocks: list[_Block] = []
    device = current = None
    for line in map(str.strip, text.split("\n")):
        if line.startswith(_ANY_HEAD):
            device = current = None
            if match := head.fullmatch(line):
                blocks.append(device := _Block(match[1], line))
                current = device
                if head is _IBSTATUS_HEAD:
                    device.ports.append(current := _Block(match[2], line))
        elif line.startswith(_COMPLAINTS):
            gaps.append(line[:200])
        elif device and line[:4] in ("Port", "port") and (match := _PORT_HEAD.fullmatch(line)):
            device.ports.append(current := _Block(match[1] or match[2], line))
        elif current:
            key, colon, value = line.partition(":")
            if colon and key not in current.fields:
                current.fields[key], current.lines[key] = value.strip(), line
    return blocks


def _whole_ports(device: _Block, keys: tuple[str, str, str], gaps: list[str]) -> Iterator[tuple[_Block, str]]:
    """Each port that was printed to its last line, with its state."""
    count_key, state_key, last_key = keys
    whole = 0
    for port in device.ports:
        state = state_in(port[state_key])
        if state and (link_layer_in(port[last_key]) or port[last_key] in ("Unknown", "Unspecified")):
            whole += 1
            yield port, state
    if whole < max(1, len(device.ports), number_in(device[count_key]) or 0):
        gaps.append(f"the lines of {device.name} are cut short or unrecognised")


def _finish(found: list[Adapter], source: str, gaps: list[str]) -> Adapters:
    """A listing that was pasted twice keeps each port's worst state."""
    merged: dict[str, Adapter] = {}
    for adapter in found:
        first = merged.setdefault(adapter.name, adapter)
        if first is not adapter:
            best_first = sorted(
                first.ports + adapter.ports, key=lambda x: (not x.active, -(x.rate_gbps or 0))
            )
            ports = {port.number: port for port in best_first}
            merged[adapter.name] = replace(first, ports=tuple(ports[number] for number in sorted(ports)))
    if not any(adapter.ports for adapter in found):
        raise Unseen(f"{source} lists no port{f': {gaps[0]}' if gaps else ''}")
    return listed(list(merged.values()), source, gaps)


@reads(ADAPTERS)
def sysfs(text: str) -> Adapters:
    found = from_sysfs(text)
    return ibstat(re.sub(r"(?m)^ibstat:", "", text)) if text.startswith("ibstat:") else found


@reads(
    IBSTAT,
    recognise=r"^[ \t]{0,16}CA:? '[\w.-]{1,64}'\s{1,80}(?:CA type:|Port \d)|^ibpanic: .{0,40}stat of IB",
)
def ibstat(text: str) -> Adapters:
    gaps: list[str] = []
    found = []
    for device in _blocks(text, _IBSTAT_HEAD, gaps):
        ports = tuple(
            Port(
                adapter=device.name,
                number=int(port.name),
                state=state,
                physical_state=port["Physical state"],
                rate_gbps=rate_in(port["Rate"])[0],
                link_layer=link_layer_in(port["Link layer"]),
                lid=number_in(port["Base lid"]),
                sm_lid=number_in(port["SM lid"]),
                guid=number_in(port["Port GUID"], 16),
                lines=(device.head, *port.shown("State", "Physical state", "Rate", "Link layer")),
            )
            for port, state in _whole_ports(device, ("Number of ports", "State", "Link layer"), gaps)
        )
        adapter = Adapter(
            name=device.name,
            hca_type=device["CA type"],
            firmware=device["Firmware version"] if ports else "",
            node_guid=number_in(device["Node GUID"], 16),
            system_guid=number_in(device["System image GUID"], 16),
            software=device.name.startswith(SOFTWARE_PREFIXES),
            ports=ports,
            lines=(device.head, *device.shown("CA type", "Firmware version")),
        )
        found.append(adapter)
    return _finish(found, "ibstat", gaps)


@reads(IBSTATUS, recognise=r"^[ \t]{0,16}Infiniband device '[\w.-]{1,64}' port \d{1,3} status:")
def ibstatus(text: str) -> Adapters:
    gaps: list[str] = []
    found = []
    for device in _blocks(text, _IBSTATUS_HEAD, gaps):
        ports = []
        for port, state in _whole_ports(device, ("", "state", "link_layer"), gaps):
            rate_gbps, lanes = rate_in(port["rate"])
            prefix, guid = split_gid(port["default gid"])
            link_layer = link_layer_in(port["link_layer"])
            parsed = Port(
                adapter=device.name,
                number=int(port.name),
                state=state,
                physical_state=port["phys state"].rpartition(": ")[2],
                rate_gbps=rate_gbps,
                lanes=lanes,
                link_layer=link_layer,
                lid=number_in(port["base lid"], 16),
                sm_lid=number_in(port["sm lid"], 16),
                guid=guid,
                subnet_prefix=prefix if link_layer == INFINIBAND else None,
                lines=(device.head, *port.shown("state", "phys state", "rate", "link_layer")),
            )
            ports.append(parsed)
        found.append(Adapter(name=device.name, ports=tuple(ports)))
    return _finish(found, "ibstatus", gaps)


@reads(IBV_DEVINFO, recognise=r"^[ \t]{0,16}hca_id:\s{1,16}[\w.-]{1,64}\s{1,80}transport:")
def ibv_devinfo(text: str) -> Adapters:
    gaps: list[str] = []
    found = []
    for device in _blocks(text, _DEVINFO_HEAD, gaps):
        whole = _whole_ports(device, ("phys_port_cnt", "state", "link_layer"), gaps)
        ports = tuple(_verbs_port(device, port, state) for port, state in whole)
        mellanox = device["vendor_id"] in ("0x02c9", "0x15b3")
        adapter = Adapter(
            name=device.name,
            hca_type=f"{'MT' if mellanox else ''}{device['vendor_part_id']}",
            board_id=device["board_id"] if ports else "",
            firmware=device["fw_ver"] if ports else "",
            node_guid=number_in(device["node_guid"], 16),
            system_guid=number_in(device["sys_image_guid"], 16),
            software=device.name.startswith(SOFTWARE_PREFIXES),
            ports=ports,
            lines=(device.head, *device.shown("fw_ver", "board_id")),
        )
        found.append(adapter)
    return _finish(found, "ibv_devinfo", gaps)


def _verbs_port(device: _Block, port: _Block, state: str) -> Port:
    lanes, speed = _LANES.match(port["active_width"]), _LANE_SPEED.match(port["active_speed"])
    mtu = number_in(port["active_mtu"].partition(" ")[0])
    return Port(
        adapter=device.name,
        number=int(port.name),
        state=state,
        physical_state=port["phys_state"].partition(" ")[0].title().replace("_", ""),
        rate_gbps=int(lanes[1]) * float(speed[1]) or None if lanes and speed else None,
        lanes=int(lanes[1]) if lanes else None,
        link_layer=link_layer_in(port["link_layer"]),
        lid=number_in(port["port_lid"]),
        sm_lid=number_in(port["sm_lid"]),
        mtu=mtu if mtu in RDMA_MTUS else None,
        lines=(device.head, *port.shown("state", "active_mtu", "link_layer", "active_width", "active_speed")),
    )


class Verbs(Struct, frozen=True):
    """What libibverbs, and so a job, can open."""

    devices: Adapters
    """Without GUIDs and LIDs."""
    complaint: str


# Without these lines, every healthy node of a kind prints the same.
_OWN_TO_A_NODE = re.compile(r"\n\t(?:node_guid|sys_image_guid|\t\tport_lid):.*")
_devinfo_once = lru_cache(maxsize=32)(ibv_devinfo.function)


@reads(VERBS)
def verbs(record: Record) -> Verbs:
    if "hca_id:" in record.stdout:
        return Verbs(
            _devinfo_once(_OWN_TO_A_NODE.sub("", record.stdout)),
            complaint(record) if record.stderr.strip() else "",
        )
    if re.search(
        r"No IB devices found|Failed to (?:get IB devices|open device)", record.stderr + record.stdout
    ):
        return Verbs(Adapters({}, "ibv_devinfo"), complaint(record))
    raise Unseen(f"ibv_devinfo listed nothing and exited with {record.exit}{complaint(record)}")
