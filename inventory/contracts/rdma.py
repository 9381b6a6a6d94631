"""What a profile promises about RDMA adapters."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from railcheck.inventory.section import Section


class RoceContract(Section):
    pfc_priorities: tuple[Literal[0, 1, 2, 3, 4, 5, 6, 7], ...] | None = None
    """Priorities with priority flow control on. An empty list promises lossy RoCE."""
    trust: Literal["dscp", "pcp"] | None = None
    """The field that the adapter takes a packet's priority from."""
    netdev_mtu: PositiveInt | None = None
    """MTU of each compute port's network interface, such as 9000."""


class RdmaContract(Section):
    rails: NonNegativeInt | None = None
    """Active compute ports in each node; 0 means that the RDMA checks do not apply."""
    rate_gbps: PositiveFloat | None = None
    """Rate of each compute port."""
    link_layer: Literal["infiniband", "ethernet"] | None = None
    """Link layer of each compute port."""
    ports: tuple[str, ...] = ()
    """The compute ports in rail order, as `mlx5_0` or `mlx5_0/1`. By default they are worked out."""
    unused_ports: tuple[str, ...] = ()
    """Ports that may be down, as `mlx5_8` or `mlx5_8/1`."""
    mtu: Literal[256, 512, 1024, 2048, 4096] | None = None
    """Active RDMA MTU of each compute port, in bytes."""
    firmware: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Approved firmware versions by board id or adapter type. A version may hold `*`."""
    device_group: str | None = None
    """The one group that may open RDMA devices. By default every user must be able to."""
    roce: RoceContract = Field(default_factory=RoceContract)
    """Settings of RoCE compute ports."""
