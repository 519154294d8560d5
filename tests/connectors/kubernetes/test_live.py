"""The Kubernetes connector against a real API server."""

import asyncio
import json
import re
import sys
from collections import defaultdict
from decimal import Decimal
from functools import partial

import pytest
import yaml

from common.errors import FallowError
from common.times import HOUR_MS, MINUTE_MS, floor_to, format_time
from connectors.clock import Backoff, now_ms
from connectors.kubernetes import connector
from connectors.kubernetes.api import client, watch
from connectors.kubernetes.api.client import REQUEST_ERRORS, connect
from fallow.roles import Role
from fallow.sources import run_sources
from schemas.records.fleet import HourTally
from schemas.records.lifecycle import Ended, LifecycleRecord, Lost, Node, Pod, Relisted, Rules, Stop
from schemas.settings.config import KubernetesSettings, Settings
from streams.folds.fleet.statements import settle
from streams.folds.node.fold import NodeFold
from tests.connectors.dcgm.reading import running
from tests.support.objects import kube, node, pod
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "sources.md"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(connector, "WRITE_EVERY_MS", 100)
    monkeypatch.setattr(watch, "_LOOK_AGAIN_SECONDS", 0.3)
    monkeypatch.setattr(watch, "Backoff", partial(Backoff, 0.1, 0.5))


def watching(folder, kubeconfig):
    settings = Settings(kubernetes=KubernetesSettings(kubeconfig=str(kubeconfig)))
    topics = settings.topics()
    return running(
        folder,
        topics,
        topics.lifecycle,
        LifecycleRecord,
        lambda bus: run_sources(settings, bus, [Role.KUBERNETES], []),
    )


def about(output, obj, kind=object):
    uid = obj["metadata"]["uid"]
    return [r for r in output.records if getattr(r, "uid", None) == uid and isinstance(r, kind)]


def kinds(output, obj):
    return [type(record) for record in about(output, obj)]


def booked_ms(output):
    """Folds the records. Gives each pod's time, by name and by whether it is an estimate."""
    fold, booked = NodeFold(), defaultdict(Decimal)
    records = [*output.records, Stop(time_ms=output.watermark_ms + 1)]
    for start_ms in range(floor_to(records[0].time_ms, MINUTE_MS), records[-1].time_ms + 1, MINUTE_MS):
        for told in fold.step(start_ms, [r for r in records if floor_to(r.time_ms, MINUTE_MS) == start_ms]):
            for entry in (
                settle(told, []).entries if isinstance(told, HourTally) and not told.provisional else ()
            ):
                booked[entry.pod, entry.estimated] += Decimal(entry.gpu_seconds) * 1000
    return booked


def documented_rules():
    (block,) = [
        text for text in re.findall(r"```yaml\n(.*?)```", PAGE.read_text(), re.S) if "ClusterRole" in text
    ]
    return yaml.safe_load(block)["rules"]


def with_user(cluster, folder, user):
    kubeconfig = json.loads(cluster.kubeconfig.read_text())
    kubeconfig["users"][0]["user"] = user
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    return folder / "kubeconfig"


