"""Accepted findings."""

import re
from datetime import date
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any

from pydantic import StringConstraints, field_validator

from railcheck.inventory.hostfields import HostRange
from railcheck.inventory.hosts import expand
from railcheck.inventory.section import Section


def names_check(pattern: str, check: str) -> bool:
    """`pcie`, `pcie.*` and `pcie.link` all name pcie.link."""
    return fnmatchcase(check, pattern) or check.startswith(f"{pattern}.")


class Waiver(Section):
    check: str
    """A check id, or a pattern such as `fabric.*`."""
    hosts: HostRange | None = None
    """The nodes that it applies to; all of them when left out."""
    component: str | None = None
    """One component, as reports name it; all of them when left out."""
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    """Why the finding is accepted. Reports show it."""
    expires: date
    """The last day on which it applies, as YYYY-MM-DD."""

    @field_validator("expires", mode="before")
    @classmethod
    def _year_first(cls, value: Any) -> Any:
        if isinstance(value, int | float):
            raise ValueError(f"expected a date as YYYY-MM-DD, found {value}")
        match = isinstance(value, str) and re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", value)
        return "{}-{:0>2}-{:0>2}".format(*match.groups()) if match else value

    @field_validator("hosts", "component", mode="before")
    @classmethod
    def _not_left_blank(cls, value: Any, info: Any) -> Any:
        if value is None and info.context is not None:
            raise ValueError("is blank, which would waive all of them; leave the key out if you mean that")
        return value

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(expand(self.hosts or ""))

    def covers(self, check: str, node: str, component: str | None) -> bool:
        """Whether it names this result, expired or not."""
        return (
            (self.hosts is None or node in self._names)
            and (self.component is None or self.component.lower() == (component or "").lower())
            and names_check(self.check, check)
        )
