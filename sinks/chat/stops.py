"""What the owner of a stopped workload needs to know: how to start it again, and what is left of it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from common import kubectl
from connectors.kubernetes.owners.obstacles import KEDA_PAUSED_AT
from schemas.events.actions import Action
from schemas.records.ownership import Owner, Patched
from schemas.settings.owner_kinds import OwnerKind


class _Spawner(NamedTuple):
    """What has started a bare pod."""

    how_to_start: str
    kept: str


_SPAWNERS = {
    "JupyterHub": _Spawner(
        "open JupyterHub's home page and press Start My Server, or start beside a named server",
        "your home folder, if it is on a persistent volume",
    ),
    None: _Spawner("create the pod again from its manifest, since Fallow cannot", "its persistent volumes"),
}


def stop_lines(action: Action, kinds: Mapping[str, OwnerKind]) -> Iterator[str]:
    owner, kind = action.owner, kinds.get(action.owner.kind)
    yield from start_lines(action.namespace, owner, action.spawner, action.patched, kind)
    if kind and (action.framework or kind.framework) == "serving":
        yield "Traffic will not wake it: requests fail until it is started again."
    if owner.kind == "Pod":
        yield f"What was kept: {_spawner(action.spawner).kept}."
    else:
        yield f"What was kept: its persistent volumes, and the {owner.kind} with its settings."
    if action.losses:
        yield f"What was lost: {'; '.join(action.losses)}."


def start_lines(
    namespace: str, owner: Owner, spawner: str | None, patched: Patched | None, kind: OwnerKind | None
) -> Iterator[str]:
    """How to start it again. Chat, the dashboard and `fallow explain` all say this."""
    if owner.kind == "Pod":
        how = _spawner(spawner).how_to_start
    else:
        how = _how_to_start(namespace, owner, patched, kind) if kind else ""
    if how:
        yield f"To start it again, {how}" + "." * ("kubectl" not in how and not how.endswith("."))
    if kind and kind.on_start:
        yield kind.on_start


def _spawner(name: str | None) -> _Spawner:
    return _SPAWNERS.get(name, _SPAWNERS[None])


def _how_to_start(namespace: str, owner: Owner, patched: Patched | None, kind: OwnerKind) -> str:
    """Empty if it is not known whether KEDA or Kueue holds it down, which would undo the kind's own way."""
    if patched is None:
        if not kind.stop_annotation:
            return ""
        patched = Patched(kind.kind, owner.name)
    if patched.kind == kind.kind:
        return kind.start_again.replace("{command}", _undoing(kind, namespace, patched))
    if patched.kind == "ScaledObject":
        command = kubectl.command("annotate", "scaledobject", namespace, patched.name, f"{KEDA_PAUSED_AT}-")
        return f"end KEDA's pause, so that its triggers and minimum scale it again: {command}"
    command = kubectl.patch("workload.kueue.x-k8s.io", namespace, patched.name, {"spec.active": True})
    return f"put it back in Kueue's queue, where it waits for quota: {command}"


def _undoing(kind: OwnerKind, namespace: str, patched: Patched) -> str:
    resource = kubectl.resource(kind.kind, kind.api_version)
    if kind.stop_annotation:
        return kubectl.command("annotate", resource, namespace, patched.name, f"{kind.stop_annotation}-")
    fields = (
        {kind.replicas_field: patched.replicas} if kind.replicas_field else {kind.suspend_field or "": False}
    )
    return kubectl.patch(resource, namespace, patched.name, fields)
