"""Keeps one copy of what many pods have alike. So no part of a parsed object may be changed in place."""

from datetime import datetime

import msgspec

from common.interning import intern, intern_fields, intern_values, shared
from connectors.kubernetes.objects import NodeObject, Object, PodObject
from connectors.kubernetes.owners.objects import OwnerObject

_OF_METADATA = "labels", "annotations", "owner_references"
_OF_SPEC = (
    *("containers", "init_containers", "overhead", "resource_claims", "node_selector"),
    *("affinity", "tolerations", "topology_spread_constraints", "volumes"),
)
_EMPTY: dict[type, object] = {list: [], dict: {}}


def slim(obj: Object) -> None:
    obj.kind = intern(obj.kind)
    intern_fields(obj.metadata, "namespace", "name", "uid")
    for reference in obj.metadata.owner_references:
        intern_fields(reference, "kind", "name", "uid", "api_version")
    _share(obj.metadata, _OF_METADATA)
    if isinstance(obj, PodObject | NodeObject):
        times: dict[datetime | None, datetime | None] = {}  # most of an object's conditions came together
        for condition in obj.status.conditions:
            changed = condition.last_transition_time
            condition.last_transition_time = times.setdefault(changed, changed)
            condition.type, condition.reason = intern(condition.type), intern(condition.reason)
            if isinstance(condition.status, str):
                condition.status = intern(condition.status)
    if isinstance(obj, OwnerObject):
        obj.api_version = intern(obj.api_version)
        _share(obj, ("fields",))
    elif isinstance(obj, NodeObject):
        obj.metadata.labels = intern_values(obj.metadata.labels)
        _share(obj.status, ("capacity", "allocatable"))
    elif isinstance(obj, PodObject):
        spec = obj.spec
        # Only these matter. With its token's volume, which has a name of its own, no pod is like another.
        spec.volumes = [
            v for v in spec.volumes if v.empty_dir or v.host_path or v.ephemeral or v.persistent_volume_claim
        ]
        names = {volume.name for volume in spec.volumes}
        for container in spec.containers + spec.init_containers:
            container.volume_mounts = [mount for mount in container.volume_mounts if mount.name in names]
        _share(spec, _OF_SPEC)
        spec.node_name, spec.scheduler_name = intern(spec.node_name), intern(spec.scheduler_name)
        obj.status.phase = intern(obj.status.phase)


def _share(part: msgspec.Struct, fields: tuple[str, ...]) -> None:
    for field in fields:
        if value := getattr(part, field):
            setattr(part, field, shared(field, value))
        elif value is not None:  # as most are, and these need no key
            setattr(part, field, _EMPTY[type(value)])
