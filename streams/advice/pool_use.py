"""A pool's cards over time, and what it costs."""

from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction

import numpy as np

from common.amounts import to_money
from common.times import HOUR_MS, MINUTE_MS, floor_to, format_time
from schemas.events.advice import MONTH_HOURS, PoolUse
from schemas.records.columns import Floats, Ints
from streams.advice.history import NodeLife
from streams.advice.pool_history import PoolHistory

_MOST_POINTS = 169  # a week's hours


class _Level:
    """The sum of some spans' cards, as it changes over the period."""

    def __init__(self, spans: Iterable[tuple[int, int, float]], pool: PoolHistory) -> None:
        table = np.array([(pool.since_ms, pool.until_ms, 0), *spans], dtype=np.float64)
        ends_ms = table[:, :2].clip(pool.since_ms, pool.until_ms).T.ravel()
        self._times_ms, places = np.unique(ends_ms, return_inverse=True)
        changes = np.bincount(places, np.concatenate([table[:, 2], -table[:, 2]]))
        self._cards: Floats = changes.cumsum()[:-1].round(6)  # from each of those times to the next
        self._lengths_ms = np.diff(self._times_ms)

    def peak(self) -> float:
        return float(self._cards.max(initial=0))

    def means(self, edges_ms: Ints) -> list[float]:
        totals = np.concatenate([[0], (self._cards * self._lengths_ms).cumsum()])
        return _rounded(np.diff(np.interp(edges_ms, self._times_ms, totals)) / np.diff(edges_ms))

    def floor(self) -> int:
        """The most whole cards that it is at or above for nine tenths of the time."""
        order = np.argsort(-self._cards)
        totals_ms = self._lengths_ms[order].cumsum()
        return int(self._cards[order[np.searchsorted(10 * totals_ms, 9 * totals_ms[-1])]] + 1e-4)


def peak_held_gpus(pool: PoolHistory) -> float:
    return _held(pool).peak()


def use_of(pool: PoolHistory, busy: Sequence[tuple[int, float]], advised: Collection[str]) -> PoolUse:
    """`busy` has card-hours by the hour's start, and `advised` the workloads that have an item."""
    first_ms = floor_to(pool.since_ms, HOUR_MS)
    step_ms = HOUR_MS * -(-(pool.until_ms - first_ms) // (_MOST_POINTS * HOUR_MS))
    edges_ms = np.arange(first_ms, pool.until_ms + step_ms, step_ms).clip(pool.since_ms, pool.until_ms)
    busy_hours = np.zeros(len(edges_ms) - 1)
    for start_ms, card_hours in busy:
        busy_hours[(start_ms - first_ms) // step_ms] += card_hours
    size = _Level(((life.since_ms, life.until_ms, life.host.cards) for life in pool.lives), pool)
    cost = cost_per_month(pool) if all(life.host.price for life in pool.lives) else None
    cards = sum(life.host.cards * _share_of_period(life, pool) for life in pool.lives)
    floor = _held(pool, but=advised).floor()
    return PoolUse(
        name=pool.name,
        since=format_time(first_ms),
        step_minutes=step_ms // MINUTE_MS,
        size_gpus=size.means(edges_ms),
        held_gpus=_held(pool).means(edges_ms),
        busy_gpus=_rounded(busy_hours * HOUR_MS / np.diff(edges_ms)),
        cost_per_month=None if cost is None else to_money(cost),
        floor_gpus=floor,
        floor_per_month=to_money(cost * floor / cards) if cost is not None and cards else None,
        list_price=any(life.host.price.list_price for life in pool.lives if life.host.price),
    )


def cost_per_month(pool: PoolHistory) -> Fraction:
    """Of its priced nodes, each at its last price."""
    priced = ((life.host.price.node_hour, life) for life in pool.lives if life.host.price)
    return MONTH_HOURS * sum(
        (Fraction(each) * _share_of_period(life, pool) for each, life in priced), Fraction(0)
    )


def _share_of_period(life: NodeLife, pool: PoolHistory) -> Fraction:
    there_ms = min(life.until_ms, pool.until_ms) - max(life.since_ms, pool.since_ms)
    return Fraction(max(0, there_ms), pool.until_ms - pool.since_ms)


def _held(pool: PoolHistory, but: Collection[str] = ()) -> _Level:
    spans = (
        (stay.start_ms, max(stay.start_ms, min(stay.end_ms, life.until_ms)), stay.cards)
        for life in pool.lives
        for _, stay in pool.stays[life.host.uid]
        if stay.cards and stay.workload not in but
    )
    return _Level(spans, pool)


def _rounded(cards: Floats) -> list[float]:
    return [max(0.0, round(each, 2)) for each in cards.tolist()]
