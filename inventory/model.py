"""The resolved inventory: self-contained, so that a snapshot can carry it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic import Field

from railcheck.inventory.hosts import expand
from railcheck.inventory.profile import Profile
from railcheck.inventory.section import Section
from railcheck.inventory.settings.fabric import FabricContract
from railcheck.inventory.settings.nightly import NightlySettings
from railcheck.inventory.settings.probes import ProbeSettings
from railcheck.inventory.settings.risk import RiskSettings
from railcheck.inventory.settings.site_checks import SiteChecks
from railcheck.inventory.settings.ssh import SshSettings
from railcheck.inventory.settings.tenants import Tenant
from railcheck.inventory.waivers import Waiver

Thresholds = dict[str, dict[str, float]]
"""Check id, then threshold name."""


@dataclass(frozen=True)
class Node:
    """One node with everything that applies to it."""

    name: str
    group: str | None
    hardware: str | None
    profile: Profile
    ssh: SshSettings
    thresholds: Thresholds


class Group(Section):
    hosts: str
    hardware: str | None = None


class Inventory(Section):
    version: Literal[1] = 1
    ssh: SshSettings = Field(default_factory=SshSettings)
    groups: dict[str, Group] = Field(default_factory=dict)
    profiles: dict[str, Profile] = Field(default_factory=dict)
    thresholds: Thresholds = Field(default_factory=dict)
    waivers: tuple[Waiver, ...] = ()
    fabric: FabricContract = Field(default_factory=FabricContract)
    tenants: dict[str, Tenant] = Field(default_factory=dict)
    checks: SiteChecks = Field(default_factory=SiteChecks)
    probes: ProbeSettings = Field(default_factory=ProbeSettings)
    risk: RiskSettings = Field(default_factory=RiskSettings)
    nightly: NightlySettings = Field(default_factory=NightlySettings)

    @cached_property
    def nodes(self) -> dict[str, Node]:
        return {
            name: Node(
                name,
                group_name,
                group.hardware,
                self.profiles[group.hardware] if group.hardware else Profile(),
                self.ssh,
                self.thresholds,
            )
            for group_name, group in self.groups.items()
            for name in expand(group.hosts)
        }

    def node(self, name: str) -> Node:
        """A listed node, or one with no contract."""
        return self.nodes.get(name) or Node(name, None, None, Profile(), self.ssh, self.thresholds)
