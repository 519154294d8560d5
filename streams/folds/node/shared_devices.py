"""Devices held through DRA claims or a sharing layer: who has how much of each, and which labels mean it."""

from collections.abc import Iterable
from fractions import Fraction
from operator import attrgetter

from schemas.records.lifecycle import Claimed, Pod
from schemas.records.samples import Holder
from schemas.records.scheduling import mig_slices

Sharers = dict[str, list[Pod]]  # by the name of the device, in the order of their UIDs
_UID = attrgetter("uid")


def sharers_of(pods: Iterable[Pod]) -> Sharers:
    sharers: Sharers = {}
    for pod in sorted([pod for pod in pods if pod.devices], key=_UID):
        for device in pod.devices:
            sharers.setdefault(device.name, []).append(pod)
    return sharers


def place_on(device: Claimed, uid: str, sharers: Sharers) -> tuple[Fraction, Fraction]:
    """From where to where a pod's share of the device reaches, with the device from 0 to 1.

    Shares that would pass 1 are scaled down. A claim is for all of its device, so claims share evenly.
    """
    asked = {
        pod.uid: own for pod in sharers.get(device.name, ()) for own in pod.devices if own.name == device.name
    }
    asked.setdefault(uid, device)  # it may have got the device later in the minute
    sizes = {key: Fraction(*own.share or (1,)) for key, own in asked.items()}
    whole = max(Fraction(1), sum(sizes.values(), Fraction(0)))
    start = sum((size for key, size in sizes.items() if key < uid), Fraction(0))
    return start / whole, (start + sizes[uid]) / whole


def alike(devices: tuple[Claimed, ...], sharers: Sharers) -> list[tuple[Claimed, ...]]:
    """Groups a pod's devices, so that it makes no difference which of a group a measurement is of."""
    groups: dict[tuple[str, ...], list[Claimed]] = {}
    for device in devices:
        uids = [pod.uid for pod in sharers[device.name]]
        groups.setdefault((device.resource, device.card, device.name * bool(device.share), *uids), []).append(
            device
        )
    return [tuple(group) for group in groups.values()]


def means(holder: Holder, read_ms: int, pod: Pod, group: tuple[Claimed, ...], sharers: Sharers) -> bool:
    """Whether a label on a device of the right card and size says that it is one of `group`."""
    if read_ms < pod.bound_ms or holder.namespace not in ("", pod.namespace):
        return False
    meant = [device for device in group if holder.device in ("", device.name.rpartition("/")[2])]
    if not (holder.pod and meant):
        return any(holder.claim in ("", device.claim) for device in meant)
    # The exporter names one of a device's pods. That will do, unless that pod has another like it.
    return any(
        (holder.namespace, holder.pod) == (other.namespace, other.name)
        and holder.uid in ("", other.uid)
        and read_ms >= other.bound_ms
        and (holder.device or not _has_lookalike(other, group))
        for other in sharers[group[0].name]
    )


def _has_lookalike(pod: Pod, group: tuple[Claimed, ...]) -> bool:
    names, first = {device.name for device in group}, group[0]
    return bool(pod.plain_requests()) or any(
        device.name not in names
        and mig_slices(device.resource) == mig_slices(first.resource)
        and (device.card == first.card or not (device.card and first.card))
        for device in pod.devices
    )
