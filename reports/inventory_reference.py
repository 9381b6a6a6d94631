"""Every key of an inventory as documentation, generated from its JSON Schema."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from railcheck.inventory.native import InventoryFile
from railcheck.reports.templating import markdown_templates

Schema = dict[str, Any]


@dataclass(frozen=True)
class Key:
    path: str
    kind: str
    default: str
    description: str


def keys_page() -> str:
    schema = InventoryFile.model_json_schema()
    sections: dict[str, list[Key]] = {}
    for key in _keys(schema, "", schema["$defs"], {}):
        sections.setdefault(key.path.split(".")[0].removesuffix("[]"), []).append(key)
    return markdown_templates().get_template("inventory_keys.md.j2").render(sections=sections)


def _keys(model: Schema, prefix: str, models: Schema, listed: dict[str, str]) -> Iterator[Key]:
    """`listed` says where each model was spelt out, so that one used twice is listed once."""
    for name, field in model.get("properties", {}).items():
        path, description = prefix + name, " ".join(field.get("description", "").split())
        suffix, inner = _inner_model(field, models)
        if inner is None:
            default = field.get("default")
            shown = "required" if name in model.get("required", ()) else json.dumps(default)
            yield Key(
                path, _kind(field, models), "" if shown in ("null", "[]", "{}", '""') else shown, description
            )
        elif listed.setdefault(inner, path) != path:
            yield Key(path, f"as {listed[inner]}", "", description)
        else:
            yield from _keys(models[inner], f"{path}{suffix}.", models, listed)


def _inner_model(field: Schema, models: Schema) -> tuple[str, str | None]:
    for option in field.get("anyOf", [field]):
        values = option.get("additionalProperties") or next(
            iter(option.get("patternProperties", {}).values()), None
        )
        for suffix, schema in (("", option), ("[]", option.get("items")), (".NAME", values)):
            name = schema.get("$ref", "").rpartition("/")[2] if isinstance(schema, dict) else ""
            if "properties" in models.get(name, ()):
                return suffix, name
    return "", None


def _kind(field: Schema, models: Schema) -> str:
    if "$ref" in field:
        return _kind(models[field["$ref"].rpartition("/")[2]], models)
    if "anyOf" in field:
        return " or ".join(dict.fromkeys(_kind(x, models) for x in field["anyOf"] if x.get("type") != "null"))
    if "enum" in field or "const" in field:
        return ", ".join(map(str, field.get("enum") or [field["const"]]))
    if field.get("type") == "array":
        return f"list of {_kind(field['items'], models)}" if "items" in field else "list"
    kind = field.get("format") or field.get("type", "any")
    return {"string": "text", "object": "mapping"}.get(kind, str(kind))
