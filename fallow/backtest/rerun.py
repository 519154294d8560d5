"""Decides a folded history again under other policies, and folds only what they can change.

A policy reaches the samples only through its threshold and its window. Where those stay the same, so do
the findings, and what is left to fold is which rule each pod is under, and the reclaim itself.
"""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from common.times import DAY_MS, MINUTE_MS, floor_to, parse_time
from connectors.bus.reader import read_topic
from connectors.bus.writer import clamp
from connectors.recording.period import Period
from connectors.recording.reader import with_lead_in
from fallow.backtest.trial import Trial
from fallow.offline.pipeline import Folded
from schemas.events.idle import Event, IdleEvent
from schemas.records.fleet import FindingRecord, RuleAssigned
from schemas.records.lifecycle import Change, LifecycleRecord, Pod, Rules
from schemas.records.objects import BoundPod, ObjectRecord, PendingPod
from schemas.settings.config import Settings
from schemas.settings.policies import Consent
from sinks.ledger.totals import PodName
from streams.folds.fleet.fold import FleetFold
from streams.folds.node.fast.across_time import Stored, fold_columns
from streams.folds.node.fold import NodeFold
from streams.offline import ReclaimFold, RuleFold, steps
from streams.runtime.stage import MINUTES_AT_ONCE

_TIME, _YARDSTICK = attrgetter("time_ms"), attrgetter("threshold", "window_minutes")


class _PodUid(msgspec.Struct):
    pod_uid: str


class _AboutPod(msgspec.Struct):
    """As much of an idle event as says whose it is."""

    data: _PodUid


class Changes(NamedTuple):
    """What Kubernetes said of a history, as the folds get it under some settings. Each is oldest first."""

    settings: Settings
    by_node: dict[str, list[LifecycleRecord]]
    objects: list[ObjectRecord]

    @classmethod
    def of(cls, done: Folded, settings: Settings, without: Container[str] = ()) -> "Changes":
        """`without` has the UIDs of pods to leave out."""
        lifecycle, objects = (
            clamp(each, *done.period) for each in done.recording.changes(done.period, settings, without)
        )
        records = list(_valid(lifecycle, LifecycleRecord))
        by_node: dict[str, list[LifecycleRecord]] = {
            each.node: [] for each in records if hasattr(each, "node")
        }
        for record in records:
            for node in [record.node] if hasattr(record, "node") else by_node:
                by_node[node].append(record)
        return cls(settings, by_node, list(_valid(objects, ObjectRecord)))

    def pods(self) -> Iterator[Pod]:
        return (each for records in self.by_node.values() for each in records if isinstance(each, Pod))


async def rerun(done: Folded, changes: Changes) -> Trial:
    """The settings of `changes` may differ from those of `done` in their policies, caps and shared pool."""
    return await decide(await fleet_records(done, changes), done.period)


async def fleet_records(done: Folded, changes: Changes) -> list[Change]:
    """What the fleet fold would have got, less the tallies. The oldest comes first."""
    stale, records = _judged_differently(done, changes), list[Change](changes.objects)
    rules = changes.settings.rules(0)
    for node, lifecycle in changes.by_node.items():
        if node in stale:
            parts = _folded_again(done, node, lifecycle, rules)
        else:
            parts = steps(RuleFold(rules), lifecycle, done.period.closed_ms)
        records += [
            each for outputs in parts for each in outputs if isinstance(each, RuleAssigned | FindingRecord)
        ]
        await asyncio.sleep(0)  # so that Ctrl-C is heard

    decode, newest_ms = msgspec.json.Decoder(IdleEvent).decode, 0
    async for messages in read_topic(done.bus, done.settings.topics().idle_events):
        for event in (decode(message.value) for message in messages):
            # A worker on Kafka may send some minutes again. The fold itself drops repeats within a minute.
            if (time_ms := parse_time(event.time) - MINUTE_MS) >= newest_ms:
                newest_ms = time_ms
                records += [] if event.data.node in stale else [FindingRecord(time_ms=time_ms, event=event)]
    return sorted(records, key=_TIME)


