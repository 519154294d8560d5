"""Builds the wheel, and runs an installed Fallow where it cannot see the checkout."""

import subprocess
import sys
from pathlib import Path

from tests.support.command import environment
from tests.support.processes import run_to_end

ROOT = Path(__file__).parents[2]


def build_wheel(source, folder):
    run_to_end(
        sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}", cwd=source
    )
    (wheel,) = folder.glob("*.whl")
    return wheel


def run_in(folder, *command, python_path=""):
    """Returns its output. A warning fails it too, since a user would see that."""
    env = environment(PYTHONPATH=str(python_path))
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, ""), f"status {done.returncode}: {done.stderr}"
    return done.stdout


def check_demo(folder, fallow, python_path=""):
    shown = run_in(folder, fallow, "demo", python_path=python_path)
    assert shown.startswith("SIMULATED")
    assert "list 10.98" in shown  # from the bundled prices
    assert "notebooks/jupyter-eval" in (folder / "fallow-demo" / "report.html").read_text()
