"""A namespace of the real cluster, and a reaper whose clock and topics the test controls."""

import asyncio
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from unittest.mock import patch
from uuid import uuid4

import msgspec
from msgspec.structs import replace
from typer.testing import CliRunner

from common.bus import Message
from common.times import HOUR_MS, MINUTE_MS, format_time
from connectors.bus.reader import read_topic
from connectors.bus.sqlite import SqliteBus
from connectors.clock import now_ms
from connectors.kubernetes.api.client import ApiError, connect
from fallow import cli
from fallow.config import load_settings
from fallow.storage import topic_specs, topics_file
from schemas.events.actions import Action, ActionPlanned, ActionPod, ActionWarned
from schemas.records.batches import encode_timed, pack
from schemas.records.control import Delivered
from schemas.records.ownership import Owner
from schemas.records.samples import Reading, Scrape
from schemas.settings.policies import Rule
from sinks.reaper.reaper import Reaper
from tests.sinks.reaper.controllers import Controllers
from tests.support import objects
from tests.support.command import write_config
from tests.support.metrics_api import pod_metrics
from tests.support.objects import GPU, container, kube

POOL = {"node_selector": {"gpu-tier": "shared"}, "tolerations": [{"key": "shared", "operator": "Exists"}]}
RBAC = "rbac.authorization.k8s.io/v1"
_ANSWERS = ("applied", "refused", "reverted", "restored")


def gpu_node(name, cards, **more):
    return objects.node(name, cards, resources={GPU: cards, "cpu": 1000, "pods": 1000}, **more)


def pod_spec(gpus=1, **more):
    """With no grace period, since no kubelet would confirm a pod's end."""
    return {"containers": [container({GPU: gpus} if gpus else {})], "terminationGracePeriodSeconds": 0} | more


def template(app, **more):
    return {"metadata": {"labels": {"app": app}}, "spec": pod_spec(**more)}


def owner_of(obj):
    return Owner(obj["kind"], obj["metadata"]["name"], obj["apiVersion"], obj["metadata"]["uid"])


