"""Reading archives and compressed files. Nothing is ever unpacked under a name that the archive chose."""

import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from railcheck.inventory.errors import InputError
from railcheck.inventory.textfile import MAX_TEXT_BYTES

MAX_MEMBERS = 100_000
MAX_TOTAL_BYTES = 512 * 2**20
GZIP_MAGIC = b"\x1f\x8b"

_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith((".tar", ".tar.gz", ".tgz", ".tar.xz", ".zip"))


def members(path: Path) -> Iterator[tuple[str, bytes]]:
    """The name and content of each regular file, within the limits."""
    total = 0
    try:
        for number, (name, size, file) in enumerate(_entries(path)):
            total += size
            if size > MAX_TEXT_BYTES:
                raise InputError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB", path)
            if number >= MAX_MEMBERS or total > MAX_TOTAL_BYTES:
                raise InputError(
                    f"holds more than {MAX_MEMBERS:,} files or {MAX_TOTAL_BYTES >> 20} MiB", path
                )
            if file:
                yield name, file.read(size)
    except _DAMAGE as error:
        raise InputError(f"cannot read the archive: {error}", path) from error


def _entries(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                yield entry.filename, entry.file_size, None if entry.is_dir() else archive.open(entry)
    else:
        with tarfile.open(path) as tar:
            for member in tar:
                yield member.name, member.size, tar.extractfile(member) if member.isfile() else None


def read_maybe_gzip(path: Path) -> bytes:
    """A file's bytes, inflated if it is a rotated log."""
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == GZIP_MAGIC else file
            data = source.read(MAX_TEXT_BYTES + 1)
    except _DAMAGE as error:
        raise InputError(f"cannot read: {getattr(error, 'strerror', None) or error}", path) from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"larger than the limit of {MAX_TEXT_BYTES >> 20} MiB", path)
    return data
