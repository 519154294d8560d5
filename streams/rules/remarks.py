"""What must be said of a node for its figures not to mislead. Every report words it from here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from common.words import counted, first_few, printable
from schemas.events.remarks import NodeRemark, Remark, RemarkKind
from schemas.records.objects import NodeInfo

_HEADINGS: dict[RemarkKind, str] = {
    "unknown_accelerator": "Not accounted for, since Fallow does not know these accelerators",
    "unlisted_cards": "Not accounted for, since no label or resource shows these cards, only the exporter",
    "guessed_count": "The count of cards is a guess, since no label, instance type or exporter gives it",
    "unrequested_work": "Booked as free, but working although no pod has asked for it",
    "fault": "Faults of cards",
}


def remarks_on(host: NodeInfo) -> list[Remark]:
    return list(_remarks(host))


def notes_of(remarks: Iterable[tuple[str, Remark]]) -> list[str]:
    """A sentence for each kind. Each remark comes with its node."""
    nodes: dict[RemarkKind, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, remark in sorted(set(remarks)):
        nodes[remark.kind][remark.about].append(node)
    listed = {
        kind: first_few(f"{about} on {first_few(on)}" for about, on in sorted(own.items()))
        for kind, own in nodes.items()
    }
    return [printable(f"{heading}: {listed[kind]}.") for kind, heading in _HEADINGS.items() if kind in listed]


def notes_over(told: Iterable[NodeRemark]) -> list[str]:
    """Of all that was told in a period, in its order."""
    last = {(each.node_uid, each.kind, each.about, each.since): each for each in told}
    return notes_of(
        (each.node, Remark(each.kind, each.about)) for each in last.values() if each.until != each.since
    )


def notes_on(hosts: Iterable[NodeInfo]) -> list[str]:
    return notes_of((host.name, remark) for host in hosts for remark in _remarks(host))


def _remarks(host: NodeInfo) -> Iterator[Remark]:
    for name in host.unknown_accelerators:
        yield Remark("unknown_accelerator", name)
    if host.unlisted_cards:
        yield Remark("unlisted_cards", counted(host.unlisted_cards, "card"))
    if host.is_open and host.cards > host.proven_cards:
        yield Remark("guessed_count", counted(host.cards, "card"))
    for device in host.unrequested:
        yield Remark("unrequested_work", device)
    for device, fault in host.faults.items():
        yield Remark("fault", f"{device} ({fault})")
    for resource, pool in host.pools.items():
        if pool.allocatable and (failed := pool.devices - -(-pool.allocatable // pool.replicas)) > 0:
            yield Remark("fault", f"{failed} of {resource} marked unhealthy")
