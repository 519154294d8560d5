"""History from a real Prometheus. The series of kube-state-metrics and dcgm-exporter in it are simulated."""

import re
import sqlite3
from contextlib import closing
from functools import partial

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from common.errors import FallowError
from common.times import DAY_MS, MINUTE_MS, floor_to, format_time, parse_time
from connectors.clock import Backoff, now_ms
from connectors.dcgm.samples import Counts
from connectors.history import client
from connectors.history.keys import Keys, resource_name, sanitised
from connectors.history.recording import Sources, write_history
from connectors.recording.columns import shelve
from connectors.recording.period import Period
from fallow.commands.history import period_of, prometheus_of
from schemas.records.columns import scrapes_of
from schemas.settings.config import PrometheusSettings, Settings
from tests.fallow.backtest.backtests import answer_of, run
from tests.support.command import write_config
from tests.support.prometheus import run_prometheus

START_MS = floor_to(now_ms(), MINUTE_MS) - DAY_MS
MINUTES = 90
OUTAGE = range(40, 50)  # of kube-state-metrics, which comes back at another address
PLAIN_MINUTES = 25


def seconds(minute):
    return START_MS // 1000 + round(minute * 60)


def minute_of(timestamp):
    return round((parse_time(timestamp) - START_MS) / MINUTE_MS, 2)


class Series:
    """Scraped at a quarter past each minute. With `moved`, by a Prometheus that does not honour labels."""

    def __init__(self, cluster, minutes, *, moved=False):
        self.cluster, self.minutes, self.moved, self.lines = cluster, minutes, moved, []

    def add(self, name, labels, value, minute):
        text = ",".join(f'{key}="{each}"' for key, each in (labels | {"cluster": self.cluster}).items())
        self.lines.append(f"{name}{{{text}}} {value} {seconds(minute)}")

    def state(self, name, labels, value=1, start=0, end=None):
        if self.moved:
            labels = {f"exported_{k}" if k in ("namespace", "pod") else k: v for k, v in labels.items()}
            labels |= {"namespace": "monitoring", "pod": "kube-state-metrics-x"}
        for minute in set(range(start, end or self.minutes)).difference(OUTAGE):
            target = {"job": "ksm", "instance": f"ksm-{minute > OUTAGE[0]}"}
            self.add(
                f"kube_{name}", labels | target, value(minute) if callable(value) else value, minute + 0.25
            )

    def node(self, name, cards, labels=None, **span):
        self.state("node_info", {"node": name}, **span)
        self.state("node_created", {"node": name}, seconds(span.get("start", -100)), **span)
        self.state("node_status_allocatable", {"node": name, "resource": "nvidia_com_gpu"}, cards, **span)
        if labels:
            self.state("node_labels", {"node": name} | labels, **span)

    def pod(self, name, card, owner=None, *, busy=lambda _: False, uid=None, exporter="n1", **span):
        """Returns a function that adds a series of this pod."""

        def more(metric, labels, value=1, **other_span):
            own = {"namespace": "ml", "pod": name, "uid": uid or name}
            self.state(f"pod_{metric}", own | labels, value, **span | other_span)

        more("info", {"node": "n1"})
        more("created", {}, seconds(span.get("start", -50)))
        more("container_resource_requests", {"container": "main", "resource": "nvidia_com_gpu"})
        if owner:
            more("owner", {"owner_kind": owner[0], "owner_name": owner[1], "owner_is_controller": "true"})
        labels = {"UUID": f"GPU-{card}", "Hostname": exporter, "namespace": "ml", "pod": name, "job": "dcgm"}
        for step in range(2 * span.get("start", 0), 2 * span.get("end", self.minutes)):
            if (is_busy := busy(step / 2)) is not None:
                self.add("DCGM_FI_DEV_GPU_UTIL", labels, 90 * is_busy, step / 2)
                if not self.moved:
                    self.add("DCGM_FI_PROF_GR_ENGINE_ACTIVE", labels, 0.9 * is_busy, step / 2)
        return more


