"""Silent connections to every peer, in real time. Each lane strikes one role, and the lanes overlap."""

import asyncio
import json
from contextlib import suppress

from connectors.clock import now_ms
from tests.connectors.karpenter.test_pods import pod as karpenter_pod
from tests.faults import recovery
from tests.faults.lab import HOOKED_NAMESPACE, Lab
from tests.faults.live import Live, suffer
from tests.faults.run import until
from tests.faults.silent import cut, trap, until_given_up
from tests.support.kafka import run_kafka_cluster
from tests.support.kubelet import run_kubelet
from tests.support.postgresql import run_postgresql
from tests.support.prometheus import run_prometheus
from tests.support.silence import Proxy
from tests.support.slack import APP_TOKEN, run_slack

_ON_KAFKA = "kubernetes", "dcgm", "karpenter", "reaper", "chat", "dashboard"
_ON_API = "kubernetes", "dcgm", "karpenter", "reaper", "single"
_CONNECTORS = "kubernetes", "dcgm", "karpenter", "single"
_TLS_DATA, _LONGEST_GET_BYTES = 0x17, 500


def _fault(name, peer, how):
    """`how` takes the run and the proxy, strikes, and returns the silent connections."""

    async def fault(live):
        await live.run.pause(3)
        links = await how(live.run, live.proxies[name, peer])
        await _until_well(live, name, peer, links)
        live.run.count(f"{peer}: {how.__doc__}", in_flight=True)

    fault.__name__ = f"{how.__name__} of {name} to {peer}"
    return fault


async def _until_well(live, name, peer, links):
    await until_given_up(links, f"{name}'s connections to {peer}")
    role = live.roles[name]
    if peer == "the API server":  # a watch of what never changes loses nothing, but must be renewed
        await until(lambda: not any(link.is_open for link in links), f"{name}'s watches to close")
    if peer == "Slack's socket":
        live.slack.acknowledged.clear()

        async def is_heard():
            with suppress(IndexError, ConnectionError):  # the newest socket may still be an old one
                await live.slack.push({"type": "of no use"})
            return live.slack.acknowledged

        await until(is_heard, "a press to arrive", 1)
    if name in _CONNECTORS:
        await live.until_written("single samples" if peer == "Prometheus" else name)
    await until(role.is_ready, f"{name} to be ready", 1)


async def one(run, proxy):
    """one connection silent"""
    return await trap(run, proxy)


async def some(_run, proxy):
    """the open connections silent"""
    links = await until(proxy.silence_open, "a connection")
    recovery.strike()
    return links


async def every(run, proxy):
    """silent for a while"""
    return await cut(run, proxy)


def _post(peer, request, *methods):
    async def fault(live):
        """It has recovered once the peer has had the notice, or chat has found that it has."""
        proxy = live.proxies["chat", peer]
        links = await trap(live.run, proxy, request, has_ended=live.all_reclaimed.is_set)
        await until_given_up(links, f"the connection to {peer}")
        calls = len(live.slack.calls)
        await until(lambda: any(name.startswith(methods) for name in live.slack.calls[calls:]), "a call")
        live.run.count(f"{peer}: one connection silent", in_flight=True)

    fault.__name__ = f"a post to {peer}"
    return fault


async def reapers_write(live):
    """Under TLS, only its size tells an eviction or an Event from a question."""

    def is_a_write(data):
        return data[0] == _TLS_DATA and len(data) > _LONGEST_GET_BYTES

    proxy = live.proxies["reaper", "the API server"]
    links = await trap(live.run, proxy, is_a_write, has_ended=live.all_reclaimed.is_set)
    await _until_well(live, "reaper", "the API server", links)
    live.run.count("the API server: a write of the reaper's silent", in_flight=True)


def _lane(name, **times_by_peer):
    peers = {"kafka": "Kafka", "api": "the API server", "exporter": "an exporter", "prometheus": "Prometheus"}
    peers |= {"postgresql": "PostgreSQL", "socket": "Slack's socket"}
    return {
        _fault(name, peers[peer], how): times
        for peer, each in times_by_peer.items()
        for how, times in zip((one, some, every), each, strict=True)
    }


