"""A hardware profile: the contract that a node is judged against."""

from pydantic import Field

from railcheck.inventory.contracts.floors import Floors
from railcheck.inventory.contracts.gpu import GpuContract
from railcheck.inventory.contracts.host import HostContract
from railcheck.inventory.contracts.pcie import PcieContract
from railcheck.inventory.contracts.rdma import RdmaContract
from railcheck.inventory.contracts.stack import StackContract
from railcheck.inventory.section import Section


class Profile(Section):
    description: str = ""
    """A note for people."""
    host: HostContract = Field(default_factory=HostContract)
    gpu: GpuContract = Field(default_factory=GpuContract)
    pcie: PcieContract = Field(default_factory=PcieContract)
    rdma: RdmaContract = Field(default_factory=RdmaContract)
    stack: StackContract = Field(default_factory=StackContract)
    floors: Floors = Field(default_factory=Floors)
