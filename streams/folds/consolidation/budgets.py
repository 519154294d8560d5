"""When a NodePool's disruption budgets let Karpenter take a node."""

from collections.abc import Sequence
from typing import NamedTuple

from common.times import LATEST_MS, MINUTE_MS, floor_to, format_time
from schemas.events.consolidation import Blocker, Why
from schemas.records.objects import NodeBudget, NodeInfo, NodePool
from schemas.records.scheduling import UNREADY_TAINTS
from streams.folds.consolidation.schedules import next_hit_ms, parse_schedule

_MOST_WINDOWS = 200  # that are followed, one after another, to find when they end


class _Shut(NamedTuple):
    """A budget that allows no node while it is active."""

    budget: NodeBudget
    why: Why


class Budgets:
    """One pool's. A node that is being removed uses them only for a while, so it counts for nothing."""

    def __init__(self, pool: NodePool, initialized: Sequence[NodeInfo], now_ms: int) -> None:
        self._pool = pool
        self._now_ms = now_ms
        unready = sum(
            not host.deleting and any(taint.key in UNREADY_TAINTS for taint in host.taints)
            for host in initialized
        )
        self._shut: list[_Shut] = []
        for budget in pool.budgets:
            if budget.schedule and parse_schedule(budget.schedule) is None:
                self._shut.append(_Shut(NodeBudget("0"), "invalid_budget"))
            elif (allowed := _allowed(budget, max(len(initialized), 1))) <= unready:
                self._shut.append(_Shut(budget, "budget_used" if allowed else "zero_budget"))
        self.may_block = bool(self._shut)
        self._openings_ms: dict[tuple[str, int], int | None] = {}

    @property
    def changes_ms(self) -> int:
        """When a window next begins or ends."""
        edges_ms = [LATEST_MS]
        for budget, _ in self._shut:
            if budget.schedule:
                edges_ms.append(next_hit_ms(budget.schedule, self._now_ms) or LATEST_MS)
                edges_ms.append(_active_until_ms(budget, self._now_ms) or LATEST_MS)
        return min(edges_ms)

    def opening_ms(self, reason: str, from_ms: int) -> int | None:
        """The first time from then on at which a node may go, or None if there is none in sight."""
        key = reason, floor_to(from_ms, MINUTE_MS)  # windows are whole minutes
        if key not in self._openings_ms:
            self._openings_ms[key] = self._find_opening_ms(*key)
        opening_ms = self._openings_ms[key]
        return from_ms if opening_ms == key[1] else opening_ms

    def blockers(self, reason: str, due_ms: int) -> list[Blocker]:
        """A window that is over before the node is due holds nothing up."""
        active = self._active(reason, self._now_ms)
        opening_ms = self.opening_ms(reason, self._now_ms)
        if not active or (opening_ms is not None and opening_ms <= due_ms):
            return []
        until = None if opening_ms is None else format_time(opening_ms)
        return [
            Blocker("NodePool", self._pool.name, why, until=until)
            for why in sorted({why for _, why in active})
        ]

    def _find_opening_ms(self, reason: str, at_ms: int) -> int | None:
        for _ in range(_MOST_WINDOWS):
            if not (active := self._active(reason, at_ms)):
                return at_ms
            at_ms = max(until_ms for until_ms, _ in active)
            if at_ms >= LATEST_MS:
                break
        return None

    def _active(self, reason: str, at_ms: int) -> list[tuple[int, Why]]:
        """Each with the end of its window."""
        return [
            (until_ms, why)
            for budget, why in self._shut
            if (not budget.reasons or reason in budget.reasons)
            and (until_ms := _active_until_ms(budget, at_ms))
        ]


def _allowed(budget: NodeBudget, nodes: int) -> int:
    amount = int(budget.nodes.removesuffix("%"))
    return -(-amount * nodes // 100) if budget.nodes.endswith("%") else amount


def _active_until_ms(budget: NodeBudget, at_ms: int) -> int | None:
    """The end of the first window that holds that time. A later one may overlap it."""
    if not budget.schedule:
        return LATEST_MS
    hit_ms = next_hit_ms(budget.schedule, max(at_ms - budget.duration_ms, MINUTE_MS))
    if hit_ms is None:  # Karpenter takes that for a hit long ago, and the window for open
        return LATEST_MS
    return hit_ms + budget.duration_ms if hit_ms <= at_ms else None
