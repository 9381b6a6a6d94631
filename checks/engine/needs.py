"""Reading a function's signature as a list of the facts that it needs."""

import inspect
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

from msgspec import Struct

from railcheck.checks.model.fact import Unseen

FactType = Any


class Need(Struct, frozen=True):
    fact: FactType
    """The type asked for, such as `Gpus` or `Fleet[Gpus]`."""
    wrapper: type | None
    """`Fleet`, `Peers` or `Samples`."""
    inner: FactType
    accepts_none: bool
    accepts_unseen: bool


def need(annotation: Any) -> Need:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    (fact,) = (option for option in options if option not in (type(None), Unseen))
    wrapper = typing.get_origin(fact)
    inner = typing.get_args(fact)[0] if wrapper else fact
    return Need(fact, wrapper, inner, type(None) in options, Unseen in options)


@cache
def annotations(function: Callable[..., Any]) -> tuple[Any, ...]:
    hints = _hints(function)
    names = [
        each.name
        for each in inspect.signature(function).parameters.values()
        if each.kind is not each.KEYWORD_ONLY
    ]
    if missing := [name for name in names if name not in hints]:
        raise TypeError(f"{function.__name__}: parameter {missing[0]} needs the type of a fact")
    return tuple(hints[name] for name in names)


@cache
def needs_of(function: Callable[..., Any]) -> tuple[Need, ...]:
    return tuple(map(need, annotations(function)))


def yielded_by(function: Callable[..., Any]) -> FactType:
    return _hints(function)["return"]


@cache
def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    return typing.get_type_hints(function)
