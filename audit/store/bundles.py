"""A run as one file, for a vendor's ticket."""

import io
import tarfile
import zlib
from pathlib import Path

from railcheck.audit.store.files import write_atomically
from railcheck.audit.store.runs import REPORT_FILES, RESULTS_FILE
from railcheck.inventory.errors import InputError

TOP_FOLDER = "railcheck-run"


def check_bundle_path(target: Path) -> None:
    """Before the node is read. A slip of the hand must not cost a file."""
    if not target.parent.is_dir():
        raise InputError("no such folder", target.parent)
    if target.exists() and not _is_bundle(target):
        raise InputError("--bundle would overwrite a file that is no bundle", target)


def _is_bundle(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with tarfile.open(path, "r:gz") as archive:
            first = archive.next()
    except (OSError, EOFError, tarfile.TarError, zlib.error):
        return False
    return first is not None and first.name.startswith(f"{TOP_FOLDER}/")


def write_bundle(run: Path, extra: dict[str, str], target: Path) -> None:
    """The run with `extra` text files beside it, as a .tar.gz that `analyze` reads."""
    own = [run / name for name in (RESULTS_FILE, *REPORT_FILES)] + sorted((run / "snapshot").rglob("*"))
    contents = {str(path.relative_to(run)): path.read_bytes() for path in own if path.is_file()}
    contents |= {name: text.encode() for name, text in extra.items()}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in contents.items():
            entry = tarfile.TarInfo(f"{TOP_FOLDER}/{name}")
            entry.size, entry.mode, entry.mtime = len(data), 0o600, run.stat().st_mtime
            archive.addfile(entry, io.BytesIO(data))
    try:
        write_atomically(target, buffer.getvalue())
    except OSError as error:
        raise InputError(f"cannot write the bundle: {error.strerror}; the run is in {run}", target) from error
