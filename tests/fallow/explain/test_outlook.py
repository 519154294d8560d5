"""What is foretold at minute 12 is held against what the fold then does."""

import asyncio

import pytest

from fallow.dashboard.responses.overview import WorkloadsQuery
from tests.sinks.view.lab import folded_scene, model_of
from tests.streams.folds.fleet.reclaim.cast import BARE, deployment, running
from tests.support.scene import Scene, at

RULES = {
    "plain": {"reclaim_after": "30m"},
    "soon": {"reclaim_after": "20m"},
    "graced": {"reclaim_after": "20m", "grace": "11m", "lead_time": "17m"},
    "wanted": {"on_demand": True},
    "shared": {"share_after": "20m", "reclaim_after": "2h"},
    "told": {"warn_after": "30m"},
}
MARKS = {
    "snoozed": {"fallow/snooze-until": at(24.5)},
    "exempt-a-while": {"fallow/exempt": "true", "fallow/exempt-until": at(21)},
    "capped": {"fallow/snooze-until": at(9000)},
    "exempt": {"fallow/exempt": "true"},
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    scene = Scene(tmp_path_factory.mktemp("outlook"))
    scene.config["max_snooze"] = "35m"
    scene.config["policies"] = [{"match": {"namespace": name}} | rule | BARE for name, rule in RULES.items()]
    scene.config["shared_pool"] = {"node_selector": {"tier": "shared"}}
    running(scene, "shared/shared", 50, until=60)  # a bare pod cannot be moved, but can be reclaimed
    running(scene, "plain/busy-and-exempt", 50, annotations=MARKS["exempt"], until=60)
    for name in RULES.keys() - {"shared"}:
        running(scene, f"{name}/{name}", until=60)
    for name, annotations in MARKS.items():
        running(scene, f"plain/{name}", annotations=annotations, until=60)
    running(scene, "plain/late", lambda minute: 50 * (minute < 2), until=60)
    running(scene, "plain/busy", 50, until=60)
    running(scene, "other/unruled", until=60)
    managed = deployment(scene, "plain/managed", labels={"argocd.argoproj.io/instance": "web"})
    running(scene, "plain/managed-0", owner=managed, until=60)
    return scene


async def foretold(scene, **query):
    async with folded_scene(scene, 12) as (settings, bus):
        answer = await (await model_of(settings, bus)).workloads(WorkloadsQuery(**query))
    return {row.name: row for row in answer.workloads.rows}


async def test_a_step_comes_when_it_was_foretold_and_no_other_does(lab):
    rows = await foretold(lab, sort="next.due", order="asc")
    assert {name: (row.next.kind, row.next.reason) for name, row in rows.items()} == {
        **dict.fromkeys(["plain", "soon", "graced", "late"], ("scheduled", None)),
        **dict.fromkeys(["snoozed", "capped"], ("scheduled", "snoozed")),
        **dict.fromkeys(["told", "unruled"], ("reported", None)),
        "exempt-a-while": ("scheduled", "exempt"),
        "exempt": ("withheld", "exempt"),
        "managed": ("withheld", "gitops"),
        "wanted": ("on_demand", None),
        "busy": ("not_idle", None),
        "shared": ("not_idle", None),
        "busy-and-exempt": ("withheld", "exempt"),
    }
    assert list(rows)[:2] == ["soon", "plain"]
    assert {name for name, row in rows.items() if row.can_reclaim} == {*RULES, "late"} - {"shared"}

    result = await asyncio.to_thread(lab.replay, end=60)
    came = {kind: {} for kind in ("warned", "planned")}
    for event in result.told("action."):
        came.get(event["type"].rpartition(".")[2], {})[event["owner"]["name"]] = at(event["minute"])
    assert came["planned"] == {name: row.next.due for name, row in rows.items() if row.next.due}
    warnings = {name: row.next.warning for name, row in rows.items() if row.next.warning}
    assert came["warned"] == warnings | {"soon": at(10)}
