"""The least that a profile's hardware must deliver in a probe."""

from pydantic import PositiveFloat

from railcheck.inventory.section import Section


class Floors(Section):
    host_copy_gbyte_s: PositiveFloat | None = None
    """Host-to-GPU copy bandwidth, one GPU alone."""
    p2p_gbyte_s: PositiveFloat | None = None
    """GPU-to-GPU bandwidth, one way."""
    allreduce_gbyte_s: PositiveFloat | None = None
    """All-reduce bus bandwidth within one node."""
    rdma_gbps: PositiveFloat | None = None
    """RDMA write bandwidth of one rail."""
