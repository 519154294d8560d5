"""Keeps one copy of what many pods have alike. So no part of a parsed object may be changed in place."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from connectors.kubernetes.objects import NodeObject, Object, PodObject
from connectors.kubernetes.owners.objects import OwnerObject

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_OF_METADATA = "labels", "annotations", "owner_references"
_OF_SPEC = (
    *("containers", "init_containers", "overhead", "resource_claims", "node_selector"),
    *("affinity", "tolerations", "topology_spread_constraints", "volumes"),
)


def once(use: str, inputs: object, make: Callable[[], T]) -> T:
    """What was lately made of equal inputs for the same use, or else a new one."""
    kept: list[T] = _place(use, _encode(inputs))
    if not kept:
        kept.append(make())
    return kept[0]


def shared(use: str, value: T) -> T:
    return once(use, value, lambda: value)


def slim(obj: Object) -> None:
    obj.kind, obj.metadata.namespace = sys.intern(obj.kind), sys.intern(obj.metadata.namespace)
    _share(obj.metadata, _OF_METADATA)
    if isinstance(obj, PodObject | NodeObject):
        for condition in obj.status.conditions:
            condition.type = sys.intern(condition.type)
    if isinstance(obj, OwnerObject):
        obj.api_version = sys.intern(obj.api_version)
        _share(obj, ("fields",))
    elif isinstance(obj, NodeObject):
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
        spec.node_name, spec.scheduler_name = sys.intern(spec.node_name), sys.intern(spec.scheduler_name)


def _share(part: msgspec.Struct, fields: tuple[str, ...]) -> None:
    for field in fields:
        setattr(part, field, shared(field, getattr(part, field)))


@lru_cache(maxsize=8192)
def _place(use: str, encoded: bytes) -> list[Any]:
    return []
