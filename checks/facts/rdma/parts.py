"""The adapters and cables that a vendor can replace."""

from msgspec import Struct

from railcheck.checks.facts.rdma.adapters import Adapters
from railcheck.checks.facts.rdma.cables import Cables
from railcheck.checks.model.fact import derives
from railcheck.checks.model.part import Part


class RdmaParts(Struct, frozen=True):
    parts: tuple[Part, ...]


@derives
def rdma_parts(adapters: Adapters, cables: Cables | None) -> RdmaParts:
    parts = [
        Part(
            "nic",
            each.name,
            model=f"{each.hca_type} {each.board_id}".strip(),
            serial=f"{each.node_guid:#018x}" if each.node_guid else "",
            firmware=each.firmware,
            aliases=tuple(filter(None, [each.address, *(port.name for port in each.ports)])),
        )
        for each in adapters.adapters.values()
        if not each.software and not each.virtual_function
    ]
    for cable in cables.cables if cables else ():
        port = adapters.port(cable.name)
        parts.append(Part("cable", port.name if port else cable.name, cable.part_number, cable.serial))
    return RdmaParts(tuple(parts))
