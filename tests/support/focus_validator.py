"""The FinOps Foundation's focus-validator, in a Python of its own: it needs 3.12, and an older numpy."""

import re
import subprocess
import tempfile
from pathlib import Path

from tests.support.fetch import fetch_once, require
from tests.support.processes import run_to_end

VERSION = "2.2.1"
_PYTHON = "3.12"
# What it loads, which is less than it asks for. The newest pyarrow refuses the numpy that it needs.
_PINS = """
    annotated-types==0.8.0 certifi==2026.10.19.post1 charset-normalizer==3.5.3 duckdb==1.5.6 graphviz==0.21
    idna==3.22 numpy==1.26.4 pandas==2.3.3 polars==1.44.2 polars-runtime-32==1.44.2 pyarrow==22.0.0
    pydantic==2.14.4 pydantic-core==2.50.5 python-dateutil==4.0.0 pytz==2025.2 pyyaml==6.0.5 requests==2.34.2
    sqlglot==27.29.0 typing-extensions==4.16.0 typing-inspection==0.4.5 tzdata==2026.6 urllib3==2.8.1
"""

# Without these it passes over the rules for the columns that are not mandatory.
CRITERIA = (
    "ACCOUNT_NAMING_SUPPORTED",
    "BILLING_BASED_ON_PROVISIONED_RESOURCES_SUPPORTED",
    "MULTIPLE_PRICING_CATEGORIES_SUPPORTED",
    "REGION_SUPPORTED",
    "RESOURCE_TYPE_ASSIGNMENT_SUPPORTED",
    "SUB_ACCOUNT_SUPPORTED",
    "TAGGING_SUPPORTED",
    "USAGE_MEASUREMENT_SUPPORTED",
)


def validate(path):
    """The rules' ids by verdict: PASS, FAIL and SKIPPED. The validator exits with 0 whatever it finds."""
    command = [
        *(_environment() / "bin" / "python", "-I", "-m", "focus_validator.main", "--block-download"),
        *("--validate-version", "1.2", "--applicability-criteria", ",".join(CRITERIA), "--data-file", path),
    ]
    with tempfile.TemporaryDirectory() as folder:
        # It writes a log where it runs, and looks there for its own list of currencies.
        Path(folder, "focus_validator").symlink_to(_package())
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    verdicts = {"PASS": set(), "FAIL": set(), "SKIPPED": set()}
    for rule, verdict in re.findall(r"^\S+ (\S+): (PASS|FAIL|SKIPPED)\b", done.stdout, re.MULTILINE):
        verdicts[verdict].add(rule)
    assert f"Pass: {len(verdicts['PASS'])} | Fail: {len(verdicts['FAIL'])} |" in done.stdout, done.stdout
    return verdicts


def rules_file():
    return _package() / "rules" / "model-1.2.0.1.json"


def _package():
    return _environment() / "lib" / f"python{_PYTHON}" / "site-packages" / "focus_validator"


def _environment():
    def fetch(folder):
        require("micromamba")
        run_to_end(
            "micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", f"python={_PYTHON}", "pip"
        )
        install = folder / "bin" / "python", "-I", "-m", "pip", "install", "-q", "--no-deps", "--no-compile"
        run_to_end(*install, f"focus-validator=={VERSION}", *_PINS.split())

    return fetch_once(f"focus-validator-{VERSION}", fetch)
