"""Who shares the fabric."""

from typing import Literal

from pydantic import field_validator

from railcheck.inventory.section import Section

PARTITION_BITS = 0x7FFF


class Tenant(Section):
    hosts: str
    """The tenant's nodes, as a host range."""
    pkey: int
    """Its InfiniBand partition key, such as 0x0010. The top bit, which marks full members, is ignored."""
    membership: Literal["full", "limited"] = "full"
    """How its nodes belong to the partition. Two limited members cannot talk to each other."""

    @field_validator("pkey", mode="before")
    @classmethod
    def _from_hexadecimal(cls, value: object) -> object:
        return int(value, 16) if isinstance(value, str) and value.lower().startswith("0x") else value

    @field_validator("pkey")
    @classmethod
    def _without_membership(cls, value: int) -> int:
        if not 0 < value <= 0xFFFF or value & PARTITION_BITS in (0, PARTITION_BITS):
            raise ValueError("a tenant's partition key lies between 0x0001 and 0x7ffe")
        return value & PARTITION_BITS