def full_cluster():
    series = Series("full", MINUTES)
    series.node("n1", 8, {"label_example_com_rate_card": "a"})
    series.node("reused", 1, end=10)
    series.node("reused", 1, start=20)
    for card, name in enumerate(["web", "warm"]):
        series.pod(f"{name}-1-a", card, ("ReplicaSet", f"{name}-1"), busy=lambda minute: minute == 55.5)
        owner = {"owner_kind": "Deployment", "owner_name": name, "owner_is_controller": "true"}
        series.state("replicaset_owner", {"namespace": "ml", "replicaset": f"{name}-1"} | owner)
    scaler = {"namespace": "ml", "horizontalpodautoscaler": "warm"}
    target = {"scaletargetref_kind": "Deployment", "scaletargetref_name": "warm"}
    series.state("horizontalpodautoscaler_info", scaler | target, end=70)
    series.state("horizontalpodautoscaler_spec_min_replicas", scaler, 1, end=70)
    series.state("deployment_spec_replicas", {"namespace": "ml", "deployment": "warm"}, 1)

    rank = series.pod("rank", 2, ("Job", "set-0"), busy=lambda minute: None if minute >= 33 else False)
    rank("status_phase", {"phase": "Succeeded"}, lambda minute: int(minute >= 33))
    rank("completion_time", {}, seconds(33), start=33)
    owner = {"owner_kind": "JobSet", "owner_name": "set", "owner_is_controller": "true"}
    series.state("job_owner", {"namespace": "ml", "job_name": "set-0"} | owner)

    for uid, span in (("first", {"end": 30}), ("second", {"start": 32})):
        book = series.pod("book-0", 3, ("StatefulSet", "book"), uid=uid, **span)
        book("labels", {"label_notebook_name": "book", "label_team": "vision"})
    series.pod("gap", 4, ("Job", "gap"), busy=lambda minute: None if 12 <= minute < 15 else minute > 25)
    series.pod("kept", 5, ("Job", "kept"))("annotations", {"annotation_fallow_exempt": "a demo"})
    series.state("pod_info", {"namespace": "ml", "pod": "no-gpu", "uid": "x", "node": "n1"})
    series.state("pod_info", {"namespace": "ml", "pod": "elsewhere", "uid": "y", "node": "cpu-node"})
    return series.lines


def plain_cluster():
    """No allow-lists, and an exporter that gives its own pod as the Hostname."""
    series = Series("plain", PLAIN_MINUTES, moved=True)
    series.node("n1", 1)
    series.state("pod_info", {"namespace": "gpu", "pod": "dcgm-exporter-x", "uid": "e", "node": "n1"})
    series.pod("solo", 0, exporter="dcgm-exporter-x")
    return series.lines


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    no_samples = [line.replace('"plain"', '"blind"') for line in plain_cluster() if line.startswith("kube")]
    text = "\n".join(full_cluster() + plain_cluster() + no_samples)
    with run_prometheus(tmp_path_factory.mktemp("prometheus"), text) as server:
        yield server.url


def arguments(folder, url, cluster, end=MINUTES):
    config = write_config(
        folder,
        dcgm={"prometheus": {"url": url, "match": {"cluster": cluster, "job": "dcgm"}}},
        prices=[{"match": {"example.com/rateCard": "a"}, "gpu_hour": 60}],
        policies=[{"reclaim_after": "20m", "evict_bare_pods": True}],
    )
    return (
        "--config",
        config,
        "--prometheus",
        url,
        "--no-kubeconfig",
        "--to",
        format_time(1000 * seconds(end)),
    )


def test_decisions_from_history(tmp_path, url):
    answer = answer_of(*arguments(tmp_path, url, "full"), "--since", "90m")
    column = answer["columns"]["config"]
    assert [
        (minute_of(case["time"]), case["workload"], case["closed_because"], case["released"]["cost"])
        for case in column["decisions"]
    ] == [
        (20, "Deployment ml/web", "changed", "35"),  # one busy sample, after the outage
        (20, "JobSet ml/set", "gone", "13"),
        (20, "StatefulSet ml/book", "gone", "9"),
        (52, "StatefulSet ml/book", None, "38"),
        (76, "Deployment ml/web", None, "14"),
        (80, "Deployment ml/warm", None, "10"),  # warned once its autoscaler was deleted
    ]
    assert {(case["framework"], case["team"]) for case in column["decisions"][2:4]} == {
        ("notebook", "vision")
    }
    assert {each["reason"]: each["workloads"] for each in column["withheld"]} == {
        "exempt": ["Job ml/kept"],
        "standby": ["Deployment ml/warm"],
    }
    assert answer["notes"] == []
    energy, hung, annotations, silence, _ = answer["history_lacks"]
    assert "ENERGY" in energy
    assert "TENSOR" in hung
    assert annotations.startswith("No Deployment has annotations")
    assert silence.startswith("kube-state-metrics was silent for 11m in all")


def test_what_a_plain_installation_lacks(tmp_path, url):
    answer = answer_of(*arguments(tmp_path, url, "plain", PLAIN_MINUTES), "--since", "2h")
    (case,) = answer["columns"]["config"]["decisions"]
    assert (minute_of(answer["start"]), case["workload"], case["released"]["cost"]) == (
        0,
        "Pod ml/solo",
        None,
    )
    lacks = "\n".join(answer["history_lacks"])
    for words in (
        "so the period starts there",
        "No kube_pod_owner",
        "No Node has labels",
        "--metric-annotations-allowlist",
        "example.com/rateCard",
        "emptyDir",
        "point reading",
    ):
        assert words in lacks


