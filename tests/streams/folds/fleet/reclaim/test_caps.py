"""An admin's caps on how long snoozes and exemptions keep a workload that stays idle."""

import pytest

from schemas.records.control import BY_THE_REAPER
from schemas.settings.config import Settings
from tests.streams.folds.fleet.reclaim.cast import BARE, deployment, running, story
from tests.streams.folds.fleet.reclaim.test_changes import HOUR, Live
from tests.streams.folds.fleet.reclaim.test_snoozes import SNOOZED, snooze
from tests.support.objects import GPU
from tests.support.queues import waiting_pod
from tests.support.scene import at

EXEMPT = {"fallow/exempt": "launch day"}
MARKS = {"exemption": EXEMPT, "snooze": {"fallow/snooze-until": "never"}}
CUT_SHORT = [(10, "withheld"), (40, "warned"), (50, "planned")]


@pytest.fixture
def scene(scene):
    scene.config |= {"policies": [{"reclaim_after": "20m"} | BARE], "max_exemption": "30m"}
    return scene


@pytest.mark.parametrize("kind", MARKS)
def test_the_cap_ends_it_and_the_owner_hears_so_and_gets_a_whole_warning(scene, kind):
    del scene.config["max_exemption"]
    scene.config[f"max_{kind}"] = "30m"
    running(scene, "lab/a", annotations=MARKS[kind])
    running(scene, "lab/other", annotations=MARKS["snooze" if kind == "exemption" else "exemption"])
    running(scene, "lab/busy", 90, annotations=MARKS[kind])
    running(scene, "lab/unmeasured", None, annotations=MARKS[kind])
    result = scene.replay()
    assert story(result, "pod") == [
        *((10, "withheld", "a"), (10, "withheld", "other")),
        *((40, "warned", "a"), (50, "planned", "a")),
    ]
    withheld, _, warned, _ = (each["summary"] for each in result.told("action."))
    assert at(40) in withheld and "the cap of 30m" in withheld
    assert f"its {kind} has reached the cap of 30m" in warned


def test_one_within_the_cap_and_an_uncapped_namespace_are_left_as_they_are(scene):
    scene.config["uncapped_namespaces"] = ["prod-*"]
    running(scene, "lab/a", annotations=EXEMPT | {"fallow/exempt-until": at(25)})
    running(scene, "prod-eu/b", annotations=EXEMPT)
    result = scene.replay()
    assert story(result, "pod")[2:] == [(25, "warned", "a"), (35, "planned", "a")]
    assert not any("cap" in each["summary"] for each in result.told("action."))


@pytest.mark.parametrize("name", ["Prod", "prod-*, staging", ""])
def test_an_uncapped_namespace_that_none_can_match_is_refused(name):
    with pytest.raises(ValueError, match="can match no namespace"):
        Settings(uncapped_namespaces=["lab-[!x]?", name])


def test_a_waiting_job_gets_the_gpus_of_an_exemption_that_is_used_up(scene):
    scene.config["policies"] = [{"match": {"namespace": "lab"}, "on_demand": True} | BARE, {"priority": 9000}]
    running(scene, "lab/a", annotations=EXEMPT)
    scene.add(waiting_pod("prod/next", {GPU: 1}), start=20)
    assert story(scene.replay(end=40)) == [(21, "withheld"), (35, "warned"), (36, "planned")]


def test_a_renewal_does_not_start_the_count_over(scene):
    pod = running(scene, "lab/a", annotations=EXEMPT | {"fallow/exempt-until": at(25)})
    for minute in (20, 35, 45):
        pod["metadata"]["annotations"] = EXEMPT | {"fallow/exempt-until": at(minute + 20)}
        scene.see(minute, "MODIFIED", pod)
    assert story(scene.replay())[-2:] == CUT_SHORT[1:]


@pytest.mark.parametrize(("back", "warned"), [(21, 40), (85, 125)])
def test_nor_does_a_new_pod_unless_it_comes_after_an_hour(scene, back, warned):
    owner = deployment(scene)
    running(scene, "lab/a", owner=owner, end=20, annotations=EXEMPT)
    running(scene, "lab/b", owner=owner, start=back, until=130, annotations=EXEMPT)
    assert [minute for minute, kind in story(scene.replay(end=130)) if kind == "warned"] == [warned]


@pytest.mark.parametrize(("meanwhile", "warned"), [(None, 40), (90, 65)], ids=["unmeasured", "work"])
def test_work_starts_it_over_and_a_gap_in_the_samples_does_not(scene, meanwhile, warned):
    running(scene, "lab/a", lambda minute: meanwhile if 20 <= minute < 25 else 0, annotations=EXEMPT)
    assert [minute for minute, kind in story(scene.replay(end=70)) if kind == "warned"] == [warned]


@pytest.mark.parametrize("by", ["user-1", BY_THE_REAPER])
def test_snoozes_share_one_count_through_restarts_and_a_back_off_has_no_cap(by):
    live = Live()
    live.start(HOUR, max_snooze="20m")
    live.add_pod("a")
    for minute in (35, 45, 60, 70):
        live.run_to(minute)
        live.start(HOUR, max_snooze="20m")
        live.ask(snooze(minute, minute + 19, by=by))
    steps = [each for each in live.run_to(88)["a"] if each[1] != "withheld"]
    assert steps == SNOOZED[:2] + [(56, "warned"), (86, "planned")] * (by != BY_THE_REAPER)


def test_lifting_again_and_again_puts_the_step_off_only_up_to_the_cap():
    live = Live()
    live.start(HOUR, max_snooze="20m")
    live.add_pod("a")
    for minute in range(35, 90, 10):
        live.run_to(minute)
        live.ask(snooze(minute, minute))
    assert live.run_to(90)["a"][-2:] == [(56, "warned"), (86, "planned")]
