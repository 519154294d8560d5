"""Follows each node's empty periods, and advises on its NodePool's consolidateAfter.

Waiting costs money, and not waiting costs cold starts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import ceil
from typing import NamedTuple

from msgspec import Struct

from common.amounts import to_money
from common.times import DAY_MS, HOUR_MS, LATEST_MS, MINUTE_MS, Duration, format_time
from common.words import counted
from schemas.events.consolidation import Advice, Recommendation
from schemas.records.objects import NodePool
from schemas.records.prices import Price
from streams.cluster.state import Cluster
from streams.folds.consolidation.disruptions import CONSOLIDATING
from streams.folds.consolidation.judged_nodes import JudgedNode
from streams.folds.consolidation.machines import Machine
from streams.folds.consolidation.node_identity import SKEW_MS, NodeIdentities
from streams.folds.consolidation.wording import money, setting, setting_of

SOON_MS = 30 * MINUTE_MS
MEMORY_MS = 7 * DAY_MS
MOST_WAITS = 1000  # for each pool
FEWEST_REMOVALS = 5
_OFTEN, _SELDOM = Fraction(1, 2), Fraction(1, 10)
_ENOUGH = Fraction(4, 5)  # of the nodes that were missed, the share that a longer wait must keep
# From a few minutes down, a GPU node's start takes longer than the wait.
_STEPS_MS = [minutes * MINUTE_MS for minutes in (5, 10, 15, 20, 30, 45, 60, 90, 120, 240, 480, 1440)]
_WHILE_WAITING_MS = 15 * MINUTE_MS  # how often the growing cost of nodes that stay empty is told


class EmptyPeriod(Struct, omit_defaults=True):
    """A stretch in which a node was empty."""

    start_ms: int
    end_ms: int
    price: Price | None
    removed_ms: int = 0  # when Karpenter set out to remove it, if it did
    needed_ms: int = 0  # when it got a pod, or when a node was launched soon after its removal

    def cost(self, length_ms: int) -> Fraction:
        if self.price is None or self.price.committed:
            return Fraction(0)
        return Fraction(self.price.node_hour) * length_ms / HOUR_MS

    def length_under(self, after_ms: int) -> int:
        """How long it would have waited under that setting."""
        return min(after_ms, self.needed_ms - self.start_ms) if self.needed_ms else after_ms


class _Recommended(NamedTuple):
    what: Recommendation
    sentence: str
    after_ms: int | None = None
    saving_per_hour: Fraction | None = None


class PoolHistory(Struct):
    """One pool's waits that have ended."""

    waits: list[EmptyPeriod] = []
    after_ms: int | None = None
    set_ms: int = 0  # since when consolidateAfter has been that
    due_ms: int = 0  # when the advice is next worth giving; 0 for never

    def add(self, wait: EmptyPeriod) -> None:
        self.waits.append(wait)
        del self.waits[:-MOST_WAITS]
        self.due_ms = wait.end_ms

    def note_launch(self, at_ms: int) -> None:
        """One launch accounts for one removal."""
        for wait in reversed(self.waits):
            if wait.removed_ms and not wait.needed_ms and wait.removed_ms <= at_ms <= wait.end_ms + SOON_MS:
                wait.needed_ms = self.due_ms = at_ms
                return

    def advise(self, name: str, pool: NodePool | None, waiting: Sequence[EmptyPeriod], now_ms: int) -> Advice:
        """`waiting` are the nodes that are empty now."""
        # A removal counts as not missed only once that much time has passed.
        ripening_ms = [w.end_ms + SOON_MS for w in self.waits if w.removed_ms and not w.needed_ms]
        self.due_ms = min((at_ms for at_ms in ripening_ms if at_ms > now_ms), default=0)

        waits = [*self.waits, *waiting]
        priced = [wait for wait in waits if wait.price]
        prices = [wait.price for wait in waits if wait.price]
        currency = prices[0].currency if prices else None
        cost = sum((wait.cost(wait.end_ms - wait.start_ms) for wait in priced), Fraction(0))
        removed = [wait for wait in self.waits if wait.removed_ms]
        missed = sum(bool(wait.needed_ms) for wait in removed)
        advised = self._recommend(pool, now_ms)
        spent = f"cost {money(to_money(cost), currency)}" if priced else f"waited {_hours(waits):,.1f} hours"
        return Advice(
            summary=f"Empty nodes of NodePool {name} {spent}, and {missed:,} of "
            f"{counted(len(removed), 'removed node')} had to be launched again within {Duration(SOON_MS)}: "
            f"{advised.sentence}.",
            node="",
            reason=advised.what,
            saving_per_hour=None if advised.saving_per_hour is None else to_money(advised.saving_per_hour),
            blockers=[],
            node_pool=name,
            currency=currency,
            list_price=any(price.list_price for price in prices),
            since=format_time(min(wait.start_ms for wait in waits)),
            consolidate_after=setting_of(pool),
            suggested_consolidate_after=None if advised.after_ms is None else setting(advised.after_ms),
            empty_node_hours=_hours(waits),
            empty_cost=to_money(cost) if priced else None,
            unpriced_node_hours=_hours([wait for wait in waits if not wait.price]),
            reused=len(self.waits) - len(removed),
            removed=len(removed),
            needed_again=missed,
            soon_minutes=SOON_MS // MINUTE_MS,
        )

    def _recommend(self, pool: NodePool | None, now_ms: int) -> _Recommended:
        """Goes only by waits under the present setting, and whose end is known."""
        waits = [
            wait
            for wait in self.waits
            if wait.start_ms >= self.set_ms and (wait.needed_ms or wait.end_ms + SOON_MS <= now_ms)
        ]
        removed = [wait for wait in waits if wait.removed_ms]
        if pool is None or pool.static or self.after_ms is None or len(removed) < FEWEST_REMOVALS:
            return _Recommended("too_little_evidence", "too little evidence to advise on consolidateAfter")

        present_ms, present = self.after_ms, setting(self.after_ms)
        gaps_ms = sorted(wait.needed_ms - wait.start_ms for wait in removed if wait.needed_ms)
        what: Recommendation
        if len(gaps_ms) >= _OFTEN * len(removed):
            enough_ms = max(gaps_ms[ceil(len(gaps_ms) * _ENOUGH) - 1], present_ms + 1)
            what, better = "lengthen", [step for step in _STEPS_MS if step >= enough_ms]
        else:
            what = "shorten"
            better = [s for s in _STEPS_MS if s < present_ms and _misses(waits, s) <= _SELDOM * len(waits)]
        if not better:
            return _Recommended("keep", f"keep consolidateAfter at {present}")

        after_ms = better[0]
        saved = sum(
            (w.cost(w.length_under(present_ms) - w.length_under(after_ms)) for w in waits), Fraction(0)
        )
        is_priced = all(wait.price for wait in waits)
        if what == "shorten" and is_priced and not saved:
            return _Recommended("keep", f"keep consolidateAfter at {present}")
        hours = Fraction(now_ms - min(wait.start_ms for wait in waits), HOUR_MS)
        effects = [f"meant {counted(_misses(waits, after_ms), 'cold start')} instead of {len(gaps_ms):,}"]
        if is_priced and (price := waits[0].price):
            amount = money(to_money(abs(saved)), price.currency)
            effects.append(f"saved {amount}" if saved > 0 else f"cost {amount} more")
        sentence = (
            f"{what} consolidateAfter from {present} to {setting(after_ms)}, "
            f"which would have {' and '.join(effects)}"
        )
        return _Recommended(what, sentence, after_ms, saved / hours if is_priced else None)


