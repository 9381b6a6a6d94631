"""The built package, outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.lab import require_module

ROOT = Path(__file__).parents[1]
PACKAGES = ("audit", "checks", "fakes", "inventory", "playbooks", "reports")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the sdist, as `python -m build` does."""
    require_module("build")
    require_module("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_under_one_name(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"railcheck"}
    sources = (
        path for package in PACKAGES for path in (ROOT / package).rglob("*.*") if path.suffix != ".pyc"
    )
    assert {f"railcheck/{path.relative_to(ROOT)}" for path in sources} <= names


def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = "import railcheck.audit.cli.main as m; print(m.__file__); m.main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "demo", "--nodes", "3", "--out", "run"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.startswith(str(tmp_path / "site"))
    assert (tmp_path / "run/report.html").stat().st_size > 10_000
