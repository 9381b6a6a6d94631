"""What a profile promises about GPUs."""

from typing import Literal

from pydantic import NonNegativeInt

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
