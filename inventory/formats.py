"""Telling an inventory's format by its content."""

from pathlib import Path

from railcheck.inventory.yamlfile import load_document
from railcheck.inventory.yamltree import Document


def read_inventory(path: Path) -> Document:
    return load_document(path)
