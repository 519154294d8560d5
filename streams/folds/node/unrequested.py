"""Finds the devices that work although no pod has asked for them.

A container can use a card with no request, and so can a process outside Kubernetes. The ledger books such a
card as free, but its node is in use.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from schemas.records.samples import card_of
from streams.folds.node.attribution import Track
from streams.folds.node.minute_summary import Span
from streams.folds.node.occupancy import Stretch
from streams.rules.work import WORKED


class Unclaimed(NamedTuple):
    devices: list[str]  # that speak for no pod
    allowance: int  # how many of them may work for pods whose place is not known


def unclaimed(
    devices: Collection[str], stretches: Iterable[Stretch], tracks: Mapping[str, list[Track]]
) -> Unclaimed:
    for stretch in stretches:
        for pod, _ in stretch.stays:
            if pod.sees_all_cards(stretch.node):
                return Unclaimed([], 0)
    spoken_for, allowance = set(), 0
    for track in chain.from_iterable(tracks.values()):
        spoken_for.add(track.device)
        if track.claimed:
            spoken_for.update(each.card for each in track.claimed if each.share)
        if track.device not in devices:
            allowance += track.units
    return Unclaimed(
        [key for key in devices if key not in spoken_for and card_of(key) not in spoken_for], allowance
    )


def working(
    left: Unclaimed, spans: Mapping[str, list[Span]], since_ms: int, known: Collection[str]
) -> list[str]:
    """A reading from before `since_ms` may be of a pod that has just gone, unless the device is `known`."""
    found = [
        key
        for key in left.devices
        if any(each.marks & WORKED and (key in known or each.read_ms >= since_ms) for each in spans[key])
    ]
    return found if len(found) > left.allowance else []
