"""Who shares the fabric."""

from railcheck.inventory.section import Section


class Tenant(Section):
    hosts: str
    """The tenant's nodes, as a host range."""
    pkey: int
    """Its InfiniBand partition key, such as 0x0010."""
