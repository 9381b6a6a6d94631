"""What each rail of a node may be called, so that a report can put findings on rails."""

from typing import NewType

import msgspec
from msgspec import Struct

from railcheck.checks.facts.gpu.smi import Gpus
from railcheck.checks.facts.rdma.rails import Rails
from railcheck.checks.model.fact import Fleet, derives, publishes
from railcheck.checks.topology.pci import PciTree

EncodedRails = NewType("EncodedRails", bytes)


class RailNames(Struct):
    shapes: list[list[list[str]]]
    """For each rail its port, then its adapter, the bridges above it and the GPUs under the same switch."""
    nodes: dict[str, int]

    def of(self, node: str) -> list[list[str]]:
        return self.shapes[self.nodes[node]] if node in self.nodes else []


@derives
def rail_names(rails: Rails, tree: PciTree | None, gpus: Gpus | None) -> EncodedRails:
    gpus_under: dict[str, list[str]] = {}
    for gpu in gpus.devices if gpus and tree else ():
        if tree and gpu.address in tree.functions:
            path = tree.path_to_root(gpu.address)
            gpus_under.setdefault(path[-1].address, []).extend(
                [f"GPU{gpu.index}", *(x.address for x in path[:2])]
            )
    named = []
    for port in rails.ports:
        address = rails.adapter(port).address
        above = (
            [each.address for each in tree.path_to_root(address)]
            if tree and address in tree.functions
            else []
        )
        named.append([port.name, port.adapter, *above, *gpus_under.get("".join(above[-1:]), ())])
    return EncodedRails(msgspec.json.encode(named))


@publishes("rails")
def fleet_rails(fleet: Fleet[EncodedRails]) -> RailNames:
    numbers: dict[bytes, int] = {}
    nodes = {name: numbers.setdefault(shape, len(numbers)) for name, shape in fleet.seen.items()}
    return RailNames([msgspec.json.decode(shape, type=list[list[str]]) for shape in numbers], nodes)
