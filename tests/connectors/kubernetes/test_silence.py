"""An API server, or a credential plugin, that does not answer."""

import asyncio
import signal

import pytest

from common.errors import FallowError
from connectors.clock import now_ms
from connectors.kubernetes.api import client, watch
from connectors.kubernetes.api.client import connect
from schemas.records.lifecycle import Pod
from schemas.settings.config import KubernetesSettings
from tests.connectors.kubernetes.test_live import about, quick, watching, with_user  # noqa: F401
from tests.support.objects import kube, node, pod
from tests.support.silence import Proxy


@pytest.fixture
def proxy(cluster):
    with Proxy(int(cluster.url.rpartition(":")[2])) as proxy:
        yield proxy


@pytest.fixture
def kubeconfig(cluster, proxy, tmp_path):
    (path := tmp_path / "proxied").write_text(
        cluster.kubeconfig.read_text().replace(cluster.url, f"https://{proxy.address}")
    )
    return path


async def test_a_request_with_no_answer_names_the_server(proxy, kubeconfig, monkeypatch):
    async with connect(KubernetesSettings(kubeconfig=str(kubeconfig))) as api:
        with monkeypatch.context() as patch, proxy.all_silent():
            patch.setattr(client, "_WHOLE_SECONDS", 0.2)
            with pytest.raises(
                TimeoutError, match=f"no answer from the API server at https://{proxy.address}"
            ):
                await api.get("/version")
        assert await api.get("/version")


async def test_what_a_silent_watch_missed_lies_in_a_gap(cluster, proxy, kubeconfig, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_WATCH_SECONDS", 2)
    monkeypatch.setattr(watch, "_LATE_SECONDS", 3)
    for name in "_READ_SECONDS", "_PAGE_SECONDS":
        monkeypatch.setattr(client, name, 5)
    cluster.create(kube("v1", "Namespace", "ml"))
    cluster.create(node("n1", 8))
    async with watching(tmp_path, kubeconfig) as output:
        await output.catch_up()
        proxy.silence_open()
        late, born_ms = cluster.create(pod("ml/late", "n1")), now_ms()
        await output.until(lambda: about(output, late, Pod))
        await output.catch_up()
    booked_from_ms = about(output, late, Pod)[0].time_ms
    is_declared = any(start_ms <= born_ms and booked_from_ms <= end_ms for start_ms, end_ms in output.gaps)
    assert is_declared or booked_from_ms <= born_ms + 1000


async def test_a_plugin_that_hangs_at_the_start_is_named_and_ended(cluster, tmp_path, monkeypatch):
    plugins, start = [], asyncio.create_subprocess_exec

    async def noted(*arguments, **options):
        plugins.append(await start(*arguments, **options))
        return plugins[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", noted)
    monkeypatch.setattr(client, "_PLUGIN_SECONDS", 0.5)
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sleep", "args": ["600"]}
    settings = KubernetesSettings(kubeconfig=str(with_user(cluster, tmp_path, {"exec": plugin})))
    with pytest.raises(FallowError, match="credential plugin did not answer"):
        async with connect(settings):
            pass
    for each in plugins:
        assert await asyncio.wait_for(each.wait(), 60) == -signal.SIGKILL
