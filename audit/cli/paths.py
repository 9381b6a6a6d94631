"""Paths on the command line."""

import os
from pathlib import Path
from typing import Any

import click

_RESULTS_START = b'{"schema":'


class UserPath(click.Path):
    """A path that need not exist, but that can be looked at. An unset shell variable is not `.`."""

    def __init__(self, file_okay: bool = True, dir_okay: bool = True) -> None:
        super().__init__(file_okay=file_okay, dir_okay=dir_okay, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("it is empty", param, ctx)
        try:
            os.stat(value)
        except FileNotFoundError:
            pass
        except OSError as error:
            self.fail(f"{os.fspath(value)!r}: {error.strerror}", param, ctx)
        return super().convert(value, param, ctx)


class RunTarget(UserPath):
    """Where a run may go: an earlier run is set aside, but nothing would save someone's own report.md."""

    def __init__(self) -> None:
        super().__init__(file_okay=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from railcheck.audit.store.runs import ACCEPTANCE_FILES, REPORT_FILES, RESULTS_FILE
        from railcheck.audit.store.snapshots import SnapshotFolder

        folder = super().convert(value, param, ctx)
        if not SnapshotFolder.exists(folder) and not _is_results(folder / RESULTS_FILE):
            for name in (RESULTS_FILE, *REPORT_FILES, *ACCEPTANCE_FILES):
                if (folder / name).exists():
                    self.fail(f"{value!r} is no run folder, and its {name} could be overwritten", param, ctx)
        return folder


def _is_results(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_RESULTS_START)) == _RESULTS_START
