"""What a profile promises about RDMA adapters."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from railcheck.inventory.section import Section


class RdmaContract(Section):
    rails: NonNegativeInt | None = None
    """Active compute ports in each node; 0 means that the RDMA checks do not apply."""
    rate_gbps: PositiveFloat | None = None
    """Rate of each compute port."""
    link_layer: Literal["infiniband", "ethernet"] | None = None
    """Link layer of each compute port."""