async def decide(records: Sequence[Change], period: Period) -> Trial:
    """Only a rule on demand needs the whole fleet fold, to ask where waiting jobs could go."""
    is_timed = not any(
        isinstance(each, RuleAssigned) and each.rule and each.rule.on_demand for each in records
    )
    trial, fold = Trial(period.end_ms), ReclaimFold() if is_timed else FleetFold()
    for count, outputs in enumerate(steps(fold, records, period.closed_ms)):
        for each in outputs:
            if isinstance(each, Event):
                trial.add(each)
        if count % MINUTES_AT_ONCE == 0:
            await asyncio.sleep(0)
    return trial


def with_consent(records: Iterable[Change], uids: Collection[str], consent: Consent) -> Iterator[Change]:
    """The records for deciding on these pods alone, had their rules given the consent."""
    for each in records:
        if isinstance(each, RuleAssigned) and each.uid in uids and each.rule:
            yield replace(each, rule=replace(each.rule, consents=(*each.rule.consents, consent)))
        elif isinstance(each, FindingRecord):
            yield from [each] if each.event.data.pod_uid in uids else []
        elif not isinstance(each, RuleAssigned | BoundPod | PendingPod) or each.uid in uids:
            yield each


def _folded_again(
    done: Folded, node: str, lifecycle: list[LifecycleRecord], rules: Rules
) -> Iterator[list[Any]]:
    """The node fold's outputs. Samples that are columns take the same fast way as they did at first."""
    fold = NodeFold()
    fold.step(0, [rules])
    if node in done.recording.shelves:
        yield from (fold_columns(fold, day) for day in stored_days(done, node, lifecycle, done.period))
    else:
        inputs = heapq.merge(lifecycle, done.recording.scrapes_of(node, done.period), key=_TIME)
        yield from steps(fold, inputs, done.period.closed_ms)


def stored_days(
    done: Folded, node: str, lifecycle: Iterable[LifecycleRecord], period: Period
) -> Iterator[Stored]:
    """Of a node whose samples are columns, with the same lead-in as the folds get."""
    shelf, sampled = done.recording.shelves[node], with_lead_in(period)
    minutes = {
        ms: list(alike) for ms, alike in groupby(lifecycle, lambda each: floor_to(each.time_ms, MINUTE_MS))
    }
    for start_ms in range(floor_to(min([sampled.start_ms, *minutes]), MINUTE_MS), sampled.closed_ms, DAY_MS):
        end_ms = min(start_ms + DAY_MS, sampled.closed_ms)
        columns = shelf.columns(max(start_ms, sampled.start_ms), min(end_ms, sampled.end_ms))
        yield Stored(node, minutes, columns, start_ms, end_ms)


async def bystanders(done: Folded, settings: Settings, but: Collection[PodName] = ()) -> set[str]:
    """The UIDs of pods that those policies need not see: nothing was found of them or of their workloads.

    Short jobs are most of a history's pods, and end before a finding can open.
    """
    if not _has_one_yardstick(done, settings) or any(rule.on_demand for rule in settings.reclaim_rules()):
        return set()
    found, decode = set(), msgspec.json.Decoder(_AboutPod).decode
    async for messages in read_topic(done.bus, done.settings.topics().idle_events):
        found |= {decode(message.value).data.pod_uid for message in messages}
    return done.recording.ties.apart_from(found, but)


def _has_one_yardstick(done: Folded, settings: Settings) -> bool:
    rules = [done.settings.rules(0), *done.settings.reclaim_rules(), *settings.reclaim_rules()]
    return len(set(map(_YARDSTICK, rules))) == 1


def _judged_differently(done: Folded, changes: Changes) -> set[str]:
    """The nodes with a pod that does not keep one threshold and window under both sets of policies."""
    if _has_one_yardstick(done, changes.settings):
        return set()
    cluster = done.settings.rules(0)
    yardsticks: dict[tuple[str, str], set[tuple[float, int]]] = defaultdict(set)
    for pod in (*Changes.of(done, done.settings).pods(), *changes.pods()):
        yardsticks[pod.node, pod.uid].add(_YARDSTICK(pod.rule or cluster))
    return {node for (node, _), each in yardsticks.items() if len(each) > 1}


def _valid(records: Iterable[Any], kind: Any) -> Iterator[Any]:
    """The others became dead letters on their way to the folds."""
    decode = msgspec.json.Decoder(kind).decode
    for record in records:
        with suppress(msgspec.ValidationError):
            yield decode(msgspec.json.encode(record))
