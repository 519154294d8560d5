"""Karpenter's objects, and the budgets and Events that explain it, as records."""

import re

from common.times import LATEST_MS
from connectors.clouds.instance_types import known_instance_type
from connectors.kubernetes.cluster_autoscaler import removal_told
from connectors.kubernetes.karpenter.objects import (
    BudgetSpec,
    CountOrPercent,
    EventObject,
    NodeClaimObject,
    NodePoolObject,
    PodBudgetObject,
    Subject,
    duration_ms,
)
from connectors.kubernetes.needs import selector_from
from connectors.kubernetes.node_info import DO_NOT_DISRUPT, hard_taints, identity
from connectors.kubernetes.objects import Condition, instant, true_condition
from connectors.prices.labels import instance_type
from schemas.records.objects import DisruptionBudget, NodeBudget, NodeClaim, NodePool, Notice
from schemas.records.quantities import to_resources
from schemas.records.scheduling import GPU, Requirement, selector_of

_NOTICE_PREFIXES = ("Disruption", "Consolidation")
_NOTICE_REASONS = (
    "Unconsolidatable",
    "SpotInterrupted",
    "TerminatingOnInterruption",
    "Nominated",
    "TriggeredScaleUp",
)
_MOST_MESSAGE_CHARS = 500
_AMOUNT = re.compile(r"(?:0(?=[0-9]))*+([0-9]+)(%?)")
_MOST = "9" * 9
_EFFECTS = ("NoSchedule", "NoExecute")


def node_pool_record(obj: NodePoolObject) -> NodePool:
    disruption = obj.spec.disruption
    return NodePool(
        **identity(obj, namespaced=False),
        # The second is v1beta1's name for the same.
        policy=disruption.consolidation_policy.replace("WhenUnderutilized", "WhenEmptyOrUnderutilized"),
        consolidate_after_ms=duration_ms(disruption.consolidate_after),
        budgets=tuple(map(_node_budget, disruption.budgets)),
        static=obj.spec.replicas is not None,
    )


def _node_budget(spec: BudgetSpec) -> NodeBudget:
    """An amount that cannot be read allows no node, and a window that cannot be read never ends."""
    length_ms = duration_ms(spec.duration)
    schedule = "" if length_ms is None else spec.schedule
    return NodeBudget(
        _amount(spec.nodes) or "0", tuple(map(str.lower, spec.reasons)), schedule, length_ms or 0
    )


def _amount(amount: CountOrPercent) -> str:
    """A count or a percentage, as a record holds it. Empty if it is neither."""
    if not (match := _AMOUNT.fullmatch(str(amount))):
        return ""
    return (_MOST if len(match[1]) > len(_MOST) else match[1]) + match[2]


def node_claim_record(obj: NodeClaimObject) -> NodeClaim:
    """With no price set."""
    status, created_ms = obj.status, obj.created_ms or 0
    settled = {
        each.key: each.values[0]
        for each in obj.spec.requirements
        if each.operator == "In" and len(each.values) == 1
    }
    labels = settled | obj.metadata.labels
    # With an operator that is not known, the label may come with any value.
    requirements = tuple(
        requirement
        for each in obj.spec.requirements
        if each.key not in labels
        for requirement in selector_from([each]) or [Requirement(each.key, "Exists")]
    )
    room = to_resources(obj.room)
    if (instance := known_instance_type(instance_type(labels))) and instance.vendor == "nvidia":
        room[GPU] = max(room.get(GPU, 0), instance.cards)
    disruption = true_condition(status.conditions, "DisruptionReason")
    lifetime_ms = duration_ms(obj.spec.expire_after)
    return NodeClaim(
        **identity(obj, namespaced=False),
        created_ms=created_ms,
        labels=labels,
        requirements=requirements,
        node=status.node_name,
        provider_id=status.provider_id,
        room=room,
        taints=hard_taints(each for each in obj.spec.taints if each.effect in _EFFECTS),
        conditions={
            c.type: instant(c.last_transition_time) or created_ms for c in status.conditions if c.holds
        },
        launch_failed=any(map(_is_failed_launch, status.conditions)),
        disruption_reason=disruption.reason.lower() if disruption else "",
        last_pod_event_ms=instant(status.last_pod_event_time),
        expires_ms=min(created_ms + lifetime_ms, LATEST_MS - 1) if created_ms and lifetime_ms else None,
        deleting_ms=instant(obj.metadata.deletion_timestamp),
        do_not_disrupt=obj.metadata.annotations.get(DO_NOT_DISRUPT) == "true",
    )


def _is_failed_launch(condition: Condition) -> bool:
    """While Karpenter tries again, `Launched` is Unknown, with the provider's own word as its reason."""
    if condition.type != "Launched":
        return False
    is_untried = condition.reason in ("", "AwaitingReconciliation")
    return condition.status in ("False", False) or (condition.status == "Unknown" and not is_untried)


def disruption_budget_record(obj: PodBudgetObject) -> DisruptionBudget:
    spec, chosen = obj.spec, obj.spec.selector
    return DisruptionBudget(
        **identity(obj),
        selector=selector_of(chosen.match_labels) + selector_from(chosen.match_expressions)
        if chosen
        else None,
        allows_eviction=_allows_eviction(obj),
        always_evicts_unready=spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
    )


def _allows_eviction(obj: PodBudgetObject) -> bool:
    if obj.status.disruptions_allowed is not None:
        return obj.status.disruptions_allowed > 0
    # Only the status says whether there are pods to spare above a minimum.
    most, least = obj.spec.max_unavailable, obj.spec.min_available
    spares_some = most is None or _amount(most).rstrip("%") not in ("", "0")
    return spares_some and (least is None or _amount(least).rstrip("%") == "0")


def notice_record(obj: EventObject, seen_ms: int) -> Notice | None:
    """None for an Event that is not an autoscaler's."""
    subject, message, removal = obj.involved_object or obj.regarding, obj.message or obj.note, None
    if told := removal_told(obj.reason, message, subject.kind, subject.name):
        subject, removal = Subject(kind="Node", name=told[0]), told[1]
    elif not (obj.reason in _NOTICE_REASONS or obj.reason.startswith(_NOTICE_PREFIXES)):
        return None
    happened_ms = min(max(filter(None, map(instant, obj.moments())), default=seen_ms), seen_ms)
    return Notice(
        time_ms=happened_ms,
        uid=obj.metadata.uid,
        happened_ms=happened_ms,
        reason=obj.reason,
        message=message[:_MOST_MESSAGE_CHARS],
        kind=subject.kind,
        name=subject.name,
        namespace=subject.namespace,
        removal=removal,
    )
