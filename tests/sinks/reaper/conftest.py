"""A control plane of these tests' own, since controllers and a scheduler would disturb the others."""

import re
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
import yaml

from schemas.settings.owner_kinds import BUILT_IN
from tests.sinks.chat.world import drop_proxies
from tests.sinks.reaper.bench import POOL, Bench, gpu_node
from tests.sinks.reaper.beside import Beside
from tests.sinks.reaper.pipeline import run_pipeline
from tests.support.kubernetes import run_control_plane
from tests.support.metrics_api import run_metrics_api
from tests.support.paths import ROOT
from tests.support.slack import run_slack

_STAND_INS = [
    *((kind.api_version, kind.kind) for kind in BUILT_IN if "." in kind.api_version),
    ("keda.sh/v1alpha1", "ScaledObject"),
    ("kueue.x-k8s.io/v1beta1", "Workload"),
    ("scheduling.run.ai/v2alpha2", "PodGroup"),
    ("helm.toolkit.fluxcd.io/v2", "HelmRelease"),
    *(("serving.knative.dev/v1", kind) for kind in ("Service", "Configuration", "Revision")),
    ("kubeflow.org/v1beta1", "Workspace"),
]


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    """The user `fallow` has the reading role of docs/owners.md, and the acting one where a test binds it."""
    page = (ROOT / "docs" / "owners.md").read_text()
    reading, acting = yaml.safe_load_all(re.search(r"## Rights.*?```yaml\n(.*?)```", page, re.DOTALL)[1])
    with (
        run_control_plane(tmp_path_factory.mktemp("reaper")) as plane,
        plane.controller_manager(),
        plane.scheduler(until=lambda: True),
        run_metrics_api(plane) as metrics,
    ):
        for api_version, kind in _STAND_INS:
            plane.define_crd(*api_version.split("/"), kind)
        plane.create(acting)
        plane.grant("fallow", reading["rules"])
        plane.create(gpu_node("gpu-1", 500))
        taints = [{"key": "shared", "effect": "NoSchedule"}]
        plane.create(gpu_node("shared-1", 500, labels=POOL["node_selector"], spec={"taints": taints}))
        yield SimpleNamespace(plane=plane, metrics=metrics)


@pytest.fixture
async def bench(world, tmp_path):
    async with AsyncExitStack() as stack:
        yield Bench(world, tmp_path, stack)


@pytest.fixture
async def chat(bench, monkeypatch):
    drop_proxies(monkeypatch)
    async with run_slack(bench.clock) as slack:
        yield (beside := Beside(bench, slack))
        await beside.stop()


@pytest.fixture
async def pipeline(bench, monkeypatch):
    async with run_pipeline(bench, monkeypatch) as pipeline:
        yield pipeline
