"""An audit of a real Prometheus against a replay of the same simulated history."""

import asyncio
import random
from dataclasses import replace

import pytest
from rich.progress import Progress

from connectors.bus.reader import read_topic
from connectors.history.recording import Sources
from connectors.recording.period import Period
from fallow.backtest.rerun import Changes
from fallow.config import load_settings
from fallow.offline import node_columns
from fallow.offline.audit import history_of
from fallow.offline.pipeline import Source, folded_here
from fallow.offline.replay import EVENTS, JOBS, LEDGER
from fallow.report.traces import traces_of
from schemas.settings.config import PrometheusSettings
from tests.fallow.offline.stores import audit, finish, refuse_remote_reads, stored
from tests.support.lab import MINUTES as LAB_MINUTES
from tests.support.lab import add_lab
from tests.support.objects import GPU
from tests.support.prometheus import run_prometheus, write_history
from tests.support.scene import Scene, ms
from tests.support.victoria_metrics import flush, run_victoria_metrics

MINUTES = 70
MIG = "nvidia.com/mig-3g.20gb"


def comparable(rows):
    """kube-state-metrics gives no node's UID. Ids are made from that, and they settle ties in rounding."""
    return [row | {"id": "", "node_uid": "", "cost": round(float(row["cost"]), 7)} for row in rows]


def assert_same(audited, replayed):
    assert audited.told("idle") == replayed.told("idle")
    assert comparable(audited.rows) == comparable(replayed.rows)
    assert audited.cost() == replayed.cost() > 0


def test_the_labs_history(scene, start_prometheus, monkeypatch):
    monkeypatch.setattr(node_columns, "WORK_FOR_A_PROCESS", 0)  # as for a large fleet
    add_lab(scene)
    replayed = scene.replay(LAB_MINUTES)
    audited = audit(scene, start_prometheus(stored(scene, LAB_MINUTES)).url, LAB_MINUTES)
    assert_same(audited, replayed)
    assert {each["finding"] for each in audited.told("idle")} == {"idle", "underused"}
    assert replayed.summary.headline() in audited.printed
    assert "lab/p" in (audited.folder / "report.html").read_text()


