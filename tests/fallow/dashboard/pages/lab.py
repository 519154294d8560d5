"""A simulated cluster of 11 cards, folded for two hours, with its dashboard served. A card costs 1 an hour.

| Node | Rack | Cards | Holds |
| n1 | a | 4 | trainer: 2 cards, at 40% and in the second hour 80%. dark: 1 card, never measured. |
| n2 | b | 4 | notebook: 2 cards, idle throughout |
| n3 | b | 1 | server, until the reaper stops it after 30 minutes |
| n4 | b | 2 | nothing: it is cordoned |

The pod `big` waits through the second hour for 3 cards on one node.
"""

from contextlib import asynccontextmanager, closing
from typing import NamedTuple

from rich.progress import Progress

from common.bus import Bus
from connectors.bus.control_reader import relayed
from fallow.config import load_settings
from fallow.dashboard.app import listening, make_app
from fallow.dashboard.model import Model
from fallow.offline.pipeline import Source, folded
from fallow.storage import ledger_location
from schemas.records.control import Acted
from schemas.records.ownership import Owner
from schemas.settings.config import Settings
from sinks.ledger.sink import book_topic
from sinks.ledger.store import Ledger
from tests.support.objects import GPU, kube
from tests.support.queues import RACK, waiting_pod
from tests.support.scene import Scene, at, ms

_END = 120
END_MS = ms(_END)
_MEMORY_MIB = 16_000

PAGES = [
    "/",
    "/advice",
    "/control",
    "/workload?namespace=speech&kind=StatefulSet&name=notebook",
    "/pods?node=n1",
    "/pod?namespace=vision&name=trainer-0",
    "/topology",
    "/costs",
    "/actions",
]


class Lab(NamedTuple):
    url: str
    settings: Settings
    bus: Bus
    model: Model


@asynccontextmanager
async def running_lab(folder, *, suffix="", simulated=True, is_read=True, more=None, **dashboard):
    """`suffix` is added to every name, label and annotation that people choose. `more` alters the scene."""
    scene = Scene(folder)
    acted = _build(scene, suffix)
    scene.config["dashboard"] = {"listen": "127.0.0.1:0"} | dashboard
    if more:
        more(scene)
    scene.write()
    source = Source(scene.recording, ms(0), END_MS, usage=True, relayed=[relayed(acted, acted.sent_ms)])
    async with folded(source, load_settings(folder / "fallow.yaml", {}), Progress(disable=True)) as done:
        settings, bus = done.settings, done.bus
        assert done.letters.first == []
        await bus.send([acted.message(settings.topics())])
        with closing(Ledger(ledger_location(settings), "UTC")) as ledger:
            await book_topic(bus, settings.topics(), ledger)
        model = Model(settings, bus, simulated=simulated)
        if is_read:
            await model.catch_up()
        async with listening(make_app(settings, bus, model)) as url:
            yield Lab(url, settings, bus, model)


def _build(scene, suffix):
    """Gives the reaper's record of what it did."""
    scene.config["topology"] = [RACK]
    scene.config["policies"] = [
        {"name": "notebooks", "match": {"framework": "notebook"}, "reclaim_after": "3h"},
        {"name": "servers", "match": {"framework": "serving"}, "warn_after": "1d", "priority": 9000},
    ]

    def node(name, rack, cards, model="A10G", **more):
        labels = {RACK: rack + suffix, f"{GPU}.product": model + suffix, f"{GPU}.memory": str(_MEMORY_MIB)}
        resources = {GPU: cards, "cpu": 16, "memory": "64Gi"}
        scene.node(name + suffix, cards, labels=labels, resources=resources, **more)

    def pod(team, name, kind, framework, node_name, cards, end=None, annotations=None):
        namespace, labels = team + suffix, {"team": team + suffix, "fallow/framework": framework}
        api = "batch/v1" if kind == "Job" else "apps/v1"
        owner = scene.add(kube(api, kind, f"{namespace}/{name}{suffix}", spec={}))
        resources = {GPU: cards, "cpu": 4, "memory": "8Gi"}
        more = {"labels": labels, "annotations": annotations, "owner": owner, "end": end}
        return scene.pod(f"{namespace}/{name}-0{suffix}", node_name + suffix, resources, **more)

    def measure(node_name, cards, holder, percent, memory_percent, end=_END):
        escaped = suffix.replace('"', r"\"")
        holder = holder and holder.replace("/", f"{escaped}/") + escaped
        fields = {"DEV_FB_USED": _MEMORY_MIB * memory_percent // 100}
        for card in cards:
            scene.gpu(node_name + escaped, card, holder, percent, end=end, every=1, fields=fields)

    node("n1", "a", 4)
    node("n2", "b", 4)
    node("n3", "b", 1)
    node("n4", "b", 2, "H100", spec={"unschedulable": True})
    scene.node("plain", 0, labels={f"{GPU}.count": None, f"{GPU}.product": None}, resources={"cpu": 8})

    pod("vision", "trainer", "Job", "training", "n1", 2)
    snooze = {"fallow/snooze-until": at(600), "fallow/snooze-reason": f"a demo{suffix}"}
    pod("vision", "dark", "StatefulSet", "serving", "n1", 1, annotations=snooze)
    pod(
        "speech", "notebook", "StatefulSet", "notebook", "n2", 2, annotations={"fallow/owner": f"ops{suffix}"}
    )
    server = pod("speech", "server", "StatefulSet", "serving", "n3", 1, end=31)
    scene.add(waiting_pod(f"vision{suffix}/big{suffix}", {GPU: 3}, labels={"team": f"vision{suffix}"}), 60)

    measure("n1", (0, 1), "vision/trainer-0", lambda minute: 40 if minute < 60 else 80, 50)
    measure("n2", (0, 1), "speech/notebook-0", 0, 20)
    measure("n2", (2, 3), None, 0, 0)
    measure("n3", (0,), "speech/server-0", 0, 20, end=31)
    return Acted(
        id="stop",
        sent_ms=ms(30),
        namespace=f"speech{suffix}",
        owner=Owner("StatefulSet", f"server{suffix}"),
        spell="server",
        action="reclaim",
        did="scaled it to zero",
        pod_uids=[server["metadata"]["uid"]],
        team=f"speech{suffix}",
    )
