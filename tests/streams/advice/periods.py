"""A simulated period of nodes and pods, told to the advisor as the last fold would. Times are in hours."""

from common.times import DAY_MS, HOUR_MS, parse_time
from schemas.records.activity import NodeActivity, PodActivity
from schemas.records.lifecycle import Pool
from schemas.records.node_groups import NodeGroup
from schemas.records.objects import BoundPod, FleetRules, NodeInfo, Removed
from schemas.records.ownership import Owner, Ownership
from schemas.records.prices import Price
from schemas.records.scheduling import GPU, Needs
from streams.advice.advisor import Advisor
from streams.cluster.state import Cluster

START_MS = parse_time("2026-09-14T00:00:00Z")
FIXED = NodeGroup("train", 0, 50)


def ms(hour):
    return START_MS + round(hour * HOUR_MS)


class Period:
    def __init__(self, *, running=False):
        self.advisor, self.cluster, self.hour, self.events = Advisor(), Cluster(), 0, []
        self._records, self.working = [], {}
        self.cluster.apply(
            FleetRules(time_ms=0, cluster="lab", advice_period_ms=7 * DAY_MS if running else None)
        )
        self.advisor.step([], self.cluster, START_MS)

    def add(self, thing, end=None):
        self._records.append(thing)
        if end is not None:
            self.remove(thing, end)
        return thing

    def remove(self, thing, hour):
        names = {"uid": thing.uid, "name": thing.name, "namespace": thing.namespace}
        self.add(Removed(time_ms=ms(hour), ended_ms=ms(hour), of=thing.tag(), **names))

    def node(self, name, cards=2, price=10, *, cpu=64, start=0, end=None, purchase="on-demand", **fields):
        fields = {"labels": {}, "pool": "train", "group": FIXED, "created_ms": ms(start)} | fields
        host = NodeInfo(
            time_ms=ms(start), uid=name, name=name, cards=cards, pools={GPU: Pool(cards, cards)},
            allocatable={GPU: cards, "cpu": cpu, "pods": 110},
            price=price and Price(str(price), "USD", "config", purchase), **fields,
        )  # fmt: skip
        return self.add(host, end)

    def pod(
        self, name, node, cards=1, *, cpu=1, start=0, end=None, working=None, needs=(), bars=(), **fields
    ):
        """`working` is how many of its cards work: all by default."""
        requests = {key: amount for key, amount in ((GPU, cards), ("cpu", cpu), ("pods", 1)) if amount}
        self.working[name] = cards if working is None else working
        pod = BoundPod(
            time_ms=ms(start), bound_ms=ms(start), uid=name, name=name, namespace="ml", node=node,
            needs=Needs(requests, **dict(needs)),
            ownership=Ownership(Owner("Deployment", name, "apps/v1"), bars=bars) if cards else None, **fields,
        )  # fmt: skip
        return self.add(pod, end)

    def run(self, until, *, measured=True):
        records = sorted(self._records, key=lambda record: record.time_ms)[::-1]
        while self.hour < until:
            self.hour += 1
            end_ms = ms(self.hour)
            while records and records[-1].time_ms < end_ms:
                for transition in self.cluster.apply(records.pop()):
                    self.advisor.follow(transition, self.cluster)
            working = [
                (pod.uid, self.working[pod.uid]) for pod in self.cluster.bound_pods.values() if measured
            ]
            pods = [
                PodActivity(uid, 60, 60 * bool(cards), end_ms * bool(cards), cards) for uid, cards in working
            ]
            self.events += self.advisor.step(
                [NodeActivity(time_ms=0, node="", pods=pods)], self.cluster, end_ms
            )
        self._records = records[::-1]
        return self

    def advice(self, until=24, **options):
        return self.run(until, **options).advisor.advice(self.cluster)

    def item(self, until=24, **options):
        return next(
            (each for each in self.advice(until, **options).items if each.kind == "remove_nodes"), None
        )
