"""The checks of one site: the built-in ones and its own."""

from railcheck.checks.engine.catalogue import Catalogue, builtin
from railcheck.inventory.model import Inventory


def catalogue_for(inventory: Inventory, *, load_code: bool = True) -> Catalogue:
    """Pass `load_code=False` for an inventory that came out of a snapshot: it may be a stranger's."""
    return builtin()
