"""Chooses the object and the fields by which a workload is stopped or moved."""

from typing import NamedTuple

import msgspec

from common.times import SECOND_MS, floor_to, format_time
from connectors.kubernetes.owners.obstacles import KEDA_PAUSED_AT
from schemas.events.actions import Action
from schemas.records.ownership import Patched
from schemas.records.scheduling import Toleration
from schemas.settings.config import SharedPool
from schemas.settings.owner_kinds import OwnerKind
from sinks.reaper.live import SCALED_OBJECTS, WORKLOADS, LiveNamespace, LiveObject
from sinks.reaper.receipts import Addition, Edit, Receipt, annotation
from sinks.reaper.refusal import Refusal

_KUEUE_QUEUE = "kueue.x-k8s.io/queue-name"


class FieldPatch(NamedTuple):
    object: LiveObject
    receipt: Receipt

    def patched(self) -> Patched:
        """Anybody may have edited the receipt."""
        counts = (each.before for each in self.receipt.edits if type(each.before) is int)
        return Patched(self.object.kind, self.object.name, next((n for n in counts if 0 < n < 2**31), 1))


async def choose_field_patch(
    action: Action, top: LiveObject, namespace: LiveNamespace, now_ms: int
) -> FieldPatch:
    kind = namespace.kinds.get(top.kind)
    if action.action == "share":
        if not (kind and kind.pod_specs and (pool := namespace.settings.shared_pool)):
            raise Refusal("not_shareable", f"Fallow cannot move a {top.kind} to a shared pool", final=True)
        edits, additions = _sharing(top, kind, pool)
        did = f"moved {top} to the shared pool"
        return FieldPatch(top, Receipt("share", action.spell, top.uid, now_ms, did, edits, additions))

    kind = namespace.kinds[top.kind]  # the checks have found that it can be stopped
    obj, path, value, did = await _stopping(top, kind, namespace, now_ms)
    before = obj.at(*path)
    if before == value or (isinstance(value, str) and before not in (None, "false")):
        raise Refusal("already_stopped", f"somebody has already set {path[-1]} on {obj}")
    if before is None and value is True and kind.resumes_on_false:
        before = False
    edits = [Edit(path, before, value)]
    return FieldPatch(
        obj, Receipt("reclaim", action.spell, obj.uid, now_ms, did, edits, [], kind.stale_annotations)
    )


async def possible_patches(top: LiveObject, namespace: LiveNamespace) -> list[LiveObject]:
    """The objects that may hold a receipt for this owner."""
    kind = namespace.kinds.get(top.kind)
    return [
        top,
        *(await _scaled_objects(top, namespace) if kind and kind.replicas_field else ()),
        *(await _kueue_workloads(top, namespace) if kind and kind.suspend_field else ()),
    ]


async def _stopping(
    top: LiveObject, kind: OwnerKind, namespace: LiveNamespace, now_ms: int
) -> tuple[LiveObject, list[str], object, str]:
    """The object, field and value that stop it, and the action in words."""
    _, *managers = await possible_patches(top, namespace)
    managers = [each for each in managers if not _has_finished(each)]
    if len(managers) > 1:
        raise Refusal("ambiguous", f"both {managers[0]} and {managers[1]} manage it")
    if kind.replicas_field and managers:  # KEDA would scale it up again
        return managers[0], annotation(KEDA_PAUSED_AT), "0", f"paused {managers[0]} at 0 replicas"
    if kind.replicas_field:
        return top, kind.replicas_field.split("."), 0, f"scaled {top} to 0"
    if managers:  # Kueue starts again any job that it has admitted and finds suspended
        return managers[0], ["spec", "active"], False, f"deactivated Kueue's {managers[0]}"
    if kind.suspend_field:
        if top.at("metadata", "labels", _KUEUE_QUEUE):
            raise Refusal("ambiguous", "it is in a Kueue queue, but has no Workload")
        return top, kind.suspend_field.split("."), True, f"suspended {top}"
    value = kind.stop_value.replace("{time}", format_time(floor_to(now_ms, SECOND_MS)))
    return top, annotation(kind.stop_annotation or ""), value, f"stopped {top}"


def _has_finished(workload: LiveObject) -> bool:
    """Kueue keeps the Workloads that an elastic job has outgrown."""
    conditions = workload.at("status", "conditions") or ()
    return any((each.get("type"), each.get("status")) == ("Finished", "True") for each in conditions)


def _sharing(top: LiveObject, kind: OwnerKind, pool: SharedPool) -> tuple[list[Edit], list[Addition]]:
    edits, additions = [], []
    for path in (each.split(".") for each in kind.pod_specs):
        if not isinstance(top.at(*path), dict):
            continue
        for label, value in pool.node_selector.items():
            if (before := top.at(*path, "nodeSelector", label)) != value:
                edits.append(Edit([*path, "nodeSelector", label], before, value))
        present = msgspec.convert(top.at(*path, "tolerations") or [], list[Toleration])
        if lacking := [each for each in pool.tolerations if each not in present]:
            additions.append(Addition([*path, "tolerations"], msgspec.to_builtins(lacking)))
    if not edits:
        raise Refusal("not_shareable", "it has no pod template that is not on the shared pool", final=True)
    return edits, additions


async def _scaled_objects(top: LiveObject, namespace: LiveNamespace) -> list[LiveObject]:
    return [
        each
        for each in await namespace.all(SCALED_OBJECTS)
        if each.at("spec", "scaleTargetRef", "name") == top.name
        and (each.at("spec", "scaleTargetRef", "kind") or "Deployment") == top.kind
    ]


async def _kueue_workloads(top: LiveObject, namespace: LiveNamespace) -> list[LiveObject]:
    return [
        each
        for each in await namespace.all(WORKLOADS)
        if any(owner["uid"] == top.uid for owner in each.at("metadata", "ownerReferences") or ())
    ]
