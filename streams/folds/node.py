"""The node fold: one partition's samples and lifecycle records in, findings and tallies out.

It is called with all of one minute's records, in any order and with any repeats. Nodes do not affect
one another. One that has no samples sleeps until its next record or tally, and books that time on waking.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct, field

from schemas.fleet import FleetRecord, Found, Ruled, Stirred
from schemas.lifecycle import LifecycleRecord, Relisted, Rules, Stop
from schemas.samples import Scrape
from schemas.times import HOUR_MS, LATEST_MS, MINUTE_MS, ceil_to, floor_to
from schemas.usage import Census, NodeUsage
from streams.folds import findings, states
from streams.folds.attribution import Attribution, Track
from streams.folds.books import Books
from streams.folds.claims import sharers_of
from streams.folds.devices import Device, measure
from streams.folds.occupancy import NodeChange, Occupancy, Stretch
from streams.folds.usage import Meter

NodeOutput = FleetRecord | NodeUsage | Census


class NodeState(Struct):
    occupancy: Occupancy = field(default_factory=Occupancy)
    devices: dict[str, Device] = field(default_factory=dict)
    books: Books | None = None
    asleep_since_ms: int = 0
    is_steady: bool = False  # its last tally repeats

    def is_empty(self) -> bool:
        return not (self.occupancy.machine or self.occupancy.holdings or self.devices or self.books)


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

    def step(self, start_ms: int, records: Sequence[Scrape | LifecycleRecord]) -> list[NodeOutput]:
        scrapes: dict[str, list[Scrape]] = defaultdict(list)
        changes: dict[str, list[NodeChange]] = defaultdict(list)
        ordered: dict[tuple[int, int], LifecycleRecord] = {}
        stop_ms = None
        for record in records:
            if isinstance(record, Scrape):
                scrapes[record.node].append(record)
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
        if self.rules is None:  # samples from before the Kubernetes connector first ran
            return []

        stirred = scrapes.keys() | changes.keys()
        if any(isinstance(change, Rules | Stop) for change in ordered.values()):
            stirred |= self.nodes.keys()
        out: list[NodeOutput] = []
        meter = Meter(start_ms) if self.rules.usage and stop_ms is None else None
        for name in sorted(stirred | {name for name, due_ms in self.due_ms.items() if due_ms <= start_ms}):
            state = self.nodes.get(name) or self.nodes.setdefault(name, NodeState(asleep_since_ms=start_ms))
            out += [Stirred(time_ms=start_ms, node=name)] if state.is_steady else []
            state.is_steady = name not in stirred and _sleeps_all_hour(state, start_ms)
            _book_sleep(state, start_ms, self.rules)
            out += _minute(
                name,
                state,
                scrapes[name],
                changes[name],
                start_ms,
                stop_ms,
                self.rules,
                self.in_force_ms,
                meter,
            )
            state.asleep_since_ms = start_ms + MINUTE_MS
            self.due_ms[name] = _due_ms(state, self.rules)
            if self.due_ms[name] == LATEST_MS:
                del self.due_ms[name]
            if state.is_empty():
                del self.nodes[name]
        if meter:
            for name in sorted(self.nodes.keys() - meter.nodes.keys()):
                _meter_asleep(meter, self.nodes[name].occupancy, start_ms, self.rules)
            out += meter.records()
        return out


def _meter_asleep(meter: Meter, occupancy: Occupancy, start_ms: int, rules: Rules) -> None:
    """The node sleeps on, and what its pods hold is unmeasured."""
    if stretches := occupancy.walk([], start_ms, start_ms + MINUTE_MS):
        meter.read(stretches[-1], tracks_of(occupancy, stretches, Attribution({}, {}, rules)), {}, {}, rules)


def _due_ms(state: NodeState, rules: Rules) -> int:
    """With no device, no window fills and no finding opens. What is left is to end things, and to tally."""
    from_ms = state.asleep_since_ms
    if state.devices:
        return from_ms
    end_ms = state.occupancy.next_end_ms()
    if not state.is_steady and (state.books or state.occupancy.machine):
        into_ms = from_ms % HOUR_MS
        tally_ms = min(ceil_to(into_ms + 1, rules.provisional_minutes * MINUTE_MS or HOUR_MS), HOUR_MS)
        end_ms = min(end_ms, from_ms - into_ms + tally_ms - 1)
    return end_ms if end_ms == LATEST_MS else floor_to(end_ms, MINUTE_MS)


def _sleeps_all_hour(state: NodeState, start_ms: int) -> bool:
    """Whether this minute, which has no record of the node, ends an hour in which nothing happened."""
    end_ms, occupancy = start_ms + MINUTE_MS, state.occupancy
    return (
        end_ms % HOUR_MS == 0
        and state.asleep_since_ms <= end_ms - HOUR_MS
        and occupancy.machine is not None
        and occupancy.next_end_ms() >= end_ms
    )


def _book_sleep(state: NodeState, until_ms: int, rules: Rules) -> None:
    """Any hour before the open one was a repeat."""
    if (since_ms := max(state.asleep_since_ms, floor_to(until_ms, HOUR_MS))) < until_ms:
        _book(state, state.occupancy.walk([], since_ms, until_ms), Attribution({}, {}, rules), rules)


def _book(
    state: NodeState, stretches: list[Stretch], attribution: Attribution, rules: Rules
) -> dict[str, list[Track]]:
    tracks = tracks_of(state.occupancy, stretches, attribution)
    for stretch in stretches:
        state.books = state.books or Books(stretch.start_ms)
        states.book(state.books, stretch, tracks, rules)
    return tracks


def _minute(
    name: str,
    state: NodeState,
    scrapes: list[Scrape],
    changes: list[NodeChange],
    start_ms: int,
    stop_ms: int | None,
    rules: Rules,
    in_force_ms: dict[str, int],
    meter: Meter | None,
) -> list[FleetRecord]:
    end_ms = start_ms + MINUTE_MS
    spans = measure(state.devices, scrapes, start_ms, rules)
    attribution = Attribution(state.devices, spans, rules)
    stretches = state.occupancy.walk(changes, start_ms, stop_ms or end_ms)
    tracks = _book(state, stretches, attribution, rules)
    if meter and stretches and stretches[-1].end_ms == end_ms:
        meter.read(stretches[-1], tracks, state.devices, spans, rules)

    # A minute that a replay cuts short is booked, but decides nothing.
    out = [] if stop_ms else _findings(state.occupancy, tracks, start_ms, rules, in_force_ms)
    final = stop_ms is not None or end_ms % HOUR_MS == 0
    due = rules.provisional_minutes and end_ms % HOUR_MS // MINUTE_MS % rules.provisional_minutes == 0
    if state.books and (final or due):
        out.append(
            state.books.tally(start_ms, rules.cluster, name, provisional=not final, repeats=state.is_steady)
        )
    if final:
        state.books = None
    return out


def tracks_of(
    occupancy: Occupancy, stretches: list[Stretch], attribution: Attribution
) -> dict[str, list[Track]]:
    """By pod UID. The report's charts are drawn from these too."""
    first: dict[str, Stretch] = {}
    last: dict[str, Stretch] = {}
    for stretch in stretches:
        for pod, _ in stretch.stays:
            first.setdefault(pod.uid, stretch)
            last[pod.uid] = stretch
    tracks = {}
    sharers = sharers_of(occupancy.holdings[uid].pod for uid in last)
    for uid, stretch in last.items():
        holding = occupancy.holdings[uid]
        start_ms, end_ms = first[uid].start_ms, stretch.end_ms
        tracks[uid] = attribution.tracks(
            holding.pod, holding.whereabouts, stretch.node, sharers, start_ms, end_ms
        )
    return tracks


