"""What a scheduled audit keeps and whom it tells."""

from pydantic import PositiveInt

from railcheck.inventory.section import Section


class NightlySettings(Section):
    retention_days: PositiveInt = 400
    """How long history is kept."""
