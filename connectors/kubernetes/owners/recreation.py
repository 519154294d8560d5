"""Whether a pod that is evicted would be made again, free to go to another node."""

from collections.abc import Mapping

from connectors.kubernetes.gangs.volcano import VolcanoJob
from connectors.kubernetes.objects import Object, PodObject
from connectors.kubernetes.owners.chain import Owners
from connectors.kubernetes.owners.objects import BACKOFF_LIMIT, FAILED_PODS, OwnerObject
from connectors.kubernetes.sharing import reservations
from schemas.settings.owner_kinds import OwnerKind, same_group

_USUAL_BACKOFF_LIMIT = 6


def is_recreated(pod: PodObject, owners: Owners, kinds: Mapping[str, OwnerKind]) -> bool:
    """Of a controller that Fallow does not know, nothing is assumed."""
    nearest = pod.controller
    if not (nearest and nearest.controller) or nearest.kind in ("DaemonSet", "Node"):
        return False
    if reservations.is_placeholder(pod) or reservations.asks_for_fraction(pod):  # each is tied to its card
        return False
    lineage, kind = owners.lineage(pod), kinds.get(nearest.kind)
    is_known = nearest.kind == "ReplicationController" or any(isinstance(o, VolcanoJob) for o in lineage)
    is_known = is_known or bool(kind and same_group(kind.api_version, nearest.api_version))
    return is_known and all(map(_lets_it_move, lineage))


def _lets_it_move(obj: Object) -> bool:
    if isinstance(obj, VolcanoJob):  # whose policies may restart it for a lost pod
        return obj.survives_restart
    fields = obj.fields if isinstance(obj, OwnerObject) else {}
    if any(path.endswith(".nodeName") and text for path, text in fields.items()):
        return False
    # To a Job, a pod that is evicted has failed.
    failed, limit = fields.get(FAILED_PODS, ""), fields.get(BACKOFF_LIMIT, "")
    return _count(failed, 0) < _count(limit, _USUAL_BACKOFF_LIMIT)


def _count(text: str, unset: int) -> int:
    return int(text) if text.isdecimal() and len(text) < 12 else unset
