"""What the site promises about its switch fabric."""

from typing import Literal

from railcheck.inventory.section import Section


class FabricContract(Section):
    topology: Literal["fat-tree", "dragonfly+", "torus"] | None = None
    """The kind of topology that the cabling must have."""
