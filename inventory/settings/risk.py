"""The site's inputs to the risk model."""

from railcheck.inventory.section import Section


class RiskSettings(Section):
    workload: str = "data-parallel"
    """The workload that nodes are scored for."""
