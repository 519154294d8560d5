"""Follows the facts in the order in which they happened, and sets what each action is saving."""

from collections.abc import Collection, Iterable
from fractions import Fraction
from functools import cached_property
from itertools import count

from msgspec import Struct, field
from msgspec.structs import replace

from common.times import DAY_MS
from schemas.records.control import Acted
from schemas.records.objects import NodeInfo, NodePool
from schemas.records.ownership import workload_key
from streams.cluster.registers import Register
from streams.folds.consolidation.node_identity import NodeIdentities
from streams.folds.consolidation.savings import facts
from streams.folds.consolidation.savings.departures import Departure, Launch
from streams.folds.consolidation.savings.meters import Kind, Meters, SavingRate
from streams.folds.consolidation.savings.nodes import SavingsNode

_LONGEST_DRAIN_MS = DAY_MS  # a launch may come while the node that it makes up for is still going


class Multimap:
    def __init__(self) -> None:
        self._sets: dict[str, set[str]] = {}

    def add(self, key: str, name: str) -> None:
        self._sets.setdefault(key, set()).add(name)

    def discard(self, key: str, name: str) -> None:
        if names := self._sets.get(key):
            names.discard(name)
            if not names:
                del self._sets[key]

    def get(self, key: str) -> Collection[str]:
        return self._sets.get(key, ())

    def pop(self, key: str) -> Collection[str]:
        return self._sets.pop(key, ())


class CreditedAction(Struct):
    """An action that counts."""

    action: Acted
    nodes: list[str]  # where its pods were
    moved: list[str] = []  # the UIDs of the pods that a move has started

    @property
    def workload(self) -> str:
        return workload_key(self.action.namespace, self.action.owner)


class _Index:
    """Finds the few actions that a fact is about. It is made anew after a restart."""

    def __init__(self, credits: "Credits") -> None:
        self.pods_on, self.vacated_by = Multimap(), Multimap()  # UIDs by node, and nodes by spell
        self.by_workload, self.by_node, self.by_moved = Multimap(), Multimap(), Multimap()  # spells
        self._numbers: dict[str, int] = {}
        self._count = count()
        for pod in credits.pods.values():
            self.pods_on.add(pod.node, pod.uid)
        for node, state in credits.nodes.items():
            for place in state.vacated.values():
                self.vacated_by.add(place.spell, node)
        for credited in credits.actions.values():
            self.add(credited)

    def add(self, credited: CreditedAction) -> None:
        self._numbers[credited.action.spell] = next(self._count)
        for spells, key in self._entries(credited):
            spells.add(key, credited.action.spell)

    def remove(self, credited: CreditedAction) -> None:
        del self._numbers[credited.action.spell]
        for spells, key in self._entries(credited):
            spells.discard(key, credited.action.spell)

    def oldest_first(self, spells: Iterable[str]) -> list[str]:
        return sorted(spells, key=self._numbers.__getitem__)

    def _entries(self, credited: CreditedAction) -> list[tuple[Multimap, str]]:
        return [
            (self.by_workload, credited.workload),
            *((self.by_node, node) for node in credited.nodes),
            *((self.by_moved, uid) for uid in credited.moved),
        ]


