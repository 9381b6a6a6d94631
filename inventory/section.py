"""The base of every model that a user writes by hand."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

SectionT = TypeVar("SectionT", bound="Section")


class Section(BaseModel):
    # Deferred, so that a command pays only for the models that it uses.
    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    def model_copy(
        self: SectionT, *, update: Mapping[str, Any] | None = None, deep: bool = False
    ) -> SectionT:
        """Without cached properties, which `update` would leave stale."""
        copy = super().model_copy(update=update, deep=deep)
        for name in copy.__dict__.keys() - type(self).model_fields.keys():
            del copy.__dict__[name]
        return copy