def wait_for(look, what):
    deadline = time.monotonic() + 90
    while not (found := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def command(*arguments, **variables):
    """Returns the output. It runs in a thread, which is quicker than a process but can take no signals."""
    env = dict.fromkeys(key for key in os.environ if key.startswith("FALLOW_"))
    env |= {"KUBECONFIG": os.devnull} | variables
    with (
        patch("fallow.commands.reaper.run_until_signalled", asyncio.run),
        patch("fallow.cli.start_logging"),
        ThreadPoolExecutor() as pool,
    ):
        words = list(map(str, arguments))
        return (
            pool.submit(CliRunner().invoke, cli.app, words, env=env, catch_exceptions=False).result().stdout
        )


class Bench:
    def __init__(self, world, folder, stack):
        self.plane, self.folder, self._stack = world.plane, folder, stack
        self.namespace = f"t-{uuid4().hex[:8]}"
        self.home = self.plane.create(kube("v1", "Namespace", self.namespace))
        self.ahead_ms = 0
        self.cpu = {}  # by pod name; None for no metrics
        self.activity = {}  # by device
        self.metrics = world.metrics
        self.metrics[self.namespace] = self.pod_metrics
        self._reaper = self.last = self.lease = None
        self.controllers = Controllers(self)  # None leaves them to take their time, or to be missing
        self.configure()
        self.topics = self.settings.topics()
        self.bus = SqliteBus(topics_file(self.settings), topic_specs(self.settings), durable=False)
        stack.enter_context(closing(self.bus))
        self._told = 0
        self._raced = False
        self._binding = self.allow("fallow-reaper-act", "", "events", "create")

    def clock(self):
        return now_ms() + self.ahead_ms

    def configure(self, reaper=None, **more):
        """The next turn is that of a new reaper, which knows only what the topics and the cluster say."""
        self.config = write_config(
            self.folder,
            state_dir=self.folder,
            kubernetes={"kubeconfig": self.plane.kubeconfig_for("fallow")},
            shared_pool=POOL,
            reaper={"namespaces": ["t-*"]} | (reaper or {}),
            **more,
        )
        self.settings = load_settings(self.config, {})
        self.restart()

    def restart(self):
        self._reaper = None

    def allow(self, role, *right):
        """Binds a ClusterRole in this namespace, and waits until `right`, one of its own, is in force."""
        subjects = [{"kind": "User", "name": "fallow"}]
        reference = {"kind": "ClusterRole", "name": role}
        binding = self.create(RBAC, "RoleBinding", role, roleRef=reference, subjects=subjects)
        wait_for(lambda: self.may(*right), "the role")
        return binding

    def forbid_writes(self):
        self.plane.delete(self._binding)
        wait_for(lambda: not self.may("", "events", "create"), "the role to go")

    def may(self, group, resource, verb, user="fallow"):
        attributes = {"namespace": self.namespace, "group": group, "resource": resource, "verb": verb}
        review = {"spec": {"user": user, "resourceAttributes": attributes}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self.plane.request("POST", path, review)["status"]["allowed"]

    def create(self, api, kind, name, **more):
        return self.plane.create(kube(api, kind, f"{self.namespace}/{name}", **more))

    def pod(self, name="notebook", *, spec=None, **metadata):
        spec = pod_spec(**{"nodeName": "gpu-1"} | (spec or {}))
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        return self.create("v1", "Pod", name, spec=spec, status=status, **metadata)

    def scaled(self, name="web", replicas=1, *, kind="Deployment", spec=None, pod=None, **metadata):
        """Returns it once the controllers and the scheduler have started its pods."""
        body = {"selector": {"matchLabels": {"app": name}}, "template": template(name, **pod or {})}
        obj = self.create(
            "apps/v1", kind, name, spec=body | {"replicas": replicas} | (spec or {}), **metadata
        )
        self.running(replicas, name)
        if kind == "Deployment":  # whose status is the last thing to change
            wait_for(lambda: self.plane.get(obj)["status"].get("availableReplicas") == replicas, "its status")
        return obj

    def pods(self, app=None):
        query = f"?labelSelector=app%3D{app}" if app else ""
        return self.plane.request("GET", f"/api/v1/namespaces/{self.namespace}/pods{query}")["items"]

    def running(self, count, app=None, node=None):
        """Does the kubelet's part, until there are just so many pods and all are ready."""

        def settled():
            pods = self.pods(app)
            for pod in pods:
                if pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
                    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
                    self.plane.patch(pod | {"apiVersion": "v1", "kind": "Pod"}, {"status": status}, "status")
            are_ready = all(pod["status"]["phase"] == "Running" for pod in pods)
            are_there = all(node in (None, pod["spec"].get("nodeName")) for pod in pods)
            return len(pods) == count and are_ready and are_there and [pods]

        return wait_for(settled, f"{count} running pods")[0]

    def annotate(self, obj, annotations):
        self.plane.patch(obj, {"metadata": {"annotations": annotations}})

    def kube_events(self):
        path = f"/api/v1/namespaces/{self.namespace}/events?fieldSelector=source%3Dfallow"
        found = self.plane.request("GET", path)["items"]
        return sorted((each["reason"], each["involvedObject"]["kind"]) for each in found)

    def pod_metrics(self):
        usage = [(pod, self.cpu.get(pod["metadata"]["name"], "3140592n")) for pod in self.pods()]
        items = [pod_metrics(pod, cpu, format_time(self.clock())) for pod, cpu in usage if cpu]
        return [each for each in items if each["containers"]]

    def command(self, *arguments):
        """As a person, with credentials of their own and no config."""
        return command(*arguments, KUBECONFIG=str(self.plane.kubeconfig))

    async def plan(self, obj, pods=None, *, consents=("evict_bare_pods",), delivered=True, **more):
        """The fold's warning and decision. By default they cover all GPU pods in the namespace."""
        since = format_time(self.clock() - HOUR_MS)
        gpu_pods = [pod for pod in self.pods() if GPU in json.dumps(pod["spec"]["containers"])]
        judged = [
            ActionPod(it["name"], it["uid"], "gpu-1", "idle", since, [f"GPU-{it['name']}"])
            for it in (pod["metadata"] for pod in pods or gpu_pods)
        ]
        self.activity |= {pod.devices[0]: 0.0 for pod in judged}
        action = replace(decision(self.namespace, owner_of(obj), judged, consents), **more)
        await self.tell(ActionWarned, action)
        if delivered:
            await self.deliver(action, self.clock() - HOUR_MS // 2)
        await self.tell(ActionPlanned, action)
        return action

    async def deliver(self, action, sent_ms):
        await self.control(Delivered(id=action.spell, sent_ms=sent_ms, spell=action.spell))

    async def tell(self, kind, action):
        event = kind(
            id=uuid4().hex, source="/fallow/t", subject="", time=format_time(self.clock()), data=action
        )
        await self.bus.send([Message(self.topics.action_events, 0, None, msgspec.json.encode(event))])

    async def control(self, record):
        await self.bus.send([record.message(self.topics)])

    async def feed(self, lag_ms=MINUTE_MS):
        """What the connectors and folds would have written by now."""
        now = self.clock()
        readings = [
            Reading(device, {"gpu": value, "graphics": value}) for device, value in self.activity.items()
        ]
        scrapes = encode_timed([Scrape.of(now - 1000, "gpu-1", readings)])
        await self.bus.send(
            [
                *(
                    Message(self.topics.samples, self.topics.partition_of("gpu-1"), None, batch)
                    for batch in pack(scrapes, now)
                ),
                *(Message(self.topics.relay, 0, None, batch) for batch in pack([], now - lag_ms)),
            ]
        )

    async def turn(self, minutes=0, *, lag_ms=MINUTE_MS, feed=True, up_ms=2 * MINUTE_MS):
        """Moves the clock on, and gives the reaper a turn. Returns its new answers.

        A new reaper is taken to have started `up_ms` ago. If a real controller changed an object just as it
        was being checked, the reaper rightly backs off, and gets the further turns that it would take.
        """
        self.ahead_ms += round(minutes * MINUTE_MS)
        if feed:
            await self.feed(lag_ms)
        if self._reaper is None:
            api = await self._stack.enter_async_context(connect(self.settings.kubernetes))
            api.patch = partial(self._patch, api)
            self.ahead_ms -= up_ms
            self._reaper = Reaper(self.settings, self.bus, api, self.clock, self.lease)
            self.ahead_ms += up_ms
            await self._reaper.start()
        self._raced = False
        await self._reaper.turn()
        return await (self.turn(0.1, lag_ms=lag_ms, feed=feed) if self._raced else self.news())

    async def _patch(self, api, path, merge_patch):
        try:
            patched = await type(api).patch(api, path, merge_patch)
        except ApiError as error:
            self._raced |= error.status == 409 and path.startswith(("/apis/apps/", "/apis/batch/"))
            raise
        if self.controllers:
            self.controllers.obey(patched)
        return patched

    async def news(self):
        """Each as "refused: budget". The last one's data is kept in `last`."""
        events = [
            each for each in await self.read(self.topics.action_events) if each["type"].endswith(_ANSWERS)
        ]
        new, self._told = events[self._told :], len(events)
        self.last = events[-1]["data"] if events else None
        return [f"{each['type'].rpartition('.')[2]}: {each['data']['reason']}" for each in new]

    async def read(self, topic):
        return [json.loads(each.value) async for messages in read_topic(self.bus, topic) for each in messages]


def decision(namespace, owner, pods, consents=()):
    return Action(
        summary=f"{owner.name} is idle.",
        namespace=namespace,
        pod=pods[0].name,
        action="reclaim",
        reason="idle",
        spell=uuid4().hex,
        trigger="time",
        owner=owner,
        pods=pods,
        team=None,
        person=None,
        framework=None,
        rule=Rule(id="r", name="idle", threshold=0.05, window_minutes=10, consents=consents),
        since=pods[0].since,
        due=None,
        lead_seconds=600,
        gpus=len(pods),
        cost_per_hour=None,
        currency=None,
        list_price=False,
        losses=[],
    )
