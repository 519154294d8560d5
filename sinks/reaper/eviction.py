"""Evicts a bare pod.

No annotation outlives the pod, so the Kubernetes Event is posted first. A reaper that was killed
midway knows by it that the pod went by its hand.
"""

from connectors.kubernetes.client import ApiError
from schemas.actions import Action
from schemas.custody import Owner
from schemas.times import parse_time
from sinks.reaper.kube_events import event_name, post_event
from sinks.reaper.live import EVENTS, PODS, Namespace
from sinks.reaper.refusal import Refusal

_REASON, _REFUSED = "Evicting", "NotEvicted"


async def evict(action: Action, pod: Owner, namespace: Namespace, message: str, now_ms: int) -> None:
    await _request(pod, namespace, dry_run=True)  # so that no Event tells of one that is refused
    await post_event(namespace, pod, action.spell, _REASON, message, now_ms)
    try:
        await _request(pod, namespace, dry_run=False)
    except Refusal as refusal:
        await post_event(namespace, pod, action.spell, _REFUSED, f"Not evicted: {refusal.why}.", now_ms)
        raise


async def evicted_ms(action: Action, namespace: Namespace) -> int | None:
    """When the pod was evicted, if it was."""
    if (event := await namespace.get(EVENTS, event_name(action.spell, _REASON))) is None:
        return None
    pod = await namespace.owner(action.owner)
    if pod and pod.at("metadata", "deletionTimestamp") is None:
        return None
    if await namespace.get(EVENTS, event_name(action.spell, _REFUSED)):
        return None  # it may as well have gone by its owner's hand, which is no saving of Fallow's
    return parse_time(event.at("firstTimestamp"))


async def _request(pod: Owner, namespace: Namespace, *, dry_run: bool) -> None:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": namespace.name},
        # The API server ignores a UID in the metadata.
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []},
    }
    try:
        await namespace.api.post(namespace.path(PODS, pod.name, "eviction"), eviction)
    except ApiError as error:
        if error.status in (404, 409):
            raise Refusal("gone", f"the pod {pod.name} has ended or been replaced", final=True) from error
        if error.status in (429, 500) and "disruptionbudget" in str(error).lower().replace(" ", ""):
            raise Refusal("budget", f"the API server refuses the eviction ({error})") from error
        raise
