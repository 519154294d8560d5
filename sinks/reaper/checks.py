"""Checks a decision against the live objects. Each check raises a Refusal."""

from dataclasses import dataclass

from connectors.kubernetes.custody import Custodian
from connectors.kubernetes.dra_holdings import may_claim
from connectors.kubernetes.objects import PodObject
from connectors.kubernetes.owners import Owners
from connectors.kubernetes.requests import gpu_requests
from connectors.kubernetes.residents import protected_until_ms
from schemas.actions import Action, WaitingJob
from schemas.policies import Consent
from schemas.times import format_time
from sinks.reaper.live import PODS, WORKLOADS, Found, Namespace
from sinks.reaper.refusal import Refusal


@dataclass
class Workload:
    """What an action would stop."""

    top: Found
    pods: list[PodObject]  # with those that hold no GPU
    neighbours: list[PodObject]  # all of the namespace
    owners: Owners


async def find_workload(action: Action, namespace: Namespace) -> Workload:
    """The workload, if it is still the one that was judged."""
    owner = action.owner
    if owner.kind == "CronJob" or namespace.resource_of(owner.kind, owner.api_version) is None:
        raise Refusal(
            "unknown_owner",
            f"Fallow does not know how to stop a {owner.kind} ({owner.api_version}). Add it to owner_kinds",
            final=True,
        )
    neighbours = await namespace.pods()
    by_uid = {pod.metadata.uid: pod for pod in neighbours if not pod.metadata.deletion_timestamp}
    for pod in action.pods:
        if pod.uid not in by_uid:
            raise Refusal(
                "gone", f"the pod {pod.name} that was judged has ended or been replaced", final=True
            )
    top = await namespace.owner(owner)
    if top is None or top.at("metadata", "deletionTimestamp") or not action.pods:
        raise Refusal("gone", f"the {owner.kind} that was judged has been deleted or replaced", final=True)

    owners = await namespace.owners(neighbours)
    custodian = Custodian(namespace.settings, owners)  # to name the owner just as the fold was told it
    judged = {pod.uid for pod in action.pods}
    for uid in sorted(judged):
        if (now := custodian.custody(by_uid[uid]).owner).uid != top.uid:
            name = by_uid[uid].metadata.name
            raise Refusal("owner_changed", f"the top owner of {name} is {now.kind} {now.name}", final=True)
    pods = [
        pod for pod in neighbours if pod.metadata.uid in judged or (top.kind, top.name) in owners.chain(pod)
    ]
    for each in pods:
        if each.metadata.uid not in judged and (gpu_requests(each) or may_claim(each)):
            raise Refusal("other_pods", f"its GPU pod {each.metadata.name} has not been found idle")
    for obj in await namespace.surroundings():
        owners.update(obj, deleted=False)
    return Workload(top, pods, neighbours, owners)


def check_custody(action: Action, workload: Workload, namespace: Namespace, now_ms: int) -> None:
    """Of every pod that would go, since a launcher's scratch space is as lost as a worker's."""
    owners = workload.owners
    custodian = Custodian(namespace.settings, owners)
    for pod in workload.pods:
        name, custody = pod.metadata.name, custodian.custody(pod)
        if custody.system:
            raise Refusal("system", f"{name} is a system pod", final=True)
        if custody.snooze and now_ms < custody.snooze.until_ms:
            raise Refusal("snoozed", f"it is snoozed until {format_time(custody.snooze.until_ms)}")
        standby = owners.standby(pod, owners.chain(pod))
        if standby and (standby.until_ms is None or now_ms < standby.until_ms):
            raise Refusal("standby", f"it is on standby ({standby.reason})")

        scratch = custody.empty_dirs
        is_protected = now_ms < protected_until_ms(pod)
        needs: list[tuple[object, Consent, str]] = [
            (workload.top.kind == "Pod", "evict_bare_pods", "a bare pod cannot be restored"),
            (scratch, "discard_empty_dirs", f"{name} would lose the data in {', '.join(scratch)}"),
            (is_protected, "override_do_not_disrupt", f"{name} is marked do-not-disrupt"),
            (custody.gitops, "override_gitops", f"{custody.gitops} would put it back"),
        ]
        for applies, consent, why in needs:
            if applies and consent not in action.rule.consents:
                raise Refusal("no_consent", f"{why}, and the rule does not have {consent}")


async def check_still_waiting(job: WaitingJob, namespace: Namespace) -> None:
    """`namespace` is the job's."""
    if (resource := {"pod": PODS, "workload": WORKLOADS}.get(job.kind.lower())) is None:
        return
    found = await namespace.named(resource, job.name)
    if (
        found is None
        or job.uid not in ("", found.uid)
        or found.at("metadata", "deletionTimestamp")
        or found.at("spec", "nodeName")
        or found.at("spec", "active") is False
        or found.at("status", "admission")
    ):
        raise Refusal("not_needed", f"{job.namespace}/{job.name} no longer waits for GPUs")
