"""Decides which measurements speak for a pod.

Kubernetes says how many units a pod holds, and the exporter's labels say which devices. A unit
that no label accounts for is unmeasured. Shared cards are the exception, because the exporter names
only one of their pods: there, what is true of every card the pod could be on is true of the pod.

Under DRA, Kubernetes also says which card, so only a MIG instance needs a label. A sharing layer's own
record says it too, and there the labels are never used, since they may name any pod.

A pod that can work on any card of its node is quiet only if all the others are at rest.
"""

from functools import reduce
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from schemas.records.gpu_resources import is_shared_by_name
from schemas.records.lifecycle import Claimed, Node, Pod, Pool, Rules
from schemas.records.samples import Holder, card_of
from streams.folds.node.devices import Device
from streams.folds.node.minute_summary import MinuteSummary, Span, summarise
from streams.folds.node.shared_devices import Sharers, alike, means
from streams.rules.work import WORKED


class Track(Struct):
    """Units of one resource that share their measurements for a minute."""

    resource: str
    units: int
    device: str
    spans: list[Span]
    claimed: tuple[Claimed, ...] = ()  # the units, if they are held through DRA or a layer
    summary: MinuteSummary = field(default_factory=MinuteSummary)

    def __post_init__(self) -> None:
        if self.spans and not self.summary.measured_ms:
            self.summary = summarise(self.spans)

    def measured_ms(self, start_ms: int, end_ms: int) -> int:
        if not (spans := self.spans) or (start_ms <= spans[0].start_ms and spans[-1].end_ms <= end_ms):
            return self.summary.measured_ms
        total_ms = 0
        for span in spans:
            if span.start_ms < end_ms and start_ms < span.end_ms:
                total_ms += min(span.end_ms, end_ms) - max(span.start_ms, start_ms)
        return total_ms

    def busy_ms(self, measured_ms: int, threshold: float) -> int:
        return measured_ms if self.summary.peak >= threshold else 0


class KnownDevices(Struct):
    """What is remembered about which shared devices a pod is on."""

    replicas: dict[str, int] = field(default_factory=dict)  # by device
    # Until then its name may still mean the last pod of that name on this node.
    namesake_until_ms: int = 0


class _Agreed(NamedTuple):
    """What is true of a replica that may be on any of a pool's devices."""

    spans: list[Span]  # none unless the devices agree
    summary: MinuteSummary
    devices: list[str]  # whose readings those are


