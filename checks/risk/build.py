"""Servers that do not exist yet: built from a plan, or changed from one that does."""

from itertools import count

from msgspec.structs import replace

from railcheck.checks.facts.pcie.function import Link
from railcheck.checks.risk.fixes import fully_fixed
from railcheck.checks.risk.fleet import NO_FABRIC
from railcheck.checks.risk.proposal import Change, ServerPlan
from railcheck.checks.risk.scenario import Scenario
from railcheck.checks.risk.score import evaluate
from railcheck.checks.risk.server import (
    Device,
    Gpu,
    Leaf,
    Memory,
    Rail,
    Server,
    Wire,
    pairs,
    shared_wires,
    with_wires,
)
from railcheck.checks.risk.specs import GPUS

LANES, DRIVE_LANES = 16, 4


def built(plan: ServerPlan) -> Server:
    spec = GPUS[plan.gpu]
    slot = Link(plan.pcie_generation or spec.pcie_generation, LANES)
    switches = min(plan.nics, plan.gpus) if plan.pcie_switches is None else plan.pcie_switches
    nvlink_gbyte_s = spec.nvlink_gbyte_s if plan.nvlink and plan.gpus > 1 else 0

    def placed(name: str, number: int, of: int, link: Link) -> tuple[int, tuple[Wire, ...]]:
        if not switches:
            return number * plan.sockets // of, (Wire(name, f"of {name}", link, link, "assumed"),)
        switch = number * switches // of
        own = Wire(name, f"the port of {name}", link, link, "assumed")
        uplink = Wire(f"switch{switch}", f"of switch{switch}", slot, slot, "assumed")
        return switch * plan.sockets // switches, (own, uplink)

    gpus, rails, drives = [], [], []
    for number in range(plan.gpus):
        name = f"GPU{number}"
        socket, wires = placed(name, number, plan.gpus, slot.limited_by(Link(spec.pcie_generation, LANES)))
        gpu = Gpu(name=name, address=name, socket=socket, wires=wires, hbm_gbyte_s=spec.hbm_gbyte_s)
        gpus.append(replace(gpu, nvlink_gbyte_s=nvlink_gbyte_s, due_nvlink_gbyte_s=nvlink_gbyte_s))
    for number in range(plan.nics):
        name, gbps = f"NIC{number}", plan.nic_gbps
        socket, wires = placed(name, number, plan.nics, slot)
        rail = Rail(name=name, address=name, socket=socket, wires=wires, gbps=gbps, due_gbps=gbps)
        rails.append(replace(rail, origin="assumed", leaf=Leaf()))
    for number in range(plan.nvme):
        name = f"NVMe{number}"
        socket, wires = placed(name, number, plan.nvme, Link(slot.generation, DRIVE_LANES))
        drives.append(Device(name=name, address=name, socket=socket, wires=wires))
    channels, mt_s = plan.memory_channels, plan.memory_mt_s
    memory = (Memory(channels, channels, mt_s, mt_s, "assumed"),) * plan.sockets
    return Server(gpus=tuple(gpus), rails=tuple(rails), drives=tuple(drives), memory=memory)


def changed(server: Server, change: Change, scenario: Scenario) -> Server:
    if change.repair:
        server = fully_fixed(evaluate(server, scenario)).server
    for _ in range(change.add_nics):
        server = _with_another_nic(server)
    if gbps := change.nic_gbps:
        rails = (replace(x, gbps=gbps * x.gbps / x.due_gbps, due_gbps=gbps) for x in server.rails)
        server = replace(server, rails=tuple(rails))
    if change.pcie_generation:
        server = _at_generation(server, change.pcie_generation)
    if change.acs is not None:
        server = _with_acs(server, change.acs)
    if change.iommu is not None:
        server = replace(server, iommu_translates=change.iommu)
    if change.gpudirect is not None:
        server = replace(server, gpudirect=change.gpudirect)
    if change.dimms:
        server = replace(server, memory=tuple(_scaled(each, change.dimms) for each in server.memory))
    return oversubscribed(server, change.oversubscription) if change.oversubscription else server


def oversubscribed(server: Server, ratio: float) -> Server:
    leaf = Leaf(1 / ratio, 1 / ratio, "", f"is oversubscribed {ratio:g}:1") if ratio > 1 else Leaf()
    return replace(
        server,
        rails=tuple(replace(rail, leaf=leaf) for rail in server.rails),
        unseen=tuple(each for each in server.unseen if each != NO_FABRIC),
    )


def _with_acs(server: Server, redirects: bool) -> Server:
    on_switches = {wire.lower for device in server.devices for wire in device.wires[:-1]}
    return with_wires(server, lambda wire: replace(wire, redirects=redirects and wire.lower in on_switches))


def _scaled(memory: Memory, factor: float) -> Memory:
    channels = max(1, round(memory.channels * factor))
    return replace(memory, channels=channels, due_channels=max(channels, round(memory.due_channels * factor)))


def _at_generation(server: Server, generation: int) -> Server:
    """New hardware: a narrow link stays narrow, but none is slow."""
    moved = {wire.lower for device in (*server.gpus, *server.rails) for wire in device.wires}

    def change(wire: Wire) -> Wire:
        now, due = wire.now and Link(generation, wire.now.width), Link(generation, wire.due.width)
        return replace(wire, now=now, due=due, origin="assumed") if wire.lower in moved else wire

    return with_wires(server, change)


def _with_another_nic(server: Server) -> Server:
    model = max(server.rails, key=lambda each: (bool(each.wires), each.due_gbps))
    taken = {each.name for each in server.rails}
    name = next(name for n in count(len(taken)) if (name := f"NIC{n}") not in taken)
    link = model.wires[0].due
    paired = pairs(server)

    def served(gpu: Gpu) -> tuple[float, int, int]:
        gbps = sum(x.due_gbps / sum(other is x for _, other in paired) for its, x in paired if its is gpu)
        near = sum(bool(shared_wires(gpu, rail)) for rail in server.rails)
        return round(gbps, 3), near, sum(rail.socket == gpu.socket for rail in server.rails)

    if gpu := min(server.gpus, key=served, default=None):
        socket, above = gpu.socket, gpu.wires[1:]
    else:
        socket, above = len(server.rails) % len(server.memory), ()
    own = Wire(name, f"the port of {name}" if above else f"of {name}", link, link, "assumed")
    rail = replace(model, name=name, address=name, socket=socket, wires=(own, *above), origin="assumed")
    return replace(server, rails=(*server.rails, replace(rail, gbps=rail.due_gbps)))
