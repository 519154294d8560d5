"""A Pod object, as the scheduler and Karpenter see it."""

from contextlib import suppress
from fractions import Fraction

from msgspec.structs import replace

from common.interning import shared
from common.times import LATEST_MS, Duration
from connectors.kubernetes import cluster_autoscaler
from connectors.kubernetes.needs import Claimed, needs_of, under_layer
from connectors.kubernetes.node_info import DO_NOT_DISRUPT, identity
from connectors.kubernetes.objects import PodObject, instant, true_condition
from connectors.kubernetes.requests import gpu_container, spec_as_held
from connectors.kubernetes.sharing import reservations
from schemas.events.ledger import PodOutcome
from schemas.records.lifecycle import MOST_SHARE_PARTS, Pod
from schemas.records.objects import BoundPod, Outcome, PendingPod
from schemas.records.scheduling import DISRUPTED_TAINT, GPU, Needs, is_gpu

_FOR_GOOD_MS = LATEST_MS - 1
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_POD_SET = "kueue.x-k8s.io/podset"
_REFUSALS = ("Unschedulable", "Schedulable")  # the second: Volcano has room for the pod, but not for its gang


def bound_pod_record(pod: PodObject, gpus: Pod | None, bound_ms: int, workload: str) -> BoundPod:
    metadata = pod.metadata
    needs = needs_of(spec_as_held(pod), ({}, ("DRA claims",) if pod.spec.resource_claims else ()))
    # The lifecycle record has what came through DRA or a layer. A placeholder's unit is with its sharers.
    is_placeholder = reservations.is_placeholder(pod)
    if gpus or is_placeholder:
        others = {resource: amount for resource, amount in needs.requests.items() if not is_gpu(resource)}
        needs = replace(needs, requests=others | (gpus.units_taken() if gpus else {}))
    if shares := [Fraction(*each.share) for each in gpus.devices if each.share] if gpus else []:
        needs = under_layer(needs, reservations.LAYER if reservations.asks_for_fraction(pod) else "its layer")
    cost = metadata.annotations.get(_DELETION_COST, "")
    bound_pod = BoundPod(
        **identity(pod),
        node=pod.spec.node_name,
        needs=needs,
        created_ms=min(pod.created_ms or bound_ms, bound_ms),
        bound_ms=bound_ms,
        labels=metadata.labels,
        controller=pod.controller.kind if pod.controller else "",
        priority=pod.spec.priority,
        team=gpus.team if gpus else "",
        placed_by_kueue=any(
            key.startswith(_POD_SET) and key.endswith("topology") for key in metadata.annotations
        ),
        devices=tuple(device.name for device in gpus.devices) if gpus else (),
        fraction=Fraction(sum(shares)).limit_denominator(MOST_SHARE_PARTS).as_integer_ratio()
        if shares
        else None,
        ownership=gpus.ownership if gpus else None,
        attempt=gpus.attempt if gpus else 0,
        gpu_container=gpu_container(pod) if gpus else "",
        deletion_cost=int(cost) if cost.removeprefix("-").isdecimal() and len(cost) < 12 else 0,
        terminating=metadata.deletion_timestamp is not None,
        ready=not any(each.type == "Ready" and not each.holds for each in pod.status.conditions),
        do_not_disrupt_until_ms=protected_until_ms(pod),
        placeholder=is_placeholder,
        workload=workload,
        pod_set=metadata.labels.get(_POD_SET) or metadata.annotations.get(_POD_SET, ""),
    )
    if bound_pod.is_daemon:
        # Most pods are. What they take up matters, and the budgets of those that Karpenter would evict.
        exempting = tuple(each for each in needs.tolerations if each.tolerates(DISRUPTED_TAINT))[:1]
        bound_pod.needs = Needs(needs.requests, tolerations=exempting)
        if exempting or bound_pod.controller == "Node":
            bound_pod.labels, bound_pod.ready = {}, True
    elif cluster_autoscaler.is_expendable(pod):
        bound_pod.expendable = True
    else:
        bound_pod.pins = tuple(cluster_autoscaler.pins_of(pod))
    bound_pod.needs = shared("needs", bound_pod.needs)
    return bound_pod


def pending_record(pod: PodObject, claimed: Claimed, team: str, workload: str) -> PendingPod | None:
    if pod.metadata.deletion_timestamp or unschedulable_ms(pod) is None or reservations.is_placeholder(pod):
        return None
    needs = needs_of(pod.spec, claimed)
    if not needs.gpus and reservations.asks_for_fraction(pod):
        needs = replace(needs, requests=needs.requests | {GPU: reservations.cards_asked(pod)})
        needs = under_layer(needs, reservations.LAYER)
    if not needs.gpus:
        return None
    return PendingPod(
        **identity(pod),
        needs=needs,
        created_ms=pod.created_ms or 0,
        priority=pod.spec.priority,
        team=team,
        workload=workload,
        nominated=bool(pod.status.nominated_node_name),
    )


def unschedulable_ms(pod: PodObject) -> int | None:
    """Since when the scheduler has found no node. A gated pod has not been tried, and gives None."""
    for condition in pod.status.conditions:
        if condition.type == "PodScheduled" and not condition.holds and condition.reason in _REFUSALS:
            return instant(condition.last_transition_time) or pod.created_ms or 0
    return None


def outcome_of(pod: PodObject) -> Outcome:
    deleted = pod.metadata.deletion_timestamp is not None  # its containers' exit codes then say nothing
    if pod.status.phase == "Succeeded" and not deleted:
        return "succeeded"
    if true_condition(pod.status.conditions, "DisruptionTarget") or pod.status.reason in (
        "Evicted",
        "Preempting",
    ):
        return "preempted"
    return "failed" if pod.status.phase == "Failed" and not deleted else "stopped"


def ending_of(pod: PodObject, *, has_run: bool, went_unseen: bool) -> PodOutcome | None:
    """What the ledger says in place of `outcome_of`, if anything."""
    is_going = pod.has_finished or pod.metadata.deletion_timestamp or outcome_of(pod) == "preempted"
    if went_unseen and not is_going:
        return "unknown"
    return None if has_run or pod.status.phase == "Succeeded" else "failed_start"


def restarted_ms(pod: PodObject, ended_ms: int) -> int:
    """When its containers last started over, or 0. One that is waiting to has lost all its time."""
    runs = [s.state.terminated or s.state.running for s in pod.status.container_statuses if s.restart_count]
    return max(((instant(run.started_at) if run else None) or ended_ms for run in runs), default=0)


def protected_until_ms(pod: PodObject) -> int:
    text = pod.metadata.annotations.get(DO_NOT_DISRUPT, "")
    if text in ("", "true"):
        return _FOR_GOOD_MS if text else 0
    with suppress(ValueError):  # to Karpenter, any other value is no protection
        if length_ms := Duration.parse(text).ms:
            return min((instant(pod.status.start_time) or _FOR_GOOD_MS) + length_ms, _FOR_GOOD_MS)
    return 0
