"""What a profile promises about PCIe."""

from pydantic import PositiveInt

from railcheck.inventory.section import Section


class PcieContract(Section):
    generation: PositiveInt | None = None
    """PCIe generation of each GPU's link."""
    width: PositiveInt | None = None
    """Lanes of each GPU's link."""