def _misses(waits: Sequence[EmptyPeriod], after_ms: int) -> int:
    """The cold starts that a setting would have caused."""
    return sum(wait.needed_ms - wait.start_ms > after_ms for wait in waits if wait.needed_ms)


def _hours(waits: Sequence[EmptyPeriod]) -> float:
    return round(sum(wait.end_ms - wait.start_ms for wait in waits) / HOUR_MS, 4)


class Waits(Struct):
    pools: dict[str, PoolHistory] = {}

    def follow(self, judged_nodes: list[JudgedNode], start_ms: int) -> None:
        for judged in [each for each in judged_nodes if each.is_initialized]:
            machine, is_empty = judged.machine, not judged.node_pods.keepers
            if not ((is_empty or machine.empty_ms) and machine.is_managed):
                continue
            # A pod may have come and gone within the minute.
            is_reused = not is_empty or machine.pod_came_ms > machine.empty_ms
            if machine.empty_ms and is_reused and not machine.is_going:
                end_ms = max(start_ms, machine.pod_came_ms)
                if end_ms >= machine.empty_ms + MINUTE_MS:  # a new node is empty for a moment, too
                    self._add(machine, EmptyPeriod(machine.empty_ms, end_ms, machine.price, needed_ms=end_ms))
                machine.empty_ms = 0
            if is_empty and not machine.empty_ms:
                machine.empty_ms = min(max(judged.quiet_ms, start_ms), start_ms + MINUTE_MS)

    def note_end(self, machine: Machine) -> None:
        """The machine has gone. Only the removal of an empty one says anything about consolidateAfter."""
        attempt = machine.open_attempt
        if attempt is None or attempt.reason not in CONSOLIDATING:
            return
        was_empty = 0 < machine.empty_ms <= attempt.started_ms
        if was_empty or attempt.reason == "empty":
            # A deletion that was learnt of late may be dated before either.
            start_ms = min(machine.empty_ms if was_empty else attempt.started_ms, machine.gone_ms)
            self._add(machine, EmptyPeriod(start_ms, machine.gone_ms, machine.price, attempt.started_ms))

    def note_launches(self, identities: NodeIdentities, going: Sequence[Machine]) -> None:
        """A new node waits to be counted until the removals that began before it have their outcome.

        It may turn out to be their replacement, or to show that one of them is missed.
        """
        pending_ms: dict[str, int] = {}
        for machine in going:
            if (attempt := machine.open_attempt) and not attempt.outcome_told:
                pending_ms[machine.pool] = min(attempt.started_ms, pending_ms.get(machine.pool, LATEST_MS))
        for machine in [m for m in identities.machines() if m.pool and m.cards and not m.arrival_counted]:
            claim = identities.claims.get(machine.claim)
            launched_ms = (claim and claim.created_ms) or machine.created_ms
            if launched_ms - SOON_MS < pending_ms.get(machine.pool, LATEST_MS) <= launched_ms + SKEW_MS:
                continue
            is_replacement = machine.replaces or (claim and claim.is_replacement)
            machine.arrival_counted = True
            if not is_replacement and (history := self.pools.get(machine.pool)):
                history.note_launch(launched_ms)

    def advice(self, cluster: Cluster, identities: NodeIdentities, now_ms: int) -> Iterator[Advice]:
        for name, pool in cluster.node_pools.items():
            history = self.pools.setdefault(name, PoolHistory(after_ms=pool.consolidate_after_ms))
            if history.after_ms != pool.consolidate_after_ms:
                history.after_ms, history.set_ms, history.due_ms = pool.consolidate_after_ms, now_ms, now_ms
        is_round = now_ms % _WHILE_WAITING_MS == 0
        due = {name for name, history in self.pools.items() if 0 < history.due_ms <= now_ms}
        if not (due or is_round):
            return
        waiting: dict[str, list[EmptyPeriod]] = defaultdict(list)
        for machine in identities.machines():
            if machine.empty_ms and machine.cards and machine.pool and not machine.gone_ms:
                waiting[machine.pool].append(EmptyPeriod(machine.empty_ms, now_ms, machine.price))
        for name in sorted(self.pools.keys() | waiting.keys()):
            history = self.pools.setdefault(name, PoolHistory())
            history.waits = [wait for wait in history.waits if wait.end_ms > now_ms - MEMORY_MS]
            if not (history.waits or waiting[name]):
                history.due_ms = 0
                if name not in cluster.node_pools:
                    del self.pools[name]
            elif name in due or (is_round and waiting[name]):
                yield history.advise(name, cluster.node_pools.get(name), waiting[name], now_ms)

    def _add(self, machine: Machine, wait: EmptyPeriod) -> None:
        if machine.cards and machine.pool:
            self.pools.setdefault(machine.pool, PoolHistory()).add(wait)
