"""The reaper's own check of snoozes that were lifted, and of what a cap has ended."""

import pytest

from common.errors import FallowError
from common.times import DAY_MS, HOUR_MS, MINUTE_MS, format_time
from connectors.bus import clock_check
from connectors.clock import now_ms
from connectors.kubernetes.owners.ownership import snooze_of
from connectors.kubernetes.parsing import parse_object
from schemas.events.actions import ActionClosed
from schemas.records.control import Snoozed
from schemas.records.protections import Cap, Protections
from sinks.reaper import by_hand
from tests.sinks.reaper.bench import owner_of


async def press(bench, pod, length_ms):
    sent_ms, about = bench.clock(), {"namespace": bench.namespace, "owner": owner_of(pod)}
    record = Snoozed(id=f"{sent_ms}", sent_ms=sent_ms, until_ms=sent_ms + length_ms, replaces=True, **about)
    await bench.control(record)
    bench.ahead_ms += 1000


async def test_after_a_lift_the_old_warning_does_not_count_and_a_new_one_does(bench):
    await bench.plan(pod := bench.pod())
    await press(bench, pod, DAY_MS)
    await press(bench, pod, 0)
    assert await bench.turn() == ["refused: lapsed"]
    bench.restart()
    await bench.plan(pod)
    assert await bench.turn() == ["applied: evicted"]


async def test_the_command_lifts_a_snooze_from_a_button_once_the_lead_time_has_passed(bench):
    pod = bench.pod()
    bench.ahead_ms = -MINUTE_MS
    await press(bench, pod, DAY_MS)
    bench.ahead_ms = 0
    bench.command("snooze", f"{bench.namespace}/notebook", "--lift")
    told = Protections((snooze_of(parse_object(bench.plane.get(pod))),))
    await bench.plan(pod, protections=told, lead_seconds=600)
    assert await bench.turn() == ["refused: snoozed"]
    assert "only just ended" in bench.last["summary"]
    assert await bench.turn(11) == ["refused: lapsed"]
    await bench.plan(pod, protections=told, lead_seconds=600)
    assert await bench.turn() == ["applied: evicted"]


@pytest.mark.parametrize("kind", ["snooze", "exemption"])
async def test_it_goes_past_a_protection_only_if_the_fold_and_its_own_config_both_end_it(bench, kind):
    until = format_time(bench.clock() + DAY_MS)
    marks = {"fallow/snooze-until": until} if kind == "snooze" else {"fallow/exempt": "a demo"}
    pod, refused = bench.pod(annotations=marks), f"refused: {'snoozed' if kind == 'snooze' else 'standby'}"
    used_up = Protections(caps={kind: Cap(HOUR_MS, bench.clock() - 2 * HOUR_MS)})
    for keys, protections in (
        ({}, used_up),
        ({f"max_{kind}": "3h"}, used_up),
        ({f"max_{kind}": "1h", "uncapped_namespaces": ["t-*"]}, used_up),
        ({f"max_{kind}": "1h"}, Protections()),
    ):
        bench.configure(**keys)
        action = await bench.plan(pod, protections=protections)
        assert await bench.turn() == [refused]
        await bench.tell(ActionClosed, action)
    await bench.plan(pod, protections=used_up)
    assert await bench.turn() == ["applied: evicted"]


@pytest.mark.parametrize("off_ms", [-3 * HOUR_MS, 3 * HOUR_MS])
async def test_the_command_dates_a_snooze_by_the_clusters_clock(bench, monkeypatch, off_ms):
    pod, before_ms = bench.pod(), now_ms()
    for module in (by_hand, clock_check):
        monkeypatch.setattr(module, "now_ms", lambda: now_ms() + off_ms)
    bench.command("snooze", f"{bench.namespace}/pod/notebook", "--for", "1h")
    snooze = snooze_of(parse_object(bench.plane.get(pod)))
    assert abs(snooze.set_ms - before_ms) < HOUR_MS and snooze.until_ms > now_ms()


async def test_the_command_refuses_more_than_the_cap(bench):
    bench.configure(max_snooze="1h")
    with pytest.raises(FallowError, match="at most 1h"):
        await by_hand.snooze(bench.settings, f"{bench.namespace}/notebook", 2 * HOUR_MS, "")
