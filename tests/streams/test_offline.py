"""The offline folds, for rules that go by time alone, against the node and fleet folds themselves."""

import asyncio
import random
from itertools import chain

import msgspec
import pytest
from msgspec.structs import replace
from rich.progress import Progress

from connectors.bus.reader import read_topic
from fallow.backtest.rerun import Changes, bystanders, fleet_records
from fallow.config import load_settings
from fallow.offline.pipeline import Source, folded
from schemas.events.actions import ActionEvent
from schemas.events.idle import Event
from streams.offline import ReclaimFold, steps
from tests.support.objects import kube
from tests.support.scene import at, ms
from tests.support.traps import API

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
        kind = ("Deployment", "Job", "Workflow")[number % 3]
        owner = scene.add(kube(API.get(kind, "argoproj.io/v1alpha1"), kind, f"ml/w{number}"))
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
        # Too brief for a finding: one of this workload, one of its Kueue Workload, and a bystander.
        scene.node(node := f"brief-{number}", 3)
        queued = {"kueue.x-k8s.io/workload": f"shared-{number // 4}"}
        for name, ties in ("own", {"owner": owner}), ("queued", {"annotations": queued}), ("apart", {}):
            start = chance.uniform(20, 100)
            scene.pod(f"ml/{name}-{number}", node, start=start, end=start + 3, **ties)
    scene.write()


@pytest.mark.parametrize("seed", range(2))
def test_it_decides_as_the_whole_pipeline_does(scene, seed):
    populate(scene, random.Random(seed))

    def by_id(events):
        """A surge counts all pods, and only the reaper looks at it."""
        actions = (each for each in events if isinstance(each, ActionEvent))
        return {each.id: replace(each, data=replace(each.data, surge=None)) for each in actions}

    async def both():
        source, settings = (
            Source(scene.recording, ms(0), ms(MINUTES)),
            load_settings(scene.folder / "fallow.yaml", {}),
        )
        async with folded(source, settings, Progress(disable=True)) as done:
            topic = read_topic(done.bus, done.settings.topics().action_events)
            told = [msgspec.json.decode(each.value, type=Event) async for batch in topic for each in batch]
            without = await bystanders(done, done.settings)
            assert len(without) == 15
            records = await fleet_records(done, Changes.of(done, done.settings, without))
            return by_id(told), by_id(chain(*steps(ReclaimFold(), records, done.period.closed_ms)))

    expected, decided = asyncio.run(both())
    assert decided == expected
    assert {event.data.reason for event in expected.values()} >= {
        "snoozed",
        "do_not_disrupt",
        "shared_workload",
    }
    assert len(expected) > 40
