"""Decides a folded history again under other policies, and folds only what they can change.

A policy reaches the samples only through its threshold and its window. Where those stay the same, so do
the findings, and what is left to fold is which rule each pod is under, and the reclaim itself.
"""

import asyncio
import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from connectors.bus.reader import read_topic
from connectors.writer import clamp
from fallow.backtest.trial import Trial
from fallow.folding import Folded
from fallow.minutes import steps
from schemas.events import Event, IdleEvent
from schemas.fleet import FleetRecord, Found, Repeat, Ruled
from schemas.lifecycle import Change, LifecycleRecord, Pod, Stop
from schemas.objects import ObjectRecord
from schemas.policies import Rule
from schemas.settings import Settings
from schemas.times import LATEST_MS, MINUTE_MS, parse_time
from streams.folds.cluster import in_order
from streams.folds.fleet import FleetFold
from streams.folds.node import NodeFold
from streams.stage import MINUTES_AT_ONCE

_TIME = attrgetter("time_ms")


class Changes(NamedTuple):
    """What Kubernetes said of a history, as the folds get it under some settings. Each is oldest first."""

    settings: Settings
    by_node: dict[str, list[LifecycleRecord]]
    objects: list[ObjectRecord]

    @classmethod
    def of(cls, done: Folded, settings: Settings) -> "Changes":
        lifecycle, objects = (
            clamp(each, *done.period) for each in done.recording.changes(done.period, settings)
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
    """The settings of `changes` may differ from those of `done` in their policies and shared pool."""
    settings, end_ms = changes.settings, done.period.closed_ms
    stale, decided = _judged_differently(done, changes), []
    for node, records in changes.by_node.items():
        scrapes = done.recording.scrapes_of(node, done.period) if node in stale else ()
        inputs = heapq.merge([settings.rules(0)], records, scrapes, key=_TIME)
        for outputs in steps(NodeFold(), inputs, end_ms):
            decided += [each for each in outputs if isinstance(each, Ruled | Found)]
        await asyncio.sleep(0)  # so that Ctrl-C is heard

    topic = done.settings.topics().idle_events
    told = [message.value async for messages in read_topic(done.bus, topic) for message in messages]
    found = (
        Found(time_ms=parse_time(event.time) - MINUTE_MS, event=event)
        for event in map(msgspec.json.Decoder(IdleEvent).decode, told)
        if event.data.node not in stale
    )
    trial = Trial(done.period.end_ms)
    fold = FleetFold() if any(policy.on_demand for policy in settings.policies) else _TimedFold()
    inputs = heapq.merge(changes.objects, sorted(decided, key=_TIME), _each_once(found), key=_TIME)
    for count, outputs in enumerate(steps(fold, inputs, end_ms)):
        for each in outputs:
            if isinstance(each, Event):
                trial.add(each)
        if count % MINUTES_AT_ONCE == 0:
            await asyncio.sleep(0)
    return trial


class _TimedFold(FleetFold):
    """Only a rule on demand asks where waiting jobs could go. Without one, that search is left out."""

    def next_minute_ms(self, from_ms: int) -> int:
        return from_ms if self.reclaim.is_busy() and not self.is_stopped else LATEST_MS

    def step(
        self, start_ms: int, records: Sequence[FleetRecord | ObjectRecord]
    ) -> list[Event | Repeat | Change]:
        changes = in_order(records)
        for change in changes:
            self.cluster.apply(change)
        self.is_stopped = any(isinstance(change, Stop) for change in changes)
        found = [change.event for change in changes if isinstance(change, Found)]
        end_ms = start_ms + MINUTE_MS
        return [*found, *(() if self.is_stopped else self.reclaim.step(changes, self.cluster, (), end_ms))]


def _judged_differently(done: Folded, changes: Changes) -> set[str]:
    """The nodes with a pod that does not keep one threshold and window under both sets of policies."""
    cluster = done.settings.rules(0)

    def yardstick(rule: Rule | None) -> tuple[float, int]:
        return (rule or cluster).threshold, (rule or cluster).window_minutes

    rules = [*done.settings.reclaim_rules(), *changes.settings.reclaim_rules()]
    if all(yardstick(rule) == yardstick(None) for rule in rules):
        return set()
    yardsticks: dict[tuple[str, str], set[tuple[float, int]]] = defaultdict(set)
    for pod in (*Changes.of(done, done.settings).pods(), *changes.pods()):
        yardsticks[pod.node, pod.uid].add(yardstick(pod.rule))
    return {node for (node, _), each in yardsticks.items() if len(each) > 1}


def _each_once(found: Iterable[Found]) -> Iterator[Found]:
    """A worker on Kafka may send some minutes again. The fold itself drops repeats within a minute."""
    newest_ms = 0
    for each in found:
        if each.time_ms >= newest_ms:
            newest_ms = each.time_ms
            yield each


def _valid(records: Iterable[Any], kind: Any) -> Iterator[Any]:
    """The others became dead letters on their way to the folds."""
    decode = msgspec.json.Decoder(kind).decode
    for record in records:
        with suppress(msgspec.ValidationError):
            yield decode(msgspec.json.encode(record))