class Attribution:
    """One minute of one node's measurements, ready to be asked about each pod."""

    def __init__(self, devices: dict[str, Device], spans: dict[str, list[Span]], rules: Rules) -> None:
        self._devices = devices
        self._spans = spans
        self._rules = rules
        self._of_any_replica: dict[tuple[str, int, int, int], _Agreed] = {}
        # For each pod, the devices that name it. One that has fallen silent or frozen still does.
        self._naming: dict[tuple[str, str], dict[str, None]] = {}
        for key in sorted(devices):
            named = last = devices[key].holders  # most spans have these very holders
            for span in spans.get(key, ()):
                if span.holders is not last:
                    named += span.holders
            for holder in named:
                self._naming.setdefault((holder.namespace, holder.pod), {})[key] = None

    def tracks(
        self, pod: Pod, where: KnownDevices, node: Node, sharers: Sharers, start_ms: int, end_ms: int
    ) -> list[Track]:
        """Accounts for every unit that the pod holds from `start_ms` to `end_ms`. Updates `where`."""
        named = self._named(pod, start_ms, end_ms)
        tracks: list[Track] = []
        speaking: set[str] = set()  # the devices whose readings are in its tracks
        for group in alike(pod.devices, sharers) if pod.devices else ():
            own = self._find_claimed(pod, group, node, sharers, start_ms, end_ms)
            tracks += _claimed_tracks(group, own)
            speaking.update(own)
            named = {key: spans for key, spans in named.items() if key not in own}
        for resource, units in pod.plain_requests().items():
            pool = node.pool(resource)
            own = {key: spans for key, spans in named.items() if self._may_be_from(key, pool, node)}
            if pool.replicas == 1:
                counts = dict.fromkeys(own, 1)
            else:
                counts = self._locate_replicas(pod, where, own, start_ms)
                counts = {key: count for key, count in counts.items() if self._may_be_from(key, pool, node)}
                own = {key: _clip(self._spans.get(key, []), start_ms, end_ms) for key in counts}

            missing = units - sum(counts.values())
            speaking.update(own)
            if missing < 0:
                # Some label is stale, and there is no telling which. All must be quiet for the pod to be.
                tracks.append(Track(resource, units, resource, reduce(_busier_where_both, own.values())))
            else:
                for key, count in counts.items():
                    tracks.append(Track(resource, count, key, own[key]))
                    named.pop(key, None)
            if missing > 0 and pool.replicas > 1:
                agreed = self._true_of_all(resource, node, start_ms, end_ms)
                tracks.append(Track(resource, missing, resource, agreed.spans, (), agreed.summary))
                speaking.update(agreed.devices)
            elif missing > 0:
                tracks.append(Track(resource, missing, resource, []))
        if (
            pod.sees_all_cards(node)
            and all(track.summary.peak < self._rules.threshold for track in tracks)
            and not self._others_rest(speaking, node, start_ms, end_ms)
        ):
            return [Track(each.resource, each.units, each.device, [], each.claimed) for each in tracks]
        return tracks

    def _others_rest(self, own: set[str], node: Node, start_ms: int, end_ms: int) -> bool:
        """Whether every other device of the node was measured throughout, and showed no work."""
        others = (
            summarise(_clip(self._spans.get(key, []), start_ms, end_ms)) for key in self._devices.keys() - own
        )
        return len(set(map(card_of, self._devices))) >= node.cards and all(
            each.measured_ms == end_ms - start_ms and not each.marks & WORKED for each in others
        )

    def _named(self, pod: Pod, start_ms: int, end_ms: int) -> dict[str, list[Span]]:
        named = {}
        for key in self._naming.get((pod.namespace, pod.name), ()):
            spans = _labelled_for(pod, _clip(self._spans.get(key, []), start_ms, end_ms))
            if spans or _labels_for(pod, self._devices[key]):
                named[key] = spans
        return named

    def _find_claimed(
        self, pod: Pod, group: tuple[Claimed, ...], node: Node, sharers: Sharers, start_ms: int, end_ms: int
    ) -> dict[str, list[Span]]:
        """The devices that may be those of `group`, with what was read of them since the pod was bound."""

        def spans_of(key: str) -> list[Span]:
            return [s for s in _clip(self._spans.get(key, []), start_ms, end_ms) if s.read_ms >= pod.bound_ms]

        card, pool = group[0].card, node.pool(group[0].resource)
        if group[0].share:  # on a card under MIG, it may be on any instance
            return {key: spans_of(key) for key in sorted(self._devices) if card_of(key) == card} or {
                card or group[0].name: []
            }
        if card and not pool.slices:
            return {card: spans_of(card)}

        def is_labelled(labelled: Span | Device) -> bool:
            return any(means(holder, labelled.read_ms, pod, group, sharers) for holder in labelled.holders)

        by_device = {}
        for key in sorted(self._devices):
            if card in ("", card_of(key)) and self._is_from(key, pool):
                spans = list(filter(is_labelled, spans_of(key)))
                if spans or is_labelled(self._devices[key]):
                    by_device[key] = spans
        return by_device

    def _locate_replicas(
        self, pod: Pod, where: KnownDevices, named: dict[str, list[Span]], start_ms: int
    ) -> dict[str, int]:
        """A shared card names one pod at a time, so a pod's place is remembered once it has been named."""
        counts = {key: count for key, count in where.replicas.items() if key in self._devices}
        for key, spans in named.items():
            for span in spans:
                labels = _labels_for(pod, span)
                if start_ms < where.namesake_until_ms and not any(holder.uid for holder in labels):
                    continue
                counts[key] = max(counts.get(key, 0), len({holder.replica for holder in labels}))
                # The first labels are the likeliest to be left over, so they are used but not kept.
                if span.read_ms >= pod.bound_ms + self._rules.max_sample_gap_ms:
                    where.replicas[key] = counts[key]
        return counts

    def _true_of_all(self, resource: str, node: Node, start_ms: int, end_ms: int) -> _Agreed:
        if (key := (resource, id(node), start_ms, end_ms)) not in self._of_any_replica:
            candidates = [each for each in self._spans if self._is_from(each, node.pool(resource))]
            spans = self._agreed(resource, candidates, node, start_ms, end_ms)
            self._of_any_replica[key] = _Agreed(spans, summarise(spans), candidates if spans else [])
        return self._of_any_replica[key]

    def _agreed(
        self, resource: str, candidates: list[str], node: Node, start_ms: int, end_ms: int
    ) -> list[Span]:
        pool = node.pool(resource)
        # Devices of a pool that looks the same must not make up the number.
        lookalikes = [
            other
            for other in node.pools.values()
            if other is pool or (other.allocatable and any(self._is_from(key, other) for key in candidates))
        ]
        each = [_clip(self._spans[key], start_ms, end_ms) for key in candidates]
        busy = {any(span.activity >= self._rules.threshold for span in spans) for spans in each}
        if len(busy) != 1 or not pool.devices or len(candidates) < sum(other.devices for other in lookalikes):
            return []
        # The surplus units may be cards that the exporter leaves out. The pod's card would name some pod.
        is_doubtful = pool.is_inferred and not is_shared_by_name(resource) and busy == {False}
        if is_doubtful and not any(self._devices[key].holders for key in candidates):
            return []
        return reduce(_busier_where_both, each)

    def _is_from(self, key: str, pool: Pool) -> bool:
        device = self._devices[key]
        return device.is_instance == bool(pool.slices) and device.slices in (0, pool.slices)

    def _may_be_from(self, key: str, pool: Pool, node: Node) -> bool:
        """Kubernetes and the exporter can disagree on whether MIG is on. On a node with one kind of
        device that does not matter."""
        if self._devices[key].is_instance == bool(pool.slices):
            return self._is_from(key, pool)
        return all(bool(other.slices) == bool(pool.slices) for other in node.pools.values() if other.devices)