@pytest.mark.parametrize(
    ("cluster", "message"), [("typo", "has no kube_node_info"), ("blind", "no DCGM samples")]
)
def test_history_that_cannot_be_judged(tmp_path, url, cluster, message):
    with pytest.raises(FallowError, match=message):
        run(*arguments(tmp_path, url, cluster), "--since", "2h")


async def written(folder, url, intervene=lambda *_: None, **options):
    """Through a proxy that passes a query on, unless `intervene(request, query)` has an answer of its own."""

    async def handle(request):
        form = dict(await request.post())
        if (answer := intervene(request, form["query"])) is not None:
            return answer
        async with session.post(f"{url}/api/v1/query", data=form) as reply:
            return web.Response(status=reply.status, body=await reply.read())

    app = web.Application()
    app.router.add_post("/api/v1/query", handle)
    folder.mkdir(exist_ok=True)
    async with aiohttp.ClientSession() as session, TestServer(app) as server:
        settings = PrometheusSettings(url=str(server.make_url("/")), match={"cluster": "full"}, **options)
        history = await write_history(
            folder, Settings(), Sources(settings), Period(START_MS, 1000 * seconds(MINUTES))
        )
    columns, observations, _ = history.parsed
    with closing(sqlite3.connect(columns)) as db:
        (stored,) = db.execute("SELECT sum(samples) FROM pieces").fetchone()
    (shelf,) = shelve(columns, lambda *_: "n1", pytest.fail, Counts()).values()
    scrapes = scrapes_of("n1", shelf.columns(*history.period), *history.period)
    points = [(each.time_ms, str(reading)) for each in scrapes for reading in each.readings()]
    assert len(points) == stored
    return sorted(observations.found, key=repr), sorted(points)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "Backoff", partial(Backoff, 0.001, 0.001))


async def test_pages_shrink_to_a_limit_and_lose_or_double_nothing(tmp_path, url, quick_retries):
    outages = iter([None, web.Response(status=503), web.Response(text="<html>")])

    def strict(request, query):
        assert request.headers["X-Scope-OrgID"] == "lab"
        length, unit = re.findall(r"\[(\d+)(ms?)", query)[-1]
        too_long = int(length) * (0.001 if unit == "ms" else 60) > (600 if "DCGM" in query else 3000)
        return web.Response(status=422) if too_long else next(outages, None)

    events, points = await written(tmp_path / "paged", url, strict, headers={"X-Scope-OrgID": "lab"})
    assert (events, points) == await written(tmp_path / "whole", url)
    assert len(points) == sum(line.startswith("DCGM_FI_DEV_GPU_UTIL") for line in full_cluster())

    def life(name):
        own = (each for each in events if each.object.metadata.name == name)
        return sorted((minute_of(format_time(each.seen_ms)), each.deleted) for each in own)

    assert life("reused") == [(1, False), (9.75, True), (21, False)]
    assert life("n1") == life("gap") == life("no-gpu") == [(1, False)]
    assert life("elsewhere") == []


@pytest.mark.parametrize(("status", "word", "tries"), [(401, "kube", 1), (503, "GPU_UTIL", 11)])
async def test_a_page_that_cannot_be_had_is_an_error(tmp_path, url, quick_retries, status, word, tries):
    refused = []

    def refuse(_, query):
        return (refused.append(query) or web.Response(status=status, text="no")) if word in query else None

    with pytest.raises(FallowError, match=f"cannot read .* HTTP {status}: no"):
        await written(tmp_path, url, refuse)
    assert len(refused) == tries


def test_credentials_go_only_to_their_own_server():
    configured = PrometheusSettings(url="http://a/", headers={"K": "v"}, token_file="t", match={"c": "lab"})
    assert prometheus_of("http://a", configured) == configured == prometheus_of(None, configured)
    other = prometheus_of("http://b", configured)
    assert (other.url, other.headers, other.token_file, other.match) == ("http://b", {}, None, {"c": "lab"})


def test_the_period_is_a_week_and_does_not_reach_into_the_future():
    week = Period(START_MS - 7 * DAY_MS, START_MS)
    assert (
        period_of(None, None, None, START_MS + 1)
        == period_of(None, START_MS + DAY_MS, None, START_MS)
        == week
    )


def test_sanitised_names_are_restored():
    for name in ("nvidia.com/gpu.shared", "nvidia.com/mig-1g.10gb", "nvidia.com/mig-1c.3g.20gb.shared"):
        assert resource_name(sanitised(name)) == name
    keys = ["eks.amazonaws.com/capacityType", "nvidia.com/mig-1g.5gb.replicas", "my.org/Team", "component"]
    series = {f"label_{sanitised(key)}": "x" for key in keys} | {"node": "n1"}
    assert list(Keys(["my.org/Team"]).restore(series, "label_")) == keys
