"""A server as parts with capacities."""

from collections.abc import Iterator
from itertools import combinations

from msgspec import Struct

from railcheck.checks.risk.scenario import Capacities
from railcheck.checks.risk.server import Device, Gpu, Kind, Memory, Origin, PartId, Rail, Server, Wire

C2C_GBYTE_S = 380.0
DRIVE_GBYTE_S = 6.0
CHANNEL_BYTES = 8
INTERLEAVES = (0, 1, 2, 4, 6, 8, 10, 12, 16)
"""Channel counts that memory controllers spread addresses over. One more adds size and no speed."""


class Part(Struct, frozen=True, gc=False):
    id: PartId
    label: str
    ends: tuple[str, str]
    gbyte_s: float
    """Each way for a link; reads and writes together for memory."""
    origin: Origin
    spec: str = ""
    fault: str = ""
    """How it falls short of what it should be, as the end of a sentence that starts with its label."""


SCALED_BY: dict[Kind, str] = {
    "pcie": "pcie_efficiency",
    "port": "port_efficiency",
    "nvlink": "nvlink_efficiency",
    "dram": "dram_efficiency",
    "sockets": "socket_link_gbyte_s",
    "relay": "relay_gbyte_s",
}
"""The field of `Capacities` that a part's capacity is proportional to."""


def parts_of(server: Server, capacities: Capacities) -> dict[PartId, Part]:
    return {part.id: part for part in _Builder(server, capacities).parts()}


def dram_id(socket: int) -> PartId:
    return "dram", str(socket)


def sockets_id(one: int, other: int) -> PartId:
    return "sockets", f"{min(one, other)}-{max(one, other)}"


def relay_id(gpu: Device) -> PartId:
    return "relay", gpu.wires[-1].lower if gpu.wires else gpu.address


def short(rail: Device) -> str:
    """`mlx5_3` of `mlx5_3/1`."""
    return rail.name.partition("/")[0]


def dram_peak_gbyte_s(memory: Memory) -> float:
    channels = memory.channels
    if channels < INTERLEAVES[-1]:
        channels = max(each for each in INTERLEAVES if each <= channels)
    return channels * memory.mt_s * CHANNEL_BYTES / 1000


class _Builder:
    def __init__(self, server: Server, capacities: Capacities) -> None:
        self.server, self.capacities = server, capacities

    def parts(self) -> Iterator[Part]:
        server = self.server
        for socket, memory in enumerate(server.memory):
            yield self._dram(socket, memory)
        for one, other in combinations(range(len(server.memory)), 2):
            yield Part(
                sockets_id(one, other),
                f"the link between sockets {one} and {other}",
                (f"socket {one}", f"socket {other}"),
                self.capacities.socket_link_gbyte_s,
                self._origin("socket_link_gbyte_s", "assumed"),
            )
        yield from self._wires()
        for gpu in server.gpus:
            yield from self._gpu(gpu)
        for rail in server.rails:
            yield from self._rail(rail)
        for drive in server.drives:
            yield Part(
                ("drive", drive.address), drive.name, (drive.address, "flash"), DRIVE_GBYTE_S, "assumed"
            )

    def _origin(self, field: str, otherwise: Origin) -> Origin:
        return "measured" if field in self.capacities.measured else otherwise

    def _scaled(self, field: str, origin: Origin) -> Origin:
        """A measured efficiency of an assumed rate is still assumed."""
        return origin if origin == "assumed" else self._origin(field, origin)

    def _dram(self, socket: int, memory: Memory) -> Part:
        faults = []
        if memory.channels < memory.due_channels:
            faults.append(f"has DIMMs in {memory.channels} of {memory.due_channels} channels")
        if memory.mt_s < memory.due_mt_s:
            faults.append(f"runs at {memory.mt_s} MT/s instead of {memory.due_mt_s}")
        return Part(
            dram_id(socket),
            f"the memory of socket {socket}",
            (f"socket {socket}", "DRAM"),
            dram_peak_gbyte_s(memory) * self.capacities.dram_efficiency,
            self._scaled("dram_efficiency", memory.origin),
            f"{memory.channels} channels at {memory.mt_s} MT/s",
            " and ".join(faults),
        )

    def _wires(self) -> Iterator[Part]:
        seen = set()
        for device in self.server.devices:
            for depth, wire in enumerate(device.wires):
                if wire.lower not in seen:
                    seen.add(wire.lower)
                    own = "the PCIe link of" if depth == 0 else "the uplink of the PCIe switch above"
                    yield self._wire(wire, f"{own} {short(device)}")

    def _wire(self, wire: Wire, label: str) -> Part:
        now = wire.now
        fault = "" if now == wire.due else f"runs at {now} instead of {wire.due}" if now else "is down"
        return Part(
            ("pcie", wire.lower),
            label,
            (wire.lower, wire.upper),
            now.gbyte_s * self.capacities.pcie_efficiency if now else 0.0,
            self._scaled("pcie_efficiency", wire.origin),
            str(now or "down"),
            fault,
        )

    def _gpu(self, gpu: Gpu) -> Iterator[Part]:
        name, socket = gpu.name, f"socket {gpu.socket}"
        yield Part(("hbm", gpu.address), f"the memory of {name}", (name, "HBM"), gpu.hbm_gbyte_s, "assumed")
        if gpu.due_nvlink_gbyte_s:
            now, due = gpu.nvlink_gbyte_s, gpu.due_nvlink_gbyte_s
            yield Part(
                ("nvlink", gpu.address),
                f"the NVLink of {name}",
                (name, "NVLink"),
                now * self.capacities.nvlink_efficiency,
                self._scaled("nvlink_efficiency", gpu.nvlink_origin),
                f"{now:.0f} GB/s of links",
                "" if now >= due else f"has {now:.0f} of its {due:.0f} GB/s up" if now else "is down",
            )
        if self.server.coherent:
            yield Part(
                ("c2c", gpu.address), f"the C2C link of {name}", (name, socket), C2C_GBYTE_S, "assumed"
            )
        else:
            root = gpu.wires[-1].upper if gpu.wires else "?"
            origin = self._origin("relay_gbyte_s", "assumed")
            label = f"the CPU's relay at root port {root}"
            yield Part(relay_id(gpu), label, (root, socket), self.capacities.relay_gbyte_s, origin)

    def _rail(self, rail: Rail) -> Iterator[Part]:
        gbyte_s = self.capacities.port_efficiency / 8
        fault = (
            f"runs at {rail.gbps:g} Gb/s instead of {rail.due_gbps:g}" if rail.gbps < rail.due_gbps else ""
        )
        yield Part(
            ("port", rail.name),
            f"port {rail.name}" if rail.wires else f"compute port {rail.name}",
            (rail.name, "fabric"),
            rail.gbps * gbyte_s,
            self._scaled("port_efficiency", rail.origin),
            f"{rail.gbps:g} Gb/s",
            fault if rail.gbps else "is down" if rail.wires else "is missing",
        )
        if leaf := rail.leaf:
            yield Part(
                ("leaf", rail.name),
                f"switch {leaf.name}" if leaf.name else f"the leaf of {rail.name}",
                (leaf.name or "leaf", "spines"),
                rail.due_gbps * leaf.share * gbyte_s,
                "read",
                f"uplinks carry {leaf.share:.0%} of its hosts' rate",
                leaf.trouble,
            )
