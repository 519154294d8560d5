"""The wheel, with this environment's dependencies. `make installs` tries fresh ones, on each Python."""

import shutil
import sys
import tomllib
from zipfile import ZipFile

import pytest
from uv import find_uv_bin

from tests.install.installing import ROOT, build_wheel, check_demo, run_in
from tests.support.processes import run_to_end

PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From no more than .dockerignore lets through, as the image builds it."""
    source = tmp_path_factory.mktemp("source")
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!") and (path := ROOT / line[1:]).is_dir():
            shutil.copytree(path, source / path.name, ignore=shutil.ignore_patterns("__pycache__"))
        elif line.startswith("!"):
            shutil.copy(path, source)
    return build_wheel(source, tmp_path_factory.mktemp("dist"))


def test_it_holds_every_file_of_the_packages_and_no_other(wheel):
    files = (path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.is_file())
    wanted = {str(path.relative_to(ROOT)) for path in files if "__pycache__" not in path.parts}
    with ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


def test_its_demo_runs_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    install = [find_uv_bin(), "pip", "install", "--offline", "--no-cache", "--no-deps", wheel]
    run_to_end(*install, f"--python={sys.executable}", f"--target={site}")
    where = run_in(tmp_path, sys.executable, "-c", "import fallow; print(fallow.__file__)", python_path=site)
    assert where.startswith(str(site))
    check_demo(tmp_path, site / "bin" / "fallow", python_path=site)
