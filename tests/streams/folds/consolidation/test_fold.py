"""The fold's output depends on the records alone, and its state stays bounded."""

import random
from collections import Counter, defaultdict

import msgspec
import pytest

from common.times import MINUTE_MS
from schemas.events.consolidation import ConsolidationStarted
from schemas.records.karpenter import KarpenterLine
from schemas.records.objects import BoundPod, FleetRules, NodeInfo, NodePool, Removed
from schemas.records.scheduling import GPU, Needs
from streams.folds.consolidation.fold import ConsolidationFold
from streams.folds.consolidation.repacking import Repacking, moves_of
from streams.placement.capacity import Capacity
from streams.placement.layout import Layout
from tests.streams.folds.consolidation.pools import DO_NOT_DISRUPT, MANAGED
from tests.support.scene import at, ms


def churn(lab, chance):
    lab.pool("WhenEmptyOrUnderutilized", "2m", [{"nodes": "0", "schedule": "*/20 * * * *", "duration": "4m"}])
    lab.node("keeper")
    lab.idle_pod("notebook", "keeper", annotations={DO_NOT_DISRUPT: "15m"})
    for slot in range(8):
        name, start = f"n{slot}", chance.uniform(0, 5)
        while start < 60:
            kind = chance.choice(["g5.xlarge", "g5.12xlarge", "g6.xlarge", "m5.large"])
            node, claim = (
                lab.node(name, kind, start=start),
                lab.claim(f"c{slot}-{start:.2f}", name, kind, start=start),
            )
            decided = start + chance.uniform(3, 15)
            wants = {"cpu": 2} if kind == "m5.large" else chance.choice([{"cpu": 1}, {GPU: 1}])
            lab.pod(f"p{slot}-{start:.2f}", name, wants, start=start, end=chance.uniform(start, decided))
            for retry in reversed(range(chance.choice([1, 1, 2]))):
                reason = chance.choice(["Empty", "Underutilized", "Drifted"])
                logs, marks = chance.choice([(True, True), (True, False), (False, True)])
                if logs:
                    lab.decide(decided, reason.lower(), {name: kind}, chance.choice([None, "g6.xlarge"]))
                if marks:
                    lab.mark(decided + 0.01, node, claim, reason)
                decided += chance.uniform(0.2, 2)
                if retry and logs:
                    lab.line(decided, "failed to disrupt nodes, late", nodes=name)
                if retry and marks:
                    lab.mark(decided + 0.01, node, claim, None)
                decided += retry * 0.3
            lab.delete(decided, decided + 0.5, claim, node)
            lab.line(decided + 0.6, "deleted nodeclaim", name, claim["metadata"]["name"])
            start = decided + chance.uniform(0.7, 3)


