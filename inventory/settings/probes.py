"""Where probe tools are and how they are launched."""

from railcheck.inventory.section import Section


class ProbeSettings(Section):
    env: dict[str, str] = {}  # noqa: RUF012
    """Environment of every probe."""
