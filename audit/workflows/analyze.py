"""Judging offline: a run folder, a bundle of one, or saved command output."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path, PurePosixPath

from railcheck import __version__
from railcheck.audit.store.archives import MAX_MEMBERS, MAX_TOTAL_BYTES, is_archive, members, read_maybe_gzip
from railcheck.audit.store.runs import RESULTS_FILE, new_run_folder
from railcheck.audit.store.snapshots import SnapshotFolder
from railcheck.checks.engine.catalogue import Catalogue
from railcheck.checks.engine.saved import SavedFile, recognise
from railcheck.checks.model.snapshot import Manifest, MemorySnapshot, Scope, Snapshot
from railcheck.inventory.errors import InputError
from railcheck.inventory.textfile import decode_text

Entry = tuple[PurePosixPath, bytes]


@contextmanager
def open_evidence(path: Path, catalogue: Catalogue) -> Iterator[Snapshot]:
    run = path.parent if path.name in (RESULTS_FILE, "snapshot") else path
    if SnapshotFolder.exists(run):
        yield SnapshotFolder.open(run)
    elif path.is_dir():
        yield _saved(path, _files_under(path), catalogue)
    elif not is_archive(path):
        yield _saved(path, [(PurePosixPath(path.name), read_maybe_gzip(path))], catalogue)
    else:
        entries = _without_common_folder([(PurePosixPath(name), data) for name, data in members(path)])
        if not any(name.parts == ("snapshot", "manifest.json") for name, _ in entries):
            yield _saved(path, entries, catalogue)
            return
        with tempfile.TemporaryDirectory(prefix="railcheck-") as folder:
            yield _unpacked_run(entries, Path(folder))


def store_copy(snapshot: Snapshot, out: Path) -> Path:
    """A run folder that holds this snapshot."""
    if isinstance(snapshot, SnapshotFolder) and out.resolve() == snapshot.run.resolve():
        snapshot.save_manifest()
        return out
    if isinstance(snapshot, SnapshotFolder) and out.resolve() / "previous" == snapshot.run.resolve():
        raise InputError("writing here would replace the run that is being read", out)
    copy = SnapshotFolder.create(new_run_folder(out, "analyze"), snapshot.manifest)
    for scope in Scope:
        for name in snapshot.names(scope):
            copy.add(snapshot.read(scope, name))
    return copy.run


def _files_under(folder: Path) -> Iterator[Entry]:
    total = count = 0
    paths = []
    for path in folder.rglob("*"):
        if (count := count + 1) > MAX_MEMBERS:
            raise InputError(f"holds more than the limit of {MAX_MEMBERS:,} files", folder)
        # Only regular files: opening a pipe or a device could block for ever.
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            paths.append(path)
    for path in sorted(paths):
        data = read_maybe_gzip(path)
        if (total := total + len(data)) > MAX_TOTAL_BYTES:
            raise InputError(f"holds more than the limit of {MAX_TOTAL_BYTES >> 20} MiB", folder)
        yield PurePosixPath(path.relative_to(folder)), data


def _without_common_folder(entries: list[Entry]) -> list[Entry]:
    tops = {name.parts[0] for name, _ in entries if name.parts}
    if len(tops) == 1 and tops != {"snapshot"} and any(len(name.parts) > 2 for name, _ in entries):
        return [(PurePosixPath(*name.parts[1:]), data) for name, data in entries]
    return [(name, data) for name, data in entries if name.parts]


def _unpacked_run(entries: list[Entry], folder: Path) -> SnapshotFolder:
    places = {("snapshot",), *(("snapshot", scope.value) for scope in Scope)}
    for place in sorted(places):
        folder.joinpath(*place).mkdir()
    for name, data in entries:
        if name.parts[:-1] in places and not (target := folder.joinpath(*name.parts)).is_dir():
            target.write_bytes(data)
    return SnapshotFolder.open(folder)


def _saved(path: Path, entries: Iterable[Entry], catalogue: Catalogue) -> Snapshot:
    files = [
        SavedFile(
            _text(name), decode_text(data), _text(name.parts[0]) if name.parts[1:] else None, _stem(name)
        )
        for name, data in entries
    ]
    folder = _text(path.resolve().name) if path.is_dir() else _stem(path)
    found = recognise(files, catalogue, folder)
    if not found.captures:
        raise InputError(
            "no command output that railcheck recognises; `railcheck checks --inputs` lists what it reads",
            path,
        )
    manifest = Manifest(
        railcheck=__version__,
        source="recorded",
        created=datetime.now(timezone.utc),
        inventory={},
        nodes=sorted(each.name for each in found.captures if each.scope is Scope.NODE),
        saved=True,
        unrecognised=found.unrecognised,
    )
    return MemorySnapshot(manifest, found.captures)


def _stem(path: Path | PurePosixPath) -> str:
    name = PurePosixPath(path.name.removesuffix(".gz"))
    return _text(name.stem if name.suffix[1:].isalpha() else name.name)


def _text(name: object) -> str:
    """File names need not be valid UTF-8."""
    return str(name).encode(errors="replace").decode()