def hard_scene(folder):
    scene, chance, span = Scene(folder), random.Random(1), {"start": 0.12, "end": MINUTES + 0.12}
    scene.config["policies"] = [{"reclaim_after": "20m", "evict_bare_pods": True}]

    def fields(work, watts):
        def of(minute):
            return {
                "PROF_PIPE_TENSOR_ACTIVE": round(work(minute) * chance.random(), 4),
                "PROF_DRAM_ACTIVE": round(work(minute) * chance.random(), 4),
                "DEV_POWER_USAGE": round(watts(minute) + 9 * chance.random(), 2),
                "DEV_FB_USED": chance.randint(1000, 9000),
                "DEV_TOTAL_ENERGY_CONSUMPTION": round(minute * 1000),
            }

        return of

    def once(when, value):
        return lambda minute: value * (round(minute - 0.12, 2) == when)

    resting = fields(lambda _: 0, lambda _: 60)
    scene.node("n1", 8)
    for name in ("burst", "video", "gap", "frozen", "hung", "blank"):
        scene.pod(f"ml/{name}", "n1", labels={"team": "vision"})
    scene.gpu("n1", 0, "ml/burst", once(25.5, 70), fields=resting, **span)
    scene.gpu("n1", 1, "ml/video", 0, fields=lambda minute: {"DEV_DEC_UTIL": once(41.5, 30)(minute)}, **span)
    scene.gpu("n1", 2, "ml/gap", 0, start=0.12, end=20.12)
    scene.gpu("n1", 2, "ml/gap", 0, start=23.12, end=MINUTES + 0.12)
    counter = "DEV_TOTAL_ENERGY_CONSUMPTION"
    scene.gpu("n1", 3, "ml/frozen", 0, fields=lambda m: {counter: 30 if 30 < m < 40 else m}, **span)
    hung = fields(lambda m: 0.9 * (m < 19.7 or 45.5 < m < 46), lambda m: 400 if m < 19.7 else 90)
    scene.gpu("n1", 4, "ml/hung", 100, fields=hung, **span)
    blanks = {30: 2**31 - 16, 31: "NaN", 32: "+Inf", 33: -1}
    scene.gpu("n1", 5, "ml/blank", None, fields=lambda m: {"DEV_GPU_UTIL": blanks.get(int(m), 0)}, **span)
    finish(scene, scene.pod("ml/book-0", "n1"), 24.5)
    scene.pod("ml/book-0", "n1", start=24.5)
    scene.gpu("n1", 6, "ml/book-0", 0, **span)

    scene.node("n2", 3)
    for name in ("request", "repeats", "draws"):
        scene.pod(f"ml/{name}", "n2")
    tensor, power = "PROF_PIPE_TENSOR_ACTIVE", "DEV_POWER_USAGE"
    scene.gpu("n2", 0, "ml/request", 0, fields=lambda m: {tensor: once(15, "0.000001")(m) or 0}, **span)
    scene.gpu("n2", 1, "ml/repeats", 0, fields=lambda m: {power: 70.5 + (m % 2 if m < 50 else 3)}, **span)
    labels = {"modelName": "Tesla T4"}
    scene.gpu("n2", 2, "ml/draws", 0, labels=labels, fields=lambda m: {power: 30 + once(18, 35)(m)}, **span)

    # A field that no exporter gave before, and jobs that are gone in two minutes.
    scene.node("n3", 2)
    scene.pod("ml/late", "n3")
    sm = "PROF_SM_ACTIVE"
    scene.gpu("n3", 0, "ml/late", 0, fields=lambda m: {sm: once(57, 0.01)(m)} if m > 50 else {}, **span)
    for start in range(3, 60, 3):
        finish(scene, scene.pod(f"ml/brief-{start}", "n3", start=start), start + 2)
        scene.gpu("n3", 1, f"ml/brief-{start}", 40 * (start % 2), start=start + 0.12, end=start + 2.12)

    product = {f"{GPU}.product": "NVIDIA-A100-SXM4-40GB"}
    scene.node("mig", 1, resources={MIG: 2}, labels=product)
    for instance, level in (1, 0.0), (2, 0.6):
        scene.pod(f"ml/slice-{instance}", "mig", {MIG: 1})
        labels, active = {"GPU_I_ID": instance, "GPU_I_PROFILE": "3g.20gb"}, {"PROF_GR_ENGINE_ACTIVE": level}
        scene.gpu("mig", 0, f"ml/slice-{instance}", None, labels=labels, fields=active, **span)

    scene.node("sliced", 1, resources={GPU: 2}, labels={f"{GPU}.replicas": "2"})
    for name, percent in ("one", 0), ("two", once(33, 50)):
        scene.pod(f"ml/{name}", "sliced")
        scene.gpu("sliced", 0, f"ml/{name}", percent, **span)

    # One card is free on each of two nodes, and a pod wants two.
    scene.node("small", 1)
    waiting = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    scene.pod("ml/pair", None, {GPU: 2}, start=40, end=55)
    for event in scene.events[-2:]:
        event["object"]["status"] = {"phase": "Pending", "conditions": [waiting]}
    return scene


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    scene = hard_scene(tmp_path_factory.mktemp("scene"))
    with run_prometheus(tmp_path_factory.mktemp("prometheus"), stored(scene, MINUTES)) as server:
        yield scene, server.url


@pytest.fixture(params=["Prometheus", "Prometheus without remote read", "VictoriaMetrics"])
def in_either_store(request, hard, tmp_path, monkeypatch):
    scene, url = hard
    if request.param.endswith("without remote read"):
        refuse_remote_reads(monkeypatch)
    if request.param.startswith("Prometheus"):
        yield scene, url
        return
    with run_victoria_metrics(tmp_path) as url:
        write_history(url, stored(scene, MINUTES))
        flush(url)
        yield scene, url


