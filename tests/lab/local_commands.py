"""Running a declared command's real shell text here, on this machine or on a folder that stands for it."""

import os
import subprocess

from railcheck.checks.model.command import EACH
from railcheck.checks.model.snapshot import Record
from tests.lab import SEARCH_PATH


def _run(argv, env=None, **options):
    env = {"PATH": SEARCH_PATH, "LC_ALL": "C", **(env or {})}
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, env=env, cwd=os.sep, **options)


def run_command(command, item="", moved=None, env=None, **options):
    """`moved` maps system folders to their stand-ins."""
    argv = [item if word == EACH else word for word in command.argv]
    for system, stand_in in (moved or {}).items():
        argv = [word.replace(system, str(stand_in)) for word in argv]
    done = _run(argv, env, **options)
    stdout = run_filter(command, done.stdout) if command.filter else done.stdout
    for system, stand_in in (moved or {}).items():
        stdout = stdout.replace(str(stand_in), system)
    return Record(command.name, stdout, done.stderr, done.returncode, argument=item)


def run_filter(command, text):
    done = _run(["sh", "-c", command.filter], input=text)
    assert done.stderr == ""
    return done.stdout


def write_files(folder, content):
    for name, text in content.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
