"""What a profile promises about the host."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from railcheck.inventory.section import Section


class HostContract(Section):
    governor: str = "performance"
    """The CPU frequency governor."""
    kernel: str | None = None
    """A pattern that the kernel's release must match, such as `6.8.0-*-nvidia`."""
    cmdline: tuple[str, ...] = ()
    """Boot parameters that must be present, such as `pci=realloc=off`."""
    memory_gib: PositiveFloat | None = None
    """Installed memory."""
    dimms: PositiveInt | None = None
    """Populated memory slots."""
    memory_speed_mt_s: PositiveInt | None = None
    """The speed that memory runs at."""
    transparent_hugepages: Literal["always", "madvise", "never"] | None = None
    """The mode of transparent huge pages."""
    hugepages_2m: NonNegativeInt | None = None
    """Reserved huge pages of 2 MiB, over all NUMA nodes."""
    hugepages_1g: NonNegativeInt | None = None
    """Reserved huge pages of 1 GiB, over all NUMA nodes."""
    numa_balancing: bool = False
    """Whether automatic NUMA balancing may be on."""
