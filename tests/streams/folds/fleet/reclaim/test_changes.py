"""Policies that change under running pods, and what people ask for, as a live connector sends them."""

from collections import defaultdict

import msgspec
import pytest

from common.errors import FallowError
from connectors.bus.control_reader import relayed
from connectors.bus.writer import clamp
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.records import Records
from fallow.config import load_settings
from schemas.events.actions import ActionEvent
from schemas.records.control import Declined, ReclaimNow, Snoozed
from schemas.records.ownership import Owner
from schemas.records.samples import Holder, Reading, Scrape
from streams.folds.fleet.fold import FleetFold
from streams.folds.node.fold import NodeFold
from tests.streams.folds.fleet.reclaim.cast import BARE
from tests.support.objects import GPU, node, pod
from tests.support.queues import waiting_pod
from tests.support.scene import at, minute_of, ms

HOUR = {"reclaim_after": "1h"} | BARE
ABOUT_A = {"namespace": "lab", "owner": Owner("Pod", "a"), "by": "user-1"}


def settings_with(policies, **keys):
    environment = {f"FALLOW_{key.upper()}": value for key, value in keys.items()}
    return load_settings(None, environment | {"FALLOW_POLICIES": msgspec.json.encode(policies).decode()})


class Live:
    """Idle pods, and a connector that may be started again with other policies."""

    def __init__(self):
        self.objects, self.minute, self.events = [], 0, []
        self.activity = 0.0
        self._node, self._fleet = NodeFold(), FleetFold()

    def start(self, *policies, **keys):
        settings, now_ms = settings_with(policies, **keys), ms(self.minute)
        self.records = Records(settings)
        self.records.add_to_lifecycle(settings.rules(0, live_from_ms=now_ms))
        self.records.view.add(settings.fleet_rules(0))
        for each in self.objects:
            self.records.see(Observation(parse_object(each), now_ms))

    def add(self, obj, minute=None):
        obj["metadata"]["creationTimestamp"] = at(self.minute if minute is None else minute)
        self.objects.append(obj)
        if hasattr(self, "records"):
            self.records.see(Observation(parse_object(obj), ms(self.minute)))

    def add_pod(self, name, minute=None):
        self.add(node(f"n-{name}"), minute)
        self.add(pod(f"lab/{name}", f"n-{name}"), minute)

    def ask(self, control):
        if record := relayed(control, ms(self.minute)):
            self.records.view.add(record)

    def run_to(self, end):
        """Returns the story of each pod so far. The folds are saved and loaded after every minute."""
        for self.minute in range(self.minute, end):  # noqa: B020
            start_ms = ms(self.minute)
            lifecycle, objects = (clamp(each, start_ms, start_ms) for each in self.records.drain())
            held = [each for each in self.objects if each["spec"].get("nodeName")]
            scrapes = [
                Scrape.of(
                    start_ms,
                    each["spec"]["nodeName"],
                    [
                        Reading(
                            "GPU-0",
                            {"gpu": self.activity},
                            holders=(Holder("lab", each["metadata"]["name"]),),
                        )
                    ],
                )
                for each in held
            ]
            outputs = self._fleet.step(
                start_ms, [*self._node.step(start_ms, [*lifecycle, *scrapes]), *objects]
            )
            self.events += [each for each in outputs if isinstance(each, ActionEvent)]
            self._node, self._fleet = (
                msgspec.msgpack.decode(msgspec.msgpack.encode(f), type=type(f))
                for f in (self._node, self._fleet)
            )
        self.minute = end
        stories = defaultdict(list)
        for event in self.events:
            stories[event.data.pod].append((minute_of(event.time), event.type_name().rpartition(".")[2]))
        return dict(stories)


@pytest.fixture
def live():
    return Live()


def test_a_first_rule_spares_what_was_running_until_it_says_otherwise(live):
    live.add_pod("old", minute=-600)
    live.start(HOUR)
    live.add_pod("new")
    assert live.run_to(100) == {"new": [(30, "warned"), (60, "planned")]}
    live.start(HOUR | {"apply_to_running": True})
    assert live.run_to(200)["old"] == [(101, "warned"), (131, "planned")]


def test_a_restart_with_the_same_rule_in_another_place_changes_nothing(live):
    live.start(HOUR)
    live.add_pod("a")
    live.run_to(40)
    live.add_pod("unseen", minute=39)
    live.start({"match": {"namespace": "x"}}, HOUR)
    assert live.run_to(100) == {
        "a": [(30, "warned"), (60, "planned")],
        "unseen": [(70, "warned"), (100, "planned")],
    }


