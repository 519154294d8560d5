"""Follows each node's empty spells into its pool's history, and says when there is advice to give."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from schemas.consolidation import Advice
from schemas.times import LATEST_MS, MINUTE_MS
from streams.folds.cluster import Cluster
from streams.folds.consolidation.advice import MEMORY_MS, SOON_MS, History, Wait
from streams.folds.consolidation.attempts import CONSOLIDATING
from streams.folds.consolidation.machines import Machine
from streams.folds.consolidation.roster import SKEW_MS, Roster
from streams.folds.consolidation.verdicts import Site

_WHILE_WAITING_MS = 15 * MINUTE_MS  # how often the growing cost of nodes that stay empty is told


class Waits(Struct):
    pools: dict[str, History] = {}

    def follow(self, sites: list[Site], start_ms: int) -> None:
        for site in sites:
            machine, is_empty = site.machine, not site.tenancy.keepers
            if not (machine.is_managed and site.is_initialized):
                continue
            # A pod may have come and gone within the minute.
            is_reused = not is_empty or machine.pod_came_ms > machine.empty_ms
            if machine.empty_ms and is_reused and not machine.is_going:
                end_ms = max(start_ms, machine.pod_came_ms)
                if end_ms >= machine.empty_ms + MINUTE_MS:  # a new node is empty for a moment, too
                    self._add(machine, Wait(machine.empty_ms, end_ms, machine.price, needed_ms=end_ms))
                machine.empty_ms = 0
            if is_empty and not machine.empty_ms:
                machine.empty_ms = min(max(site.quiet_ms, start_ms), start_ms + MINUTE_MS)

    def note_end(self, machine: Machine) -> None:
        """The machine has gone. Only the removal of an empty one says anything about consolidateAfter."""
        attempt = machine.open_attempt
        if attempt is None or attempt.reason not in CONSOLIDATING:
            return
        was_empty = 0 < machine.empty_ms <= attempt.started_ms
        if was_empty or attempt.reason == "empty":
            # A deletion that was learnt of late may be dated before either.
            start_ms = min(machine.empty_ms if was_empty else attempt.started_ms, machine.gone_ms)
            self._add(machine, Wait(start_ms, machine.gone_ms, machine.price, attempt.started_ms))

    def note_launches(self, roster: Roster) -> None:
        """A new node waits to be counted until the removals that began before it have their outcome.

        It may turn out to be their replacement, or to show that one of them is missed.
        """
        pending_ms: dict[str, int] = {}
        for machine in roster.machines():
            if machine.attempts and (attempt := machine.open_attempt) and not attempt.outcome_told:
                pending_ms[machine.pool] = min(attempt.started_ms, pending_ms.get(machine.pool, LATEST_MS))
        for machine in roster.machines():
            if machine.arrival_counted or not (machine.pool and machine.cards):
                continue
            claim = roster.claims.get(machine.claim)
            launched_ms = (claim and claim.created_ms) or machine.created_ms
            if launched_ms - SOON_MS < pending_ms.get(machine.pool, LATEST_MS) <= launched_ms + SKEW_MS:
                continue
            is_replacement = machine.replaces or (claim and claim.is_replacement)
            machine.arrival_counted = True
            if not is_replacement and (history := self.pools.get(machine.pool)):
                history.note_launch(launched_ms)

    def advice(self, cluster: Cluster, roster: Roster, now_ms: int) -> Iterator[Advice]:
        for name, pool in cluster.node_pools.items():
            history = self.pools.setdefault(name, History(after_ms=pool.consolidate_after_ms))
            if history.after_ms != pool.consolidate_after_ms:
                history.after_ms, history.set_ms, history.due_ms = pool.consolidate_after_ms, now_ms, now_ms
        is_round = now_ms % _WHILE_WAITING_MS == 0
        due = {name for name, history in self.pools.items() if 0 < history.due_ms <= now_ms}
        if not (due or is_round):
            return
        waiting: dict[str, list[Wait]] = defaultdict(list)
        for machine in roster.machines():
            if machine.empty_ms and machine.cards and machine.pool and not machine.gone_ms:
                waiting[machine.pool].append(Wait(machine.empty_ms, now_ms, machine.price))
        for name in sorted(self.pools.keys() | waiting.keys()):
            history = self.pools.setdefault(name, History())
            history.waits = [wait for wait in history.waits if wait.end_ms > now_ms - MEMORY_MS]
            if not (history.waits or waiting[name]):
                history.due_ms = 0
                if name not in cluster.node_pools:
                    del self.pools[name]
            elif name in due or (is_round and waiting[name]):
                yield history.advise(name, cluster.node_pools.get(name), waiting[name], now_ms)

    def _add(self, machine: Machine, wait: Wait) -> None:
        if machine.cards and machine.pool:
            self.pools.setdefault(machine.pool, History()).add(wait)
