"""The server and the DIMMs that a vendor can replace."""

from msgspec import Struct

from railcheck.checks.facts.host.memory import Dimms
from railcheck.checks.facts.platform import Platform
from railcheck.checks.model.fact import derives
from railcheck.checks.model.part import Part


class HostParts(Struct, frozen=True):
    parts: tuple[Part, ...]


@derives
def host_parts(table: Dimms, node: Platform | None) -> HostParts:
    system = Part(
        "system", "system", table.system_model, table.system_serial, firmware=node.bios if node else ""
    )
    dimms = (
        Part("dimm", x.locator, f"{x.manufacturer} {x.part_number}".strip(), x.serial, x.locator)
        for x in table.modules
    )
    return HostParts((system, *dimms))
