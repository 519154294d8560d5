"""Serves a simulated fleet in real time: its exporters, and the lists and watches of its API server.

A real API server would need longer to take in 12,500 nodes and their pods than the whole run lasts, and would
then share the two cores that are being measured. Fallow's side is its real connector, over HTTP.
"""

import asyncio
import gc
import sys
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import count

import msgspec
from aiohttp import web

from benchmarks.connector import NODE_STATUS_EVERY_MS, lives
from benchmarks.fleet import Fleet
from benchmarks.live.exporters import Exporters
from connectors.clock import now_ms
from connectors.kubernetes.api.watcher import everything
from schemas.settings.config import Settings

_STEP_SECONDS = 0.5


class Kind:
    def __init__(self):
        self.objects = {}  # JSON, by UID
        self.versions, self.lines = [], []  # every change since the start
        self.changed = asyncio.Event()


class Cluster:
    def __init__(self, gpus):
        self.fleet = Fleet(gpus, start_ms=now_ms())
        self.exporters = Exporters(self.fleet)
        self._kinds, self._nodes, self._version = defaultdict(Kind), [], 0
        self._lists, self._tokens = {}, count()  # what is left of each list that is being paged through
        for time_ms, document, _ in self.fleet.first_events():
            self._store(*lives(document, time_ms, False)[-1])
            if document["kind"] == "Node":
                self._nodes.append(document)

    def app(self):
        """Optional kinds, such as Kueue's, are not installed. Nor is metrics.k8s.io."""
        app = web.Application()
        served = {
            f"{each.api_path}/{each.plural}": each.kind
            for each in everything(Settings())
            if not each.optional
        }
        for path, kind in served.items():
            app.router.add_get(path, partial(self._read, self._kinds[kind]))
        groups = sorted({each.api for each in everything(Settings()) if not each.optional} - {"v1"})
        for path, answer in {
            "/version": {"major": "1", "minor": "34"},
            "/apis": {"groups": [{"versions": [{"groupVersion": each}]} for each in groups]},
            "/benchmark/targets": [f"{host}:{port}" for host, port in self.exporters.addresses.values()],
            "/benchmark/scrapes": self.exporters.scrapes,
        }.items():
            app.router.add_get(path, partial(_json, answer))
        return app

    async def keep_changing(self):
        until_ms, nodes = now_ms(), self._nodes
        while True:
            await asyncio.sleep(_STEP_SECONDS)
            from_ms, until_ms = until_ms, now_ms()
            turns = range(*(ms * len(nodes) // NODE_STATUS_EVERY_MS for ms in (from_ms, until_ms)))
            changes = [("MODIFIED", nodes[turn % len(nodes)]) for turn in turns]
            for time_ms, document, deleted in self.fleet.events(from_ms, until_ms):
                changes += lives(document, time_ms, deleted)
            for change, document in changes:
                kind, text = self._kinds[document["kind"]], self._store(change, document)
                kind.lines.append(b'{"type":"%b","object":%b}\n' % (change.encode(), text))
                kind.versions.append(self._version)
                kind.changed.set()
                kind.changed.clear()

    def _store(self, change, document):
        metadata = document["metadata"]
        self._version += 1
        metadata["resourceVersion"] = str(self._version)
        if metadata["name"].startswith("dcgm-exporter") and "podIP" in document.get("status", ()):
            document["status"]["podIP"], port = self.exporters.addresses[document["spec"]["nodeName"]]
            document["spec"]["containers"][0]["ports"] = [{"name": "metrics", "containerPort": port}]
        objects = self._kinds[document["kind"]].objects
        objects[metadata["uid"]] = text = msgspec.json.encode(document)
        return objects.pop(metadata["uid"]) if change == "DELETED" else text

    async def _read(self, kind, request):
        if "watch" in request.query:
            return await _watch(kind, request)
        token, limit = request.query.get("continue"), int(request.query["limit"])
        version, items = self._lists.pop(token) if token else (self._version, list(kind.objects.values()))
        metadata = {"resourceVersion": str(version)}
        if len(items) > limit:
            metadata["continue"] = token = str(next(self._tokens))
            self._lists[token] = version, items[limit:]
        return await _json({"metadata": metadata, "items": [msgspec.Raw(each) for each in items[:limit]]})


async def _json(answer, _request=None):
    return web.Response(body=msgspec.json.encode(answer), content_type="application/json")


async def _watch(kind, request):
    response = web.StreamResponse()
    await response.prepare(request)
    sent = bisect_right(kind.versions, int(request.query["resourceVersion"]))
    with suppress(TimeoutError, ConnectionError):
        async with asyncio.timeout(int(request.query["timeoutSeconds"])):
            while True:
                while lines := kind.lines[sent:]:
                    sent += len(lines)
                    await response.write(b"".join(lines))
                await kind.changed.wait()
    return response


async def serve(gpus, port):
    cluster = Cluster(gpus)
    gc.freeze()  # or the collector would walk the fleet again and again, and hold up a round of scrapes
    gc.enable()
    await cluster.exporters.start()
    runner = web.AppRunner(cluster.app(), access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    await cluster.keep_changing()


if __name__ == "__main__":
    gc.disable()
    asyncio.run(serve(*map(int, sys.argv[1:])))
