"""The command or patch that takes an item of advice. A line that starts with # is for the reader."""

import json
from collections.abc import Mapping, Sequence

from common import kubectl
from common.words import printable
from schemas.records.objects import BoundPod
from schemas.records.ownership import Bar, Owner
from schemas.settings.owner_kinds import OwnerKind, same_group

_MOST_PODS = 20
_TEMPLATE = "spec.template.spec"
_MERGED_BY_NAME = (
    "Deployment",
    "StatefulSet",
)  # a patch of any other kind replaces its whole list of containers


def stop(namespace: str, owner: Owner, kind: OwnerKind | None, pods: Sequence[BoundPod]) -> str:
    if owner.kind == "Pod":
        return delete(pods)
    resource = kubectl.resource(owner.kind, owner.api_version)
    if kind and kind.replicas_field:
        return kubectl.patch(resource, namespace, owner.name, {kind.replicas_field: 0})
    if kind and kind.suspend_field:
        return kubectl.patch(resource, namespace, owner.name, {kind.suspend_field: True})
    if kind and kind.stop_annotation:
        value = kind.stop_value.replace("{time}", "true")
        return kubectl.command(
            "annotate", resource, namespace, owner.name, f"{kind.stop_annotation}={value}", "--overwrite"
        )
    look = kubectl.command("edit", resource, namespace, owner.name)
    return f"{_comment(f'Fallow does not know how a {owner.kind} is stopped.')}\n{look}"


def delete(pods: Sequence[BoundPod]) -> str:
    names = sorted(pod.name for pod in pods)
    more = f"\n# and {len(names) - _MOST_PODS:,} more" * (len(names) > _MOST_PODS)
    return kubectl.command("delete", "pod", pods[0].namespace, *names[:_MOST_PODS]) + more


def lift(minimums: Sequence[Bar], stopping: str) -> str:
    """Where a minimum has no command, stopping the workload stands in."""
    lines = [each.remedy or _comment(f"Set the minimum to 0: {each.words}.") for each in minimums]
    if not all(each.remedy for each in minimums):
        lines += [_comment("Or stop it with this, after which no request starts it again:"), stopping]
    return "\n".join(dict.fromkeys(lines))


def ask_for(
    namespace: str, owner: Owner, container: str, amounts: Mapping[str, int | None], note: str = ""
) -> str:
    """An amount of None is taken out."""
    lines, resources = [_comment(note)] * bool(note), {"limits": amounts, "requests": amounts}
    if owner.kind in _MERGED_BY_NAME and same_group(owner.api_version, "apps/v1") and container:
        fields = {f"{_TEMPLATE}.containers": [{"name": container, "resources": resources}]}
        return "\n".join([*lines, kubectl.patch(owner.kind, namespace, owner.name, fields, "strategic")])
    kept = {name: amount for name, amount in amounts.items() if amount is not None}
    where = f"the container {container}" if container else "its GPU containers together"
    lines.append(
        _comment(f"In the manifest of {owner.kind} {namespace}/{owner.name}, as the GPUs of {where}:")
    )
    return "\n".join([*lines, f"resources: {json.dumps({'limits': kept})}"])


def _comment(text: str) -> str:
    return f"# {printable(text)}"
