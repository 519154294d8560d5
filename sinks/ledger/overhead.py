"""Spreads the cost of what no pod held over those who used the same node pool in the same month."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from schemas.apportion import split
from schemas.billing import Month
from schemas.ledger import HELD_STATES, Overhead
from sinks.ledger.cells import Cell
from sinks.ledger.dimensions import Dimension

POOL = Dimension.MONTH, Dimension.CLUSTER, Dimension.NODE_POOL
RULES: dict[Overhead, str] = {
    "platform": "Free, stranded and unavailable GPUs are charged to the platform.",
    "gpu-hours": "Free, stranded and unavailable GPUs are charged to the teams that used their node pool, "
    "by the GPU-hours that each held.",
    "even": "Free, stranded and unavailable GPUs are charged to the teams that used their node pool, "
    "in equal parts.",
}

_Holder = tuple[tuple[Dimension, str], ...]
_Users = dict[str, Counter[_Holder]]  # microseconds held, by team and then by holder


def spread(cells: Sequence[Cell], rule_of: Callable[[Month], Overhead]) -> Iterator[tuple[Cell, bool]]:
    """Yields each cell with whether somebody bears it. They must be split by POOL, team and state."""
    users: dict[tuple[str, ...], _Users] = defaultdict(lambda: defaultdict(Counter))
    for cell in cells:
        if cell.names[Dimension.STATE] in HELD_STATES:
            holder = tuple((each, name) for each, name in cell.names.items() if each.is_of_holder)
            for place in _places(cell):
                users[place][cell.names[Dimension.TEAM]][holder] += cell.microseconds
    for cell in cells:
        if cell.names[Dimension.STATE] in HELD_STATES:
            yield cell, True
            continue
        rule = rule_of(cell.names[Dimension.MONTH])
        teams = next(filter(None, (_teams(users[place]) for place in _places(cell))), None)
        if rule == "platform" or not teams:
            yield cell, False
            continue
        # Among teams first, so that a team's share is the same however it is split further.
        weights = [held.total() if rule == "gpu-hours" else 1 for held in teams]
        for held, share in zip(teams, _shares(cell, weights), strict=True):
            holders = sorted((+held).items())
            parts = _shares(share, [microseconds for _, microseconds in holders])
            for (holder, _), part in zip(holders, parts, strict=True):
                yield part._replace(names=cell.names | dict(holder)), True


def _places(cell: Cell) -> tuple[tuple[str, ...], ...]:
    """Its pool and, for a pool that nobody used, its cluster."""
    pool = tuple(cell.names[each] for each in POOL)
    return pool, pool[:-1]


def _teams(users: _Users) -> list[Counter[_Holder]]:
    """A team can have less than nothing, in a month that takes back hours of a closed one."""
    return [held for _, held in sorted(users.items()) if held.total() > 0]


def _shares(cell: Cell, weights: list[int]) -> list[Cell]:
    amounts = zip(split(cell.microseconds, weights), split(cell.nanos, weights), strict=True)
    return [cell._replace(microseconds=microseconds, nanos=nanos) for microseconds, nanos in amounts]
