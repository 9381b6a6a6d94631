"""The error that means "the user can fix this"."""

from pathlib import Path


class InputError(Exception):
    """Bad usage or a bad file. The command line prints it without a traceback and exits 2."""

    def __init__(self, cause: str, path: Path | str | None = None, line: int | None = None) -> None:
        self.cause = cause
        self.path = path
        self.line = line
        place = "".join(f"{part}:" for part in (path, line) if part is not None)
        super().__init__(f"{place} {cause}" if place else cause)
