"""When findings open and close."""

import pytest

from tests.support.objects import GPU
from tests.support.scene import at


@pytest.fixture
def held(scene):
    scene.node("n1")
    scene.pod("lab/a", "n1")
    return scene


def test_idle_opens_after_a_whole_window_and_says_why(scene):
    scene.config["prices"] = [{"node_hour": "21.96"}]
    scene.node("n1", 8)
    scene.pod("lab/a", "n1", {GPU: 2}, start=2.5, labels={"team": "vision"})
    for index in range(2):
        scene.gpu(
            "n1", index, "lab/a", 0, fields={"DEV_FB_USED": 900, "PROF_GR_ENGINE_ACTIVE": index * 0.000062}
        )
    (event,) = (each for each in scene.replay().events if each["type"].startswith("fallow.idle."))
    data = event["data"]
    assert (event["type"], event["time"], event["subject"]) == ("fallow.idle.opened", at(13), "lab/a")
    assert (data["since"], data["team"], data["gpus"], data["cost_per_hour"]) == (at(3), "vision", 2, "5.49")
    assert [(gpu["peak_percent"], gpu["peak_memory_mib"]) for gpu in data["evidence"]["devices"]] == [
        (0, 900),
        (0.0062, 900),
    ]
    assert data["summary"] == f"lab/a has been idle on 2 GPUs since {at(3)}, at 5.49 USD an hour."


def test_the_window_and_threshold_are_settings(held):
    held.config |= {"window": "3m", "threshold_percent": 29}
    held.gpu("n1", 0, "lab/a", lambda minute: 28 if minute < 10 else 29, end=15)
    assert held.replay(15).story() == [
        (3, "a", "opened underused"),
        (11, "a", "updated underused"),
        (13, "a", "closed underused: active"),
    ]


def test_work_closes_a_finding_in_the_minute_that_it_starts(held):
    held.gpu("n1", 0, "lab/a", lambda minute: 100 if minute >= 20 else 0)
    assert held.replay().story() == [(10, "a", "opened idle"), (21, "a", "closed idle: active")]


def test_a_gap_closes_a_finding_and_the_window_starts_again(held):
    held.gpu("n1", 0, "lab/a", 0, end=20)
    held.gpu("n1", 0, "lab/a", 0, start=22)
    assert held.replay().story() == [
        (10, "a", "opened idle"),
        (22, "a", "closed idle: unmeasured"),
        (32, "a", "opened idle"),
    ]


@pytest.mark.parametrize("ends", ["pod", "node"])
def test_a_finding_closes_when_its_pod_or_node_is_gone(scene, ends):
    scene.node("n1", end=30.5 if ends == "node" else None)
    scene.pod("lab/a", "n1", end=30.5 if ends == "pod" else None)
    scene.gpu("n1", 0, "lab/a", 0)
    assert scene.replay().story() == [(10, "a", "opened idle"), (31, "a", "closed idle: gone")]


@pytest.mark.parametrize(("second", "findings"), [(90, ["underused"]), (None, [])])
def test_one_quiet_gpu_of_two_is_not_idle(scene, second, findings):
    scene.node("n1", 2)
    scene.pod("lab/a", "n1", {GPU: 2})
    scene.gpu("n1", 0, "lab/a", 0)
    scene.gpu("n1", 1, "lab/a", second)
    assert [event["data"]["finding"] for event in scene.replay().events] == findings


@pytest.mark.parametrize(("percent", "story"), [(50, []), (49.999, [(10, "a", "opened underused")])])
def test_a_mean_exactly_at_the_threshold_is_not_under_it(held, percent, story):
    held.gpu("n1", 0, "lab/a", lambda minute: percent if minute % 10 < 1 else 0)
    assert held.replay().story() == story


def test_the_mean_is_weighted_by_time_and_not_by_sample(held):
    held.gpu("n1", 0, "lab/a", 100, end=0.25, every=1 / 60)
    held.gpu("n1", 0, "lab/a", 0, start=0.25, end=10.25, every=1)
    (event,) = held.replay(10).events
    assert event["data"]["evidence"]["devices"][0]["mean_percent"] == 2.5


def training(hung):
    working = {"PROF_PIPE_TENSOR_ACTIVE": 0.4, "PROF_DRAM_ACTIVE": 0.3, "DEV_POWER_USAGE": 600}
    spinning = {"PROF_PIPE_TENSOR_ACTIVE": 0, "PROF_DRAM_ACTIVE": 0.001, "DEV_POWER_USAGE": 120} | hung
    return lambda minute: spinning if 15 <= minute < 40 else working


def test_a_hung_collective_is_stalled_but_still_booked_as_busy(held):
    held.gpu("n1", 0, "lab/a", 100, fields=training({}))
    result = held.replay()
    assert result.story() == [(25, "a", "opened stalled"), (41, "a", "closed stalled: active")]
    assert result.minutes() == {"busy": 60}


@pytest.mark.parametrize(
    "but",
    [
        {"DEV_POWER_USAGE": 300},
        {"PROF_DRAM_ACTIVE": 0.01},
        {"PROF_PIPE_TENSOR_ACTIVE": 0.01},
        {"DEV_POWER_USAGE": None},
        {"PROF_DRAM_ACTIVE": None},
        {"PROF_PIPE_TENSOR_ACTIVE": None},
    ],
)
def test_stalled_needs_every_sign(held, but):
    held.gpu("n1", 0, "lab/a", 100, fields=training(but))
    assert held.replay().story() == []


def test_an_open_finding_is_updated_when_its_standby_ends(scene):
    scene.node("n1")
    scene.pod("lab/a", "n1", annotations={"fallow/exempt": "demo day", "fallow/exempt-until": at(30)})
    scene.gpu("n1", 0, "lab/a", 0)
    result = scene.replay()
    assert result.story() == [(10, "a", "opened idle"), (30, "a", "updated idle")]
    assert [(e["standby"], e["since"]) for e in result.told("idle")] == [
        (True, at(0)),
        (False, at(0)),
    ]


def test_an_open_finding_is_updated_when_its_team_changes(scene):
    scene.node("n1")
    pod = scene.pod("lab/a", "n1")
    scene.gpu("n1", 0, "lab/a", 0)
    pod["metadata"]["labels"]["team"] = "vision"
    scene.see(20, "MODIFIED", pod)
    result = scene.replay()
    assert [(e["minute"], e["team"]) for e in result.told("idle")] == [(10, None), (21, "vision")]
    assert result.minutes(team="vision") == {"idle": 40}


def test_an_unpriced_finding_costs_null_and_not_zero(held):
    held.config["prices"] = []
    held.gpu("n1", 0, "lab/a", 0)
    result = held.replay()
    assert result.events[0]["data"]["cost_per_hour"] is None
    assert {row["cost"] for row in result.rows} == {""}


def test_a_pod_that_is_only_presumed_to_be_there_is_never_found_idle(scene):
    scene.node("n1")
    scene.pod("lab/a", "n1", end=40)
    scene.events[-1]["missedSince"] = at(5)
    scene.gpu("n1", 0, "lab/a", 0)
    result = scene.replay()
    assert result.story() == []
    assert result.minutes(pod="a", estimated="true") == {"idle": 35}
