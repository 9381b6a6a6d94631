"""Hand-written YAML files as models, with errors that name file, line and cause."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from railcheck.inventory.errors import InputError
from railcheck.inventory.nearest import quoted, suggestion
from railcheck.inventory.textfile import read_text
from railcheck.inventory.yamltree import MAX_YAML_BYTES, Document, Place, parse_yaml

MAX_PROBLEMS = 20
_REPAIR_ROUNDS = 6

ModelT = TypeVar("ModelT", bound=BaseModel)
Problem = tuple[Place, str]


def load_yaml(path: Path) -> Any:
    """Plain values. Keys are always text, as are `no`, `on`, `010`, `1e3`, `28.40` and dates."""
    return load_document(path).data


def load_model(path: Path, model: type[ModelT]) -> ModelT:
    """The file as a model. Each value is read as the type that its field asks for."""
    return validate(load_document(path), model)


def load_document(path: Path) -> Document:
    """For a caller that has more to check: pass it to `validate`, then to `refuse`."""
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path)


def validate(document: Document, model: type[ModelT]) -> ModelT:
    if document.data is None:
        raise InputError("is empty", document.path)
    _refuse_newer(document, model)
    context = {"folder": os.path.dirname(os.path.abspath(document.path))}
    for _ in range(_REPAIR_ROUNDS):
        try:
            validated = model.model_validate(document.data, context=context)
        except ValidationError as error:
            details = error.errors(include_url=False)
        else:
            refuse(document, _switches_for_numbers(model, document.data))
            return validated
        if not sum(_repair(document, model, each) for each in details):
            break
    raise _refusal(document, list(islice(_problems(model, details), MAX_PROBLEMS + 1)))


def refuse(document: Document, problems: Iterable[Problem]) -> None:
    """Raise one `InputError` for these problems, if there are any."""
    if found := list(islice(problems, MAX_PROBLEMS + 1)):
        raise _refusal(document, found)


def _refusal(document: Document, problems: list[Problem]) -> InputError:
    placed = [(document.line(place), _prefix(document, place) + cause) for place, cause in problems]
    (line, cause), *rest = sorted(dict.fromkeys(placed[:MAX_PROBLEMS]), key=lambda each: each[0] or 0)
    lines = [cause, *(str(InputError(text, document.path, at)) for at, text in rest)]
    if len(problems) > MAX_PROBLEMS:
        lines.append("... and more")
    return InputError("\n".join(lines), document.path, line)


def _prefix(document: Document, place: Place) -> str:
    keys = (key for _, key in document.steps(place))
    name = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in keys)
    return f"{name.removeprefix('.')}: " if name else ""


def _refuse_newer(document: Document, model: type[BaseModel]) -> None:
    """First, because a newer file's other keys would all look like mistakes."""
    version = document.data.get("version") if isinstance(document.data, dict) else None
    known = [each for each in _choices(model, ("version",)) if isinstance(each, int)]
    if known and str(version).isdecimal() and len(str(version)) < 30 and int(str(version)) > max(known):
        cause = f"version {version} is newer than this railcheck reads ({max(known)}); upgrade railcheck"
        raise InputError(cause, document.path, document.line(["version"]))


def _repair(document: Document, model: type[BaseModel], error: ErrorDetails) -> bool:
    """Read a value again as its field wants it, where only one reading is possible."""
    steps, kind, value = document.steps(error["loc"]), error["type"], error["input"]
    if not steps or kind in ("missing", "value_error"):
        return False
    container, key = steps[-1]
    if kind == "extra_forbidden":
        return key == error["loc"][-1] and _respell_key(document, container, key, _keys(model, error["loc"]))
    if container[key] is not value and container[key] != value:
        return False
    text = document.sources.get((id(container), key), (0, None))[1]
    spellings = {_loose(each): each for each in _choices(model, error["loc"])}
    if kind == "literal_error" and text is not None and _loose(text) in spellings:
        container[key] = spellings[_loose(text)]
    elif value is None and isinstance(container, dict) and _keys(model, error["loc"]):
        del container[key]
    elif kind == "string_type" and text and value is not None:
        container[key] = text
    elif (
        kind in ("tuple_type", "list_type", "set_type", "frozen_set_type")
        and text
        and key == error["loc"][-1]
    ):
        container[key] = [value]
        document.containers.append(container[key])
        document.sources[id(container[key]), 0] = document.sources[id(container), key]
    else:
        return False
    return True


