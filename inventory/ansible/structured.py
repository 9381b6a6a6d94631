"""Ansible's YAML inventory, and the JSON that `ansible-inventory --list` prints."""

from typing import Any

from railcheck.inventory.ansible.tree import Tree
from railcheck.inventory.ansible.variables import kept
from railcheck.inventory.nearest import suggestion
from railcheck.inventory.yamlfile import refuse
from railcheck.inventory.yamltree import Document, Place

GROUP_KEYS = ("hosts", "children", "vars")


def parse_structured(document: Document) -> Document:
    tree = Tree(document.path)
    for name, body in document.data.items():
        if name != "_meta":
            _group(tree, document, (name,), name, body)
    meta = _mapping(document, ("_meta",), document.data.get("_meta"))
    for name, variables in _mapping(document, ("_meta", "hostvars"), meta.get("hostvars")).items():
        if name in tree.hosts:
            tree.hosts[name].variables |= kept(_mapping(document, ("_meta", "hostvars", name), variables))
    return tree.document()


def _group(tree: Tree, document: Document, place: Place, name: str, body: Any) -> None:
    body = _mapping(document, place, body)
    unknown = (key for key in body if key not in GROUP_KEYS)
    refuse(document, (((*place, key), f"unknown key{suggestion(key, GROUP_KEYS)}") for key in unknown))
    tree.group(name).variables |= kept(_mapping(document, (*place, "vars"), body.get("vars")))
    for entry, variables in _members(document, (*place, "hosts"), body.get("hosts")).items():
        at = (*place, "hosts", entry)
        tree.add_hosts(entry, name, _mapping(document, at, variables), document.line(at))
    for child, inner in _members(document, (*place, "children"), body.get("children")).items():
        tree.group(child).parents[name] = None
        _group(tree, document, (*place, "children", child), child, inner)


def _members(document: Document, place: Place, value: Any) -> dict[str, Any]:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return dict.fromkeys(value)
    return {value: None} if isinstance(value, str) else _mapping(document, place, value)


def _mapping(document: Document, place: Place, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        refuse(document, [(place, "expected `key: value` lines")])
    return value or {}
