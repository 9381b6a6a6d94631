"""What a profile promises about the software stack."""

from railcheck.inventory.section import Section


class StackContract(Section):
    binaries: tuple[str, ...] = ()
    """Programs whose shared libraries must resolve."""
