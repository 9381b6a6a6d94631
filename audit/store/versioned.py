"""Reading stored JSON documents that carry a version."""

from pathlib import Path
from typing import TypeVar

import msgspec

from railcheck.inventory.errors import InputError

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 2**30


def load_versioned(path: Path, model: type[T], field: str, newest: int) -> T:
    """A stored document, or an `InputError`. The version is read first, as newer ones may differ at will."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise InputError(f"larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB", path)
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        header = msgspec.defstruct("Header", [(field, int)])
        version = getattr(msgspec.json.decode(data, type=header), field)
        if version > newest:
            raise InputError(
                f"has {field} {version}, from a newer railcheck; this one reads up to {newest}", path
            )
        return msgspec.json.decode(data, type=model)
    except OSError as error:
        raise InputError(f"cannot read: {error.strerror}", path) from error
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InputError(f"damaged: {error}", path) from error