async def test_list_then_watch(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_PAGE_ITEMS", 2)
    monkeypatch.setattr(watch, "_WATCH_SECONDS", 2)
    cluster.create(kube("v1", "Namespace", "ml", labels={"team": "vision"}))
    machine = cluster.create(node("n1", 8))
    listed = [cluster.create(pod(f"ml/old-{number}", "n1")) for number in range(5)]
    async with watching(tmp_path, cluster.kubeconfig) as output:
        await output.catch_up()
        assert [type(record) for record in output.records if not isinstance(record, Node)] == (
            [Rules, *[Pod] * 5, Relisted]
        )
        assert {about(output, each)[0].team for each in listed} == {"vision"}

        late = cluster.create(pod("ml/late", ""))
        await output.catch_up(2000)  # also past the end of the first watch
        assert about(output, late) == []
        cluster.bind(late, "n1")
        cluster.delete(listed[0])
        cluster.patch(listed[1], {"status": {"phase": "Succeeded"}}, "status")
        cluster.patch(machine, {"spec": {"unschedulable": True}})
        await output.until(
            lambda: about(output, listed[1], Ended) and not about(output, machine)[-1].schedulable
        )
    assert [kinds(output, each) for each in (late, *listed[1:3])] == [[Pod], [Pod, Ended], [Pod]]
    assert len(about(output, listed[0], Ended | Lost)) == 1
    assert output.letters == []


async def test_a_quiet_watch_of_events_outlives_a_compaction(cluster, monkeypatch):
    monkeypatch.setattr(watch, "_WATCH_SECONDS", 1)
    monkeypatch.setattr(watch, "_QUIET_WATCHES", 1)
    names, watches, stream = [], asyncio.Queue(), client.Kubernetes.stream

    def counted(*arguments, **query):
        watches.put_nowait(None)
        return stream(*arguments, **query)

    async def after_watches(count):
        for _ in range(watches.qsize() + count):
            await asyncio.wait_for(watches.get(), 60)

    def post(name, source):
        about = {"kind": "Node", "name": "n1"}
        cluster.create(
            kube("v1", "Event", f"default/{name}", involvedObject=about, source={"component": source})
        )

    monkeypatch.setattr(client.Kubernetes, "stream", counted)
    resource = watch.Resource("Event", "v1", "events", field_selector="source=karpenter")
    async with connect(KubernetesSettings(kubeconfig=str(cluster.kubeconfig))) as api:
        it = watch.Watch(api, resource, lambda _, event: names.append(event["metadata"]["name"]), print)
        task = asyncio.create_task(it.run())
        await after_watches(1)
        post("of-no-interest", "kubelet")
        revision = cluster.revision()
        async with asyncio.timeout(60):
            while int(it._version) < int(revision):
                await after_watches(1)
        cluster.compact(revision)
        monkeypatch.setattr(watch, "_QUIET_WATCHES", 1000)  # a busy server may take over a second to tell
        await after_watches(2)
        post("late", "karpenter")
        async with asyncio.timeout(60):
            while not names:
                await after_watches(1)
        task.cancel()
    assert (names, it.lists) == (["late"], 1)


async def test_an_outage_with_history_lost(cluster, tmp_path, caplog, monkeypatch):
    # Holds the watches back, so that the pod goes while the server is up and nobody watches.
    may_retry = asyncio.Event()
    may_retry.set()
    wait = Backoff.wait

    async def held(self):
        await may_retry.wait()
        await wait(self)

    monkeypatch.setattr(Backoff, "wait", held)
    monkeypatch.setattr(watch, "_WATCH_SECONDS", 600)  # so that no watch counts as having lasted
    monkeypatch.setattr(connector, "_GAP_MS", 600_000)  # with history lost, the shortest outage is a gap
    caplog.set_level("INFO")
    cluster.create(node("n1", 2))
    gone, stays = (cluster.create(pod(f"default/{name}", "n1")) for name in ("gone", "stays"))
    async with watching(tmp_path, cluster.kubeconfig) as output:
        await output.catch_up()
        cluster.stop_api()
        await output.until(lambda: caplog.text.count("watch of pods") >= 2)
        stopped_ms = output.watermark_ms
        await output.until(lambda: caplog.text.count("watch of pods") >= 5)
        assert output.watermark_ms == stopped_ms

        may_retry.clear()
        cluster.compact()
        await asyncio.to_thread(cluster.start_api)
        cluster.delete(gone)
        deleted_ms = now_ms()
        await output.read()
        assert output.watermark_ms == stopped_ms
        may_retry.set()
        await output.catch_up()

    assert re.search("watch of pods.*HTTP 410", caplog.text)
    assert (kinds(output, gone), kinds(output, stays)) == ([Pod, Lost], [Pod])
    (lost,) = about(output, gone, Lost)
    assert lost.time_ms == stopped_ms < deleted_ms <= lost.noticed_ms
    assert any(since_ms == stopped_ms and lost.noticed_ms <= until_ms for since_ms, until_ms in output.gaps)
    assert booked_ms(output)["gone", True] == lost.noticed_ms - stopped_ms


async def test_a_deletion_that_a_resumed_watch_brings_is_an_estimate(cluster, tmp_path, monkeypatch):
    streams, request, cut_off = [], client.Kubernetes._request, False

    async def breakable(self, method, path, *rest):
        if cut_off:
            raise OSError("no route")
        response = await request(self, method, path, *rest)
        streams.extend([response] * (path == "/api/v1/pods"))
        return response

    monkeypatch.setattr(client.Kubernetes, "_request", breakable)
    monkeypatch.setattr(watch, "_CATCH_UP_MS", 2000)
    monkeypatch.setattr(connector, "_GAP_MS", 300)
    missed, watched = (cluster.create(pod(f"default/{name}", "n1")) for name in ("missed", "watched"))
    async with watching(tmp_path, cluster.kubeconfig) as output:
        await output.catch_up()
        cut_off = True
        streams[-1].close()
        cluster.delete(missed)
        cut_off = False
        await output.until(lambda: about(output, missed, Ended | Lost))
        cluster.delete(watched)
        await output.until(lambda: about(output, watched, Ended | Lost))
    assert (kinds(output, missed), kinds(output, watched)) == ([Pod, Lost], [Pod, Ended])
    (lost,) = about(output, missed, Lost)
    assert any(since_ms <= lost.noticed_ms <= until_ms for since_ms, until_ms in output.gaps)


async def test_deletions_while_the_connector_was_down(cluster, tmp_path):
    cluster.create(node("n1", 3))
    gone, _ = (cluster.create(pod(f"default/{name}", "n1")) for name in ("gone", "stays"))
    cluster.create(pod("default/rejected", "n1") | {"status": {"phase": "Failed"}})
    async with watching(tmp_path, cluster.kubeconfig) as output:
        await output.catch_up()
    cluster.delete(gone)
    async with watching(tmp_path, cluster.kubeconfig) as output:
        await output.catch_up(500)

    first, second = (record for record in output.records if isinstance(record, Relisted))
    assert (second.time_ms - 1, second.noticed_ms) in output.gaps
    assert {key: time_ms for key, time_ms in booked_ms(output).items() if key[0]} == {
        ("gone", False): second.time_ms - first.time_ms,
        ("gone", True): second.noticed_ms - second.time_ms,
        ("stays", False): output.watermark_ms + 1 - first.time_ms,
    }


async def test_the_documented_role_suffices_also_for_crds_installed_later(cluster, tmp_path, caplog):
    cluster.grant("fallow", documented_rules())
    template = {"metadata": {"labels": {"app": "chat"}}, "spec": pod("x", "")["spec"]}
    spec = {"replicas": 1, "selector": {"matchLabels": {"app": "chat"}}, "template": template}
    deployment = cluster.create(kube("apps/v1", "Deployment", "default/chat", spec=spec))
    replicas = cluster.create(kube("apps/v1", "ReplicaSet", "default/chat-1", owner=deployment, spec=spec))
    served = cluster.create(pod("default/served", "n1", owner=replicas))
    async with watching(tmp_path, cluster.kubeconfig_for("fallow")) as output:
        await output.catch_up()
        assert [(r.workload, r.standby) for r in about(output, served)] == [("Deployment/chat", None)]

        exempt = []
        for api, kind in (("jobset.x-k8s.io/v1alpha2", "JobSet"), ("ray.io/v1", "RayCluster")):
            cluster.define_crd(*api.split("/"), kind)
            owner = cluster.create(kube(api, kind, "default/job", annotations={"fallow/exempt": kind}))
            exempt.append(cluster.create(pod(f"default/{kind.lower()}", "n1", owner=owner)))
        cluster.define_crd("keda.sh", "v1alpha1", "ScaledObject")
        spec = {"scaleTargetRef": {"name": "chat"}, "minReplicaCount": 1}
        cluster.create(kube("keda.sh/v1alpha1", "ScaledObject", "default/chat", spec=spec))
        await output.until(lambda: all(any(r.standby for r in about(output, p)) for p in (served, *exempt)))
        await output.catch_up()

        unreadable = {"spec": {"minReplicaCount": "many"}}
        cluster.create(kube("keda.sh/v1alpha1", "ScaledObject", "default/odd", **unreadable))
        await output.until(lambda: output.letters)
    assert about(output, served)[-1].standby.reason == "ScaledObject chat is at its minimum of 1"
    assert "ScaledObject default/odd" in output.letters[0].reason
    assert "403" not in caplog.text


@pytest.mark.parametrize("verb", ["list", "watch"])
async def test_a_missing_permission_is_named(cluster, tmp_path, verb):
    rules = documented_rules()
    next(rule for rule in rules if "jobs" in rule["resources"])["verbs"].remove(verb)
    cluster.grant("fallow", rules)
    async with watching(tmp_path, cluster.kubeconfig_for("fallow")) as output:
        with pytest.raises(ExceptionGroup) as caught:
            await output.catch_up()
    assert caught.group_contains(FallowError, match=f"jobs in batch/v1. docs/sources.md .* cannot {verb}")
    assert output.watermarks_ms == {}


@pytest.mark.parametrize("content", [None, "", "{", "a: b", "[1]"])
async def test_a_bad_kubeconfig_is_named(tmp_path, content):
    path = tmp_path / "kubeconfig"
    if content is not None:
        path.write_text(content)
    with pytest.raises(FallowError, match=f"cannot load Kubernetes credentials from {path}"):
        async with connect(KubernetesSettings(kubeconfig=str(path))):
            pass


PLUGIN = """
import pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
with (folder / "runs").open("a") as runs:
    runs.write("x")
while (folder / "hang").exists():
    time.sleep(0.05)
print((folder / "credential").read_text())
"""


async def test_an_exec_plugin_renews_its_token(cluster, tmp_path, monkeypatch):
    version = "client.authentication.k8s.io/v1"
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", PLUGIN, str(tmp_path)]}
    kubeconfig = with_user(cluster, tmp_path, {"exec": plugin})

    def issue(token, lifetime_ms):
        status = {"token": token, "expirationTimestamp": format_time(floor_to(now_ms() + lifetime_ms, 1000))}
        credential = {"apiVersion": version, "kind": "ExecCredential", "status": status}
        (tmp_path / "credential").write_text(json.dumps(credential))

    issue("expired", 0)
    async with connect(KubernetesSettings(kubeconfig=str(kubeconfig))) as api:
        with pytest.raises(REQUEST_ERRORS, match="401"):
            await api.get("/api/v1/nodes")

        # A plugin that fails or hangs is tried again like any request.
        (tmp_path / "credential").unlink()
        with pytest.raises(REQUEST_ERRORS, match="process returned 1"):
            await api.get("/api/v1/nodes")
        (tmp_path / "runs").unlink()
        issue(json.loads(cluster.kubeconfig.read_text())["users"][0]["user"]["token"], HOUR_MS)
        (tmp_path / "hang").touch()
        try:
            with monkeypatch.context() as patch, pytest.raises(TimeoutError):
                patch.setattr(client, "_PLUGIN_SECONDS", 0.5)
                await api.get("/api/v1/nodes")
            while not (tmp_path / "runs").exists():
                await asyncio.sleep(0.05)
        finally:
            (tmp_path / "hang").unlink()

        answers = await asyncio.gather(*(api.get("/api/v1/nodes") for _ in range(5)))
    assert {answer["kind"] for answer in answers} == {"NodeList"}
    assert (tmp_path / "runs").read_text() == "xx"  # the one that hung, and one for all five requests


async def test_without_the_right_to_cron_jobs_it_goes_on_and_reads_them_once_it_may(
    cluster, tmp_path, caplog
):
    rules = documented_rules()
    cluster.grant("fallow", [rule for rule in rules if "batch" not in rule["apiGroups"]])
    cluster.grant("fallow", [{"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["list", "watch"]}])
    run = {"template": {"spec": pod("default/run", "")["spec"] | {"restartPolicy": "Never"}}}
    spec = {"schedule": "@daily", "concurrencyPolicy": "Forbid", "jobTemplate": {"spec": run}}
    cron = cluster.create(kube("batch/v1", "CronJob", "default/nightly", spec=spec))
    job = cluster.create(kube("batch/v1", "Job", "default/nightly-1", spec=run, owner=cron))
    worker = cluster.create(pod("default/run", "n1", owner=job))
    async with watching(tmp_path, cluster.kubeconfig_for("fallow")) as output:
        await output.catch_up(1000)
        assert about(output, worker)[-1].ownership.bars == ()
        assert caplog.text.count("does not let Fallow list and watch cronjobs") == 1
        cluster.grant("fallow", rules)
        await output.until(lambda: about(output, worker)[-1].ownership.bars)
    assert "forbids concurrent runs" in about(output, worker)[-1].ownership.bars[0].words
