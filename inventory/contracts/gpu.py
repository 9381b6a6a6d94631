"""What a profile promises about GPUs."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from railcheck.inventory.section import Section


class GpuContract(Section):
    count: NonNegativeInt | None = None
    """GPUs in each node; 0 means that the GPU checks do not apply."""
    model: str | None = None
    """Text that the product name contains, such as `H100`."""
    interconnect: Literal["nvlink", "pcie"] | None = None
    """What joins every pair of GPUs."""
    nvlinks: NonNegativeInt | None = None
    """Active NVLinks on each GPU."""
    persistence: bool | None = None
    """Whether persistence mode is on."""
    mig: bool | None = None
    """Whether MIG mode is on."""
    compute_mode: Literal["default", "exclusive_process", "prohibited"] | None = None
    """The compute mode of each GPU."""
    ecc: bool | None = None
    """Whether ECC is on. Unset, ECC that is off warns on data-centre GPUs only."""
    power_limit_w: PositiveFloat | None = None
    """The power limit of each GPU, for a site that caps power. Unset, it is the GPU's default."""
    nic_distance: Literal["PIX", "PXB", "PHB", "NODE", "SYS"] | None = None
    """The farthest that a GPU may be from its nearest compute NIC, in the words of `nvidia-smi topo -m`."""
    gpudirect: bool | None = None
    """Whether jobs need GPUDirect RDMA. Unset, its absence warns."""
