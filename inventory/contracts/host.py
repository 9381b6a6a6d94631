"""What a profile promises about the host."""

from railcheck.inventory.section import Section


class HostContract(Section):
    governor: str = "performance"
    """The CPU frequency governor."""
