"""The check of fresh samples. Times are seconds from the folds' watermark."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from common.bus import Message
from common.times import HOUR_MS, Duration, format_time, parse_time
from connectors.bus import writer
from connectors.bus.sqlite import SqliteBus
from schemas.events.actions import ActionPod
from schemas.records.batches import encode_timed, pack
from schemas.records.ownership import Owner
from schemas.records.samples import Holder, Reading, Scrape
from schemas.settings.config import Settings
from sinks.reaper.activity import check_activity
from sinks.reaper.refusal import Refusal
from tests.connectors.dcgm import reading
from tests.sinks.reaper.bench import decision
from tests.support import amd

WATERMARK_MS = parse_time("2026-09-17T14:00:00Z")


def card(gpu=0.0, uuid="GPU-0", *, instance="", holders=(), limit_watts=0, **more):
    return Reading(uuid, {"gpu": gpu} | more, instance, holders=holders, limit_watts=limit_watts)


def halves(own, other, microjoules):
    """An AMD card in two partitions, as its exporter's lines are read."""
    labels = [amd.device_labels("gpu-1", 0, None, "dpx", number) for number in range(2)]
    return reading.readings(
        amd.device_lines(labels[0], other, microjoules=microjoules) + amd.device_lines(labels[1], own)
    )


async def verdict(
    path,
    readings,
    *,
    devices=("GPU-0",),
    finding="idle",
    step="reclaim",
    now=200,
    discarded=0,
    skew=0,
    gap="2m",
    **decided,
):
    topic = Settings().topics().samples
    with closing(SqliteBus(path / "topics.db", durable=False)) as bus:
        for second in range(-600, now + skew, 10):
            time_ms = WATERMARK_MS + second * 1000
            scrapes = [
                Scrape.of(time_ms, "gpu-1", readings(second)),
                Scrape.of(time_ms, "gpu-2", [card(1.0)]),
            ]
            await bus.send([Message(topic, 0, None, each) for each in pack(encode_timed(scrapes), time_ms)])
        bus.discard(topic, 0, discarded)
        return await refusal_of(bus, now, devices, finding, step, gap, **decided)


async def refusal_of(
    bus, now, devices=("GPU-0",), finding="idle", step="reclaim", gap="2m", consents=(), framework=None
):
    settings = Settings(max_sample_gap=Duration.parse(gap))
    pod = ActionPod("nb", "u", "gpu-1", finding, format_time(WATERMARK_MS - HOUR_MS), list(devices))
    action = replace(decision("lab", Owner("Pod", "nb"), [pod], consents), action=step, framework=framework)
    try:
        await check_activity(action, bus, settings, WATERMARK_MS, WATERMARK_MS + now * 1000)
    except Refusal as refusal:
        return refusal.reason


