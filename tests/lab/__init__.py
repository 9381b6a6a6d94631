"""Real components for tests. One that is missing skips its tests, or fails them in CI."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


def missing(reason):
    if os.environ.get("RAILCHECK_LAB") == "required":
        pytest.fail(reason)
    pytest.skip(reason)


def require_tool(name):
    """The path of a program."""
    return shutil.which(name, path=SEARCH_PATH) or missing(f"{name} is not installed")


def require_module(name):
    if importlib.util.find_spec(name) is None:
        missing(f"the Python package {name} is not installed")


def require_root():
    if os.geteuid() != 0:
        missing("needs root")


def corpus(relative):
    """A file or folder of real output that others published, kept beside the checkout."""
    path = CORPUS / relative
    if not path.exists():
        pytest.skip(f"the corpus has no {relative}")
    return path
