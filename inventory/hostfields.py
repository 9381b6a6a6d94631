"""Field types for hosts."""

from typing import Annotated, Any

from pydantic import AfterValidator, GetPydanticSchema, ValidationInfo
from pydantic_core import core_schema

from railcheck.inventory.errors import InputError
from railcheck.inventory.hosts import check_name, count


def _valid_range(patterns: list[str], info: ValidationInfo) -> str:
    pattern = ",".join(patterns)
    try:
        if not count(pattern):
            raise ValueError("names no hosts")
    except InputError as error:
        raise ValueError(error.cause) from None
    if "@" in pattern and info.context is None:
        raise ValueError("@group is read only in an inventory file")
    return pattern


def _range_schema(*_: Any) -> core_schema.CoreSchema:
    text, texts = core_schema.str_schema(), core_schema.list_schema(core_schema.str_schema())
    listed = core_schema.no_info_before_validator_function(
        lambda value: [value] if isinstance(value, str) else value, texts
    )
    as_text = core_schema.plain_serializer_function_ser_schema(str, return_schema=text)
    return core_schema.with_info_after_validator_function(_valid_range, listed, serialization=as_text)


def _range_json_schema(*_: Any) -> dict[str, Any]:
    return {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}


def _valid_name(name: str) -> str:
    try:
        return check_name(name)
    except InputError as error:
        raise ValueError(error.cause) from None


HostRange = Annotated[str, GetPydanticSchema(_range_schema, _range_json_schema)]
"""A host range, which a file may also write as a list of ranges."""
HostName = Annotated[str, AfterValidator(_valid_name)]
