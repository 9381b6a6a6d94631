"""YAML text as plain values that remember their lines, within stated limits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from railcheck.inventory.errors import InputError
from railcheck.inventory.nearest import quoted

MAX_YAML_BYTES = 8 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 500_000
"""Keys and values, with each alias counted at the size of what it repeats."""
MAX_EXPANDED_CHARS = 4 * MAX_YAML_BYTES

Place = tuple[str | int, ...]

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_LARGE = (
    f"larger than the limit of {MAX_VALUES:,} values or {MAX_EXPANDED_CHARS // 2**20} MiB of text, "
    "with aliases expanded"
)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,29}|0x[0-9a-fA-F]{1,32}")
_DECIMAL = re.compile(r"-?[0-9]{1,20}\.[0-9]{1,20}")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_STANDARD_TAG = "tag:yaml.org,2002:"
# `vault` and `unsafe` are Ansible's marks on text.
_TEXT_TAGS = {"!", f"{_STANDARD_TAG}str", "!vault", "!unsafe"}
_PLAIN_TAGS = {None, *(_STANDARD_TAG + name for name in ("int", "float", "bool", "null", "map", "seq"))}


@dataclass
class Document:
    path: Path
    data: Any = None
    sources: dict[tuple[int, str | int], tuple[int, str | None]] = field(default_factory=dict)
    """By a container's id and a key in it: the line, and a scalar's text as written."""
    containers: list[Any] = field(default_factory=list)
    """Kept alive, so that no id is used twice."""

    def steps(self, place: Iterable[str | int]) -> list[tuple[Any, str | int]]:
        """Each container and key on the way to a place. Parts that the file lacks are passed over."""
        found, value = [], self.data
        for part in place:
            in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
            if in_list or (isinstance(value, dict) and part in value):
                found.append((value, part))
                value = value[part]
        return found

    def line(self, place: Iterable[str | int]) -> int | None:
        for container, key in reversed(self.steps(place)):
            if source := self.sources.get((id(container), key)):
                return source[0]
        return None


@dataclass(slots=True)
class _Value:
    data: Any
    line: int
    text: str | None = None
    values: int = 1
    chars: int = 0
    height: int = 0


@dataclass
class _Open:
    value: _Value
    anchor: str | None
    key: _Value | None = None
    merged: list[Any] = field(default_factory=list)


def parse_yaml(text: str, path: Path) -> Document:
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(f"holds the control character {control[0]!r}; is it a text file?", path, line)
    if _fewest_values(text) > MAX_VALUES:
        raise InputError(_TOO_LARGE, path)
    builder = _Builder(Document(path))
    try:
        # Events, not `yaml.load`: that recurses without bound and keeps the last of two equal keys.
        for event in yaml.parse(text, _LOADER):
            builder.take(event)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, path) from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML: {error}", path) from None
    return builder.document


def _fewest_values(text: str) -> int:
    """By punctuation alone, as parsing up to the limit takes seconds."""
    keys = sum(map(text.count, (": ", ":\n", '":"')))
    return max(2 * keys, text.count(","), text.count("- "))


def _plain(text: str) -> Any:
    """Only what is beyond doubt gets a type: `no`, `010`, `1e3` and `28.40` stay text."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _DECIMAL.fullmatch(text) and repr(float(text)) == text:
        return float(text)
    return text


