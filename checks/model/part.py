"""A part that a vendor can replace."""

from typing import Literal

from msgspec import Struct


class Part(Struct, frozen=True, omit_defaults=True):
    kind: Literal["system", "dimm", "gpu", "nic", "cable"]
    component: str
    """Its place, named as findings name it. Another serial in the same place is a replacement."""
    model: str = ""
    serial: str = ""
    """A serial number, or a GUID or UUID where there is none."""
    slot: str = ""
    firmware: str = ""
    aliases: tuple[str, ...] = ()
    """Its other names, such as its PCI address."""