# By peer: how often one connection goes silent, the open ones, and all.
LANES = [
    _lane("kubernetes", kafka=(3, 2, 2), api=(1, 2, 1)),
    _lane("dcgm", kafka=(3, 2, 2), exporter=(12, 0, 4), api=(0, 1, 0)),
    _lane("karpenter", kafka=(4, 2, 2), api=(1, 2, 1)),
    _lane("single", prometheus=(2, 1, 1), api=(1, 2, 1)),
    _lane("dashboard", kafka=(4, 3, 2), postgresql=(5, 0, 3)),
    _lane("ledger", postgresql=(10, 6, 4)),
    _lane("reaper", kafka=(3, 2, 2), api=(4, 0, 2)),
    _lane("chat", kafka=(5, 3, 2), socket=(0, 4, 1)),
    {reapers_write: 2},
    {_post("Slack", b"/api/chat.", "chat.", "conversations."): 5},
    {_post("a webhook", b"/hooks/", "hook"): 3},
]


class SilentLive(Live):
    """Its Karpenter is a pod, its ledger is in PostgreSQL, and its single process reads Prometheus."""

    def __init__(self, run, lab, slack, broker):
        super().__init__(run, lab, slack, broker)
        self.proxies = {}  # by role and peer

    async def start(self):
        run, lab = self.run, self.lab
        kubelet = await run.stack.enter_async_context(run_kubelet())
        lab.plane.create(kubelet.node("system"))
        lab.plane.create(karpenter_pod("karpenter"))
        lab.on_line = lambda line: kubelet.log("karpenter", line)
        self.postgresql = await run.enter(run_postgresql())
        (folder := run.folder / "prometheus").mkdir()
        target = lab.exporter("single").split("/")[2]
        self.prometheus = await run.enter(
            run_prometheus(folder, scrape_targets=[target], scrape_interval="2s")
        )
        await super().start()

    def _behind_proxy(self, name, peer, url):
        port = int(url.split("/")[2].rpartition(":")[2])
        proxy = self.proxies[name, peer] = self.run.stack.enter_context(Proxy(port))
        return url.replace(f":{port}", f":{proxy.port}")

    def adapt(self, name, config):
        config = json.loads(json.dumps(config, default=str))
        if name in _ON_API:
            kubeconfig = self.lab.plane.kubeconfig.read_text()
            url = self._behind_proxy(name, "the API server", self.lab.plane.url)
            (path := self.run.folder / f"{name}.kubeconfig").write_text(
                kubeconfig.replace(self.lab.plane.url, url)
            )
            config["kubernetes"]["kubeconfig"] = path
        if name == "single":
            url = self._behind_proxy(name, "Prometheus", self.prometheus.url)
            config["dcgm"] = {
                "interval": config["dcgm"]["interval"],
                "prometheus": {"url": url, "delay": "5s"},
            }
            return config
        config["karpenter"] = {}
        config["ledger"]["url"] = self.postgresql.url("postgres")
        if name in _ON_KAFKA:
            proxy = self.proxies[name, "Kafka"] = self.broker.proxies[_ON_KAFKA.index(name)]
            config["kafka"]["brokers"] = proxy.address
        if name in ("ledger", "dashboard"):
            config["ledger"]["url"] = self._behind_proxy(name, "PostgreSQL", config["ledger"]["url"])
        if name == "dcgm":
            config["dcgm"]["urls"] = [self._behind_proxy(name, "an exporter", *config["dcgm"]["urls"])]
        if name == "chat":
            chat, slack = config["chat"], self.slack
            hook = {
                "kind": "mattermost",
                "url": self._behind_proxy(name, "a webhook", slack.hook_url("hook")),
            }
            chat |= {"webhooks": {"hook": hook}, "namespaces": {HOOKED_NAMESPACE: {"channel": "hook"}}}
            chat["slack"]["api_url"] = self._behind_proxy(name, "Slack", chat["slack"]["api_url"])
            chat["slack"]["app_token"] = APP_TOKEN
            slack.url = self._behind_proxy(name, "Slack's socket", slack.url)
        return config


async def real_time_silent(run, _days, lanes):
    (broker,) = await run.enter(run_kafka_cluster(run.folder, 1, proxied=len(_ON_KAFKA)))
    lab, slack = await Lab.start(run), await run.stack.enter_async_context(run_slack(now_ms))
    live = SilentLive(run, lab, slack, broker)
    await live.start()

    async def keep_looking():
        """A dashboard that nobody looks at rests."""
        while True:
            await live.roles["dashboard"].status("/api/v1/session", "the dashboard is at")
            await asyncio.sleep(30)

    run.in_background(keep_looking())
    for _ in range(2):
        await lab.add_pod("hooked", 0, HOOKED_NAMESPACE)
    await suffer(live, lanes)
