"""Who is on a node, and under which rule. Cuts a minute into stretches in which nothing changes."""

from collections.abc import Mapping
from fractions import Fraction
from math import lcm
from typing import NamedTuple, cast

from msgspec import Struct, field
from msgspec.structs import replace

from common.times import HOUR_MS, LATEST_MS, MINUTE_MS, floor_to
from schemas.events.idle import OpenFinding
from schemas.records.fleet import CardCount, NodeTerms, RuleAssigned
from schemas.records.lifecycle import MOST_PIECES, Ended, Lost, Node, Pod, Relisted, Rules
from schemas.settings.policies import Rule
from streams.cluster.recount import recounted
from streams.folds.node.attribution import Attribution, KnownDevices, Track
from streams.folds.node.card_count import Layout, count_cards, layout_of
from streams.folds.node.devices import Device
from streams.folds.node.open_hour import terms_of
from streams.folds.node.shared_devices import Sharers, place_on, sharers_of
from streams.folds.node.utilisation_window import UtilisationWindow

NodeChange = Node | Pod | Ended | Lost | Relisted

LABELS_LINGER_MS = HOUR_MS  # a kubelet has been seen to list a finished pod for half of this


class AppliedRule(Struct, omit_defaults=True):
    rule: Rule | None = None
    offered: Rule | None = None  # the rule of the pod's last record

    @property
    def newer(self) -> str:
        return (
            self.offered.name if self.offered and not (self.rule and self.rule.is_like(self.offered)) else ""
        )

    def update(self, pod: Pod, in_force_ms: dict[str, int], *, is_presumed: bool) -> bool:
        """Returns whether there is anything new to tell. A pod that went unseen is no longer measured."""
        if (offered := None if is_presumed else pod.rule) == self.offered:
            return False
        self.offered = offered
        if offered is None or offered.apply_to_running:
            self.rule = offered
        elif self.rule:
            self.rule = self.rule.gentler(offered)
        elif pod.bound_ms >= in_force_ms.get(offered.id, pod.time_ms):
            self.rule = offered
        return True

    def applied_to(self, rules: Rules) -> Rules:
        """A rule from before the cluster's threshold was lowered does not keep the higher one."""
        if not (rule := self.rule):
            return rules
        return replace(
            rules, threshold=min(rule.threshold, rules.threshold), window_minutes=rule.window_minutes
        )


class Life(Struct, kw_only=True):
    end_ms: int | None = None
    estimated: bool = False

    def lasts_past(self, time_ms: int) -> bool:
        return self.end_ms is None or time_ms < self.end_ms

    def end(self, time_ms: int, *, estimated: bool) -> None:
        if self.lasts_past(time_ms):
            self.end_ms, self.estimated = time_ms, estimated


class NodeLife(Life, dict=True):
    node: Node  # with `count`
    terms: NodeTerms
    since_ms: int = 0  # earlier samples may be of another machine of this name
    stated: Node | None = None  # as Kubernetes has it, if there is a count
    count: CardCount | None = None

    def __post_init__(self) -> None:
        self.confirmed_by: Layout | None = None  # not a field, so not in a checkpoint

    def recount(self, stated: Node, devices: Mapping[str, Device]) -> None:
        shown = layout_of(devices, self.since_ms) if stated.is_open else ()
        is_restated = stated is not (self.stated or self.node)
        if shown == self.confirmed_by and not is_restated:
            return
        count, self.confirmed_by = count_cards(stated, self.node, self.count, shown), shown
        if count != self.count or is_restated:
            self.confirmed_by = None
            self.node, self.stated, self.count = (
                (recounted(stated, count), stated, count) if count else (stated, None, None)
            )
            if count and stated.proven_cards < count.cards:
                self.node.by_exporter_alone = True
            self.terms = terms_of(self.node)


