"""Recognising command output that someone saved by hand."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from railcheck.checks.engine.catalogue import Catalogue
from railcheck.checks.engine.prompts import HOST, prompts_in
from railcheck.checks.engine.secrets import without_secrets
from railcheck.checks.model.command import Command
from railcheck.checks.model.snapshot import Capture, Failure, Record, Scope
from railcheck.inventory.hosts import expand

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_HOST_PREFIX = re.compile(rf"({HOST}):(?: |$)")
_HOST_BANNER = re.compile(r"^-{15,}\n([\w.,\[\]-]+)(?: \(\d+\))?\n-{15,}\n", re.MULTILINE)
_SYSLOG = re.compile(rf"^(?:\w{{3}} +\d+ [\d:.]+|[\d-]{{10}}T\S+) ({HOST}) kernel: ", re.MULTILINE)
_FANOUT_COMPLAINT = re.compile(r"(?:pdsh@[\w.-]+|clush): ([\w.,\[\]-]+)(?: \(\d+\))?: (.*)")
_PREFIXED_SHARE = 0.9
MAX_QUOTE_CHARS = 120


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


@dataclass(frozen=True)
class _Part:
    """What one host said in one file."""

    file: SavedFile
    host: str | None
    text: str
    commands: tuple[Command, ...]


def recognise(files: Iterable[SavedFile], catalogue: Catalogue, folder: str = "") -> Recognised:
    """`folder` names the node if loose files turn out to be different commands' output."""
    parts = [part for file in files for part in _parts(file, catalogue)]
    loose = [part for part in parts if part.host is None and part.commands]
    # The same commands in every file mean a file for each node; different ones, a folder for one.
    one_node = len({part.commands for part in loose}) > 1
    captures: dict[tuple[Scope, str], Capture] = {}
    for part in parts:
        origin = part.file.origin
        host = part.host or (folder if one_node else _named_in(part.text) or part.file.fallback)
        text = without_secrets(part.text) if part.commands else ""
        for command in part.commands:
            name = f"{origin} {part.host or ''}".strip() if command.scope is Scope.PROBE else host
            capture = captures.setdefault((command.scope, name), Capture(command.scope, name))
            capture.labels["node"] = host
            capture.records.append(Record(command.name, text, origin=origin))
            if command.scope is Scope.PROBE:
                for each in (command.participants and command.participants(part.text)) or [host]:
                    captures.setdefault((Scope.NODE, each), Capture(Scope.NODE, each))
    strangers = [part for part in parts if not part.commands]
    for part in strangers:
        # Its neighbours in the file answered, so the same was asked of this host.
        if part.host and part.host != part.file.host:
            capture = captures.setdefault((Scope.NODE, part.host), Capture(Scope.NODE, part.host))
            said = without_secrets(part.text.strip().partition("\n")[0])[:MAX_QUOTE_CHARS]
            capture.failure = Failure("not-seen", f"{part.file.origin} has no usable output from it: {said}")
    return Recognised(list(captures.values()), [x.file.origin for x in strangers if x.host == x.file.host])


def without_escapes(text: str) -> str:
    return _ESCAPE.sub("", text) if "\x1b" in text else text


def _named_in(text: str) -> str | None:
    named = {*(each.host for each in prompts_in(text)), *_SYSLOG.findall(text)}
    return named.pop() if len(named) == 1 else None


def _parts(file: SavedFile, catalogue: Catalogue) -> list[_Part]:
    text = without_escapes(file.text)
    by_host = _split_by_banner(text) or _split_by_prefix(text)
    parts = [_Part(file, host, said, _commands(said, catalogue)) for host, said in by_host.items()]
    # `srun -l` numbers the tasks, and there the lines' own host names say more.
    named = tuple({each: None for part in parts for each in part.commands if each.by_host})
    if named and all(map(str.isdecimal, by_host)):
        others = [replace(x, commands=tuple(c for c in x.commands if c not in named)) for x in parts]
        whole = _Part(file, file.host, text, named)
        if all(len(each.by_host(text)) for each in named if each.by_host):
            return [*_split_by_content(whole), *(part for part in others if part.commands)]
    if any(part.commands for part in parts):
        return parts
    return _split_by_content(_Part(file, file.host, text, _commands(text, catalogue)))


def _split_by_content(whole: _Part) -> list[_Part]:
    """A job's log names the host on each line. Other commands in the same file keep all of it."""
    parts, rest = [], []
    for command in whole.commands:
        by_host = command.by_host(whole.text) if command.by_host else {}
        if len(by_host) > 1:
            parts += [_Part(whole.file, host or whole.host, x, (command,)) for host, x in by_host.items()]
        elif any(by_host) and whole.host is None:
            parts.append(_Part(whole.file, next(iter(by_host)), whole.text, (command,)))
        else:
            rest.append(command)
    return [*parts, _Part(whole.file, whole.host, whole.text, tuple(rest))] if rest or not parts else parts


def _commands(text: str, catalogue: Catalogue) -> tuple[Command, ...]:
    found = (each.command for each in catalogue.readers if each.recognise and each.recognise(text))
    return tuple(dict.fromkeys(filter(None, found)))


def _split_by_banner(text: str) -> dict[str, str]:
    """`dshbak -c` and `clush -b` print a host range between two rules, above what those hosts said."""
    pieces = _HOST_BANNER.split(text)
    by_host: dict[str, str] = {}
    for hosts, said in zip(pieces[1::2], pieces[2::2], strict=True):
        for host in expand(hosts):
            by_host[host] = by_host.get(host, "") + said
    return by_host


def _split_by_prefix(text: str) -> dict[str, str]:
    """pdsh and clush put `host: ` before every line."""
    lines = [line for line in text.split("\n") if line.strip()]
    by_host: dict[str, list[str]] = {}
    bare, allowed = 0, max(2, len(lines) * (1 - _PREFIXED_SHARE))
    for line in lines:
        if complaint := _FANOUT_COMPLAINT.match(line):
            for host in expand(complaint[1]):
                by_host.setdefault(host, []).append(complaint[2])
        elif match := _HOST_PREFIX.match(line):
            by_host.setdefault(match[1], []).append(line[match.end() :])
        elif (bare := bare + 1) > allowed:
            return {}
    return {host: "\n".join(said) + "\n" for host, said in by_host.items()}