@pytest.mark.parametrize(
    ("changed", "story"),
    [
        ([HOUR | {"reclaim_after": "20m"}], [(30, "warned"), (60, "planned")]),
        (
            [HOUR | {"reclaim_after": "90m"}],
            [(30, "warned"), (41, "closed"), (45, "warned"), (90, "planned")],
        ),
        ([{"reclaim_after": "20m"}], [(30, "warned"), (41, "closed"), (41, "withheld")]),
        ([HOUR | {"warn_after": "59m"}], [(30, "warned"), (60, "planned")]),
        ([HOUR | {"name": "new", "match": {"namespace": "lab"}}], [(30, "warned"), (60, "planned")]),
        ([], [(30, "warned"), (41, "closed")]),
        (
            [HOUR | {"reclaim_after": "20m", "apply_to_running": True}],
            [(30, "warned"), (41, "closed"), (41, "warned"), (51, "planned")],
        ),
    ],
)
def test_only_the_lenient_part_of_a_change_reaches_a_running_pod(live, changed, story):
    live.start(HOUR)
    live.add_pod("a")
    live.run_to(40)
    live.start(*changed)
    assert live.run_to(100) == {"a": story}


def test_a_lowered_threshold_starts_the_clock_again(live):
    light = HOUR | {"reclaim_light_use": True}
    live.start(light)
    live.add_pod("a")
    live.activity = 0.03
    live.run_to(25)
    live.activity = 0.0
    live.run_to(40)
    live.start(light | {"threshold_percent": 2, "apply_to_running": True})
    assert live.run_to(100) == {"a": [(30, "warned"), (41, "closed"), (61, "warned"), (91, "planned")]}


def test_a_new_consent_does_not_reach_a_running_pod(live):
    live.start({"reclaim_after": "1h"})
    live.add_pod("a")
    live.run_to(20)
    live.start(HOUR)
    live.add_pod("b")
    assert live.run_to(100) == {"a": [(30, "withheld")], "b": [(50, "warned"), (80, "planned")]}


def test_a_snooze_from_a_button(live):
    live.start(HOUR)
    live.add_pod("a")
    live.run_to(35)
    live.ask(Snoozed(id="1", sent_ms=ms(35), until_ms=ms(70), **ABOUT_A))
    assert live.run_to(110) == {
        "a": [(30, "warned"), (36, "closed"), (36, "withheld"), (70, "warned"), (100, "planned")]
    }


@pytest.mark.parametrize(
    ("rule", "sent", "story"),
    [(HOUR, 14, [(16, "planned")]), (HOUR, 2, []), ({"reclaim_after": "1h"}, 14, [(16, "withheld")])],
)
def test_reclaim_now_waives_only_the_wait_and_is_answered_once(live, rule, sent, story):
    live.start(rule)
    live.add_pod("a")
    for minute in (15, 18):
        live.run_to(minute)
        live.ask(ReclaimNow(id="1", sent_ms=ms(sent), **ABOUT_A))
    assert live.run_to(28).get("a", []) == story
    assert {(each.data.trigger, each.data.by) for each in live.events} <= {("request", "user-1")}


def test_reclaim_now_does_not_reach_a_spell_that_began_after_the_press(live):
    live.start(HOUR | {"window": "2m"})
    live.run_to(3)
    live.add_pod("a")
    live.run_to(8)
    live.ask(ReclaimNow(id="1", sent_ms=ms(2), **ABOUT_A))
    assert live.run_to(20) == {"a": [(9, "withheld")]}


def test_a_pod_that_the_reaper_declines_makes_way_for_the_next(live):
    live.start({"on_demand": True} | BARE)
    live.add_pod("a")
    live.add_pod("b")
    live.add(waiting_pod("prod/next", {GPU: 1}, spec={"priority": 9000}))
    live.run_to(10)
    live.ask(Declined(id="1", sent_ms=ms(10), spell=live.events[-1].data.spell))
    assert live.run_to(20) == {
        "a": [(5, "warned"), (6, "planned"), (11, "closed")],
        "b": [(11, "warned"), (12, "planned")],
    }


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"priority": 100}, ">= 8000"),
        ({"on_demand": {"idle_threshold": "30s"}}, "idle_threshold must be from 60s"),
        ({"on_demand": True, "window": "5m"}, "idle_threshold is the window"),
        ({"warn_after": "2h", "reclaim_after": "1h"}, "longer than the one before"),
        ({"share_after": "1h"}, "needs shared_pool"),
        ({"threshold_percent": 20}, "may not be above the cluster's"),
        ({"match": {"namespaces": "lab"}}, "Did you mean namespace"),
        ({"match": {"framework": "jupyter"}}, "jupyter"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(policy, message):
    with pytest.raises(FallowError, match=message):
        settings_with([policy])
