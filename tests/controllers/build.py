"""Builds Kueue and Karpenter from their Go modules into .cache/controllers. go/go.mod has the versions."""

import os
import subprocess
from pathlib import Path

import yaml

from tests.support.paths import ROOT

_MODULE = Path(__file__).parent / "go"
_PROGRAMS = ROOT / ".cache" / "controllers"
KUEUE, KARPENTER = _PROGRAMS / "kueue", _PROGRAMS / "kwok"  # Karpenter with its provider of simulated nodes


def build():
    """Takes about 300 CPU-seconds the first time. Optimised code would take several times that."""
    _PROGRAMS.mkdir(parents=True, exist_ok=True)
    _go("build", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w", "-o", _PROGRAMS, "tool")


def manifests(module, pattern):
    """The objects in a module's YAML files, such as its CRDs."""
    folder = Path(_go("list", "-m", "-f", "{{.Dir}}", module).strip())
    texts = [file.read_text() for file in sorted(folder.glob(pattern))]
    assert texts, f"{module} has no {pattern}"
    return [obj for text in texts for obj in yaml.load_all(text, yaml.CSafeLoader) if obj]


def _go(*arguments):
    environment = os.environ | {"CGO_ENABLED": "0", "GOGC": "400", "GOMEMLIMIT": "1500MiB"}
    return subprocess.check_output(["go", *arguments], cwd=_MODULE, env=environment, text=True)