class Credits(Struct, dict=True):
    pools: dict[str, NodePool] = {}
    nodes: Register[SavingsNode] = field(name="sites", default_factory=dict)  # change one only by `_node`
    pods: Register[facts.PodSeen] = {}  # by UID, each dated when it came
    actions: dict[str, CreditedAction] = field(name="cases", default_factory=dict)  # by spell
    departures: list[Departure] = []  # oldest first
    launches: list[Launch] = []
    meters: Meters = field(default_factory=Meters)

    def begin(self, action: Acted) -> None:
        nodes, index = set(), self._index
        for uid in action.pod_uids:
            pod = self.pods.get(uid)
            if pod and not pod.terminating and (state := self._node(pod.node)) and uid not in state.vacated:
                state.vacate(pod, action.spell, action.sent_ms, self.pools.get(state.pool))
                nodes.add(pod.node)
        if nodes:
            self.actions[action.spell] = credited = CreditedAction(action, sorted(nodes))
            if action.action == "share":  # a slow move is told of only after its first new pods have come
                own = (pod for pod in self.pods.values() if pod.workload == credited.workload)
                credited.moved = sorted(pod.uid for pod in own if pod.time_ms >= action.sent_ms)
            index.add(credited)
        for node in nodes:
            index.vacated_by.add(action.spell, node)

    def follow(self, fact: facts.Fact, identities: NodeIdentities) -> None:
        now_ms = fact.time_ms
        match fact:
            case facts.Ended() if credited := self.actions.get(fact.spell):
                self._end(credited, now_ms, fact.why)
            case facts.Forgotten():
                for each in filter(None, map(self._node, self._index.vacated_by.pop(fact.spell))):
                    each.vacated = {uid: it for uid, it in each.vacated.items() if it.spell != fact.spell}
            case facts.PoolSeen():
                self.pools[fact.pool.name] = fact.pool
            case facts.NodeSeen():
                self._see_node(fact.host, identities, now_ms)
            case facts.NodeJudged() if state := self._node(fact.node):
                state.is_spare = fact.is_spare
            case facts.OtherWork() if state := self._node(fact.node):
                state.pod_event_ms = now_ms
            case facts.NodeRemoved() if (state := self._node(fact.node)) and state.host.uid == fact.uid:
                state.removal = fact
            case facts.NodeGone() if state := self.nodes.pop(fact.node, None):
                self._lose_node(state, identities, now_ms)
            case facts.PodSeen():
                self._see_pod(fact)
            case facts.PodGone() if pod := self.pods.pop(fact.uid, None):
                self._index.pods_on.discard(pod.node, pod.uid)
                self._lose_pod(pod, now_ms)

    @cached_property
    def _index(self) -> _Index:
        return _Index(self)

    def _node(self, node: str) -> SavingsNode | None:
        if state := self.nodes.get(node):
            self.nodes[node] = state
        return state

    def _actions(self, spells: Iterable[str]) -> list[CreditedAction]:
        return [self.actions[spell] for spell in self._index.oldest_first(spells)] if self.actions else []

    def _see_node(self, host: NodeInfo, identities: NodeIdentities, now_ms: int) -> None:
        machine = identities.with_uid(host.name, host.uid)
        pool = machine.pool if machine else ""
        if state := self._node(host.name):
            state.pool, state.host = pool or state.pool, host
            self._update(self._actions_on(host.name), now_ms)
            return
        self.nodes[host.name] = SavingsNode(host=host, pool=pool, pod_event_ms=now_ms)
        self.launches = [each for each in self.launches if each.launched_ms > now_ms - _LONGEST_DRAIN_MS]
        if self.actions:
            self._launch(
                Launch(host.name, host.uid, pool, host.created_ms or now_ms, str(host.cards)),
                identities,
                now_ms,
            )

    def _launch(self, launch: Launch, identities: NodeIdentities, now_ms: int) -> None:
        self.launches.append(launch)
        # The latest departure has the longest still to run, so ending it first credits least.
        for departure in reversed(self.departures):
            actions = [self.actions[spell] for spell in departure.shares]
            departure.take_back(launch, identities)
            self._update(actions, now_ms, "capacity_back")

    def _lose_node(self, state: SavingsNode, identities: NodeIdentities, now_ms: int) -> None:
        host, removal = state.host, state.scale_down()
        # With neither its cards nor its price to net off, nothing is known to be saved.
        if removal and (removal.per_hour is not None or Fraction(removal.cards)):
            shares = state.shares(removal.decided_ms)
            running = {spell: str(share) for spell, share in shares.items() if spell in self.actions}
            currency = host.price.currency if host.price and removal.per_hour is not None else None
            acted_ms = min((self.actions[spell].action.sent_ms for spell in running), default=now_ms)
            departure = Departure(removal, acted_ms, state.pool, host.cards, currency, running)
            self.departures = [each for each in (*self.departures, departure) if each.shares]
            for launch in self.launches:
                departure.take_back(launch, identities)
        self._update(self._actions_on(host.name), now_ms, "node_left")

    def _see_pod(self, pod: facts.PodSeen) -> None:
        now_ms, before, state = pod.time_ms, self.pods.get(pod.uid), self._node(pod.node)
        index = self._index
        if before:
            index.pods_on.discard(before.node, pod.uid)
        index.pods_on.add(pod.node, pod.uid)
        self.pods[pod.uid] = replace(pod, time_ms=before.time_ms) if before else pod
        if state and pod.terminating and not (before and before.terminating):
            state.note_stop(pod.uid, now_ms)
        if state and not before:
            state.disturb(now_ms)
        for credited in self._actions(index.by_workload.get(pod.workload)):
            if before:
                self._update([credited], now_ms)
            elif credited.action.action == "share":
                credited.moved.append(pod.uid)
                index.by_moved.add(pod.uid, credited.action.spell)
                self._update([credited], now_ms)
            else:
                self._end(credited, now_ms, "workload_back")

    def _lose_pod(self, pod: facts.PodSeen, now_ms: int) -> None:
        state = self._node(pod.node)
        if state and not pod.terminating:
            state.note_stop(pod.uid, now_ms)
        if state and (place := state.vacated.get(pod.uid)):
            others = (self.pods[uid] for uid in self._index.pods_on.get(pod.node))
            # A fraction is the pod's own, but a device that pods have in common stays with the rest.
            in_common = set() if pod.fraction else set(pod.devices)
            is_shared = in_common and any(in_common & set(each.devices) for each in others)
            state.free(place, Fraction(0) if is_shared else pod.cards_on(state.host), pod.time_ms, now_ms)
            self._update(self._actions_on(pod.node), now_ms, "released_again")
        for credited in self._actions(self._index.by_moved.pop(pod.uid)):
            had_moved = self._has_moved(credited)
            credited.moved.remove(pod.uid)
            if had_moved and not self._has_moved(credited):
                self._end(credited, now_ms, "workload_gone")
            else:
                self._update([credited], now_ms, "workload_gone")

    def _end(self, credited: CreditedAction, now_ms: int, why: str) -> None:
        spell = credited.action.spell
        for state in filter(None, map(self._node, credited.nodes)):
            for place in state.vacated.values():
                place.ended_ms = now_ms if place.spell == spell else place.ended_ms
        for departure in self.departures:
            departure.shares.pop(spell, None)
        self.departures = [each for each in self.departures if each.shares]
        self._index.remove(credited)
        del self.actions[spell]
        self.meters.set(credited.action, [], now_ms, why)

    def _actions_on(self, node: str) -> list[CreditedAction]:
        index = self._index
        moved = (spell for uid in index.pods_on.get(node) for spell in index.by_moved.get(uid))
        return self._actions({*index.by_node.get(node), *moved})

    def _update(self, actions: Iterable[CreditedAction], now_ms: int, why: str | None = None) -> None:
        for credited in actions:
            self.meters.set(credited.action, self._rates(credited), now_ms, why)

    def _rates(self, credited: CreditedAction) -> list[SavingRate]:
        spell = credited.action.spell
        rates = [
            state.rate("released", Fraction(place.cards))
            for state in filter(None, map(self.nodes.get, credited.nodes))
            for place in state.vacated.values()
            if place.spell == spell and place.freed_ms and Fraction(place.cards)
        ]
        rates += [each.rate(spell) for each in self.departures if spell in each.shares]
        if credited.action.action == "reclaim":
            return rates
        if not self._has_moved(credited):
            return []
        kinds = dict.fromkeys(rate.kind for rate in rates)
        return rates + [rate for kind in kinds for rate in self._costs_of_move(credited, kind)]

    def _has_moved(self, credited: CreditedAction) -> bool:
        return len(credited.moved) >= len(credited.action.pod_uids)

    def _costs_of_move(self, credited: CreditedAction, kind: Kind) -> list[SavingRate]:
        cards: dict[str, Fraction] = {}
        for pod in filter(None, map(self.pods.get, credited.moved)):
            if state := self.nodes.get(pod.node):
                host = state.host
                # A node that came after the move may have come for it, and is then its replacement.
                if kind == "realised" and host.created_ms >= credited.action.sent_ms:
                    cards[pod.node] = Fraction(host.cards)
                else:
                    cards[pod.node] = cards.get(pod.node, Fraction(0)) + pod.cards_on(host)
        return [self.nodes[node].rate(kind, -held) for node, held in cards.items()]
