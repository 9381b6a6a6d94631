"""Recognising command output that someone saved by hand."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from railcheck.checks.engine.catalogue import Catalogue
from railcheck.checks.model.command import Command
from railcheck.checks.model.snapshot import Capture, Record, Scope

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_HOST = r"[A-Za-z0-9][\w.-]{0,252}"
_HOST_PREFIX = re.compile(rf"({_HOST}):(?: |$)")
_HOST_BANNER = re.compile(r"^-{15,}\n([\w.,\[\]-]+)(?: \(\d+\))?\n-{15,}\n", re.MULTILINE)
_PROMPT = re.compile(rf"^(?:\(\S+\) )?\[?[\w.-]+@({_HOST})[: ][^\n$#]{{0,200}}[$#] +\S", re.MULTILINE)
_FANOUT_NOISE = ("pdsh@", "clush: ")
_PREFIXED_SHARE = 0.9


@dataclass(frozen=True)
class SavedFile:
    origin: str
    text: str
    host: str | None
    """The host that its folder names."""
    fallback: str
    """The node's name if nothing else gives one."""


@dataclass(frozen=True)
class Recognised:
    captures: list[Capture]
    unrecognised: list[str]


def recognise(files: Iterable[SavedFile], catalogue: Catalogue) -> Recognised:
    captures: dict[tuple[Scope, str], Capture] = {}
    unrecognised = []
    for file in files:
        parts = list(_parts(file, catalogue))
        if not any(commands for _, _, commands in parts):
            unrecognised.append(file.origin)
            continue
        for host, text, commands in parts:
            if not commands:
                unrecognised.append(f"{file.origin} ({host})")
            for command in commands:
                name = f"{file.origin} {host}" if command.scope is Scope.PROBE else host
                capture = captures.setdefault((command.scope, name), Capture(command.scope, name))
                capture.labels["node"] = host
                capture.records.append(Record(command.name, text, origin=file.origin))
    return Recognised(list(captures.values()), unrecognised)


def _parts(file: SavedFile, catalogue: Catalogue) -> Iterator[tuple[str, str, list[Command]]]:
    """Each host's text in a file, with the commands that it holds the output of."""
    text = _ESCAPE.sub("", file.text) if "\x1b" in file.text else file.text
    by_host = _split_by_banner(text) or _split_by_prefix(text)
    parts = [(host, its_text, _commands(its_text, catalogue)) for host, its_text in by_host.items()]
    if any(commands for _, _, commands in parts):
        yield from parts
    else:
        prompt = _PROMPT.search(text)
        yield file.host or (prompt[1] if prompt else file.fallback), text, _commands(text, catalogue)


def _commands(text: str, catalogue: Catalogue) -> list[Command]:
    found = (each.command for each in catalogue.readers if each.recognise and each.recognise(text))
    return list(dict.fromkeys(filter(None, found)))


def _split_by_banner(text: str) -> dict[str, str]:
    """`dshbak -c` and `clush -b` print a host range between two rules, above what those hosts said."""
    from railcheck.inventory.hosts import expand

    pieces = _HOST_BANNER.split(text)
    by_host: dict[str, str] = {}
    for hosts, said in zip(pieces[1::2], pieces[2::2], strict=True):
        for host in expand(hosts):
            by_host[host] = by_host.get(host, "") + said
    return by_host


def _split_by_prefix(text: str) -> dict[str, str]:
    """pdsh and clush put `host: ` before every line."""
    lines = [line for line in text.split("\n") if line.strip() and not line.startswith(_FANOUT_NOISE)]
    by_host: dict[str, list[str]] = {}
    bare, allowed = 0, max(2, len(lines) * (1 - _PREFIXED_SHARE))
    for line in lines:
        if match := _HOST_PREFIX.match(line):
            by_host.setdefault(match[1], []).append(line[match.end() :])
        elif (bare := bare + 1) > allowed:
            return {}
    return {host: "\n".join(said) + "\n" for host, said in by_host.items()}
