"""`fallow explain` on a recording. tests/test_live.py asks a running Fallow."""

import asyncio
import json

import pytest

from connectors.bus.sqlite import SqliteBus
from fallow.config import load_settings
from fallow.explain.sources import Target, from_recording
from streams.runtime import local_runner
from streams.runtime import stage as stages
from streams.runtime.stage import NodeStage
from tests.streams.folds.fleet.reclaim.cast import BARE, deployment, running
from tests.support.command import fallow
from tests.support.objects import GPU, kube
from tests.support.queues import waiting_pod
from tests.support.scene import at, ms


@pytest.fixture
def lab(scene):
    scene.config["policies"] = [
        {"name": "dev", "match": {"namespace": "lab"}, "reclaim_after": "1h", "on_demand": True} | BARE
    ]
    running(scene, "lab/idle", end=70)
    running(scene, "lab/busy", 80)
    running(scene, "lab/unseen", None)
    running(scene, "lab/probed", 1)
    for name, fields in {
        "lab/glimpsed": {"DEV_GPU_UTIL": 0},
        "lab/rescaled": {"DEV_GPU_UTIL": 0.93},
        "lab/frozen": {"DEV_GPU_UTIL": 0, "DEV_POWER_USAGE": 57.123},
    }.items():
        node = running(scene, name, None)["spec"]["nodeName"]
        scene.gpu(node, 0, name, None, end=20, fields=fields)
    running(scene, "lab/managed", owner=deployment(scene, labels={"argocd.argoproj.io/instance": "web"}))
    pair = scene.add(kube("apps/v1", "StatefulSet", "lab/pair", spec={}))
    running(scene, "lab/pair-0", owner=pair)
    running(scene, "lab/pair-1", 80, owner=pair)
    running(scene, "other/idle-too")
    scene.add(waiting_pod("lab/waiting", {GPU: 8}))
    scene.write()
    return scene


@pytest.mark.parametrize(
    ("pod", "minute", "words"),
    [
        (
            "lab/idle",
            20,
            [
                f"warned at {at(30)}, and it is evicted for good at {at(60)}",
                "priority 8001 or more",
                "no work showed. Peak activity 0%",
            ],
        ),
        (
            "lab/idle",
            40,
            [
                f"has been issued. If nothing changes, it is evicted for good at {at(60)}",
                "Rule dev: idle is no work for 5 min; reclaim after 1h",
            ],
        ),
        ("lab/idle", 65, [f"It was to be evicted for good at {at(60)}", f"{at(30)}  warned"]),
        ("lab/idle", 80, ["lab/idle has ended", f"{at(60)}  planned", "It last had this rule. Rule dev"]),
        (
            "lab/busy",
            20,
            ["has no finding", "Peak activity 80%", "until it has been measured idle for 5 minutes"],
        ),
        ("lab/unseen", 20, ["not all measured", "No sample comes from its node"]),
        ("lab/probed", 20, ["work showed in 5 of them", "health probe", "reclaim_light_use"]),
        (
            "lab/glimpsed",
            20,
            ["by GPU utilisation; no work", "point readings", "DCGM_FI_PROF_GR_ENGINE_ACTIVE"],
        ),
        ("lab/rescaled", 20, ["not all measured", "may be a ratio"]),
        ("lab/frozen", 20, [f"has repeated one reading since {at(0)}"]),
        (
            "lab/managed",
            20,
            ["Deployment web", "Argo CD would put it straight back", "RespectIgnoreDifferences"],
        ),
        ("other/idle-too", 20, ["No rule matches it", "only reported"]),
        (
            "lab/web",
            20,
            ["lab/managed has been idle", "Argo CD would put it straight back", "measured for 5 min"],
        ),
        ("lab/deployment/web", 20, ["Argo CD would put it straight back"]),
        (
            "lab/pair",
            20,
            ["2 GPU pods: 1 idle, 1 with no finding", "pair-1: measured", "pair-1 is not known to be idle"],
        ),
        ("lab/waiting", 20, ["is waiting for a node"]),
    ],
)
def test_the_story(lab, pod, minute, words):
    settings = load_settings(lab.folder / "fallow.yaml", {})
    story = asyncio.run(from_recording(lab.recording, ms(minute), None, settings, Target.parse(pod)))
    text = "\n".join([story.summary, *(line for lines in story.sections().values() for line in lines)])
    assert [each for each in words if each not in text] == [], text


def test_the_command(lab):
    lab.config["chat"] = {"slack": {}, "default_channel": "C123"}  # whose secrets only the server has
    lab.config["dashboard"] = {"listen": "0.0.0.0:8470", "tokens": {"ops": {"role": "admin"}}}
    lab.write()

    def explain(*arguments):
        return fallow("explain", *arguments, "-c", "fallow.yaml", cwd=lab.folder)

    assert "\nEvidence\n  GPU-n-idle-0: measured" in explain("lab/idle", "recording", "--at", at(40)).stdout
    assert (
        json.loads(explain("lab/managed", "recording", "-o", "json").stdout)["finding"]["finding"] == "idle"
    )
    assert "no pod or workload lab/typo is running" in explain("lab/typo", "recording").stderr
    assert "Start `fallow run` first" in explain("lab/idle").stderr


async def test_the_evidence_is_current_though_the_node_folds_checkpoint_is_old(lab, monkeypatch):
    settings, checkpoint = load_settings(lab.folder / "fallow.yaml", {}), NodeStage.checkpoint

    async def evidence():
        return (await from_recording(lab.recording, ms(40), None, settings, Target("lab", "idle"))).evidence

    def only_early(stage, table):
        return checkpoint(stage, table) if stage.folded_until_ms <= ms(3) else []

    current = await evidence()
    monkeypatch.setattr(stages, "MINUTES_AT_ONCE", 1)
    monkeypatch.setattr(local_runner, "TURN_SECONDS", 0)
    monkeypatch.setattr(NodeStage, "checkpoint", only_early)
    monkeypatch.setattr(SqliteBus, "discard", lambda *_: None)
    assert (
        await evidence()
        == current
        == [
            "GPU-n-idle-0: measured for the last 5 min by GPU utilisation, graphics activity; "
            "no work showed. Peak activity 0%."
        ]
    )
