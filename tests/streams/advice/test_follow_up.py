"""A running Fallow's advice over days, with its fold loaded anew from a checkpoint each hour."""

import msgspec
import pytest

from common.times import DAY_MS, HOUR_MS, MINUTE_MS, parse_time
from schemas.events.advice import AdviceEvent, AdviceReviewed
from schemas.records.activity import NodeActivity, PodActivity
from schemas.records.control import Dismissed
from schemas.records.lifecycle import Pool
from schemas.records.objects import BoundPod, FleetRules, NodeInfo, Removed, Reported
from schemas.records.ownership import Bar, Owner, Ownership
from schemas.records.prices import Price
from schemas.records.scheduling import GPU, Needs
from streams.folds.consolidation.fold import ConsolidationFold

MONDAY_MS = parse_time("2026-09-14T00:00:00Z")
ITEM = "reclaim/ml/Deployment/api"


class Run:
    def __init__(self, period_ms=7 * DAY_MS, bars=()):
        self.fold, self.hour, self.bars, self.told, self.review = ConsolidationFold(), 0, bars, [], None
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


@pytest.fixture
def advised():
    run = Run()
    run.scale(2)
    run.run(26)
    assert run.told == [(24, "opened")]
    assert (run.item.id, run.item.gpus, run.item.per_month) == (ITEM, 2, "2920")
    run.told.clear()
    return run


def test_an_item_lapses_when_the_workload_works(advised):
    advised.run(1, works=True)
    advised.run(25)
    assert advised.told == [(27, "lapsed"), (51, "opened")]
    assert advised.review.taken == []


def test_a_taken_item_shows_what_it_really_freed(advised):
    advised.scale(0)
    advised.run(6)
    advised.scale(1)
    advised.run(6, works=True)
    (taken,) = (each for each in advised.review.taken if each.item.namespace)
    assert advised.told == [(27, "taken")]
    assert (taken.item.gpus, taken.freed_gpus, taken.freed_per_month) == (2, 1.5, "2190")


def test_a_dismissed_item_stays_away_until_its_evidence_changes(advised):
    advised.dismiss("kept for the launch")
    advised.run(8 * 24)
    advice = advised.fold.advisor.advice(advised.fold.cluster)
    assert ITEM not in [each.id for each in advice.items]
    assert [each.note for each in advice.dismissed] == ["ops: kept for the launch"]
    advised.scale(4)
    advised.run(1)
    advised.dismiss("kept for the launch", sent_hour=26)  # relayed again after a restart
    advised.run(1)
    assert advised.told == [(26, "dismissed"), (195, "dismissed"), (219, "opened")]


def test_a_dismissed_item_lapses_too(advised):
    advised.dismiss("kept for the launch")
    advised.run(2, works=True)
    assert advised.told == [(26, "dismissed"), (27, "lapsed")]


def test_a_dismissal_can_be_taken_back(advised):
    advised.dismiss("a mistake")
    advised.run(1)
    advised.dismiss("")
    advised.run(1)
    assert advised.told == [(26, "dismissed"), (28, "opened")]


def test_the_quiet_hours_of_an_office_week():
    run = Run(bars=(Bar("standby", "ScaledObject api is at its minimum of 1"),))
    run.scale(1)
    for _ in range(5):
        run.run(8)
        run.run(10, works=True)
        run.run(6)
    assert "A schedule could stop it" in run.review.leads[0].summary
    run.run(48)
    item = run.fold.advisor.advice(run.fold.cluster).items
    (hours,) = (each.evidence.quiet_hours for each in item if each.kind == "scale_to_zero")
    assert (len(hours), hours[0], hours[-1]) == (5, "Mon 18:00 to Tue 08:00", "Fri 18:00 to Mon 08:00")


def test_the_state_is_bounded_by_the_period():
    run, sizes = Run(period_ms=DAY_MS), []
    run.scale(1)
    for _ in range(6):
        for _ in range(12):
            run.scale(2)
            run.run(1)
            run.scale(1)
            run.run(1)
        sizes.append(len(msgspec.msgpack.encode(run.fold.advisor)))
    assert sizes[-1] <= sizes[2] + 50
