"""Telling an inventory's format by its content."""

import re
from pathlib import Path
from typing import Any

from railcheck.inventory.ansible.ini import SECTION, parse_ini
from railcheck.inventory.ansible.structured import GROUP_KEYS, parse_structured
from railcheck.inventory.errors import InputError
from railcheck.inventory.hostlist import is_prompt, parse_hostlist
from railcheck.inventory.hosts import is_ipv6
from railcheck.inventory.model import Inventory
from railcheck.inventory.textfile import read_text
from railcheck.inventory.yamltree import MAX_YAML_BYTES, Document, parse_yaml

_YAML_KEY = re.compile(r"""\{|%YAML|--- +\S|["']?[\w.-]+["']? *:(\s|$)""")
_ANSIBLE_HOST = re.compile(r"\S*\[\w*:\w+(:\d+)?\]|\S+\s+(ansible|railcheck)_\w+=")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_LINES_LOOKED_AT = 3


def read_inventory(path: Path) -> Document:
    """A file of any format, as a document in railcheck's own."""
    text = _COLOUR.sub("", read_text(path, MAX_YAML_BYTES))
    if text.startswith(("#!", "$ANSIBLE_VAULT")):
        cause = "is a program or is encrypted; give railcheck the output of `ansible-inventory --list`"
        raise InputError(cause, path)
    # Blanked, not dropped, so that line numbers hold.
    rows = ["" if _is_pasted(row) else row for row in text.split("\n")]
    text = "\n".join(rows)
    lines = [line for row in rows if (line := row.strip()) and line[0] not in "#;" and line != "---"]
    if any(_YAML_KEY.match(line) for line in lines[:_LINES_LOOKED_AT]) and not _is_titled_list(lines):
        document = parse_yaml(text, path)
        return parse_structured(document) if _is_ansible(document.data) else document
    if any(map(_is_ini, lines)):
        return parse_ini(text, path)
    return parse_hostlist(text, path)


def _is_pasted(row: str) -> bool:
    return row.startswith("```") or (not row[:1].isspace() and is_prompt(row))


def _is_titled_list(lines: list[str]) -> bool:
    """`hosts:` above nothing but names."""
    return lines[0].lower() in ("hosts:", "nodes:") and not any(_YAML_KEY.match(each) for each in lines[1:])


def _is_ini(line: str) -> bool:
    if section := SECTION.fullmatch(line):
        return not re.fullmatch(r"[0-9,-]+", section[1])
    match = _ANSIBLE_HOST.match(line[:1000])
    return bool(match or " ansible_" in line) and not is_ipv6(line.strip("[]"))


def _is_ansible(data: Any) -> bool:
    if not isinstance(data, dict) or {"version", "groups"} & {key.lower() for key in data}:
        return False
    if data.keys() <= Inventory.model_fields.keys():
        return False
    return any(isinstance(body, dict) and body.keys() & GROUP_KEYS for body in data.values())