@pytest.mark.parametrize("seed", range(4))
def test_order_repeats_and_restarts_change_nothing(lab, monkeypatch, seed):
    chance, minutes, step = random.Random(seed), [], ConsolidationFold.step

    def noting(fold, start_ms, records):
        minutes.append((start_ms, records, step(fold, start_ms, records)))
        return minutes[-1][2]

    monkeypatch.setattr(ConsolidationFold, "step", noting)
    churn(lab, chance)
    lab.replay(90)

    fold = ConsolidationFold()
    for start_ms, records, events in minutes:
        again = [*records, *chance.sample(records, len(records) // 2)]
        chance.shuffle(again)
        fold.judged_until_ms = 0  # so that a missed timer would show, too
        assert step(fold, start_ms, again) == events
        fold = msgspec.msgpack.decode(msgspec.msgpack.encode(fold), type=ConsolidationFold)

    ids = [event.id for _, _, events in minutes for event in events]
    assert len(ids) == len(set(ids))
    stories = defaultdict(list)
    for each in lab.told("started", "completed", "failed"):
        stories[each["attempt"]].append(each["type"])
    assert {tuple(story) for story in stories.values()} == {("started", "completed"), ("started", "failed")}
    gone = [each["object"] for each in lab.scene.events if each["type"] == "DELETED"]
    assert sorted(each["node_uid"] for each in lab.told("completed")) == sorted(
        obj["metadata"]["uid"] for obj in gone if obj["kind"] == "Node" and GPU in obj["status"]["capacity"]
    )


def host(name, time_ms=0, **allocatable):
    return NodeInfo(
        time_ms=time_ms,
        uid=name,
        name=name,
        labels=MANAGED,
        allocatable=allocatable,
        cards=1,
        created_ms=time_ms,
    )


def test_state_stays_bounded_under_churn(monkeypatch):
    monkeypatch.setattr("streams.folds.consolidation.advice.MOST_WAITS", 20)
    fold, sizes = ConsolidationFold(), []
    pool = NodePool(
        time_ms=ms(0), sequence=1, uid="p", name="gpu", policy="WhenEmpty", consolidate_after_ms=0
    )
    fold.step(ms(0), [FleetRules(time_ms=ms(0), cluster="lab", advice_period_ms=60 * MINUTE_MS), pool])
    for minute in range(1000, 1600):
        now_ms, last = ms(minute), f"n{minute - 1}"
        logged = {"time_ms": now_ms, "logged_ms": now_ms}
        records = [
            host(f"n{minute}", now_ms),
            KarpenterLine(
                **logged, id="a", kind="disruption", nodes=[last], decision="delete", reason="empty"
            ),
            KarpenterLine(**logged, id="b", kind="expired", nodeclaims=[f"c{minute}"], reason="expired"),
            Removed(time_ms=now_ms + MINUTE_MS // 2, of="host", uid=last, name=last),
        ]
        fold.step(now_ms, records)
        sizes.append(len(msgspec.msgpack.encode(fold)))
    assert max(sizes[-100:]) <= max(sizes[200:300])


@pytest.mark.parametrize("seed", range(20))
def test_all_that_is_promised_room_fits_at_once(seed):
    chance = random.Random(seed)
    hosts = [host(f"n{index}", cpu=8, pods=4) for index in range(12)]
    pods = {
        each.name: [
            BoundPod(
                time_ms=0,
                uid="",
                name="",
                node=each.name,
                needs=Needs({"cpu": chance.randint(1, 4), "pods": 1}),
            )
            for _ in range(chance.randint(1, 2))
        ]
        for each in hosts
    }
    capacity = Capacity.of(Layout(hosts), [pod for own in pods.values() for pod in own])
    repacking = Repacking(capacity, [each.name for each in reversed(hosts)])
    moved = {name: names for name, own in pods.items() if (names := repacking.empty(name, moves_of(own)))}
    assert moved and moved.keys().isdisjoint(name for names in moved.values() for name in names)

    def fits(waiting, used):
        if not waiting:
            return True
        (requests, names), *rest = waiting
        options = ((name, used[name] + Counter(requests)) for name in names)
        return any(
            load["cpu"] <= 8 and load["pods"] <= 4 and fits(rest, used | {name: load})
            for name, load in options
        )

    used = {name: sum((Counter(pod.needs.requests) for pod in own), Counter()) for name, own in pods.items()}
    assert fits([(pod.needs.requests, names) for name, names in moved.items() for pod in pods[name]], used)


def begun_fold():
    fold = ConsolidationFold()
    fold.step(ms(5), [FleetRules(time_ms=ms(5), cluster="lab"), host("a", ms(5) + 1)])
    return fold


def decision(minute, logged_minute):
    times = {"time_ms": ms(minute), "logged_ms": ms(logged_minute)}
    return KarpenterLine(**times, id="a", kind="disruption", nodes=["a"], decision="delete", reason="empty")


def test_a_line_from_the_future_counts_from_when_it_was_read():
    events = begun_fold().step(ms(6), [decision(6, 600)])
    assert [event.data.since for event in events if isinstance(event, ConsolidationStarted)] == [at(6)]


def test_a_backdated_deletion_makes_no_wait_negative():
    removed = Removed(time_ms=ms(6.5), ended_ms=ms(4), of="host", uid="a", name="a")
    assert begun_fold().step(ms(6), [decision(6, 6), removed])[-1].data.empty_node_hours == 0