def _findings(
    occupancy: Occupancy,
    tracks: dict[str, list[Track]],
    start_ms: int,
    cluster_rules: Rules,
    in_force_ms: dict[str, int],
) -> list[FleetRecord]:
    """Moves each pod's window on, under the rule that applies to it, and forgets what has ended."""
    end_ms = start_ms + MINUTE_MS
    if occupancy.machine and not occupancy.machine.lasts_past(end_ms - 1):
        occupancy.machine = None
    machine, events = occupancy.machine, []
    ruled: list[FleetRecord] = []
    sharers = sharers_of(each.pod for each in occupancy.holdings.values() if each.lasts_past(end_ms - 1))
    for uid, holding in list(occupancy.holdings.items()):
        own, ruling = tracks.get(uid, []), holding.ruling
        is_news = ruling.update(holding.pod, in_force_ms, is_presumed=holding.estimated)
        rules = ruling.applied_to(cluster_rules)
        # Labels can outlive a pod, so one that is only presumed to be there is never found idle.
        holding.window.add([] if holding.estimated else own, start_ms, rules)
        if not holding.lasts_past(end_ms - 1):
            occupancy.depart(uid, end_ms)
            ruled += [Ruled(time_ms=start_ms, uid=uid, rule=None)] if ruling.offered or is_news else []
        elif is_news:
            ruled.append(Ruled(time_ms=start_ms, uid=uid, rule=ruling.rule, newer=ruling.newer))
        if machine is None or uid not in occupancy.holdings:
            events += findings.close(holding, "gone", end_ms, rules)
        elif not holding.estimated:
            worked = any(track.peak >= rules.threshold for track in own)
            events += findings.decide(holding, machine.node, sharers, worked, end_ms, rules)
    return [*ruled, *(Found(time_ms=start_ms, event=event) for event in events)]
