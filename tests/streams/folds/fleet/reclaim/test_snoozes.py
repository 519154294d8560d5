"""A snooze can be shortened or lifted, and a stop then waits for a whole new warning."""

from itertools import permutations

import msgspec
import pytest

from common.times import DAY_MS
from connectors.bus.control_reader import relayed
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from schemas.records.control import BY_THE_REAPER, ControlRecord, Snoozed, snoozes_of
from schemas.records.protections import Protections
from tests.streams.folds.fleet.reclaim.test_changes import ABOUT_A, HOUR, Live
from tests.support.scene import at, ms

WARNED = [(30, "warned")]
SNOOZED = [*WARNED, (36, "closed"), (36, "withheld")]


def snooze(sent, until, **more):
    fields = ABOUT_A | {"replaces": True} | more
    return Snoozed(id=f"{sent}-{until}", sent_ms=ms(sent), until_ms=ms(until), **fields)


def annotate(live, until, set_at=None, set_until=None):
    marks = {"fallow/snooze-until": at(until)}
    if set_at is not None:
        marks["fallow/snooze-set"] = f"{at(set_at)}/{at(set_until or until)}"
    pod = live.objects[-1]
    pod["metadata"]["annotations"] = marks
    live.records.see(Observation(parse_object(pod), ms(live.minute)))


@pytest.fixture
def live():
    live = Live()
    live.start(HOUR)
    live.add_pod("a")
    live.run_to(35)
    return live


@pytest.mark.parametrize(
    ("later", "story"),
    [
        (snooze(40, 40), [(41, "warned"), (71, "planned")]),
        (snooze(40, 45), [(41, "withheld"), (45, "warned"), (75, "planned")]),
        (snooze(40, 45, replaces=False), []),
    ],
    ids=["lifted", "shortened", "as a stored record has it"],
)
def test_a_later_snooze_replaces_a_longer_one_only_if_it_says_so(live, later, story):
    live.ask(snooze(35, 600))
    live.run_to(40)
    live.ask(later)
    live.run_to(50)
    live.start(HOUR)  # which relays both again
    for record in (snooze(35, 600), later):
        live.ask(record)
    assert live.run_to(80)["a"] == SNOOZED + story


def test_a_snooze_that_is_lifted_within_its_minute_still_voids_the_warning(live):
    live.run_to(59)
    live.ask(snooze(59.1, 600))
    live.ask(snooze(59.5, 59.5))
    assert live.run_to(90)["a"] == [*WARNED, (60, "closed"), (60, "warned"), (90, "planned")]
    assert live.events[1].data.reason == "snoozed"


def test_the_command_lifts_a_snooze_from_a_button(live):
    live.ask(snooze(35, 600))
    live.run_to(40)
    annotate(live, 40, set_at=40)
    assert live.run_to(45)["a"] == [*SNOOZED, (41, "warned")]


@pytest.mark.parametrize(
    ("marks", "is_lifted"),
    [({"set_at": 35}, True), ({}, False), ({"set_at": 35, "set_until": 50}, False)],
    ids=["by the command", "by hand", "edited by hand"],
)
def test_a_button_lifts_an_annotation_only_if_the_command_wrote_it(live, marks, is_lifted):
    annotate(live, 600, **marks)
    live.run_to(40)
    live.ask(snooze(40, 40))
    assert live.run_to(45)["a"] == SNOOZED + [(41, "warned")] * is_lifted


def test_nobody_lifts_a_back_off(live):
    live.ask(snooze(35, 600, by=BY_THE_REAPER, replaces=False))
    live.run_to(40)
    live.ask(snooze(40, 40))
    assert live.run_to(45)["a"] == SNOOZED


def test_a_snooze_among_the_controls_of_a_stored_checkpoint_holds(live):
    record = snooze(35, 45, replaces=False)
    live._fleet.reclaim.controls[record.id] = relayed(record, ms(35))
    assert live.run_to(50)["a"] == [*SNOOZED, (45, "warned")]


def test_the_order_of_reading_and_repeats_change_nothing():
    for records in permutations([snooze(1, 600), snooze(2, 2), snooze(3, 50), snooze(1, 600)]):
        kept = {}
        for record in records:
            record.keep_in(kept)
        assert [each.until_ms for each in snoozes_of("lab/Pod/a", kept)] == [ms(50)]


def test_a_stored_record_replaces_nothing():
    stored = b"""{"type": "snoozed", "id": "1", "sent_ms": 1790000000000, "namespace": "lab",
                  "owner": {"kind": "Pod", "name": "a"}, "until_ms": 1790000060000}"""
    assert not msgspec.json.decode(stored, type=ControlRecord).replaces


def test_what_would_outlive_the_record_of_its_lift_is_not_lifted():
    for days, is_lifted in ((30, True), (31, False)):
        protections = Protections((snooze(0, days * DAY_MS / 60_000).snooze,))
        assert (protections.outlasting(ms(1), ms(1)) is None) == is_lifted
