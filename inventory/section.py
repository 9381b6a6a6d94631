"""The base of every model that a user writes by hand."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    # Deferred, so that a command pays only for the models that it uses.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True)
