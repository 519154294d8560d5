"""What a minute's measurements come to, for the dashboard. It keeps no state and decides nothing."""

import re
from array import array
from collections import defaultdict
from collections.abc import Set
from itertools import chain
from math import fsum
from operator import attrgetter
from typing import Any

import numpy as np

from schemas.events.ledger import State
from schemas.records.columns import Floats, Ints
from schemas.records.lifecycle import Node
from schemas.records.samples import card_of
from schemas.records.usage import Census, Load, NodeUsage, PodUsage, measured_of
from streams.folds.node.attribution import Track
from streams.folds.node.devices import Device
from streams.folds.node.minute_summary import ACTIVITY_SCALE, MinuteSummary
from streams.folds.node.occupancy import Stretch
from streams.folds.node.open_hour import Books
from streams.rules.work import ABSENT

_DIGITS = 6  # of a card, so that sevenths still add up
_ROW_LENGTH = 4  # in `UsageWeights.rows`
_PROFILE_GB = re.compile(r"[1-9]g\.(\d{1,3})gb")
_MEMORY_EIGHTHS = {3: 4, 7: 8}  # by compute slices of seven, where the two differ


class UsageWeights:
    """What each measurement of a node counts for, as the last stretch of a minute has it.

    There is a row for each measured track, pod by pod, and then one for each measured device.
    """

    def __init__(
        self, last: Stretch, books: Books, tracks: dict[str, list[Track]], devices: dict[str, Device]
    ) -> None:
        """`books` are of that stretch alone, so the states are the ledger's."""
        card_part_ms = last.terms.parts_per_card * (last.end_ms - last.start_ms)
        cards: dict[str, dict[State, float]] = defaultdict(dict)  # by pod UID; under "" what nobody holds
        for account, part_ms in books.part_ms.items():
            uid = account.tenant.uid if account.tenant else ""
            cards[uid][account.state] = round(part_ms / card_part_ms, _DIGITS)
        self.node = node = last.node
        self.free, self.unavailable = cards[""].get("free", 0.0), cards[""].get("unavailable", 0.0)
        self.uids = [pod.uid for pod, _ in last.stays]
        self.frameworks = [pod.ownership.framework if pod.ownership else "" for pod, _ in last.stays]
        self.cards = [cards[uid] for uid in self.uids]
        self.measured_cards = array("d", map(measured_of, self.cards))
        self.allocated = sum([sum(own.values()) for own in self.cards])

        self.tracks: list[Track] = []
        self.devices = sorted(devices)
        # Whose sum it goes into, its cards, the MiB that its device has, and how many devices it stands for.
        self.rows = rows = array("d")
        for number, uid in enumerate(self.uids):
            for track in tracks[uid]:
                if not track.spans:
                    continue
                pool = node.pool(track.resource)
                slices, count = pool.slices or node.card_slices, track.units / pool.replicas
                if track.claimed and (share := track.claimed[0].share):
                    slices, count = node.card_slices, share[0] / share[1]
                capacity_mib = _capacity_mib(node, slices, track.resource)
                rows.extend((number, count * slices / node.card_slices, capacity_mib, max(1, count)))
                self.tracks.append(track)
        for key in self.devices:
            slices = devices[key].slices if devices[key].is_instance else node.card_slices
            if devices[key].partitions:
                siblings = (each for other, each in devices.items() if card_of(other) == card_of(key))
                slices = max(1, node.card_slices // max(each.partitions for each in siblings))
            rows.extend((len(self.uids), slices / node.card_slices, _capacity_mib(node, slices), 1))


class UsageMeter:
    """One minute of one partition. All its nodes are weighed at once, at the end."""

    def __init__(self, start_ms: int) -> None:
        self._start_ms = start_ms
        self._weights: list[UsageWeights] = []
        # For each row of those weights: activity_ms, measured_ms and memory_mib.
        self._levels: list[Floats] = []
        self._singles: dict[str, UsageWeights] = {}  # of the nodes that were read one by one
        self._single_levels = array("d")

    def names(self) -> Set[str]:
        """Of the nodes that were read one by one."""
        return self._singles.keys()

    def read(self, weights: UsageWeights, summaries: dict[str, MinuteSummary]) -> None:
        """Takes in a node, with the summaries of its devices."""
        self._singles[weights.node.node] = weights
        for each in [track.summary for track in weights.tracks] + [summaries[key] for key in weights.devices]:
            self._single_levels.extend((each.activity_ms, each.measured_ms, each.memory_mib))

    def read_many(self, weights: list[UsageWeights], levels: Floats) -> None:
        self._weights += weights
        self._levels.append(levels)

    def records(self) -> list[NodeUsage | Census]:
        if not (weights := [*self._weights, *self._singles.values()]):
            return []
        levels = np.concatenate([*self._levels, np.array(self._single_levels).reshape(-1, 3).T], axis=1)
        # Each pod has a sum, and after its pods so has each node.
        sizes = np.array([len(each.uids) + 1 for each in weights])
        ends = sizes.cumsum()
        sums = _sums(weights, levels, firsts=ends - sizes, count=ends[-1])
        gpu_sum, gpu_cards, memory_sum, memory_cards, used_mib, with_memory = np.delete(sums, ends - 1, 1)
        gpu_percents, memory_percents = _percents(gpu_sum, gpu_cards), _percents(memory_sum, memory_cards)
        pods = list(
            map(
                PodUsage,
                chain.from_iterable([each.uids for each in weights]),
                chain.from_iterable([each.cards for each in weights]),
                _or_none(gpu_percents),
                _or_none(memory_percents),
                _or_none(np.where(with_memory > 0, np.rint(used_mib), ABSENT).astype(np.int64)),
            )
        )
        loads, nodes, first = sums[:4, ends - 1], [], 0
        for each, load in zip(weights, map(Load, *loads.round(_DIGITS).tolist()), strict=True):
            nodes.append(
                NodeUsage(
                    time_ms=self._start_ms,
                    node=each.node.node,
                    gpu_model=each.node.gpu_model,
                    free=each.free,
                    unavailable=each.unavailable,
                    load=load,
                    pods=tuple(pods[first : (first := first + len(each.uids))]),
                )
            )
        nodes.sort(key=attrgetter("node"))
        census = Census(
            time_ms=self._start_ms,
            cards=sum(each.node.cards for each in weights),
            allocated=fsum(each.allocated for each in weights),
            load=_total(loads),
            frameworks=_by_framework(weights, gpu_percents, memory_percents),
            free_nodes=_free_nodes(nodes),
        )
        return [*nodes, census]


def _sums(weights: list[UsageWeights], levels: Floats, firsts: Ints, count: int) -> Floats:
    """In rows: the four fields of `Load`, the MiB in use, and how many devices tell that."""
    rows = [each.rows for each in weights]
    numbers, cards, capacity_mib, devices = np.frombuffer(b"".join(rows)).reshape(-1, _ROW_LENGTH).T
    owners = numbers.astype(np.int64) + firsts.repeat(np.array(list(map(len, rows))) // _ROW_LENGTH)
    activity_ms, measured_ms, used_mib = levels
    has_memory = used_mib >= 0
    memory_cards = cards * (has_memory & (capacity_mib > 0))
    terms = [
        100 * activity_ms / (measured_ms * ACTIVITY_SCALE) * cards,
        cards,
        100 * np.minimum(1, used_mib / np.maximum(1, capacity_mib)) * memory_cards,
        memory_cards,
        used_mib * devices * has_memory,
        has_memory,
    ]
    return np.array([np.bincount(owners, each, count) for each in terms], float)


def _percents(sums: Floats, cards: Floats) -> Floats:
    percents: Floats = np.divide(sums, cards, out=np.full(len(sums), ABSENT), where=cards > 0)
    return percents.round(1)


def _or_none(values: Floats | Ints) -> list[Any]:
    """With None for each that is absent."""
    listed: list[Any] = values.tolist()
    for index in np.flatnonzero(values < 0).tolist():
        listed[index] = None
    return listed


def _total(loads: Floats) -> Load:
    """Summed exactly, so that the order in which the nodes were read makes no difference."""
    return Load(*map(fsum, loads.tolist()))


def _by_framework(
    weights: list[UsageWeights], gpu_percents: Floats, memory_percents: Floats
) -> dict[str, Load]:
    frameworks = list(chain.from_iterable([each.frameworks for each in weights]))
    numbers = {name: number for number, name in enumerate(sorted(set(frameworks)))}
    of_pods = np.frombuffer(array("q", map(numbers.__getitem__, frameworks)), np.int64)
    cards = np.frombuffer(b"".join([each.measured_cards for each in weights]))
    gpu_cards, memory_cards = cards * (gpu_percents >= 0), cards * (memory_percents >= 0)
    loads = np.array([gpu_percents * gpu_cards, gpu_cards, memory_percents * memory_cards, memory_cards])
    return {name: _total(loads.compress(of_pods == number, axis=1)) for name, number in numbers.items()}


def _free_nodes(nodes: list[NodeUsage]) -> dict[str, dict[int, int]]:
    free_nodes: dict[str, dict[int, int]] = {}
    for node in nodes:
        if whole := int(node.free):
            by_count = free_nodes.setdefault(node.gpu_model, {})
            by_count[whole] = by_count.get(whole, 0) + 1
    return free_nodes


def _capacity_mib(node: Node, slices: int, resource: str = "") -> float:
    """Of a card or a MIG instance, or 0 if that is not known."""
    if slices == node.card_slices:
        return node.card_memory_mib
    alike = (name for name, pool in sorted(node.pools.items()) if pool.slices == slices and pool.devices)
    for name in resource, *alike:
        if match := _PROFILE_GB.search(name):
            return int(match[1]) * 1024
    share = _MEMORY_EIGHTHS.get(slices, slices) / 8 if node.card_slices == 7 else slices / node.card_slices
    return node.card_memory_mib * share
