"""Places a pool's real pods again on fewer of its nodes, as they are and once workloads' items are taken."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from common.times import DAY_MS, LATEST_MS, parse_time
from schemas.events.advice import RISKS, Item, WorkloadEvidence
from schemas.records.columns import Bools
from schemas.records.objects import BoundPod, NodeInfo
from schemas.records.scheduling import CORDON_TAINTS, MAX_AMOUNT, UNREADY_TAINTS, Needs, is_gpu
from streams.advice.history import NodeLife, Stay
from streams.advice.packing import NOWHERE, Nodes, Packing, Pods, State, drains
from streams.advice.pool_history import PoolHistory, saving_an_hour
from streams.advice.workloads import Proposal
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster
from streams.placement.capacity import Capacity
from streams.placement.layout import Layout

MOST_CELL_NODES = 128
_PARTS = 840  # of a unit of a GPU resource, so that a half and so on down to an eighth are whole


class Outcome(NamedTuple):
    """Nodes that can go."""

    hosts: list[NodeInfo]
    needs: list[Item]  # to be taken first
    restarts: int  # of pods that run on them now
    moves_others: bool  # those find room only if pods of other nodes move too
    changes_model: bool  # some pod is put on another kind of GPU


class _Row(NamedTuple):
    shape: int
    cards: float
    start_ms: int
    end_ms: int
    home: int
    rule: int


def cells_of(pool: PoolHistory, *, is_fixed: bool) -> Iterator[tuple[list[NodeLife], list[NodeLife]]]:
    """Parts that are proved apart: their nodes, and the nodes that have gone but whose pods need a place.

    What an autoscaler adds and takes away is left to it, with the pods that ran there. But a fixed pool must
    do without the nodes that it has lost, or one node would be given back for the same spare room each day.
    """
    lives = [each for each in pool.lives if pool.is_standing(each) or (is_fixed and each.is_there)]
    gone = [each for each in pool.lives if is_fixed and not each.is_there]
    lost = [each for each in gone if (each.host.created_ms or each.since_ms) + DAY_MS <= each.until_ms]
    count = ceil(len(lives) / MOST_CELL_NODES)
    for cell in range(count):
        yield lives[cell::count], lost[cell::count]


class Cell:
    def __init__(
        self,
        pool: PoolHistory,
        lives: Sequence[NodeLife],
        lost: Sequence[NodeLife],
        shapes: Mapping[str, Needs],
        proposals: Mapping[str, Proposal],
        cluster: Cluster,
    ) -> None:
        """`proposals` are by workload."""
        self._pool, self._shapes, index = pool, shapes, cluster.view(PodIndex)
        on_node = {each.host.name: list(index.on_node.get(each.host.name, {}).values()) for each in lives}
        self._lives = lives = sorted(
            lives, key=lambda each: _keeping_order(each.host, on_node[each.host.name])
        )
        self.hosts = [life.host for life in lives]
        self._layout = Layout(map(_in_service, self.hosts))
        self._places = np.array([self._layout.index[host.name] for host in self.hosts])
        self._since_ms = np.array([life.since_ms for life in lives])
        later = [
            node for node in self._since_ms.argsort(kind="stable") if lives[node].since_ms > pool.since_ms
        ]
        self._since_ms[later[: len(lost)]] = 0  # each stands in for one that was lost
        changes_ms = {each for life in lives for span in life.closed_ms for each in span}
        self._changes_ms = sorted({*changes_ms, *self._since_ms.tolist()})
        self._takes_pods = np.array(
            [each.unrequested_ms <= pool.since_ms and not each.host.deleting for each in lives]
        )

        self._rows: list[_Row] = []
        self._asks: dict[tuple[str, int], int] = {}  # by shape and parts of its GPU resource, if those change
        self._rules: dict[Hashable, int] = {}
        self._allowed: list[Bools] = []
        self._open: dict[tuple[str, int, bool], Bools] = {}
        self.items: dict[str, Item] = {}
        self._changed: dict[str, list[tuple[int, int]]] = defaultdict(
            list
        )  # by item: the rows before and after
        self.pinned = 0
        for home, life in [*enumerate(lives), *((NOWHERE, each) for each in lost)]:
            for uid, stay in pool.stays[life.host.uid]:
                is_pinned = stay.is_pinned or _is_protected(index.by_uid.get(uid), pool.until_ms)
                self._add(uid, stay, life, home, proposals.get(stay.workload), is_pinned=is_pinned)
        advised = [after for pairs in self._changed.values() for _, after in pairs if after != NOWHERE]
        self._real = np.setdiff1d(np.arange(len(self._rows)), advised)
        self.pods = len(self._real)

        daemons = (pod for pods in on_node.values() for pod in pods if pod.is_daemon)
        self._table, self._nodes = self._in_numbers(Capacity.of(self._layout, daemons))
        self._packing, self._saving = Packing(self._nodes, self._table), self._nodes.saving
        del self._rows

    def prove(self, steps: int, *, with_ladder: bool) -> tuple[Outcome, Outcome, list[Outcome], bool]:
        """Today; with all items; the rungs between, with only the items they need; if today is exact."""
        nothing = State(np.full(len(self._table.home), NOWHERE), np.ones(len(self.hosts), dtype=bool))
        found = self._packing.shrink(self._real, steps)
        is_exact, today = found is not None and self._packing.is_fewest(), found or nothing
        best = self._with(list(self.items), found, steps) or today
        if self._packing.score(best.kept) <= self._packing.score(today.kept):
            now = self._outcome(today, [])
            return now, now, [], is_exact
        fewest = next(self._descend(best, list(self.items), -1, steps))
        outcomes = self._outcome(today, []), self._outcome(*fewest)
        ladder: list[Outcome] = []
        floor, tried = self._saving[~today.kept].sum(), 0
        for most in range(len(RISKS)) if with_ladder else ():
            taken = [key for key, item in self.items.items() if RISKS.index(item.risk) <= most]
            if len(taken) > tried:
                tried = len(taken)
                if state := best if tried == len(self.items) else self._with(taken, found, steps):
                    rungs = self._descend(state, taken, floor, steps)
                    ladder += [self._outcome(*rung) for rung in rungs]
                    floor = max(floor, self._saving[~state.kept].sum())
        return *outcomes, ladder, is_exact

    def _with(self, taken: Sequence[str], today: State | None, steps: int) -> State | None:
        if not taken:
            return None
        before, after = np.array([pair for key in taken for pair in self._changed[key]]).T
        rows = np.union1d(np.setdiff1d(self._real, before), after[after != NOWHERE])
        if today:  # a pod only gets smaller, so it can stay where it was put
            at = today.at.copy()
            at[after[after != NOWHERE]], at[before] = at[before[after != NOWHERE]], NOWHERE
            today = State(at, today.kept)
        return self._packing.shrink(rows, steps, today)

    def _descend(
        self, state: State, taken: list[str], floor: float, steps: int
    ) -> Iterator[tuple[State, list[str]]]:
        """Puts back the workloads that there is room for, the riskiest first, and again with each node."""
        packing, items = self._packing, self.items
        packing.load(state)
        packing.steps = steps
        taken = sorted(taken, key=lambda key: (-RISKS.index(items[key].risk), items[key].gpus, key))
        while self._saving[~state.kept].sum() > floor + 1e-6:
            for key in list(taken):
                before, after = zip(*self._changed[key], strict=True)
                if packing.exchange([row for row in after if row != NOWHERE], before):
                    taken.remove(key)
            yield packing.state(), list(taken)
            packing.keep(min(np.flatnonzero(~state.kept).tolist(), key=lambda node: self._saving[node]))
            state = packing.state()

    def _outcome(self, state: State, taken: Sequence[str]) -> Outcome:
        table, placed = self._table, state.at != NOWHERE
        running = np.flatnonzero(placed & (table.end_ms == LATEST_MS) & (table.home != NOWHERE))
        models: dict[Hashable, int] = {}
        model = np.array([models.setdefault(_model_of(host), len(models)) for host in self.hosts])
        moved = placed & (table.cards > 0) & (table.home != NOWHERE)
        return Outcome(
            hosts=sorted(
                (self.hosts[node] for node in np.flatnonzero(~state.kept)), key=lambda host: host.name
            ),
            needs=[self.items[key] for key in sorted(taken)],
            restarts=int((~state.kept[table.home[running]]).sum()),
            moves_others=not drains(self._nodes, table, running, state.kept),
            changes_model=bool((model[state.at[moved]] != model[table.home[moved]]).any()),
        )

    def _add(
        self, uid: str, stay: Stay, life: NodeLife, home: int, proposal: Proposal | None, *, is_pinned: bool
    ) -> None:
        start_ms, end_ms = max(stay.start_ms, self._pool.since_ms), min(stay.end_ms, life.until_ms)
        if start_ms >= end_ms:
            return
        rule = self._rule(stay.shape, start_ms, home, runs=end_ms == LATEST_MS, is_pinned=is_pinned)
        if home == NOWHERE and not self._allowed[rule].any():
            return  # it could not run in the pool as it is now, with all its nodes
        self.pinned += is_pinned
        shape = self._asks.setdefault((stay.shape, 0), len(self._asks))
        self._rows.append(row := _Row(shape, stay.cards, start_ms, end_ms, home, rule))
        if not proposal or (proposal.pod_uids and uid not in proposal.pod_uids):
            return
        before, item, needs = len(self._rows) - 1, proposal.item, self._shapes[stay.shape]
        if proposal.units:
            unit = life.host.cards_in(needs.gpu_resource or "", 1)
            parts = min(proposal.units, needs.gpus) * ceil(_PARTS * min(proposal.room, unit) / unit)
            shape = self._asks.setdefault((stay.shape, parts), len(self._asks))
            self._rows.append(row._replace(shape=shape, cards=float(unit * parts / _PARTS)))
        elif start_ms < (worked_ms := _needed_until_ms(item)):
            self._rows.append(row._replace(end_ms=min(end_ms, worked_ms)))
        self.items[item.id] = item
        self._changed[item.id].append((before, before + 1 if len(self._rows) > before + 1 else NOWHERE))

    def _rule(self, shape: str, start_ms: int, home: int, *, runs: bool, is_pinned: bool) -> int:
        """The nodes that a pod may use. Its own is always one, whatever has become of its labels."""
        key = shape, bisect_right(self._changes_ms, start_ms), runs
        if (rule := self._rules.get((key, home, is_pinned))) is not None:
            return rule
        if key not in self._open:
            usable = self._layout.usable(self._shapes[shape])[self._places]
            self._open[key] = allowed = usable & self._takes_pods & (self._since_ms <= start_ms)
            for node, life in enumerate(self._lives):
                for since_ms, until_ms in life.closed_ms:
                    allowed[node] &= not (since_ms <= start_ms < until_ms or (runs and until_ms == LATEST_MS))
        allowed = (self._open[key] & (not is_pinned)) | (np.arange(len(self.hosts)) == home)
        rule = self._rules.setdefault(allowed.tobytes(), len(self._allowed))
        if rule == len(self._allowed):
            self._allowed.append(allowed)
        self._rules[key, home, is_pinned] = rule
        return rule

    def _in_numbers(self, capacity: Capacity) -> tuple[Pods, Nodes]:
        asked = [self._shapes[shape] for shape, _ in self._asks]
        resources = sorted({"pods", *(resource for needs in asked for resource in needs.requests)})
        asks = np.zeros((len(asked), len(resources)), dtype=np.int64)
        for row, needs in enumerate(asked):
            asks[row] = [needs.requests.get(resource, 0) for resource in resources]
        room = np.maximum(0, np.array([capacity.free(resource)[self._places] for resource in resources]).T)
        for amounts in asks, room:
            for column in (column for column, resource in enumerate(resources) if is_gpu(resource)):
                amounts[:, column] = np.minimum(amounts[:, column], MAX_AMOUNT // _PARTS) * _PARTS
        for (shape, parts), row in self._asks.items():
            if parts:
                asks[row, resources.index(self._shapes[shape].gpu_resource or "")] = parts
        columns = list(zip(*self._rows, strict=True)) or [()] * len(_Row._fields)
        shape_of, _, start_ms, end_ms, home, rule = (np.array(each, dtype=np.int64) for each in columns)
        allowed = np.array(self._allowed, dtype=bool).reshape(-1, len(self.hosts))
        pods = Pods(asks[shape_of], np.array(columns[1], dtype=float), start_ms, end_ms, home, rule, allowed)

        may_go = [self._pool.is_standing(life) and not life.host.do_not_disrupt for life in self._lives]
        saving = np.array([float(saving_an_hour(host) or 0) for host in self.hosts])
        shared = allowed[allowed.sum(axis=1) > 1]
        kinds = [(room[n].tobytes(), shared[:, n].tobytes(), saving[n]) for n in range(len(self.hosts))]
        return pods, Nodes(room, self._since_ms, np.array(may_go) & self._takes_pods, saving, kinds)


def _keeping_order(host: NodeInfo, pods: Sequence[BoundPod]) -> tuple[float | str, ...]:
    """The largest, then the cheapest, and then the one whose going would restart the most."""
    running = Counter(bool(pod.needs.gpus) for pod in pods if not pod.is_daemon)
    return -host.cards, float(saving_an_hour(host) or 0), -running[True], -running[False], host.name


def _in_service(host: NodeInfo) -> NodeInfo:
    """The history has the times at which it was not."""
    passing = (*CORDON_TAINTS, *UNREADY_TAINTS)
    return replace(host, taints=tuple(taint for taint in host.taints if taint.key not in passing))


def _model_of(host: NodeInfo) -> Hashable:
    return host.gpu_model, max((pool.replicas for pool in host.pools.values()), default=1)


def _is_protected(pod: BoundPod | None, now_ms: int) -> bool:
    return pod is not None and (
        pod.do_not_disrupt_until_ms > now_ms or any(pin.why == "do_not_disrupt" for pin in pod.pins)
    )


def _needed_until_ms(item: Item) -> int:
    """A workload that scales to zero comes back for its work, so it keeps its place until the last."""
    last_work = item.evidence.last_work if isinstance(item.evidence, WorkloadEvidence) else None
    return parse_time(last_work) if last_work and item.kind == "scale_to_zero" else 0
