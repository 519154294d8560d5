"""One simulated Deployment under a running Fallow, whose last fold is loaded anew each hour."""

import msgspec

from common.times import DAY_MS, HOUR_MS, MINUTE_MS, parse_time
from schemas.events.advice import AdviceEvent, AdviceReviewed
from schemas.records.activity import NodeActivity, PodActivity
from schemas.records.control import Dismissed
from schemas.records.lifecycle import Pool
from schemas.records.objects import BoundPod, FleetRules, NodeInfo, Removed, Reported
from schemas.records.ownership import Owner, Ownership
from schemas.records.prices import Price
from schemas.records.scheduling import GPU, Needs
from streams.folds.consolidation.fold import ConsolidationFold

MONDAY_MS = parse_time("2026-09-14T00:00:00Z")
ITEM = "reclaim/ml/Deployment/api"


class Run:
    def __init__(self, period_ms=7 * DAY_MS, bars=()):
        self.fold, self.hour, self.bars, self.told, self.review = ConsolidationFold(), 0, bars, [], None
        self.events = []
        self.pods, self.worked_ms, self.made = [], 0, 0
        host = NodeInfo(
            time_ms=0, uid="n1", name="n1", labels={}, allocatable={GPU: 4, "pods": 9}, cards=4, pool="gpu",
            pools={GPU: Pool(4, 4)}, price=Price("8", "USD", "config"),
        )  # fmt: skip
        self.send(FleetRules(time_ms=0, cluster="lab", advice_period_ms=period_ms), host)

    def send(self, *records, minute=0):
        time_ms = MONDAY_MS + self.hour * HOUR_MS + minute * MINUTE_MS
        dated = [
            msgspec.structs.replace(each, time_ms=time_ms, sequence=at) for at, each in enumerate(records)
        ]
        for event in (each for each in self.fold.step(time_ms, dated) if isinstance(each, AdviceEvent)):
            self.events.append(event)
            if isinstance(event, AdviceReviewed):
                self.review = event.data
            elif event.data.namespace:
                self.told.append(
                    (
                        self.hour + (minute == 59),
                        getattr(event.data, "reason", event.type_name().rpartition(".")[2]),
                    )
                )
                self.item = event.data

    def scale(self, replicas):
        now_ms, records = MONDAY_MS + self.hour * HOUR_MS, []
        while len(self.pods) > replicas:
            uid = self.pods.pop()
            records.append(
                Removed(time_ms=0, of="resident", uid=uid, name=uid, namespace="ml", ended_ms=now_ms)
            )
        while len(self.pods) < replicas:
            self.made += 1
            self.pods.append(uid := f"api-{self.made}")
            ownership = Ownership(Owner("Deployment", "api", "apps/v1"), bars=self.bars)
            own = {"uid": uid, "name": uid, "namespace": "ml", "node": "n1", "bound_ms": now_ms}
            records.append(BoundPod(time_ms=0, **own, needs=Needs({GPU: 1, "pods": 1}), ownership=ownership))
        self.send(*records, minute=1)

    def dismiss(self, reason, sent_hour=None):
        sent_ms = MONDAY_MS + (self.hour if sent_hour is None else sent_hour) * HOUR_MS
        said = Dismissed(id=f"{sent_ms}", sent_ms=sent_ms, by="ops", item=ITEM, reason=reason)
        self.send(Reported(time_ms=0, control=said), minute=2)

    def run(self, hours, *, works=False):
        for _ in range(hours):
            self.worked_ms = MONDAY_MS + (self.hour + 1) * HOUR_MS if works else self.worked_ms
            pods = [PodActivity(uid, 60, 60 * works, self.worked_ms, int(works)) for uid in self.pods]
            self.send(NodeActivity(time_ms=0, node="n1", pods=pods), minute=59)
            self.hour += 1
            self.fold = msgspec.msgpack.decode(msgspec.msgpack.encode(self.fold), type=ConsolidationFold)
