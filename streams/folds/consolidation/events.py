"""Turns what the fold has come to know into events, each once."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from common.amounts import to_money
from common.ids import derive_id
from common.times import LATEST_MS, MINUTE_MS, format_time
from schemas.events.cloudevents import envelope
from schemas.events.consolidation import (
    KARPENTER,
    AboutNode,
    Advice,
    ConsolidationAdvice,
    ConsolidationBlocked,
    ConsolidationCandidate,
    ConsolidationCleared,
    ConsolidationCompleted,
    ConsolidationEvent,
    ConsolidationFailed,
    ConsolidationStarted,
    Disruption,
    Outlook,
)
from schemas.records.prices import Price
from streams.folds.consolidation import wording
from streams.folds.consolidation.machines import Attempt, Machine, Settlement, Told, avoidable_of
from streams.folds.consolidation.settlements import Settler
from streams.folds.consolidation.verdicts import Judgement

_DisruptionEvent = ConsolidationStarted | ConsolidationCompleted | ConsolidationFailed

# Each pod that comes or goes puts Karpenter off, so a busy node would be told of every minute.
_PUT_OFF_EVERY_MS = 15 * MINUTE_MS


class EventWriter:
    """Serves one minute."""

    def __init__(self, cluster_name: str, end_ms: int) -> None:
        self._cluster_name = cluster_name
        self._end_ms = end_ms
        self.held_until_ms = LATEST_MS  # when the first outlook that was held back is due

    def outlook(self, judgement: Judgement) -> Iterator[ConsolidationEvent]:
        """Nothing, if the last event about the node will still do."""
        verdict, judged, remark, expected_ms, destinations, is_replaceable = judgement
        machine = judged.machine
        if is_replaceable:
            saving = None
        elif judged.host.unrequested:  # its work would need another node
            saving = "0"
        else:
            saving = _saving(machine.price)
        told = Told(verdict, self._end_ms, saving, wording.setting_of(judged.pool), expected_ms)
        if machine.told and (due_ms := _retell_ms(machine.told, told)) > self._end_ms:
            self.held_until_ms = min(self.held_until_ms, due_ms)
            return
        machine.told = told
        data = Outlook(
            **_about(machine, self._end_ms),
            summary=wording.outlook(judgement, saving),
            reason=verdict.reason,
            saving_per_hour=saving,
            blockers=list(verdict.blockers),
            policy=judged.pool.policy if judged.pool else None,
            consolidate_after=told.consolidate_after,
            expected_at=None if expected_ms is None else format_time(expected_ms),
            destinations=list(destinations),
            karpenter_says=remark.message if remark else None,
            autoscaler=(judged.group.autoscaler or None) if judged.group else KARPENTER,
        )
        kind = ConsolidationBlocked if verdict.blocked else ConsolidationCandidate
        yield kind(**self._head(kind, machine.uid, machine.name), data=data)

    def cleared(self, machine: Machine, told: Told) -> ConsolidationEvent:
        reason = "disrupting" if machine.is_going else "occupied"
        reason = "gone" if machine.gone_ms else reason
        data = AboutNode(
            **_about(machine, told.at_ms),
            summary=wording.cleared(machine, told.verdict.blocked, reason),
            reason=reason,
            saving_per_hour="0",
            blockers=[],
        )
        machine.told = None
        return ConsolidationCleared(**self._head(ConsolidationCleared, machine.uid, machine.name), data=data)

    def progress(
        self, machine: Machine, attempt: Attempt, settler: Settler, likely_reason: str
    ) -> Iterator[ConsolidationEvent]:
        """What is new of one attempt."""
        is_over = attempt.failed_ms or machine.gone_ms
        if not attempt.reason:
            if attempt.noticed_ms == self._end_ms and not (is_over or attempt.decided_ms):
                return  # a taint gives no reason, but an Event or a line may follow in a moment
            attempt.reason = likely_reason
        if not attempt.start_told:
            attempt.start_told, settlement = True, settler.settle(machine, attempt)
            summary = wording.started(machine, attempt, settlement)
            yield self._disruption(ConsolidationStarted, machine, attempt, settlement, summary)
        if attempt.failed_ms:
            attempt.outcome_told, nothing = True, Settlement("0", list_price=False)
            yield self._disruption(
                ConsolidationFailed, machine, attempt, nothing, wording.failed(machine, attempt)
            )
        elif machine.gone_ms:
            settlement = settler.settle(machine, attempt)
            awaits_price = (
                settlement.saving_per_hour is None and machine.price and attempt.decision == "replace"
            )
            if awaits_price and self._end_ms <= machine.gone_ms + MINUTE_MS:
                return
            attempt.outcome_told, summary = True, wording.completed(machine, attempt, settlement)
            yield self._disruption(ConsolidationCompleted, machine, attempt, settlement, summary)

    def advice(self, advice: Advice) -> ConsolidationEvent:
        pool = advice.node_pool or ""
        return ConsolidationAdvice(**self._head(ConsolidationAdvice, pool, pool), data=advice)

    def _disruption(
        self,
        kind: type[_DisruptionEvent],
        machine: Machine,
        attempt: Attempt,
        settlement: Settlement,
        summary: str,
    ) -> ConsolidationEvent:
        about = _about(machine, attempt.started_ms)
        about["list_price"] |= settlement.list_price
        data = Disruption(
            **about,
            summary=summary,
            reason=attempt.reason,
            saving_per_hour=settlement.saving_per_hour,
            blockers=[],
            attempt=derive_id(self._cluster_name, machine.name, attempt.started_ms, attempt.number),
            decision=attempt.decision or ("replace" if settlement.replacements else None),
            replacements=settlement.replacements,
            error=(attempt.error or None) if kind is ConsolidationFailed else None,
            autoscaler=attempt.autoscaler,
        )
        return kind(**self._head(kind, data.attempt, machine.name), data=data)

    def _head(self, kind: type[ConsolidationEvent], about: str, subject: str) -> dict[str, Any]:
        return envelope(kind, about, subject, self._end_ms, self._cluster_name)


@lru_cache(maxsize=1024)  # fractions are slow, and few nodes differ
def _saving(price: Price | None) -> str | None:
    return to_money(avoidable_of(price)) if price else None


def _retell_ms(last: Told, now: Told) -> int:
    """From when the change is worth another event."""
    if (last.verdict, last.saving_per_hour) != (now.verdict, now.saving_per_hour):
        return now.at_ms
    if not now.verdict.blocked and last.consolidate_after != now.consolidate_after:
        return now.at_ms
    if last.expected_ms is None or now.expected_ms is None:
        return LATEST_MS if last.expected_ms == now.expected_ms else now.at_ms
    # A time that has passed means "at any moment", and goes on meaning that until a later one is known.
    later_ms = now.expected_ms - max(last.expected_ms, now.at_ms)
    if later_ms <= 0:
        return now.at_ms if later_ms <= -MINUTE_MS else LATEST_MS
    put_off_ms = last.at_ms + _PUT_OFF_EVERY_MS if later_ms >= MINUTE_MS else LATEST_MS
    return min(last.expected_ms, put_off_ms)


def _about(machine: Machine, since_ms: int) -> dict[str, Any]:
    price = machine.price
    return {
        "node": machine.name,
        "node_uid": machine.uid or None,
        "node_claim": machine.claim or None,
        "node_pool": machine.pool or machine.group or None,
        "instance_type": machine.instance_type or None,
        "capacity_type": machine.capacity_type or None,
        "gpus": machine.cards,
        "cost_per_hour": price.node_hour if price else None,
        "currency": price.currency if price else None,
        "list_price": price is not None and price.list_price,
        "committed": price is not None and price.committed,
        "since": format_time(since_ms),
    }
