"""Accepted findings."""

from datetime import date
from fnmatch import fnmatchcase

from railcheck.inventory.hosts import expand
from railcheck.inventory.section import Section


class Waiver(Section):
    check: str
    hosts: str | None = None
    component: str | None = None
    reason: str
    expires: date

    def covers(self, check: str, node: str, component: str | None) -> bool:
        """Whether it names this result, expired or not."""
        return (
            fnmatchcase(check, self.check)
            and (self.hosts is None or node in expand(self.hosts))
            and (self.component is None or self.component == component)
        )
