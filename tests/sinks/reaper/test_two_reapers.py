"""Only the reaper that started last acts."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from common import metrics, readiness
from schemas.settings.config import KafkaSettings
from sinks.reaper import lease, reaper, sink
from sinks.reaper.action import prepare
from sinks.reaper.lease import Lease, Replaced


async def claimed(bench):
    return await Lease.claim(bench.bus, bench.topics.reaper)


async def test_one_that_is_replaced_during_its_checks_does_not_act(bench, monkeypatch):
    bench.lease, web = await claimed(bench), bench.scaled()
    await bench.plan(web)

    async def replaced_meanwhile(*arguments):
        bench.lease = await claimed(bench)
        return await prepare(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Replaced):
        patch.setattr(reaper, "prepare", replaced_meanwhile)
        await bench.turn()
    assert bench.plane.get(web)["spec"]["replicas"] == 1 and await bench.news() == []

    bench.restart()
    assert await bench.turn() == ["applied: stopped"]


@pytest.mark.parametrize("kind", ["RayCluster", "Pod"])
async def test_a_request_that_lands_after_the_successor_has_started_is_reported(bench, kind):
    owner = bench.create("ray.io/v1", kind, "ray", spec={}) if kind != "Pod" else None
    pod = bench.pod(owner=owner)
    action = await bench.plan(owner or pod)
    assert await bench.turn(lag_ms=30 * 60_000) == []  # it has started, and found nothing done

    late = await prepare(action, bench._reaper._look(bench.namespace), (), bench.clock())
    await late.carry_out(bench.clock())
    assert await bench.turn(2) == ["applied: stopped" if owner else "applied: evicted"]


async def test_an_earlier_one_takes_over_only_after_silence(bench, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0)
    clock = SimpleNamespace(now=1000, monotonic=lambda: clock.now)
    monkeypatch.setattr(lease, "time", clock)
    earlier, later = await claimed(bench), await claimed(bench)
    with pytest.raises(Replaced):
        await earlier.confirm()
    for _ in range(3):
        clock.now += 59
        assert not await earlier.has_fallen_vacant()
        await later.confirm()  # whatever the other has written since
        assert not await earlier.has_fallen_vacant()
    clock.now += 60
    assert await earlier.has_fallen_vacant()

    await (await claimed(bench)).confirm()
    with pytest.raises(Replaced):
        await later.confirm()


async def test_one_that_stands_by_is_ready_raises_no_alert_and_outlasts_an_error(bench, monkeypatch):
    monkeypatch.setattr(sink, "_POLL_SECONDS", 0)
    monkeypatch.setattr(sink, "_RESTART_SECONDS", 0)
    monkeypatch.setattr(readiness, "CHECKS", {})
    turn, looks = reaper.Reaper.turn, []

    class Enough(BaseException):
        pass

    async def replaced_in_its_first(self):
        await turn(self)
        metrics.SINK_LAG.set(5, "reaper", "control")
        await claimed(bench)
        await turn(self)

    async def has_fallen_vacant(_):
        looks.append(readiness.troubles().get("reaper", "starting"))
        if len(looks) in (2, 4):
            raise OSError if len(looks) == 2 else Enough
        return False

    monkeypatch.setattr(reaper.Reaper, "turn", replaced_in_its_first)
    monkeypatch.setattr(Lease, "has_fallen_vacant", has_fallen_vacant)
    with pytest.raises(BaseExceptionGroup) as caught:
        await sink.run_reaper(replace(bench.settings, kafka=KafkaSettings(brokers="only-named:1")), bench.bus)
    assert caught.group_contains(Enough) and looks[1] is looks[3] is None
    assert "reaper" not in {key[0] for key in (*metrics.READ_OFFSETS, *metrics.SINK_LAG.values)}
    assert metrics.PAUSED.values == metrics.BREAKER.values == {}


async def test_of_two_running_roles_one_turns_and_the_other_follows_it(bench, monkeypatch, caplog):
    monkeypatch.setattr(sink, "_POLL_SECONDS", 0.05)
    turns, turn = asyncio.Queue(), reaper.Reaper.turn

    async def counted(self):
        await turn(self)
        turns.put_nowait(asyncio.current_task())

    async def next_turns(count):
        return {await asyncio.wait_for(turns.get(), 60) for _ in range(count)}

    monkeypatch.setattr(reaper.Reaper, "turn", counted)
    settings = replace(bench.settings, kafka=KafkaSettings(brokers="only-named:1"))  # the bus is given
    async with asyncio.TaskGroup() as tasks:
        earlier = tasks.create_task(sink.run_reaper(settings, bench.bus))
        assert await next_turns(1) == {earlier}
        later = tasks.create_task(sink.run_reaper(settings, bench.bus))
        while "stands by" not in caplog.text or not turns.empty():
            await next_turns(1)
        assert await next_turns(5) == {later}

        later.cancel()
        monkeypatch.setattr(lease, "SILENCE_SECONDS", 0)
        while await next_turns(1) != {earlier}:
            pass
        earlier.cancel()
