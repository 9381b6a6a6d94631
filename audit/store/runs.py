"""Run folders: a snapshot, with the results and reports that were made from it."""

import itertools
import shutil
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from railcheck.audit.store.files import make_private_folder, state_folder, write_atomically
from railcheck.audit.store.snapshots import SnapshotFolder
from railcheck.audit.store.versioned import load_versioned
from railcheck.checks.model.result import RESULTS_SCHEMA, Results
from railcheck.inventory.errors import InputError

RESULTS_FILE = "results.json"
REPORT_FILES = ("report.html", "report.md")
HISTORY_LABEL = "history"
"""In a manifest: the name of the fleet that the run belongs to."""
ACCEPTANCE_FILES = {"signoff.html": "signoff-html", "signoff.md": "signoff", "defects.csv": "defects"}
"""What an acceptance run has besides, each with its format."""


def runs_folder() -> Path:
    return state_folder() / "runs"


def new_run_folder(out: Path | None, job: str) -> Path:
    """An empty place for a run: `out`, or a dated folder in the state folder.

    An earlier run in `out` moves to `out/previous`, so that it neither mixes with this one nor is
    lost to a slip of the hand.
    """
    try:
        if out is None:
            return _dated_folder(job)
        make_private_folder(out)
        if SnapshotFolder.exists(out):
            _set_aside(out)
        return out
    except OSError as error:
        raise InputError(f"cannot hold a run: {error.strerror}", out or runs_folder()) from error


def _dated_folder(job: str) -> Path:
    make_private_folder(runs_folder())
    stamp = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%SZ}-{job}"
    for attempt in itertools.count(1):
        folder = runs_folder() / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir(mode=0o700)
            break
        except FileExistsError:
            continue
    return folder


def _set_aside(run: Path) -> None:
    previous = run / "previous"
    if SnapshotFolder.exists(previous):
        shutil.rmtree(previous)
    elif previous.exists() and any(previous.iterdir()):
        raise InputError("is no run, and is in the way of the run that must be set aside", previous)
    previous.mkdir(mode=0o700, exist_ok=True)
    for name in (RESULTS_FILE, *REPORT_FILES, *ACCEPTANCE_FILES, "snapshot"):
        if (run / name).exists():
            (run / name).rename(previous / name)


def save_results(run: Path, results: Results) -> None:
    write_atomically(run / RESULTS_FILE, msgspec.json.encode(results))


def load_results(run: Path) -> Results:
    """The results in a run folder, or in a results.json named directly."""
    path = run / RESULTS_FILE if run.is_dir() else run
    if not path.exists() and SnapshotFolder.exists(run):
        raise InputError("the run did not finish; `railcheck analyze` judges what it collected", run)
    return load_versioned(path, Results, "schema", RESULTS_SCHEMA)
