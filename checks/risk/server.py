"""One node as the risk model sees it. Nothing in it is the node's own, so like nodes are equal."""

from collections.abc import Callable
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from railcheck.checks.facts.pcie.function import Link

Origin = Literal["measured", "read", "assumed"]
Kind = Literal["hbm", "nvlink", "c2c", "pcie", "relay", "sockets", "dram", "drive", "port", "leaf", "node"]
PartId = tuple[Kind, str]


class Wire(Struct, frozen=True):
    """One PCIe link."""

    lower: str
    upper: str
    now: Link | None
    """As it will run under load. None if it is down."""
    due: Link
    origin: Origin = "read"
    redirects: bool = False
    """ACS on the switch port at its upper end sends peer traffic to the root complex."""


class Device(Struct, frozen=True, kw_only=True):
    name: str
    address: str
    socket: int
    wires: tuple[Wire, ...]
    """From the device up to its root port."""


class Gpu(Device, frozen=True, kw_only=True):
    hbm_gbyte_s: float
    nvlink_gbyte_s: float = 0
    due_nvlink_gbyte_s: float = 0
    """0 where GPUs reach each other over PCIe."""
    nvlink_origin: Origin = "assumed"


class Leaf(Struct, frozen=True):
    """How much of its hosts' rate a leaf switch can carry to the rest of the fabric."""

    share: float = 1
    due_share: float = 1
    """With every cable whole."""
    name: str = ""
    """Empty where nothing is lost, so that nodes under different leaves stay equal."""
    trouble: str = ""
    check: str = "fabric.link"
    component: str | None = None


class Rail(Device, frozen=True, kw_only=True):
    """A compute port, named as `mlx5_3/1`."""

    gbps: float
    """0 if it is down or missing."""
    due_gbps: float
    origin: Origin = "read"
    leaf: Leaf | None = None
    """None if the fabric was not read."""


class Memory(Struct, frozen=True):
    """The DRAM of one socket."""

    channels: int
    due_channels: int
    mt_s: int
    due_mt_s: int
    origin: Origin = "read"


class Stall(Struct, frozen=True):
    """A finding, such as errors or back-pressure, that holds up whatever crosses a part."""

    part: PartId
    share: float
    words: str
    action: str
    check: str
    component: str | None


class Server(Struct, frozen=True, kw_only=True, cache_hash=True):
    gpus: tuple[Gpu, ...]
    rails: tuple[Rail, ...]
    drives: tuple[Device, ...] = ()
    memory: tuple[Memory, ...]
    """By socket."""
    gpudirect: bool = True
    iommu_translates: bool = False
    coherent: bool = False
    """GPUs hang on the CPU by NVLink-C2C, as on Grace."""
    flat: bool = False
    """The switches above the devices were not seen, and are taken to join each GPU to its NIC."""
    stalls: tuple[Stall, ...] = ()
    unseen: tuple[str, ...] = ()

    @property
    def devices(self) -> tuple[Device, ...]:
        return (*self.gpus, *self.rails, *self.drives)

    @property
    def wires(self) -> dict[str, Wire]:
        return {wire.lower: wire for device in self.devices for wire in device.wires}


DeviceT = TypeVar("DeviceT", bound=Device)


def with_wires(server: Server, change: Callable[[Wire], Wire]) -> Server:
    def changed(devices: tuple[DeviceT, ...]) -> tuple[DeviceT, ...]:
        return tuple(replace(each, wires=tuple(map(change, each.wires))) for each in devices)

    return replace(
        server, gpus=changed(server.gpus), rails=changed(server.rails), drives=changed(server.drives)
    )


def repaired(server: Server) -> Server:
    """The same hardware in the same slots, with no fault."""
    whole = with_wires(server, lambda wire: Wire(wire.lower, wire.upper, wire.due, wire.due))
    return replace(
        whole,
        gpus=tuple(replace(gpu, nvlink_gbyte_s=gpu.due_nvlink_gbyte_s) for gpu in whole.gpus),
        rails=tuple(replace(x, gbps=x.due_gbps, leaf=x.leaf and mended(x.leaf)) for x in whole.rails),
        memory=tuple(replace(x, channels=x.due_channels, mt_s=x.due_mt_s) for x in whole.memory),
        gpudirect=True,
        iommu_translates=False,
        stalls=(),
        unseen=(),
    )


def mended(leaf: Leaf) -> Leaf:
    return Leaf(leaf.due_share, leaf.due_share)


def shared_wires(a: Device, b: Device) -> int:
    """How many links lie above the switch that joins two devices; 0 if only the CPU joins them."""
    count = 0
    for one, other in zip(reversed(a.wires), reversed(b.wires), strict=False):
        if one.lower != other.lower:
            break
        count += 1
    return count


def below_meeting(device: Device, other: Device) -> tuple[Wire, ...]:
    return device.wires[: len(device.wires) - shared_wires(device, other)]


def pairs(server: Server) -> list[tuple[Gpu, Rail]]:
    """Which GPU uses which rail: the nearest, one to one for as long as both last.

    A spare rail whose switch has lost its GPU goes to none.
    """
    ranked = sorted(
        ((_distance(gpu, rail), gpu, rail) for gpu in server.gpus for rail in server.rails),
        key=lambda each: each[0],
    )
    chosen: list[tuple[Gpu, Rail]] = []
    load = dict.fromkeys((each.name for each in (*server.gpus, *server.rails)), 0)

    def choose(gpu: Gpu, rail: Rail) -> None:
        chosen.append((gpu, rail))
        load[gpu.name] += 1
        load[rail.name] += 1

    for _, gpu, rail in ranked:
        if not load[gpu.name] and not load[rail.name]:
            choose(gpu, rail)
    if any(distance[0] == 0 for distance, _, _ in ranked):
        ranked = [each for each in ranked if load[each[2].name] or each[0][0] == 0 or len(each[2].wires) < 2]
    while left := [each for each in ranked if not load[each[1].name] or not load[each[2].name]]:
        choose(*min(left, key=lambda each: (each[0], load[each[1].name] + load[each[2].name]))[1:])
    return chosen


def _distance(gpu: Gpu, rail: Rail) -> tuple[int, int]:
    if shared := shared_wires(gpu, rail):
        return 0, len(gpu.wires) + len(rail.wires) - 2 * shared
    # A missing port has no place, and goes to the GPU that is left without one.
    return (3 if not rail.wires else 1 if gpu.socket == rail.socket else 2), 0
