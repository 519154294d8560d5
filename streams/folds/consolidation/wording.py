"""The sentences of the consolidation events."""

from decimal import Decimal

from common.times import HOUR_MS, Duration, format_time
from schemas.events.consolidation import Blocker, Why
from schemas.records.objects import NodePool, key_of
from streams.folds.consolidation.disruptions import CONSOLIDATING
from streams.folds.consolidation.machines import Attempt, Machine, Settlement
from streams.folds.consolidation.verdicts import Judgement

_MOST_NAMED = 3
_WHY: dict[Why, str] = {
    "unrequested_work": "has a GPU that works with no pod's request",
    "uninitialized": "has not been initialised",
    "static": "has a fixed number of replicas",
    "never": "has consolidateAfter: Never",
    "do_not_disrupt": "is marked not to be disrupted",
    "zero_budget": "has a disruption budget of zero",
    "invalid_budget": "has a budget whose schedule is not valid",
    "budget_used": "has its disruption budget used up by unready nodes",
    "no_disruptions_allowed": "allows no eviction",
    "overlapping": "covers a pod that another one covers too",
    "on_completion": "must be left to finish",
    "no_controller": "has no built-in controller to make it again",
    "local_storage": "keeps data on the node",
    "system_pod": "is a system pod with no disruption budget",
    "cpu_only": "uses no GPU",
    "standby": "is on standby",
    "idle": "is idle",
}
_CLEARED = {"occupied": "it is in use", "disrupting": "it is being removed", "gone": "it is gone"}


def money(amount: str, currency: str | None) -> str:
    return f"{Decimal(amount):,.2f} {currency or ''}".rstrip()


def setting(after_ms: int) -> str:
    """As a NodePool takes it, which is without days."""
    hours, rest_ms = divmod(after_ms, HOUR_MS)
    return (f"{hours}h" if hours else "") + (str(Duration(rest_ms)) if rest_ms or not hours else "")


def setting_of(pool: NodePool | None) -> str | None:
    if pool is None:
        return None
    return "Never" if pool.consolidate_after_ms is None else setting(pool.consolidate_after_ms)


def outlook(judgement: Judgement, saving: str | None) -> str:
    verdict, machine = judgement.verdict, judgement.judged.machine
    worth = _worth(machine, saving, "would save")
    if verdict.reason == "unrequested_work":
        return f"Node {machine.name} {_WHY['unrequested_work']}, which an autoscaler does not see."
    if verdict.blocked:
        because = _listed([_blocker(each) for each in verdict.blockers])
        return f"Node {machine.name} does no GPU work but stays, because {because}; removing it {worth}."
    if verdict.reason == "idle":
        pods = _listed([key_of(each.namespace, each.name) for each in verdict.blockers])
        state = f"Only idle pods keep node {machine.name} ({pods})"
    elif verdict.reason == "empty":
        state = f"Node {machine.name} is empty"
    elif judgement.is_replaceable:
        state = f"No pod on node {machine.name} uses a GPU, so a cheaper node may replace it"
        return f"{state}, and {_timing(judgement)}."
    else:
        where = _listed([*judgement.destinations]) or "other nodes"
        state = f"The pods of node {machine.name} would fit on {where}"
    return f"{state}; removing it {worth}, and {_timing(judgement)}."


def cleared(machine: Machine, was_blocked: bool, reason: str) -> str:
    return (
        f"Node {machine.name} is no longer {'blocked' if was_blocked else 'a candidate'}: {_CLEARED[reason]}."
    )


def started(machine: Machine, attempt: Attempt, settlement: Settlement) -> str:
    verb = "replace" if attempt.decision == "replace" or settlement.replacements else "remove"
    worth = _outcome(machine, attempt, settlement, "would save")
    return (
        f"{attempt.autoscaler} has set out to {verb} node {machine.name} ({attempt.reason}), which {worth}."
    )


def completed(machine: Machine, attempt: Attempt, settlement: Settlement) -> str:
    worth = _outcome(machine, attempt, settlement, "saves")
    return f"Node {machine.name} is gone ({attempt.reason}), which {worth}."


def failed(machine: Machine, attempt: Attempt) -> str:
    why = attempt.error or "it gave up"
    return f"{attempt.autoscaler} did not remove node {machine.name} ({attempt.reason}): {why}."


def _timing(judgement: Judgement) -> str:
    pool, group = judgement.judged.pool, judgement.judged.group
    # Only the cloud knows which group a node is in, and so whether that group may shrink.
    if group and judgement.expected_ms is not None:
        when = format_time(judgement.expected_ms)
        return f"{group.autoscaler} can act from {when}, unless its group is then at its minimum size"
    if group:
        return "no autoscaler has marked it, nor will one if its group is fixed or at its minimum size"
    if pool is None:
        return "when Karpenter would act is unknown, as its NodePool was not seen"
    if judgement.verdict.reason == "idle":
        return f"Karpenter would wait {setting_of(pool)} after they go"
    if judgement.expected_ms is None:
        return "whether Karpenter acts depends on its NodePool's policy and budgets"
    return f"Karpenter can act from {format_time(judgement.expected_ms)}"


def _outcome(machine: Machine, attempt: Attempt, settlement: Settlement, saves: str) -> str:
    if attempt.reason not in CONSOLIDATING:
        return "is not a saving"
    net = " net of its replacement" if settlement.replacements and settlement.saving_per_hour else ""
    return _worth(machine, settlement.saving_per_hour, saves, net)


def _worth(machine: Machine, saving: str | None, saves: str, net: str = "") -> str:
    if saving is None or machine.price is None:
        return f"{saves} an unknown amount"
    if machine.price.committed:
        return f"{saves} nothing, as its price is committed"
    return f"{saves} {money(saving, machine.price.currency)} an hour{net}"


def _blocker(blocker: Blocker) -> str:
    until = f" until {blocker.until}" if blocker.until else ""
    subject = "it" if blocker.kind == "Node" else f"{blocker.kind} {key_of(blocker.namespace, blocker.name)}"
    return f"{subject} {_WHY[blocker.why]}{until}"


def _listed(items: list[str]) -> str:
    if len(items) > _MOST_NAMED:
        items = [*items[:_MOST_NAMED], f"{len(items) - _MOST_NAMED:,} more"]
    return " and ".join([", ".join(items[:-1]), items[-1]] if len(items) > 1 else items)