class Holding(Life, dict=True):
    """A pod's stay on the node, with what has been learned about it."""

    pod: Pod
    window: UtilisationWindow = field(default_factory=UtilisationWindow)
    finding: OpenFinding | None = None
    applied_rule: AppliedRule = field(name="ruling", default_factory=AppliedRule)
    known_devices: KnownDevices = field(name="whereabouts", default_factory=KnownDevices)

    # For which `finding` is up to date. With no annotation it is no field, so not in a checkpoint.
    described_on = cast(Node | None, None)


class Stay(NamedTuple):
    pod: Pod
    estimated: bool


class Stretch(NamedTuple):
    start_ms: int
    end_ms: int
    node: Node
    terms: NodeTerms
    estimated: bool
    stays: list[Stay]
    sharers: Sharers


class Occupancy(Struct):
    machine: NodeLife | None = None
    holdings: dict[str, Holding] = field(default_factory=dict)  # by pod UID
    departed_ms: dict[str, int] = field(default_factory=dict)  # by namespace/name, while labels may linger

    def walk(
        self, changes: list[NodeChange], start_ms: int, end_ms: int, shown: Mapping[str, Device] | None = None
    ) -> list[Stretch]:
        """Applies the changes, which are in order. Time in which the node did not exist is left out.

        `shown` has the devices that the exporter shows in this time.
        """
        stretches = []
        if shown and (machine := self.machine) and machine.node.is_open:
            machine.recount(machine.stated or machine.node, shown)
        for change in changes:
            stretches += self._stretches(start_ms, min(change.time_ms, end_ms))
            start_ms = change.time_ms
            self._apply(change, shown or {})
        return stretches + self._stretches(start_ms, end_ms)

    def tracks(self, stretches: list[Stretch], attribution: Attribution) -> dict[str, list[Track]]:
        """By pod UID. The report's charts are drawn from these too."""
        starts_ms = {pod.uid: each.start_ms for each in reversed(stretches) for pod, _ in each.stays}
        last = {pod.uid: each for each in stretches for pod, _ in each.stays}
        sharers, tracks = sharers_of([self.holdings[uid].pod for uid in last]), {}
        for uid, stretch in last.items():
            holding = self.holdings[uid]
            tracks[uid] = attribution.tracks(
                holding.pod, holding.known_devices, stretch.node, sharers, starts_ms[uid], stretch.end_ms
            )
        return tracks

    def last_left_ms(self, now_ms: int) -> int:
        """When a pod last ended, or 0."""
        ends_ms = [each.end_ms or 0 for each in self.holdings.values() if not each.lasts_past(now_ms)]
        return max([0, *self.departed_ms.values(), *ends_ms])

    def next_end_ms(self) -> int:
        """When a pod or the node will end with no further record, or LATEST_MS."""
        ends_ms = [each.end_ms for each in self.holdings.values() if each.end_ms]
        return min([*ends_ms, (self.machine and self.machine.end_ms) or LATEST_MS])

    def next_ending_minute_ms(self) -> int:
        end_ms = self.next_end_ms()
        return end_ms if end_ms == LATEST_MS else floor_to(end_ms, MINUTE_MS)

    def close_minute(self, start_ms: int, in_force_ms: dict[str, int]) -> list[RuleAssigned]:
        """Puts each pod under its rule and forgets what has ended. Returns the changes of rule."""
        end_ms, assigned = start_ms + MINUTE_MS, []
        for uid, holding in self.holdings.items():
            applied = holding.applied_rule
            is_news = applied.update(holding.pod, in_force_ms, is_presumed=holding.estimated)
            if holding.lasts_past(end_ms - 1):
                if is_news:
                    assigned.append(
                        RuleAssigned(time_ms=start_ms, uid=uid, rule=applied.rule, newer=applied.newer)
                    )
            elif applied.offered or is_news:
                assigned.append(RuleAssigned(time_ms=start_ms, uid=uid, rule=None))
        self.forget_ended(end_ms)
        return assigned

    def forget_ended(self, end_ms: int) -> None:
        if self.machine and not self.machine.lasts_past(end_ms - 1):
            self.machine = None
        if ended := [uid for uid, each in self.holdings.items() if not each.lasts_past(end_ms - 1)]:
            oldest_ms = end_ms - LABELS_LINGER_MS
            self.departed_ms = {name: ms for name, ms in self.departed_ms.items() if oldest_ms < ms}
            self.departed_ms |= {_full_name(self.holdings.pop(uid).pod): end_ms for uid in ended}

    def _stretches(self, start_ms: int, end_ms: int) -> list[Stretch]:
        stretches, machine = [], self.machine
        while start_ms < end_ms and machine and machine.lasts_past(start_ms):
            until_ms, stays, claiming = min(end_ms, machine.end_ms or end_ms), [], []
            for holding in self.holdings.values():
                if not holding.lasts_past(start_ms):
                    continue
                stays.append(Stay(pod := holding.pod, holding.estimated))
                if holding.end_ms:
                    until_ms = min(until_ms, holding.end_ms)
                if pod.standby and start_ms < (due_ms := pod.standby.until_ms or 0):
                    until_ms = min(until_ms, due_ms)
                if pod.devices:
                    claiming.append(pod)
            sharers, terms = {}, machine.terms
            if claiming:
                sharers = sharers_of(claiming)
                has_fractions = any(device.share for pod in claiming for device in pod.devices)
                pieces = MOST_PIECES if has_fractions else min(lcm(*map(len, sharers.values())), MOST_PIECES)
                terms = terms_of(machine.node, pieces) if pieces > 1 else terms
            stretches.append(
                Stretch(start_ms, until_ms, machine.node, terms, machine.estimated, stays, sharers)
            )
            start_ms = until_ms
        return stretches

    def _apply(self, change: NodeChange, shown: Mapping[str, Device]) -> None:
        match change:
            case Node():
                if not (self.machine and self.machine.node.uid == change.uid):
                    self.machine = NodeLife(node=change, terms=terms_of(change), since_ms=change.time_ms)
                self.machine.end_ms, self.machine.estimated = None, False
                self.machine.recount(change, shown)
            case Pod():
                self._hold(change)
            case Ended() | Lost():
                for life, record in self._lives():
                    if record.uid != change.uid:
                        continue
                    if isinstance(change, Lost):
                        life.end(change.noticed_ms, estimated=True)
                    else:
                        life.end(change.time_ms, estimated=False)
            case Relisted():
                for life, record in self._lives():
                    if record.time_ms < change.time_ms:
                        life.end(change.noticed_ms, estimated=True)

    def _hold(self, pod: Pod) -> None:
        if holding := self.holdings.get(pod.uid):
            holding.pod, holding.end_ms, holding.estimated, holding.described_on = pod, None, False, None
            return
        departed_ms = self.departed_ms.get(_full_name(pod))
        for other in self.holdings.values():
            if other.pod.name == pod.name and other.pod.namespace == pod.namespace:
                other.end(pod.time_ms, estimated=False)
                departed_ms = pod.time_ms
        doubt_ms = 0 if departed_ms is None else departed_ms + LABELS_LINGER_MS
        self.holdings[pod.uid] = Holding(pod=pod, known_devices=KnownDevices(namesake_until_ms=doubt_ms))

    def _lives(self) -> list[tuple[Life, Node | Pod]]:
        lives: list[tuple[Life, Node | Pod]] = [(holding, holding.pod) for holding in self.holdings.values()]
        return [*lives, (self.machine, self.machine.node)] if self.machine else lives


def _full_name(pod: Pod) -> str:
    return f"{pod.namespace}/{pod.name}"


def standby_reason(pod: Pod, time_ms: int) -> str | None:
    standby = pod.standby
    return standby.reason if standby and (standby.until_ms is None or time_ms < standby.until_ms) else None


def cards_held(pod: Pod, node: Node, sharers: Sharers) -> Fraction:
    held = Fraction(0)
    for resource, units in pod.plain_requests().items():
        held += units * node.pool(resource).share_of_card(node.card_slices)
    for device in pod.devices:
        start, end = place_on(device, pod.uid, sharers)
        held += (end - start) * (
            1 if device.share else node.pool(device.resource).share_of_card(node.card_slices)
        )
    return held
