"""What the live connectors give the dashboard: GPU usage, and CPU and memory from metrics.k8s.io."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager, closing
from unittest.mock import AsyncMock

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from aiokafka.errors import TopicAuthorizationFailedError

from connectors.bus.sqlite import SqliteBus
from connectors.kubernetes import resource_usage
from connectors.kubernetes.api.client import connect
from connectors.kubernetes.gpu_labels import card_memory_mib
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from fallow.config import load_settings
from fallow.dashboard.responses.overview import NodesQuery, OverviewQuery, WorkloadsQuery
from fallow.roles import Role
from fallow.sources import run_sources
from fallow.storage import topic_specs
from schemas.settings.config import KubernetesSettings
from tests.fallow.dashboard.pipeline import Pipeline
from tests.sinks.view.lab import END, model_of, stored
from tests.support.metrics_api import API, pod_metrics
from tests.support.objects import GPU, pod
from tests.support.scene import at, ms


@asynccontextmanager
async def reading(lab, folder, answers):
    """Yields a reader of a stand-in for the API server. An answer is a list of items, or a status."""

    async def answer(request):
        found = answers[request.match_info["plural"]]
        if isinstance(found, int):
            return web.json_response({"kind": "Status", "message": "no"}, status=found)
        return web.json_response({"apiVersion": API, "items": found})

    app = web.Application()
    app.router.add_get(f"/apis/{API}/{{plural}}", answer)
    async with Server(app, host="127.0.0.1") as server:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            "users": [{"name": "u", "user": {}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "c",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        async with connect(KubernetesSettings(kubeconfig=str(folder / "kubeconfig"))) as api:
            yield resource_usage.ResourceUsageReader(api, lab.bus, lab.topics)


def node_metrics(name, cpu, memory):
    return {
        "metadata": {"name": name},
        "timestamp": at(END),
        "window": "20s",
        "usage": {"cpu": cpu, "memory": memory},
    }


async def test_cpu_and_memory_come_from_the_metrics_api(lab, tmp_path, monkeypatch):
    pods = [pod("lab/train-0", "a1"), pod("lab/train-1", "a2"), pod("lab/web", "cpu", {"cpu": 1})]
    answers = {
        "nodes": [
            node_metrics("a1", "4000000000n", "50Gi"),
            node_metrics("cpu", "2", "10485760Ki"),
            node_metrics("a2", "plenty", "1Gi"),
        ],
        "pods": [pod_metrics(each, "1250m", at(END)) for each in pods],
    }
    monkeypatch.setattr(resource_usage, "now_ms", lambda: ms(END))
    async with reading(lab, tmp_path, answers) as reader:
        for each in pods:
            each["metadata"]["uid"] = each["metadata"]["name"]
            reader.see(Observation(parse_object(each), ms(0)))
        await reader.read()
        await lab.model.catch_up()
        whole = (await lab.model.overview(OverviewQuery())).cpu_and_memory
        # Of the two nodes that are known: 6 of 60 cores, and 60 of 200 GiB.
        assert (whole.cpu_cores, whole.cpu_percent, whole.memory_percent) == (100, 10, 30)
        rows = (await lab.model.nodes(NodesQuery(sort="cpu_percent", page_size=3))).nodes.rows
        assert [(row.name, row.cpu_percent, row.memory_percent) for row in rows] == [
            ("a1", 40, 50),
            ("cpu", 4, 10),
            ("a2", None, None),
        ]
        train, notebook, *_ = (await lab.model.workloads(WorkloadsQuery())).workloads.rows
        assert (train.cpu_used_cores, train.memory_used_bytes, notebook.cpu_used_cores) == (2.5, 2**22, None)
        assert b"web" not in (await stored(lab.bus, lab.topics.resources))[0].value

        # A figure that is no longer renewed stops being shown.
        monkeypatch.setattr(resource_usage, "now_ms", lambda: ms(END + 6))
        answers |= {"nodes": [node_metrics("cpu", "1", "1Gi")], "pods": 503}
        await reader.read()
        await lab.model.catch_up()
        assert (await lab.model.overview(OverviewQuery())).cpu_and_memory.cpu_percent == 2
        assert (await lab.model.workloads(WorkloadsQuery())).workloads.rows[0].cpu_used_cores is None


async def test_without_the_metrics_api_they_are_not_available(lab, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    async with reading(lab, tmp_path, {"nodes": 404, "pods": 403}) as reader:
        await reader.read()
        await reader.read()
    assert caplog.text.count("metrics.k8s.io gives no") == 2
    await lab.model.catch_up()
    answer = await lab.model.overview(OverviewQuery())
    assert (answer.cpu_and_memory.cpu_percent, answer.freshness.status) == (None, "fresh")
    assert [each.name for each in answer.freshness.sources if each.status == "missing"] == ["resources"]


async def test_a_topic_that_refuses_them_does_not_stop_the_connector(lab, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        lab.bus, "send", AsyncMock(side_effect=[TopicAuthorizationFailedError()] * 2 + [None])
    )
    async with reading(lab, tmp_path, {"nodes": [node_metrics("a1", "1", "1Gi")], "pods": []}) as reader:
        for _ in range(3):
            await reader.read()
    assert (lab.bus.send.await_count, caplog.text.count("could not be written")) == (3, 1)


@pytest.mark.parametrize("enabled", [True, False])
async def test_they_are_asked_for_only_with_the_dashboard_on(cluster, tmp_path, monkeypatch, enabled):
    monkeypatch.setattr(resource_usage.ResourceUsageReader, "read", read := AsyncMock())
    settings = load_settings(None, {"FALLOW_STATE_DIR": str(tmp_path)})
    settings.kubernetes.kubeconfig, settings.dashboard.enabled = str(cluster.kubeconfig), enabled
    with closing(SqliteBus(tmp_path / "topics.db", durable=False)) as bus:
        async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
            sources = tasks.create_task(run_sources(settings, bus, [Role.KUBERNETES], []))
            while not await bus.end_offset(settings.topics().lifecycle, 0):
                await asyncio.sleep(0.05)
            sources.cancel()
    assert read.called == enabled


async def test_the_live_connector_switches_usage_on(tmp_path, monkeypatch):
    settings = load_settings(None, {"FALLOW_STATE_DIR": str(tmp_path)})
    with closing(SqliteBus(tmp_path / "topics.db", topic_specs(settings), durable=False)) as bus:
        pipeline = Pipeline(bus, monkeypatch)
        pipeline.add_pod("a", 0.4)
        await pipeline.start(settings)
        model = await model_of(settings, bus)
        for minute, percent in (2, 40), (4, 90):
            pipeline.set_activity("a", percent / 100)
            await pipeline.run_to(minute)
            await pipeline.events()
            await model.catch_up()
            answer = await model.overview(OverviewQuery(range="1h"))
            assert (answer.all_cards.gpu_percent, answer.freshness.as_of) == (percent, at(minute))
        await pipeline.stop()
    assert answer.chart.gpu_percent[-4:] == [40, 40, 90, 90]


@pytest.mark.parametrize(
    ("labels", "model", "mib"),
    [
        ({f"{GPU}.memory": "23028"}, "NVIDIA-A10G", 23028),
        ({"karpenter.k8s.aws/instance-gpu-memory": "16384"}, "t4", 16384),
        ({f"{GPU}.memory": "4864", f"{GPU}.product": "A100-SXM4-40GB-MIG-1g.5gb"}, "A100-SXM4-40GB", 40960),
        ({f"{GPU}.memory": "lots"}, "nvidia-h100-80gb", 81920),
        ({}, "NVIDIA-L4", 0),
    ],
)
def test_a_cards_memory_comes_from_its_labels_or_its_name(labels, model, mib):
    assert card_memory_mib(labels, model) == mib
