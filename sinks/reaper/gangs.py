"""Checks a decision against the live PodGroups of Volcano and KAI. Each check raises a Refusal."""

from collections.abc import Sequence

from connectors.kubernetes.api.client import ApiError
from connectors.kubernetes.api.watcher import POD_GROUPS
from connectors.kubernetes.gangs.groups import PodGroups, group_of
from connectors.kubernetes.gangs.terms import GroupObject
from connectors.kubernetes.needs import needs_of
from connectors.kubernetes.objects import PodObject
from connectors.kubernetes.parsing import parse_object
from schemas.events.actions import WaitingJob
from schemas.records.objects import PodGroup
from sinks.reaper.live import LiveNamespace
from sinks.reaper.refusal import Refusal


async def check_ends_no_gang(pods: Sequence[PodObject], namespace: LiveNamespace) -> None:
    """KAI evicts the rest of a gang that has fallen below its minimum. `pods` are all that would stop."""
    names, own = set(filter(None, map(group_of, pods))), {pod.metadata.uid for pod in pods}
    others = {
        name: pod
        for pod in (await namespace.pods() if names else ())
        if (name := group_of(pod)) in names
        and not (pod.metadata.uid in own or pod.metadata.deletion_timestamp)
    }
    for name, pod in sorted(others.items()):
        if (found := await _find(name, namespace)) is None or found[0].tied:
            raise Refusal(
                "other_pods", f"{pod.metadata.name} is in its PodGroup {name}, and could end with it"
            )


async def check_gang_waits(job: WaitingJob, namespace: LiveNamespace) -> None:
    """`namespace` is the job's."""
    group, has_pods = await _find(job.name, namespace) or (None, False)
    if group is None or job.uid not in ("", group.uid) or group.state == "running":
        raise Refusal("not_needed", f"{job.namespace}/{job.name} is not seen to wait for GPUs")
    if has_pods and group.waits_for != "room":
        raise Refusal("not_needed", f"no release of GPUs would start {job.namespace}/{job.name}")


async def _find(name: str, namespace: LiveNamespace) -> tuple[PodGroup, bool] | None:
    """The group as the folds would be told of it, and whether it has pods. None if it cannot be read."""
    for resource in POD_GROUPS:
        try:
            found = await namespace.named(resource, name)
        except ApiError as error:
            if error.status != 403:  # which comes before 404, for a scheduler that is not installed
                raise
            continue
        obj = parse_object(found.document) if found else None
        if isinstance(obj, GroupObject) and not obj.metadata.deletion_timestamp:
            groups, members = PodGroups(), [pod for pod in await namespace.pods() if group_of(pod) == name]
            groups.see_group(obj, deleted=False)
            for pod in members:
                groups.see_pod(pod, lambda each: needs_of(each.spec), ended=False)
            return groups.record(obj)[0], bool(members)
    return None
