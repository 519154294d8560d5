"""Each reclaim on demand ends as served or missed. The idle pod is warned at minute 5, and planned at 6."""

import asyncio

import msgspec
import pytest

from fallow.config import load_settings
from fallow.explain.sources import Target, from_recording
from schemas.events.actions import ActionMissed
from sinks.view.log import Log
from tests.streams.folds.fleet.reclaim.cast import BARE, running
from tests.support.objects import GPU, kube
from tests.support.queues import (
    HOST,
    admitted,
    cluster_queue,
    pod_set,
    queues,
    refused,
    waiting_pod,
    workload,
)
from tests.support.scene import at, ms


@pytest.fixture(autouse=True)
def rules(scene):
    scene.config["policies"] = [{"match": {"namespace": "lab"}, "on_demand": True} | BARE]


@pytest.fixture
def job(scene):
    """A Workload, for which lab/a goes at 6:30."""
    for each in queues([HOST]):
        scene.add(each)
    running(scene, "lab/a", end=6.5)
    return scene.add(workload("lab/next", pod_set(1), priority=9000))


def urgent_pod(scene, gpus=1):
    return scene.add(waiting_pod("prod/next", {GPU: gpus}, spec={"priority": 9000}))


def bind(scene, pod, minute, node="n-a"):
    scene.see(
        minute, "MODIFIED", pod | {"spec": pod["spec"] | {"nodeName": node}, "status": {"phase": "Running"}}
    )


def ends(result):
    told = result.told("action.served") + result.told("action.missed")
    return [(each["minute"], each["type"], each["reason"]) for each in told]


def test_a_pod_that_is_bound_is_served_in_the_spell_of_its_decision(scene):
    running(scene, "lab/a", end=6.5)
    bind(scene, urgent_pod(scene), 6.6)
    result = scene.replay(end=15)
    assert ends(result) == [(7, "served", "started")]
    assert len({each["spell"] for each in result.told("action.")}) == 1
    assert (
        result.told("action.served")[0]["summary"] == "prod/next has started, now that lab/a has made room."
    )


@pytest.mark.parametrize(
    ("minute", "end"), [(11, (12, "served", "started")), (12, (12, "missed", "not_retried"))]
)
def test_the_job_has_five_minutes_from_when_the_pods_went(scene, job, minute, end):
    scene.see(minute, "MODIFIED", job | {"status": admitted({"n-a": 1}, at(minute))})
    assert ends(scene.replay(end=15)) == [end]


def test_a_job_that_starts_and_ends_within_a_minute_was_served(scene, job):
    scene.see(7.1, "MODIFIED", job | {"status": admitted({"n-a": 1}, at(7.1))})
    scene.see(7.5, "DELETED", job)
    assert ends(scene.replay(end=15)) == [(8, "served", "started")]


@pytest.mark.parametrize("why", ["no_room", "quota", "held", "unschedulable", "gone"])
def test_a_miss_says_why(scene, job, why):
    if why == "no_room":
        scene.pod("other/quick", "n-a", start=7.1)
    elif why == "quota":
        scene.add(cluster_queue(quotas={"gpu": 0}), start=7)
    elif why == "held":
        scene.see(8, "MODIFIED", job | {"status": refused("ClusterQueue main is inactive", "Inadmissible")})
    elif why == "unschedulable":
        scene.see(7, "MODIFIED", job | {"status": admitted({"n-a": 1}, at(7))})
        scene.add(
            waiting_pod("lab/next-0", {GPU: 1}, annotations={"kueue.x-k8s.io/workload": "next"}), start=7
        )
    else:
        scene.see(8, "DELETED", job)
    assert ends(scene.replay(end=15)) == [(12, "missed", why)]


def test_a_job_that_left_its_room_unused_gets_advice_and_no_second_victim(scene, job):
    scene.pod("other/late", "n-a", start=10)
    scene.node("n-b", start=3)
    running(scene, "lab/b", node="n-b", start=3, until=20)
    result = scene.replay(end=20)
    assert ends(result) == [(12, "missed", "not_retried")]
    assert "kubectl annotate node n-a " in result.told("action.missed")[0]["advice"]
    assert [each["pod"] for each in result.told("action.planned")] == ["a"]


def test_each_of_a_jobs_victims_has_its_own_end(scene):
    scene.node("n1", 2)
    running(scene, "lab/a", node="n1", end=6.5)
    slow = running(scene, "lab/b", node="n1", first_card=1, end=13)
    slow["metadata"]["deletionTimestamp"] = at(13)
    scene.see(6.5, "MODIFIED", slow)
    bind(scene, urgent_pod(scene, 2), 13.1, "n1")
    assert ends(scene.replay(end=15)) == [(14, "served", "started"), (12, "missed", "not_released")]


def test_a_decision_whose_pod_stays_has_no_end(scene):
    """As in a dry run. The job finds room elsewhere, and the idle pod ends later by itself."""
    running(scene, "lab/a", end=12)
    scene.node("n2", start=8)
    bind(scene, urgent_pod(scene), 8, "n2")
    result = scene.replay(end=20)
    assert result.told("action.planned") and ends(result) == []


def test_a_miss_is_told_in_the_report_the_dashboards_log_and_explain(scene, job):
    result = scene.replay(end=15)
    page = (result.folder / "report.html").read_text()
    assert "missed lab/next: not_retried" in page
    (event,) = (
        msgspec.convert(each, ActionMissed) for each in result.events if each["type"].endswith("missed")
    )
    words = f"{event.data.summary} {event.data.advice}"
    (log := Log()).take_event(event)
    assert [(each.type, each.summary) for each in log.after(0)] == [("missed", words)]
    settings = load_settings(scene.folder / "fallow.yaml", {})
    for name in ("a", "next"):
        story = asyncio.run(from_recording(scene.recording, ms(13), None, settings, Target("lab", name)))
        assert story.history[-1].endswith(words)


def test_a_pod_that_goes_for_a_second_job_has_not_missed_the_first(scene):
    running(scene, "lab/a", end=8.5)
    scene.add(waiting_pod("prod/withdrawn", {GPU: 1}, spec={"priority": 9500}), end=6.5)
    bind(scene, urgent_pod(scene), 8.6)
    result = scene.replay(end=15)
    assert [each["for_job"]["name"] for each in result.told("action.planned")] == ["withdrawn", "next"]
    assert ends(result) == [(9, "served", "started")]


@pytest.mark.parametrize("has_second_job", [False, True])
def test_pods_that_end_one_after_another_are_followed_to_the_last(scene, has_second_job):
    """As a StatefulSet's do. The first makes the room, so the decision closes long before the last ends."""
    owner = scene.add(kube("apps/v1", "StatefulSet", "lab/s"))
    for name, minute in ("a", 6.5), ("b", 9.5), ("c", 12.5):
        pod = running(scene, f"lab/{name}", end=minute + 3, until=16, owner=owner)
        pod["metadata"]["deletionTimestamp"] = at(minute + 3)
        scene.see(minute, "MODIFIED", pod)
    bind(scene, urgent_pod(scene), 9.6)
    if has_second_job:
        scene.add(waiting_pod("prod/other", {GPU: 1}, spec={"priority": 9000}), start=7)
    served = scene.replay(end=16).told("action.served")
    assert [(each["minute"], each["for_job"]["name"]) for each in served] == [(13, "next")]
