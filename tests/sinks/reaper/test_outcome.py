"""An action is applied only once the pods have gone or moved. Here no stand-in plays a missing controller."""

import pytest
from msgspec.structs import replace

from schemas.events.actions import ActionClosed
from sinks.reaper.departures import departures
from sinks.reaper.publisher import Publisher
from sinks.view.view import ReadModel
from tests.sinks.reaper.bench import pod_spec, wait_for

PAUSABLE = {
    "kind": "Deployment",
    "api_version": "apps/v1",
    "plural": "deployments",
    "suspend_field": "spec.paused",
}


@pytest.fixture
def bench(bench):
    bench.controllers = None
    return bench


async def planned_cluster(bench, name="ray", pods=1, **spec):
    owner = bench.create("ray.io/v1", "RayCluster", name, spec={})
    made = [bench.pod(f"{name}-{index}", owner=owner, spec=spec) for index in range(pods)]
    return owner, made, await bench.plan(owner, made)


async def acted(bench):
    return [each for each in await bench.read(bench.topics.control) if each["type"] == "acted"]


def end_gracefully(bench, pod):
    """No kubelet runs, so it stays until it is deleted with no grace."""
    bench.plane.request("DELETE", f"/api/v1/namespaces/{bench.namespace}/pods/{pod['metadata']['name']}")


def end_now(bench, pod):
    path = f"/api/v1/namespaces/{bench.namespace}/pods/{pod['metadata']['name']}"
    bench.plane.request("DELETE", f"{path}?gracePeriodSeconds=0")


async def test_a_field_that_stops_nothing_is_taken_back_and_told_everywhere(bench, chat):
    """The real controller keeps the pods of a paused Deployment running."""
    chat.configure(owner_kinds=[PAUSABLE])
    web = bench.scaled()
    await bench.plan(web)
    await chat.run()
    assert await bench.turn() == []
    assert bench.plane.get(web)["spec"]["paused"]
    assert await bench.turn(4.5) == []
    bench.restart()
    assert await bench.turn(0.6) == ["refused: no_effect"]

    summary = bench.last["summary"]
    assert f"but {bench.pods()[0]['metadata']['name']} kept running. It has taken the change back." in summary
    assert "paused" not in bench.plane.get(web)["spec"] and not bench.last["will_retry"]
    assert ("NotReclaimed", "Deployment") in bench.kube_events()
    assert await acted(bench) == []
    posts = len(chat.slack.messages)
    await chat.run()
    assert len(chat.slack.messages) == posts + 1 and summary in chat.slack.messages[-1].text
    view = ReadModel(bench.bus, bench.topics)
    await view.read_newer(0)
    assert summary in [each.summary for each in view.log.after(0)] and not view.standing.acted()

    bench.restart()
    await bench.plan(web)
    assert await bench.turn(1) == ["refused: backing_off"]


async def test_a_move_with_no_room_in_the_pool_is_taken_back(bench):
    web = bench.scaled(pod={"nodeSelector": {"kubernetes.io/hostname": "gpu-1"}})
    await bench.plan(web, action="share")
    assert await bench.turn() + await bench.turn(19) == []
    assert await bench.turn(1.1) == ["refused: no_effect"]
    assert bench.plane.get(web)["spec"]["template"] == web["spec"]["template"]
    assert ("NotShared", "Deployment") in bench.kube_events()


async def test_taking_back_is_tried_again_in_the_next_turn_if_the_owner_changed_meanwhile(bench, monkeypatch):
    owner, _, _ = await planned_cluster(bench)
    assert await bench.turn() == []

    async def changing_the_owner(*arguments):
        bench.annotate(owner, {"touched": "yes"})
        return await departures(*arguments)

    monkeypatch.setattr("sinks.reaper.outcome.departures", changing_the_owner)
    assert await bench.turn(6) == []
    assert await bench.turn() == ["refused: no_effect"]
    assert bench.plane.get(owner)["spec"] == {"suspend": False}


async def test_a_move_is_applied_only_once_the_new_pod_has_a_node(bench):
    notebook = bench.create("kubeflow.org/v1", "Notebook", "nb", spec={"template": {"spec": pod_spec()}})
    old = bench.pod(owner=notebook)
    await bench.plan(notebook, action="share")
    assert await bench.turn() == []
    end_now(bench, old)
    assert await bench.turn(0.1) == []
    pool = {"nodeSelector": {"gpu-tier": "shared"}}
    untolerated = bench.create("v1", "Pod", "waits", spec=pod_spec(**pool), owner=notebook)
    assert await bench.turn(0.1) == []
    end_now(bench, untolerated)
    bench.pod("new", owner=notebook, spec=pool | {"nodeName": "shared-1"})
    assert await bench.turn(0.1) == ["applied: shared"]