def _claimed_tracks(group: tuple[Claimed, ...], by_device: dict[str, list[Span]]) -> list[Track]:
    resource = group[0].resource
    if len(by_device) > len(group):  # some label is stale, or none says which
        return [
            Track(resource, len(group), group[0].name, reduce(_busier_where_both, by_device.values()), group)
        ]
    places = [*by_device.items(), *((device.name, []) for device in group[len(by_device) :])]
    return [
        Track(resource, 1, key, spans, (device,)) for device, (key, spans) in zip(group, places, strict=True)
    ]


def _labels_for(pod: Pod, labelled: Span | Device) -> list[Holder]:
    """Labels from before the pod was bound cannot mean it."""
    if labelled.read_ms < pod.bound_ms:
        return []
    return [
        holder
        for holder in labelled.holders
        if holder.pod == pod.name and holder.namespace == pod.namespace and holder.uid in ("", pod.uid)
    ]


def _labelled_for(pod: Pod, spans: list[Span]) -> list[Span]:
    """Of one device's spans, in order."""
    labelled, known = [], None
    for span in spans:
        # What was read later under the very same labels means the pod as well.
        if span.holders is known or _labels_for(pod, span):
            labelled.append(span)
            known = span.holders
    return labelled


def _clip(spans: list[Span], start_ms: int, end_ms: int) -> list[Span]:
    if not spans or (start_ms <= spans[0].start_ms and spans[-1].end_ms <= end_ms):
        return spans
    return [
        _cut(span, start_ms, end_ms) for span in spans if span.start_ms < end_ms and start_ms < span.end_ms
    ]


def _cut(span: Span, start_ms: int, end_ms: int, marks: int = 0) -> Span:
    """What is within that time, with any further `marks`."""
    if start_ms <= span.start_ms and span.end_ms <= end_ms and not marks & ~span.marks:
        return span
    cut = replace(span)
    cut.start_ms, cut.end_ms = max(span.start_ms, start_ms), min(span.end_ms, end_ms)
    cut.marks |= marks
    return cut


def _busier_where_both(first: list[Span], second: list[Span]) -> list[Span]:
    return [
        _cut(a, b.start_ms, b.end_ms, b.marks)
        if a.activity >= b.activity
        else _cut(b, a.start_ms, a.end_ms, a.marks)
        for a in first
        for b in second
        if b.start_ms < a.end_ms and a.start_ms < b.end_ms
    ]
