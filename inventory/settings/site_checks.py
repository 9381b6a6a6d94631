"""Checks that a site adds or turns off."""

from railcheck.inventory.section import Section


class SiteChecks(Section):
    skip: tuple[str, ...] = ()
    """Check ids, or patterns such as `fabric.*`, that are never run."""