def test_what_a_range_query_would_get_wrong(in_either_store):
    scene, url = in_either_store
    audited, replayed = audit(scene, url, MINUTES), scene.replay(MINUTES)
    assert_same(audited, replayed)
    assert set(audited.story()) >= {
        (26, "burst", "closed idle: changed"),
        (42, "video", "closed idle: changed"),
        (22, "gap", "closed idle: unmeasured"),
        (34, "frozen", "closed idle: unmeasured"),
        (31, "hung", "opened stalled"),
        (46, "hung", "closed stalled: active"),
        (32, "blank", "closed idle: unmeasured"),
        (25, "book-0", "closed idle: gone"),
        (35, "book-0", "opened idle"),
        (11, "slice-1", "opened idle"),
        (34, "one", "closed idle: changed"),
        (16, "request", "closed idle: changed"),
        (54, "repeats", "closed idle: unmeasured"),
        (58, "late", "closed idle: changed"),
        (19, "draws", "closed idle: unmeasured"),
    }
    assert audited.minutes()["stranded"] == 30
    for result in audited, replayed:
        result.plans = [(each["minute"], each["pod"]) for each in result.told("action.planned")]
    assert audited.plans == replayed.plans != []
    assert "Values dropped as out of range: 6." in audited.printed  # NaN is dropped, and not counted


def test_the_number_of_processes_and_steps_changes_nothing(hard, monkeypatch):
    scene, url = hard

    def outputs():
        folder = audit(scene, url, MINUTES).folder
        return [(folder / name).read_bytes() for name in (EVENTS, JOBS, LEDGER)]

    alone = outputs()
    many = {"WORK_FOR_A_PROCESS": 0, "_SAMPLES_A_PROCESS": 1, "_MOST_PROCESSES": 2}
    for name, value in (many | {"_WORK_TO_START_A_STEP": 1, "_MANY_STEPS": 0}).items():
        monkeypatch.setattr(node_columns, name, value)
    assert outputs() == alone


def test_charts_from_columns_are_those_from_samples(hard):
    scene, url = hard
    scene.write()
    settings, progress = load_settings(scene.folder / "fallow.yaml", {}, None), Progress(disable=True)
    names = [("ml", name) for name in ("burst", "gap", "frozen", "hung", "book-0", "slice-2", "one", "draws")]

    async def drawn(source):
        async with folded_here(source, settings, progress) as done:
            traces = traces_of(names, done, Changes.of(done, done.settings))
        steps = [step for trace in traces.values() for step in trace.steps]
        return [(+each.state_ms, each.peak, round(each.activity_ms, 4)) for each in steps]

    async def compare():
        period = Period(ms(0), ms(MINUTES))
        async with history_of(Sources(PrometheusSettings(url=url)), period, settings, progress) as (
            _,
            source,
        ):
            recorded = await drawn(Source(scene.recording, *period))
            assert await drawn(source) == recorded
        assert {state for states, *_ in recorded for state in states} == {"busy", "idle", "unmeasured"}

    asyncio.run(compare())


def test_a_history_can_be_folded_again_for_a_part_of_its_period(hard):
    scene, url = hard
    scene.write()
    settings, progress = load_settings(scene.folder / "fallow.yaml", {}, None), Progress(disable=True)

    async def idle_events(source):
        async with folded_here(source, settings, progress) as done:
            topic = done.settings.topics().idle_events
            return [each.value async for messages in read_topic(done.bus, topic) for each in messages]

    async def compare():
        reading = history_of(
            Sources(PrometheusSettings(url=url)), Period(ms(0), ms(MINUTES)), settings, progress
        )
        async with reading as (_, source):
            for part in {"start_ms": ms(32), "end_ms": ms(60)}, {"start_ms": ms(5), "end_ms": ms(30.5)}:
                recorded = await idle_events(Source(scene.recording, **part))
                assert await idle_events(replace(source, **part)) == recorded != []

    asyncio.run(compare())
