"""What has become of a workload's pods since the reaper acted."""

from collections.abc import Mapping
from dataclasses import dataclass

from common.words import first_few
from connectors.kubernetes.objects import PodObject, instant
from connectors.kubernetes.sharing.fractions import may_hold_gpus
from schemas.events.actions import Action
from sinks.reaper.live import LiveNamespace


@dataclass
class Departures:
    """Pods are given by name."""

    judged: int
    staying: list[str]  # of those that were judged, and nobody has asked them to stop
    leaving: dict[str, int]  # of those too, each with the end of its grace period
    successors: list[PodObject]  # the owner's other GPU pods
    last_grace_ms: int  # the latest end of a grace period among its pods from before, with or without a GPU

    @property
    def has_begun(self) -> bool:
        return len(self.staying) < self.judged

    def shortfall(self, pool: Mapping[str, str] | None) -> str | None:
        """What keeps the action from being complete, in words. `pool` is the node selector of a move."""
        if self.staying:
            return f"{first_few(self.staying)} kept running"
        if pool is None:
            names = [pod.metadata.name for pod in self.successors]
            return f"its pods were only replaced, by {first_few(names)}" if names else None
        astray = [
            pod.metadata.name
            for pod in self.successors
            if not (pod.spec.node_name and pool.items() <= pod.spec.node_selector.items())
        ]
        if astray or not self.successors:
            return f"{first_few(astray) or 'its pods'} did not get a node in the pool"
        return None


async def departures(action: Action, namespace: LiveNamespace, acted_ms: int) -> Departures:
    neighbours = await namespace.pods()
    owners, judged = await namespace.owners(neighbours), {pod.uid for pod in action.pods}
    top = action.owner.kind, action.owner.name
    found = Departures(len(judged), [], {}, [], 0)
    for pod in neighbours:
        is_judged, ends_ms = pod.metadata.uid in judged, grace_ends_ms(pod)
        if not (is_judged or top in owners.chain(pod)):
            continue
        if ends_ms and (pod.created_ms or 0) <= acted_ms:
            found.last_grace_ms = max(found.last_grace_ms, ends_ms)
        if is_judged and ends_ms:
            found.leaving[pod.metadata.name] = ends_ms
        elif is_judged:
            found.staying.append(pod.metadata.name)
        elif not ends_ms and may_hold_gpus(pod):
            found.successors.append(pod)
    return found


def grace_ends_ms(pod: PodObject) -> int | None:
    """None unless it is terminating. The API server dates a deletion at the end of the grace period."""
    return instant(pod.metadata.deletion_timestamp)
