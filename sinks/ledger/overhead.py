"""Spreads the cost of what no pod held over those who used the same node pool in the same month.

That is the whole month of use, also for a report on a part of it, and for what is billed later. A correction
that changes who used a closed month changes who bears its overhead, and the difference is shown in the month
of the correction.

A team's share is the same to the last digit however finely the ledger is read, and so is a cost centre's.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from common.amounts import split
from common.billing import Month
from schemas.events.ledger import HELD_STATES, Overhead
from sinks.ledger.cells import Cell
from sinks.ledger.dimensions import OVERHEAD_STATES, Dimension

_POOL = Dimension.USAGE_MONTH, Dimension.CLUSTER, Dimension.NODE_POOL
# What is alike in these is spread as one amount.
_LOT = *_POOL, Dimension.MONTH, Dimension.STATE, Dimension.KIND
# Cells must be split by these at least.
GRAIN = *_LOT, Dimension.TEAM, Dimension.COST_CENTRE
RULES: dict[Overhead, str] = {
    "platform": "Free, stranded and unavailable GPUs are charged to the platform.",
    "gpu-hours": "Free, stranded and unavailable GPUs are charged to the teams that used their node pool, "
    "by the GPU-hours that each held.",
    "even": "Free, stranded and unavailable GPUs are charged to the teams that used their node pool, "
    "in equal parts.",
}

_HOLDER = [each for each in Dimension if each.is_of_holder]  # widest first
_Holder = tuple[str, ...]  # its names, for as many of those as the cells have
_Place = tuple[str, ...]


class _Payers(NamedTuple):
    """Teams, each with its cost centres, each with its namespaces, and so on."""

    holders: list[_Holder]
    weights: list[int]
    branches: list["_Payers"]  # one for each weight. A single holder has none.

    @classmethod
    def of(cls, microseconds: dict[_Holder, int], level: int = 0) -> "_Payers":
        if len(microseconds) == 1 and sum(microseconds.values()) > 0:
            return cls(list(microseconds), [], [])
        by_name: dict[str, dict[_Holder, int]] = defaultdict(dict)
        for holder, held in sorted(microseconds.items()):
            by_name[holder[level]][holder] = held
        # A team whose hours have all been moved to another is no user.
        users = [own for own in by_name.values() if sum(own.values()) > 0]
        branches = [cls.of(own, level + 1) for own in users]
        holders = [holder for branch in branches for holder in branch.holders]
        return cls(holders, [sum(own.values()) for own in users], branches)

    def shares(self, amount: int) -> list[int]:
        if len(self.holders) == 1:
            return [amount]
        parts = zip(self.branches, split(amount, self.weights), strict=True)
        return [share for branch, part in parts for share in branch.shares(part)]


def transfers(
    cells: Iterable[Cell],
    usage: Iterable[Cell],
    rule_of: Callable[[Month], Overhead],
    billed_in: Month | None = None,
) -> Iterator[Cell]:
    """What to add to the cells, so that the platform is relieved of their overhead and the teams bear it.

    `usage` has all that pods held in the cells' months of use. With `billed_in`, only that month's transfers
    are given, but both must still have what earlier months billed for the same hours.
    """
    lots: dict[Month, dict[tuple[object, ...], list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        if cell.names[Dimension.STATE] in OVERHEAD_STATES:
            key = *(cell.names[each] for each in _LOT), *cell.marks
            lots[cell.names[Dimension.USAGE_MONTH]][key].append(cell)
    held: dict[Month, list[Cell]] = defaultdict(list)
    for cell in usage:
        if cell.names[Dimension.STATE] in HELD_STATES:
            held[cell.names[Dimension.USAGE_MONTH]].append(cell)
    for usage_month, own in sorted(lots.items()):
        if (rule := rule_of(usage_month)) != "platform":
            ordered = [sorted(lot, key=_smallest_first) for _, lot in sorted(own.items())]
            yield from _of_usage_month(ordered, held[usage_month], rule, billed_in)


def _of_usage_month(
    lots: list[list[Cell]], held: list[Cell], rule: Overhead, billed_in: Month | None
) -> Iterator[Cell]:
    before: dict[_Place, _Payers] = {}
    for month in sorted({cell.names[Dimension.MONTH] for cell in (*held, *(lot[0] for lot in lots))}):
        payers = _payers((cell for cell in held if cell.names[Dimension.MONTH] <= month), rule)
        for lot in lots if billed_in in (None, month) else ():
            now, earlier = _payers_of(lot[0], payers), _payers_of(lot[0], before)
            if (billed := lot[0].names[Dimension.MONTH]) == month:
                yield from _moved(lot, None, now, {})
            elif billed < month and now != earlier:
                yield from _moved(lot, earlier, now, {Dimension.MONTH: month, Dimension.KIND: "reattribute"})
        before = payers


def _payers(held: Iterable[Cell], rule: Overhead) -> dict[_Place, _Payers]:
    microseconds: dict[_Place, Counter[_Holder]] = defaultdict(Counter)
    for cell in held:
        holder = tuple(cell.names[each] for each in _HOLDER if each in cell.names)
        for place in _places(cell):
            microseconds[place][holder] += cell.microseconds
    trees = {place: _Payers.of(own) for place, own in microseconds.items()}
    return {
        place: tree._replace(weights=[1] * len(tree.weights)) if rule == "even" else tree
        for place, tree in trees.items()
        if tree.holders
    }


def _payers_of(cell: Cell, payers: dict[_Place, _Payers]) -> _Payers | None:
    return next(filter(None, map(payers.get, _places(cell))), None)


def _places(cell: Cell) -> tuple[_Place, _Place]:
    """Its pool and, for a pool that nobody used, its cluster."""
    pool = tuple(cell.names[each] for each in _POOL)
    return pool, pool[:-1]


def _moved(
    lot: list[Cell], old: _Payers | None, new: _Payers | None, renamed: dict[Dimension, str]
) -> Iterator[Cell]:
    """None is the platform, which as a holder has no names."""
    dimensions = [each for each in _HOLDER if each in lot[0].names]
    times = _changes([cell.microseconds for cell in lot], old, new)
    costs = _changes([cell.nanos for cell in lot], old, new)
    for cell, microseconds, nanos in zip(lot, times, costs, strict=True):
        for holder in microseconds:
            if microseconds[holder] or nanos[holder]:
                names = cell.names | renamed | dict(zip(dimensions, holder, strict=False))
                yield Cell(names, *cell.marks, microseconds[holder], nanos[holder], bool(holder))


def _changes(amounts: Sequence[int], old: _Payers | None, new: _Payers | None) -> Iterator[Counter[_Holder]]:
    """The last amount takes up what rounding the others has left, so that each holder's sum is its share."""

    def change(amount: int) -> Counter[_Holder]:
        taken, given = (
            dict(zip(each.holders, each.shares(amount), strict=True)) if each else {(): amount}
            for each in (old, new)
        )
        difference = Counter(dict.fromkeys(taken, 0) | given)
        difference.subtract(taken)
        return difference

    left = change(sum(amounts))
    for amount in amounts[:-1]:
        left.subtract(own := change(amount))
        yield own
    yield left


def _smallest_first(cell: Cell) -> tuple[int, int, list[str]]:
    return abs(cell.nanos), abs(cell.microseconds), list(cell.names.values())
