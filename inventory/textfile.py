"""Text files as people really save them: any BOM, any line ending."""

import codecs
from pathlib import Path

from railcheck.inventory.errors import InputError

MAX_TEXT_BYTES = 64 * 2**20

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text with `\\n` line endings, or an `InputError` that names the file."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read: {error.strerror}", path) from error
    if len(data) > max_bytes:
        raise InputError(f"larger than the limit of {max_bytes / 2**20:g} MiB", path)
    return decode_text(data)


def decode_text(data: bytes) -> str:
    text = data.decode(_encoding(data), errors="replace")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a")


def _encoding(data: bytes) -> str:
    for bom, name in _BOMS:
        if data.startswith(bom):
            return name
    head = data[:256]
    # UTF-16 without a BOM: ASCII text has a zero in every other byte.
    if len(head) >= 4 and head.count(0) > len(head) * 0.4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"
