"""The node fold: one partition's samples and lifecycle records in, findings and tallies out.

It is called with all of one minute's records, in any order and with any repeats. Nodes do not affect
one another. One that has no samples sleeps until its next record or tally, and books that time on waking.
Those with steady exporters are measured together, and folded together unless a pod or a label changes.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from common.times import HOUR_MS, LATEST_MS, MINUTE_MS
from schemas.records.fleet import FleetRecord, NodeWoke
from schemas.records.lifecycle import LifecycleRecord, Relisted, Rules, Stop
from schemas.records.samples import Scrape
from schemas.records.usage import Census, NodeUsage
from streams.folds.node.devices import Measured, Spans
from streams.folds.node.fast.across_nodes import fold_across_nodes
from streams.folds.node.occupancy import NodeChange
from streams.folds.node.state import NodeState
from streams.folds.node.usage import UsageMeter

NodeOutput = FleetRecord | NodeUsage | Census


class _Minute(NamedTuple):
    scrapes: dict[str, list[Scrape]]  # by node
    spans: dict[str, Spans]  # of the nodes that are measured already
    changes: dict[str, list[NodeChange]]  # by node, in order
    stop_ms: int | None
    concerns_all: bool


class NodeFold(Struct):
    rules: Rules | None = None
    in_force_ms: dict[str, int] = field(default_factory=dict)  # since when, by the id of a reclaim rule
    nodes: dict[str, NodeState] = field(default_factory=dict)
    due_ms: dict[str, int] = field(default_factory=dict)  # the next minute of each node that needs one
    is_stopped: bool = False

    def next_minute_ms(self, from_ms: int) -> int:
        if self.is_stopped:
            return LATEST_MS
        return from_ms if self.is_metered() and self.nodes else min(self.due_ms.values(), default=LATEST_MS)

    def is_metered(self) -> bool:
        return self.rules is not None and self.rules.usage

    def step(self, start_ms: int, records: Sequence[Scrape | Measured | LifecycleRecord]) -> list[NodeOutput]:
        minute = self._sort(records)
        if (rules := self.rules) is None:  # samples from before the Kubernetes connector first ran
            return []
        end_ms, every = start_ms + MINUTE_MS, rules.provisional_minutes
        is_final = minute.stop_ms is not None or end_ms % HOUR_MS == 0
        wants_tally = is_final or (every and end_ms % HOUR_MS // MINUTE_MS % every == 0)
        meter = UsageMeter(start_ms) if rules.usage and minute.stop_ms is None else None
        changed = {*minute.changes, *(self.nodes if minute.concerns_all else ())}
        steady, measured = fold_across_nodes(self.nodes, minute.scrapes, changed, start_ms, rules, meter)
        measured |= minute.spans
        with_news = {*minute.scrapes, *measured, *changed}

        out: list[NodeOutput] = []
        for name in sorted(with_news | {name for name, due_ms in self.due_ms.items() if due_ms <= start_ms}):
            state = self.nodes.get(name) or self.nodes.setdefault(name, NodeState(asleep_since_ms=start_ms))
            if name in steady:
                out += steady[name]
            else:
                out += [NodeWoke(time_ms=start_ms, node=name)] if state.tally_repeats else []
                state.tally_repeats = name not in with_news and state.sleeps_all_hour(start_ms)
                spans = measured.get(name) or state.measure(minute.scrapes.get(name, []), start_ms, rules)
                changes = minute.changes.get(name, [])
                tracks = state.book_minute(spans, changes, start_ms, minute.stop_ms or end_ms, rules, meter)
                if minute.stop_ms is None:  # a minute that a replay cuts short is booked, but decides nothing
                    out += state.decide(tracks, start_ms, rules, self.in_force_ms)
                out += state.report(name, start_ms, rules)
            if wants_tally and (books := state.books):
                is_open, repeats = not is_final, state.tally_repeats
                out.append(books.tally(start_ms, rules.cluster, name, provisional=is_open, repeats=repeats))
                state.books = books if is_open else None
                if is_final:  # a minute that a replay cuts short is in no window
                    out += state.close_hour(name, start_ms, start_ms if minute.stop_ms else end_ms, rules)
            state.asleep_since_ms = end_ms
            self.due_ms[name] = due_ms = end_ms if name in steady else state.due_ms(rules)
            if due_ms == LATEST_MS:
                del self.due_ms[name]
            if name not in steady and state.is_empty():
                del self.nodes[name]
        if meter:
            for name in self.nodes.keys() - steady.keys() - meter.names():
                self.nodes[name].meter_asleep(meter, start_ms, rules)
            out += meter.records()
        return out

    def _sort(self, records: Sequence[Scrape | Measured | LifecycleRecord]) -> _Minute:
        """Takes in the records that are about no node."""
        scrapes: dict[str, list[Scrape]] = defaultdict(list)
        changes: dict[str, list[NodeChange]] = defaultdict(list)
        spans: dict[str, Spans] = {}
        ordered: dict[tuple[int, int], LifecycleRecord] = {}
        stop_ms = None
        for record in records:
            if isinstance(record, Scrape):
                scrapes[record.node].append(record)
            elif isinstance(record, Measured):
                spans[record.node] = record.spans
            else:
                ordered[record.time_ms, record.sequence] = record
        for _, change in sorted(ordered.items()):
            if isinstance(change, Rules):
                self.rules = change
                self.in_force_ms = {
                    each: self.in_force_ms.get(each, change.policies_from_ms) for each in change.policies
                }
            elif isinstance(change, Stop):
                stop_ms, self.is_stopped = change.time_ms, True
            elif isinstance(change, Relisted):
                for name in self.nodes.keys() | changes.keys():
                    changes[name].append(change)
            else:
                changes[change.node].append(change)
        concerns_all = any(isinstance(change, Rules | Stop) for change in ordered.values())
        return _Minute(scrapes, spans, changes, stop_ms, concerns_all)
