"""What a profile promises about PCIe."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, StringConstraints

from railcheck.inventory.section import Section

PciAddress = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$")]


class PcieContract(Section):
    generation: PositiveInt | None = None
    """PCIe generation of each GPU's link."""
    width: PositiveInt | None = None
    """Lanes of each GPU's link."""
    bar1_mib: PositiveInt | None = None
    """The least size of each GPU's BAR1. Set it to accept a card that runs with a small one."""
    acs_redirect: bool | None = None
    """Whether switch ports between GPUs and adapters redirect. Unset, they must not, except in
    virtual machines, on Grace, behind ConnectX-8 and where ATS is in use."""
    acs_control: dict[PciAddress, Annotated[int, Field(ge=0, le=0x7F)]] = Field(default={})
    """The exact ACS control value of bridges, such as `"0000:02:00.0": 0x1d`, where a vendor sets one."""
    iommu: Literal["translated", "untranslated"] | None = None
    """How the IOMMU treats GPUs and adapters. Unset, it must be off or in passthrough, except in
    virtual machines, on Grace and where ATS is in use."""
    relaxed_ordering: bool = True
    """Set it to false on a platform whose vendor turns relaxed ordering off."""