class _Builder:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.open: list[_Open] = []
        self.anchors: dict[str, _Value] = {}
        self.values = 0
        self.chars = 0

    def take(self, event: Any) -> None:
        line = event.start_mark.line + 1
        tag = getattr(event, "tag", None)
        if tag not in _PLAIN_TAGS and tag not in _TEXT_TAGS:
            raise self._error(f"the tag {quoted(tag)} is not read; quote a value that starts with !", line)
        if isinstance(event, yaml.ScalarEvent):
            data = event.value if event.style or tag in _TEXT_TAGS else _plain(event.value)
            self._add(self._counted(_Value(data, line, event.value, chars=len(event.value))), event.anchor)
        elif isinstance(event, yaml.AliasEvent):
            self._add(self._counted(self._alias(str(event.anchor), line)), None)
        elif isinstance(event, yaml.CollectionStartEvent):
            value = _Value({} if isinstance(event, yaml.MappingStartEvent) else [], line, height=1)
            self.document.containers.append(value.data)
            self.open.append(_Open(self._counted(value), event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = self.open.pop()
            self._merge(closed)
            self._add(closed.value, closed.anchor)

    def _alias(self, name: str, line: int) -> _Value:
        if name not in self.anchors:
            cause = f"the alias {quoted('*' + name)} has no complete anchor above it"
            raise self._error(f"{cause}; quote a value that starts with *", line)
        to = self.anchors[name]
        return _Value(to.data, line, to.text, to.values, to.chars, to.height)

    def _counted(self, value: _Value) -> _Value:
        self.values += value.values
        self.chars += value.chars
        if len(self.open) + value.height > MAX_DEPTH:
            raise self._error(_TOO_DEEP, value.line)
        if self.values > MAX_VALUES or self.chars > MAX_EXPANDED_CHARS:
            raise self._error(_TOO_LARGE, value.line)
        return value

    def _add(self, value: _Value, anchor: str | None) -> None:
        if anchor:
            self.anchors[anchor] = value
        if not self.open:
            self._set_root(value)
            return
        parent = self.open[-1]
        into = parent.value
        into.values += value.values
        into.chars += value.chars
        into.height = max(into.height, value.height + 1)
        if isinstance(into.data, list):
            self.document.sources[id(into.data), len(into.data)] = (value.line, value.text)
            into.data.append(value.data)
        elif parent.key is None:
            parent.key = value
        else:
            self._set(parent, parent.key, value)
            parent.key = None

    def _set_root(self, value: _Value) -> None:
        if value.data is not None:
            if self.document.data is not None:
                raise self._error("a second YAML document starts here; the file must hold one", value.line)
            self.document.data = value.data

    def _set(self, parent: _Open, key: _Value, value: _Value) -> None:
        mapping = parent.value.data
        if key.text is None:
            raise self._error("a key must be text; quote a value that starts with { or [", key.line)
        if key.text == "<<":
            parent.merged += value.data if isinstance(value.data, list) else [value.data]
        elif key.text in mapping:
            first = self.document.sources[id(mapping), key.text][0]
            raise self._error(f"the key {quoted(key.text)} is already set on line {first}", key.line)
        else:
            mapping[key.text] = value.data
            self.document.sources[id(mapping), key.text] = (key.line, value.text)

    def _merge(self, closed: _Open) -> None:
        mapping, sources = closed.value.data, self.document.sources
        for other in closed.merged:
            if not isinstance(other, dict):
                raise self._error("`<<` takes a mapping or a list of mappings", closed.value.line)
            for key in other:
                if key not in mapping:
                    mapping[key] = other[key]
                    sources[id(mapping), key] = sources[id(other), key]

    def _error(self, cause: str, line: int) -> InputError:
        return InputError(cause, self.document.path, line)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> InputError:
    lines = text.split("\n")
    at, start = (mark.line + 1 if mark else None for mark in (error.problem_mark, error.context_mark))
    number = min(at or start or 1, len(lines))
    line = lines[number - 1]
    if re.match(r"[ -]*\t", line):
        return InputError("indented with a tab, which YAML forbids; indent with spaces", path, number)
    if "nesting depth" in str(error.problem):  # libyaml reads ahead, and has a limit of its own.
        return InputError(_TOO_DEEP, path, number)
    cause = f"not valid YAML: {error.problem}"
    if error.context and start and start != number:
        cause += f" ({error.context} that starts on line {start})"
    if "flow" in (error.context or "") and re.search(r"\w\[", line):
        cause += '; inside { } or [ ], quote a host range: "gpu[001-064]"'
    elif re.search(r"[:,\[-] *@", line):
        cause += "; quote a value that starts with @"
    return InputError(cause, path, number)