async def test_pods_that_are_only_replaced_are_not_stopped(bench, chat):
    chat.configure()
    owner, (pod,), action = await planned_cluster(bench)
    await chat.run()
    assert await bench.turn() == []
    bench.pod("again", owner=owner)
    end_now(bench, pod)
    await bench.tell(ActionClosed, action)
    assert await bench.turn(1) + await bench.turn(5.1) == ["refused: no_effect"]
    assert bench.plane.get(owner)["spec"] == {"suspend": False}
    await chat.run()
    assert "only replaced, by again" in chat.slack.messages[-1].text


async def test_pods_that_stop_one_by_one_each_get_their_grace_period(bench):
    _, (first, second), _ = await planned_cluster(bench, pods=2, terminationGracePeriodSeconds=1800)
    assert await bench.turn() == []
    acted_ms = bench.clock()
    end_gracefully(bench, first)
    assert await bench.turn(1) + await bench.turn(29) == []
    end_now(bench, first)
    assert await bench.turn(1) + await bench.turn(4.5) == []
    end_now(bench, second)
    assert await bench.turn(1) == ["applied: stopped"]
    assert [each["sent_ms"] <= acted_ms for each in await acted(bench)] == [True]


async def test_a_pod_that_outlasts_its_grace_period_is_told_of_once(bench):
    bench.pod(spec={"terminationGracePeriodSeconds": 600})
    await bench.plan(bench.pods()[0] | {"apiVersion": "v1", "kind": "Pod"})
    assert await bench.turn() + await bench.turn(1.5) == []
    assert await bench.turn(0.6) == ["applied: evicted"]
    assert "Still shutting down" in bench.last["summary"]
    assert await bench.turn(11) == []
    bench.restart()
    assert await bench.turn(3) == ["refused: still_terminating"]
    assert ("StillTerminating", "Pod") in bench.kube_events()
    bench.restart()
    assert await bench.turn(2) == []


async def test_what_is_under_way_counts_towards_the_caps_also_after_a_restart(bench):
    bench.configure(reaper={"actions_per_hour": 1})
    await planned_cluster(bench, "a")
    later, _, _ = await planned_cluster(bench, "b")
    assert await bench.turn() == ["refused: hourly_cap"]
    bench.restart()
    assert await bench.turn(1) + await bench.turn(5) + await bench.turn(1) == ["refused: no_effect"]
    assert bench.plane.get(later)["spec"] == {}


async def test_killed_after_taking_it_back_it_still_says_so(bench, monkeypatch):
    owner, (pod,), _ = await planned_cluster(bench)
    assert await bench.turn() == []

    async def die(*_arguments):
        raise RuntimeError("killed")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr(Publisher, "fell_short", die)
        await bench.turn(6)
    assert bench.plane.get(owner)["spec"] == {"suspend": False}
    end_now(bench, pod)  # which is not Fallow's doing
    bench.restart()
    assert (await bench.turn(1), await acted(bench)) == (["refused: no_effect"], [])


async def test_what_cannot_be_taken_back_comes_with_the_command_that_does_it(bench):
    owner, _, _ = await planned_cluster(bench)
    assert await bench.turn() == []
    bench.forbid_writes()
    assert await bench.turn(6) == ["refused: no_effect"]
    bench.command(*bench.last["summary"].partition("To undo it: fallow ")[2].split())
    assert bench.plane.get(owner)["spec"] == {"suspend": False}


@pytest.mark.parametrize("how", ["undone", "deleted"])
async def test_an_action_that_somebody_overtakes_is_not_claimed(bench, how):
    owner, _, _ = await planned_cluster(bench)
    assert await bench.turn() == []
    if how == "undone":
        bench.plane.patch(owner, {"spec": {"suspend": False}})
    else:
        bench.plane.delete(owner)
        wait_for(lambda: not bench.plane.get(owner), "its deletion")
    answer = "refused: no_effect" if how == "undone" else "refused: gone"
    assert (await bench.turn(0.1), await acted(bench)) == ([answer], [])


async def test_it_is_taken_back_at_once_if_work_resumes_before_the_controller_acts(bench):
    owner, _, action = await planned_cluster(bench)
    assert await bench.turn() == []
    await bench.tell(ActionClosed, replace(action, reason="active"))
    assert await bench.turn(1) == ["refused: no_effect"]
    assert bench.plane.get(owner)["spec"] == {"suspend": False}


async def test_a_reaper_that_starts_in_a_dry_run_still_settles_what_the_last_one_began(bench):
    owner, _, _ = await planned_cluster(bench)
    assert await bench.turn() == []
    bench.configure(reaper={"namespaces": []})
    assert await bench.turn(6) == ["refused: no_effect"]
    assert bench.plane.get(owner)["spec"] == {"suspend": False}