def _respell_key(document: Document, mapping: dict[Any, Any], key: str | int, valid: list[str]) -> bool:
    name = next((each for each in valid if _loose(each) == _loose(key)), None)
    if name is None or name in mapping:
        return False
    mapping[name] = mapping.pop(key)
    document.sources[id(mapping), name] = document.sources.get((id(mapping), key), (1, None))
    return True


def _loose(word: object) -> str:
    return str(word).strip().lower().replace("-", "_").replace(" ", "_")


def _problems(model: type[BaseModel], errors: list[ErrorDetails]) -> Iterator[Problem]:
    # A misspelt key is one mistake, not an unknown key and a missing one.
    misspelt = {each["loc"][:-1] for each in errors if each["type"] == "extra_forbidden"}
    for error in errors:
        if error["type"] != "missing" or error["loc"][:-1] not in misspelt:
            yield error["loc"], _cause(model, error)


def _switches_for_numbers(model: type[BaseModel], data: Any, place: Place = ()) -> Iterator[Problem]:
    """pydantic reads `true` as 1. Its strict mode would also refuse `010` and `1e3`, which are text here."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, dict | list):
            yield from _switches_for_numbers(model, value, (*place, key))
        elif isinstance(value, bool) and _wants_number(model, (*place, key)):
            yield (*place, key), f"expected a number, found {str(value).lower()}"


def _wants_number(model: type[BaseModel], place: Place) -> bool:
    # A lone value may stand for a list of one.
    types = [*_types_at(model, (*place, 0)), *map(type, _choices(model, place))]
    return bool not in types and (int in types or float in types)


def _cause(model: type[BaseModel], error: ErrorDetails) -> str:
    kind, place, value = error["type"], error["loc"], error["input"]
    if kind == "extra_forbidden":
        return "unknown key" + suggestion(place[-1], _keys(model, place))
    if kind == "missing":
        return f"{quoted(place[-1])} is required"
    if kind in ("value_error", "assertion_error"):
        return error["msg"].partition(", ")[2]
    if kind == "literal_error" and (choices := _choices(model, place)):
        return f"{_shown(value)} is not allowed" + suggestion(value, map(str, choices))
    if kind in ("model_type", "dict_type", "model_attributes_type"):
        return f"expected `key: value` lines, found {_shown(value)}"
    if kind in ("tuple_type", "list_type"):
        return f"expected a list, found {_shown(value)}"
    if kind.startswith("date_"):
        return f"expected a date as YYYY-MM-DD, found {_shown(value)}"
    wanted = error["msg"].replace("Input should be", "expected").partition(", unable to")[0]
    return f"{wanted}, found {_shown(value)}"


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else quoted(value)


def _keys(model: type[BaseModel], place: Place) -> list[str]:
    """The keys that are valid beside the one at this place."""
    return [key for each in _types_at(model, place[:-1]) for key in _fields(each)]


def _choices(model: type[BaseModel], place: Place) -> list[Any]:
    literals = (each for each in _types_at(model, place) if get_origin(each) is Literal)
    return [choice for each in literals for choice in get_args(each)]


def _types_at(model: type[BaseModel], place: Place) -> list[Any]:
    types: list[Any] = [model]
    for part in place:
        inner = [leaf for each in types for child in _children(each, part) for leaf in _alternatives(child)]
        # pydantic also puts the name of a union's branch in a place; that leads nowhere.
        types = inner or types
    return types


def _children(annotation: Any, part: str | int) -> list[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (dict, Mapping):
        return list(arguments[1:])
    if isinstance(part, int):
        return [each for each in arguments if each is not ... and origin is not Literal]
    fields = _fields(annotation)
    return [fields[part]] if part in fields else []


def _fields(annotation: Any) -> dict[str, Any]:
    fields = getattr(annotation, "model_fields", {})
    return {field.alias or name: field.annotation for name, field in fields.items()}


def _alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [leaf for each in get_args(annotation) for leaf in _alternatives(each)]
    return [annotation]
