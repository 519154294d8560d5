"""Which fraction of which card each bound pod holds, by its layer's own records."""

from dataclasses import dataclass, field
from fractions import Fraction

from connectors.kubernetes.dra.holdings import HeldDevices, may_claim
from connectors.kubernetes.objects import NodeObject, PodObject
from connectors.kubernetes.requests import gpu_requests
from connectors.kubernetes.sharing import registers, reservations
from connectors.kubernetes.sharing.registers import Register
from schemas.records.lifecycle import MOST_SHARE_PARTS, Claimed
from schemas.records.scheduling import GPU

ANNOTATIONS = (
    *(key for layer in registers.LAYERS for key in (layer.register, layer.allocation)),
    *reservations.ANNOTATIONS,
)
_MOST_CARDS = 64  # of one pod


def may_hold_gpus(pod: PodObject) -> bool:
    if reservations.is_placeholder(pod):
        return False
    has_fraction = reservations.asks_for_fraction(pod) or registers.has_allocation(pod)
    return has_fraction or bool(gpu_requests(pod)) or may_claim(pod)


@dataclass
class _OnNode:
    register: Register | None = None
    memory_mib: int = 0  # of a card
    pods: dict[str, PodObject] = field(default_factory=dict)  # by UID; all that ask for GPUs, oldest first
    reserved: dict[str, str] = field(default_factory=dict)  # the card of each group, while it has any pod
    reservations: dict[str, str] = field(default_factory=dict)  # the group of each reservation pod, by UID

    def first_of(self, group: str) -> PodObject | None:
        return next((pod for pod in self.pods.values() if group in reservations.groups_of(pod)), None)


class Fractions:
    """Each method that takes news returns the pods that may hold something else because of it."""

    def __init__(self) -> None:
        self._nodes: dict[str, _OnNode] = {}

    def see_node(self, node: NodeObject, memory_mib: int) -> list[PodObject]:
        own, register = self._nodes.setdefault(node.metadata.name, _OnNode()), registers.register_of(node)
        if (own.register, own.memory_mib) == (register, memory_mib):
            return []
        own.register, own.memory_mib = register, memory_mib
        return list(own.pods.values())

    def forget_node(self, name: str) -> None:
        if own := self._nodes.get(name):
            own.register, own.memory_mib = None, 0
            self._tidy(name)

    def see_placeholder(self, pod: PodObject, *, is_gone: bool) -> list[PodObject]:
        name, uid = pod.spec.node_name, pod.metadata.uid
        if not (name and (groups := reservations.groups_of(pod))):
            return []
        own, card = self._nodes.setdefault(name, _OnNode()), reservations.reserved_card(pod)
        is_news = card and own.reserved.get(groups[0]) != card
        own.reserved |= {groups[0]: card} if card else {}
        own.reservations[uid] = groups[0]
        if is_gone:
            del own.reservations[uid]
            self._tidy(name)
        return list(own.pods.values()) if is_news else []

    def release(self, pod: PodObject, node: str) -> list[PodObject]:
        if not ((own := self._nodes.get(node)) and own.pods.pop(pod.metadata.uid, None)):
            return []
        self._tidy(node)
        return list(filter(None, map(own.first_of, reservations.groups_of(pod))))

    def held_by(self, pod: PodObject, node: str) -> HeldDevices | None:
        """None if it holds no fraction."""
        own = self._nodes.setdefault(node, _OnNode())
        own.pods[pod.metadata.uid] = pod
        requests = gpu_requests(pod)
        resource = max(
            requests, key=requests.__getitem__, default=own.register.layer.cards if own.register else GPU
        )
        if not (requests or registers.has_allocation(pod)):
            devices = _of_groups(pod, own) if reservations.asks_for_fraction(pod) else []
        elif shares := registers.allocated_shares(pod, own.register, own.memory_mib):
            devices = [_fraction(card, card, share, resource, resource) for card, share in shares.items()]
        elif own.register:
            share, uid = registers.requested_share(pod, own.register), pod.metadata.uid
            numbers = range(min(requests.get(resource, 1), _MOST_CARDS))
            devices = [_fraction(f"{uid}/{number}", "", share, resource, resource) for number in numbers]
        else:
            return None
        devices = sorted(devices, key=lambda device: device.name)[:_MOST_CARDS]
        return HeldDevices({resource: len(devices)}, tuple(devices)) if devices else None

    def _tidy(self, name: str) -> None:
        own = self._nodes[name]
        groups = (
            {group for pod in own.pods.values() for group in reservations.groups_of(pod)}
            if own.reserved
            else set()
        )
        for group in own.reserved.keys() - groups - set(own.reservations.values()):
            del own.reserved[group]
        if not own.pods and own == _OnNode():
            del self._nodes[name]


def _of_groups(pod: PodObject, own: _OnNode) -> list[Claimed]:
    """The oldest pod of a group stands for the unit that its reservation pod takes."""
    share, uid = reservations.share_of(pod, own.memory_mib), pod.metadata.uid
    unlabelled = (f"{uid}/{number}" for number in range(reservations.cards_asked(pod)))
    return [
        _fraction(group, own.reserved.get(group, ""), share, GPU, GPU * (own.first_of(group) is pod))
        for group in reservations.groups_of(pod) or unlabelled
    ]


def _fraction(name: str, card: str, share: Fraction, resource: str, takes: str) -> Claimed:
    share = max(share.limit_denominator(MOST_SHARE_PARTS), Fraction(1, MOST_SHARE_PARTS))
    return Claimed(name, resource, "", card, takes, share.as_integer_ratio())
