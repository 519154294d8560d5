"""The short cut for rules that go by time alone, against the fleet fold itself."""

import asyncio
import random

import pytest
from msgspec.structs import replace
from rich.progress import Progress

from fallow.backtest.rerun import Changes, fleet_records
from fallow.backtest.timed import TimedFold
from fallow.config import load_settings
from fallow.folding import Source, folded
from fallow.minutes import steps
from schemas.actions import ActionEvent
from streams.folds.fleet import FleetFold
from tests.support.objects import kube
from tests.support.scene import at, ms

MINUTES = 180


def populate(scene, chance):
    """Workloads whose pods come, go, wake, wait for a node, and are protected for a while."""
    scene.config["shared_pool"] = {"node_selector": {"pool": "shared"}}
    scene.config["policies"] = [
        {"match": {"framework": "serving"}, "share_after": "20m", "reclaim_after": "41m30s"},
        {"match": {"framework": "training"}, "grace": "7m", "warn_after": "18m", "reclaim_after": "25m"},
        {"warn_after": "22m"},
    ]
    for number in range(15):
        owner = scene.add(kube("v1", ("Deployment", "Job", "Workflow")[number % 3], f"ml/w{number}"))
        for replica in range(chance.randint(1, 3)):
            name, start, end = f"p{number}-{replica}", chance.uniform(0, 40), chance.uniform(90, 240)
            annotations = chance.choice(
                [
                    *({}, {}, {}),
                    {"fallow/snooze-until": at(chance.uniform(50, 120))},
                    {"karpenter.sh/do-not-disrupt": f"{chance.randint(50, 100)}m"},
                    {"kueue.x-k8s.io/workload": f"shared-{number // 4}"},
                ]
            )
            scene.node(name)
            pod = scene.pod(f"ml/{name}", name, start=start, end=end, owner=owner, annotations=annotations)
            if chance.random() < 0.2:
                pod["spec"].pop("nodeName")
                pod["metadata"]["name"] += "-waits"
                unschedulable = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
                pod["status"] = {"phase": "Pending", "conditions": [unschedulable]}
                scene.add(pod, start + 30, start + 70)
            wakes = chance.uniform(0, 200)
            percent = lambda minute, wakes=wakes: 90 * (wakes <= minute < wakes + 10)  # noqa: E731
            scene.gpu(name, 0, f"ml/{name}", percent, end=MINUTES, every=1)
    scene.write()


@pytest.mark.parametrize("seed", range(2))
def test_it_decides_as_the_fleet_fold_does(scene, seed):
    populate(scene, random.Random(seed))

    async def read():
        settings = load_settings(scene.folder / "fallow.yaml", {})
        async with folded(
            Source(scene.recording, ms(0), ms(MINUTES)), settings, Progress(disable=True)
        ) as done:
            return await fleet_records(done, Changes.of(done, done.settings)), done.period.closed_ms

    def actions(fold):
        events = (each for outputs in steps(fold, records, end_ms) for each in outputs)
        return {
            e.id: replace(e, data=replace(e.data, surge=None)) for e in events if isinstance(e, ActionEvent)
        }

    records, end_ms = asyncio.run(read())
    expected = actions(FleetFold())
    assert actions(TimedFold(records)) == expected
    assert {event.data.reason for event in expected.values()} >= {
        "snoozed",
        "do_not_disrupt",
        "shared_workload",
    }
    assert len(expected) > 40