SHARED, OWN = {"devices": ["nvidia.com/gpu"]}, (Holder("lab", "nb"),)
MOVE, RARE = {"finding": "underused", "step": "share"}, {"gap": "10m", "now": 280}
LIGHT, SERVER = {"consents": ("reclaim_light_use",)}, {"framework": "serving"}
ROAMS = {"devices": ["GPU-0", "nvidia.com/gpu"]}
HALF = {"devices": ["AMD-692251000000/1"]}
CASES = {
    "a partition at rest beside a busy one": (lambda s: halves(0, 90, 1e12 + s * 1e8), HALF, None),
    "a partition's blip": (lambda s: halves(int(s == 10), 0, 1e12 + s * 1e8), HALF, "gpu_busy"),
    "a partition of a frozen card": (lambda s: halves(0, 0, 1e12), HALF, "unmeasured"),
    "a server on a partition": (lambda s: halves(0, 0, 1e12 + s * 1e8), HALF | SERVER, "point_readings"),
    "at rest": (lambda s: [card(graphics=0.000062, tensor=0.0, energy_mj=1000 + s)], {}, None),
    "one short request": (lambda s: [card(graphics=0.00009, tensor=0.000001 * (s == 10))], {}, "gpu_busy"),
    "a copy that shows only in memory": (lambda s: [card(graphics=0.0, dram=0.02)], {}, "gpu_busy"),
    "memory at rest": (lambda s: [card(graphics=0.0, dram=0.000131)], {}, None),
    "light use": (lambda s: [card(0.04)], {}, "gpu_busy"),
    "light use, with the consent": (lambda s: [card(0.04)], LIGHT, None),
    "a blip, with that consent": (lambda s: [card(0.05 * (s == 10))], LIGHT, "gpu_busy"),
    "utilisation as a ratio, with that consent": (lambda s: [card(0.0093)], LIGHT, "unmeasured"),
    "a server's point readings": (lambda s: [card()], SERVER, "point_readings"),
    "a server's point readings, trusted": (
        lambda s: [card()],
        SERVER | {"consents": ("trust_point_readings",)},
        None,
    ),
    "a profiled server": (lambda s: [card(sm=0.0)], SERVER, None),
    "a server that is no longer profiled": (
        lambda s: [card(sm=0.0) if s < 50 else card()],
        SERVER,
        "point_readings",
    ),
    "quiet at a high power": (lambda s: [card(power_watts=311, limit_watts=400)], {}, "unmeasured"),
    "a high power that a sibling explains": (
        lambda s: [
            card(instance=str(n), graphics=0.9 * n, power_watts=311, limit_watts=400) for n in range(2)
        ],
        {"devices": ["GPU-0/0"]},
        None,
    ),
    "a power that repeats": (lambda s: [card(power_watts=70.123 + min(s, 50) / 100)], {}, "unmeasured"),
    "a power in whole watts": (lambda s: [card(power_watts=70)], {}, None),
    "on any card, and all rest": (lambda s: [card(), card(0.0, "GPU-1")], ROAMS, None),
    "on any card, and another works": (lambda s: [card(), card(0.01, "GPU-1")], ROAMS | LIGHT, "unmeasured"),
    "folded samples discarded": (lambda s: [card()], {"discarded": 59}, None),
    "unfolded samples discarded": (lambda s: [card()], {"discarded": 62}, "unmeasured"),
    "one blip": (lambda s: [card(0.05 * (s == 10))], {}, "gpu_busy"),
    "a blip whose closing may be on its way": (lambda s: [card(0.9 * (s == -30))], {}, "gpu_busy"),
    "work dated by a clock that is ahead": (lambda s: [card(0.9 * (s > 240))], {"skew": 60}, "gpu_busy"),
    "samples dated by a clock far behind": (lambda s: [card()], {"skew": -150}, "unmeasured"),
    "the decoder": (lambda s: [card(decoder=0.3)], {}, "gpu_busy"),
    "a neighbour's card": (lambda s: [card(), card(0.9, "GPU-1")], {}, None),
    "a card that names it": (lambda s: [card(), card(0.9, "GPU-1", holders=OWN)], {}, "gpu_busy"),
    "shared, all quiet": (lambda s: [card(), card(0.0, "GPU-1")], SHARED, None),
    "shared, one busy": (lambda s: [card(), card(0.9, "GPU-1")], SHARED, "gpu_busy"),
    "shared, none read": (lambda s: [], SHARED, "unmeasured"),
    "one of two silent": (lambda s: [card()], {"devices": ["GPU-0", "GPU-1"]}, "unmeasured"),
    "no device named": (lambda s: [card()], {"devices": []}, "unmeasured"),
    "fallen silent": (lambda s: [card()] * (s < 70), {}, "unmeasured"),
    "a gap": (lambda s: [card()] * (not 20 < s < 160), {}, "unmeasured"),
    "frozen": (lambda s: [card(energy_mj=1000 + min(s, 50))], {}, "unmeasured"),
    "MIG's false zero": (lambda s: [card(instance="1")], {"devices": ["GPU-0/1"]}, "unmeasured"),
    "MIG": (lambda s: [card(instance="1", graphics=0.0)], {"devices": ["GPU-0/1"]}, None),
    "frozen, with a long gap allowed": (lambda s: [card(energy_mj=1000 + min(s, 50))], RARE, "unmeasured"),
    "read rarely, with a long gap allowed": (lambda s: [card(energy_mj=1000 + s)] * (s < 50), RARE, None),
    "sharing a pod that is still underused": (lambda s: [card(0.5 * (s == 10))], MOVE, None),
    "sharing a pod that has got to work": (lambda s: [card(0.5 * (s > 100))], MOVE, "gpu_busy"),
    "sharing a pod that works on one card of two": (
        lambda s: [card(0.5), card(0.0, "GPU-1")],
        MOVE | {"devices": ["GPU-0", "GPU-1"]},
        None,
    ),
    "sharing a pod that may be on the busy card": (
        lambda s: [card(0.5), card(0.0, "GPU-1")],
        MOVE | SHARED,
        "gpu_busy",
    ),
    "sharing an idle pod": (lambda s: [card(0.5)], {"step": "share"}, "gpu_busy"),
    "reclaiming an underused pod": (lambda s: [card(0.5)], {"finding": "underused"}, "gpu_busy"),
}


@pytest.mark.parametrize(("readings", "options", "reason"), CASES.values(), ids=CASES)
async def test_samples(tmp_path, readings, options, reason):
    assert await verdict(tmp_path, readings, **options) == reason


@pytest.fixture
def bus(tmp_path):
    with closing(SqliteBus(tmp_path / "topics.db", durable=False)) as local:
        yield local


async def connector(bus):
    topics = Settings().topics()
    await (run := writer.Writer(bus, topics, topics.samples, [0])).resume(WATERMARK_MS - HOUR_MS)
    return run


async def write(run, seconds, gpu=0.0):
    """As one batch."""
    times_ms = [WATERMARK_MS + second * 1000 for second in seconds]
    await run.write([Scrape.of(time_ms, "gpu-1", [card(gpu)]) for time_ms in times_ms], times_ms[-1])


@pytest.mark.parametrize("last", [-300, 0], ids=["an old round", "a backfill"])
async def test_a_replaced_connectors_batch_hides_no_work(bus, last):
    await write(old := await connector(bus), [-600])
    await write(new := await connector(bus), [30], gpu=0.9)
    await write(old, range(-570, last + 1, 30))
    await write(new, [60])
    assert await refusal_of(bus, 60) == "gpu_busy"


async def test_a_claim_that_was_long_on_its_way_hides_no_work(bus, monkeypatch):
    old, send = await connector(bus), bus.send
    await write(old, [-600])

    async def overtaken(claim):
        monkeypatch.setattr(bus, "send", send)
        await write(old, [30], gpu=0.9)
        await send(claim)

    monkeypatch.setattr(bus, "send", overtaken)
    await write(await connector(bus), [60])
    assert await refusal_of(bus, 60) == "gpu_busy"


async def test_it_reads_no_further_back_than_it_must(bus, monkeypatch):
    monkeypatch.setattr(writer, "LOOK_EVERY_SECONDS", 0)
    run, fetch, offsets = await connector(bus), bus.fetch, []
    for second in range(-3000, 60, 30):
        await write(run, [second])
    monkeypatch.setattr(bus, "fetch", lambda *place: offsets.append(place[-1]) or fetch(*place))
    assert await refusal_of(bus, 60) is None
    assert min(offsets) > 80
