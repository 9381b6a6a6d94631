"""Keeping two runs from doing the same work at once. A lock ends with its process, however that ends."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from railcheck.audit.store.files import make_private_folder


class LockedError(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def locked(path: Path, is_folder: bool = False) -> Iterator[None]:
    """Hold a file or a folder, which is made if need be. Where no lock can be had, go on without."""
    with contextlib.ExitStack() as stack:
        try:
            make_private_folder(path if is_folder else path.parent)
            descriptor = os.open(path, os.O_DIRECTORY if is_folder else os.O_CREAT | os.O_RDWR, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise LockedError from error
        except OSError:
            pass  # A read-only home, or a file system without locks, must not cost the audit.
        yield
