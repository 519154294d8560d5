"""Records of the lifecycle topic: which nodes have GPUs, and which pods hold them."""

from collections import Counter
from fractions import Fraction
from math import ceil, lcm
from typing import Annotated

from msgspec import Meta, Struct, field

from common.amounts import Amount
from common.interning import intern_fields, shared
from common.times import Instant
from schemas.records.ownership import Ownership
from schemas.records.prices import Price
from schemas.records.scheduling import MAX_AMOUNT, mig_slices
from schemas.settings.policies import Rule, WindowMinutes

# Every number in a record has a limit, since a checkpoint holds only 64 bits.
Count = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Positive = Annotated[int, Meta(ge=1, le=MAX_AMOUNT)]
Signed = Annotated[int, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]

SIMULATED = "simulated://"  # starts the provider ID of a node that does not exist
# Pods may share each of a node's parts in pieces, and an hour of those in milliseconds must fit in 64 bits.
MOST_NODE_PARTS, MOST_PIECES = 25_000_000, 100_000
MOST_SHARE_PARTS = 10**6
_SharePart = Annotated[int, Meta(ge=1, le=MOST_SHARE_PARTS)]
Share = tuple[_SharePart, _SharePart]  # of a card: numerator and denominator
CardPrice = Annotated[Amount, Meta(max_length=200)]


class Change(Struct, kw_only=True, tag_field="type", tag=str.lower, omit_defaults=True):
    """Changes apply in the order of (`time_ms`, `sequence`). The same pair twice is a repeat."""

    # Topics and checkpoints go by the names of classes and fields. To rename one, pin its `tag` or `name`.

    time_ms: Instant
    sequence: Count = 0

    @classmethod
    def tag(cls) -> str:
        return str(cls.__struct_config__.tag)


class Pool(Struct, frozen=True):
    """The devices that a node offers under one resource name."""

    allocatable: Count  # in units of the resource
    devices: Count  # cards, MIG instances or partitions behind those units
    replicas: Positive = 1  # units for each device, under time-slicing or MPS
    slices: Count = 0  # of each MIG instance or partition; 0 for whole cards
    is_inferred: bool = False  # no label gives its replicas: it has more units than there are cards

    @property
    def units(self) -> int:
        """With those of failed devices. `devices` is rounded up where the replicas are not yet right."""
        is_healthy = ceil(self.allocatable / self.replicas) >= self.devices
        return self.allocatable if is_healthy else self.devices * self.replicas

    def share_of_card(self, card_slices: int) -> Fraction:
        """Of one unit."""
        return Fraction(self.slices or card_slices, card_slices * self.replicas)


def pool_of(pools: dict[str, Pool], resource: str) -> Pool:
    """A pod goes on holding a resource that is no longer advertised. Its name then says its size."""
    return pools.get(resource) or Pool(allocatable=0, devices=0, slices=mig_slices(resource))


class Node(Change, kw_only=True):
    """A node with GPUs, sent again whenever any of this changes."""

    node: str
    uid: str
    cards: Positive
    card_slices: Positive  # that one card can be cut into: under MIG, its compute slices
    pools: dict[str, Pool]
    schedulable: bool  # ready, and not cordoned
    price: Price | None
    gpu_model: str = ""
    card_memory_mib: Count = 0  # 0 if no label says
    provider_id: str = ""
    instance_type: str = ""
    capacity_type: str = ""
    region: str = ""
    node_pool: str = ""
    mps: bool = False  # its shared cards are behind one MPS server
    proven_cards: Count = 0  # it has at least these
    is_open: bool = False  # the exporter's cards decide the count, and what a unit is
    by_exporter_alone: bool = False  # nothing else gives that many cards; only a node fold knows this
    card_hour: CardPrice = "0"  # what each card adds to the price, where that goes by the card
    layer: str = ""  # the sharing layer that hands out its cards

    def __post_init__(self) -> None:
        self.pools, self.price = shared("pools", self.pools), shared("price", self.price)
        intern_fields(self, "node", "uid", "gpu_model", "provider_id", "instance_type", "region")

    @property
    def is_guess(self) -> bool:
        return self.is_open and self.cards > self.proven_cards

    @property
    def parts_per_card(self) -> int:
        """Each unit of each pool is a whole number of these."""
        return self.card_slices * lcm(*(pool.replicas for pool in self.pools.values()))

    def pool(self, resource: str) -> Pool:
        return pool_of(self.pools, resource)


class Standby(Struct, frozen=True, omit_defaults=True):
    """Somebody's decision that a pod may sit idle."""

    reason: str
    until_ms: Instant | None = None


class Claimed(Struct, frozen=True, omit_defaults=True):
    """A device held through a DRA claim or a sharing layer. Pods that name the same one share it."""

    name: str  # under DRA, as pool/device
    resource: str
    claim: str  # empty under a layer
    card: str = ""  # the UUID of the card that it is, or is cut from; empty if that is not certain
    # The resource that it uses up a unit of. Empty if another pod stands for that unit.
    takes: str = ""
    share: Share | None = None  # under a layer, the fraction of the card that the pod was given


class Pod(Change, kw_only=True):
    """A bound pod that holds GPUs, sent again whenever any of this changes."""

    node: str
    uid: str
    namespace: str
    name: str
    bound_ms: Instant
    requests: dict[str, Positive]
    team: str = ""
    cost_centre: str = ""
    workload: str = ""  # its top owner, as Kind/name
    booked_as: str = ""  # the workload that a label or the config names, for the ledger alone
    attempt: Count = 0  # how often its GPU containers have started over
    standby: Standby | None = None
    ownership: Ownership | None = field(name="custody", default=None)
    rule: Rule | None = None  # of today's config. The fold knows whether it applies to this pod.
    devices: tuple[Claimed, ...] = ()  # each is one unit of `requests`
    privileged: bool = False  # or it names its own visible devices

    def __post_init__(self) -> None:
        self.requests, self.rule = shared("units", self.requests), shared("rule", self.rule)
        intern_fields(self, "uid", "name", "namespace", "node", "team", "workload")

    def plain_requests(self) -> dict[str, int]:
        """The units for which Kubernetes does not say which device they are."""
        if not self.devices:
            return self.requests
        return dict(Counter(self.requests) - Counter(device.resource for device in self.devices))

    def sees_all_cards(self, node: Node) -> bool:
        """Whether it can work on a card that it was not given."""
        return self.privileged or (
            node.mps and any(node.pool(each).replicas > 1 for each in self.plain_requests())
        )

    def units_taken(self) -> dict[str, int]:
        """What the node's pools have less because of this pod. Over a node's pods, nothing counts twice."""
        if not self.devices:
            return dict(self.requests)
        taken = Counter(self.plain_requests())
        taken.update(device.takes for device in self.devices if device.takes)
        return dict(taken)


class Ended(Change, kw_only=True):
    """The pod or node with this UID has finished or is gone."""

    node: str
    uid: str


class Lost(Change, kw_only=True):
    """The pod or node went while nobody watched. It counts until `noticed_ms`, as an estimate."""

    node: str
    uid: str
    noticed_ms: Instant


class Relisted(Change, kw_only=True):
    """The connector has started and sent all that exists. Whatever it did not send again is lost."""

    noticed_ms: Instant


class Rules(Change, kw_only=True):
    """The settings that the folds decide by. As a record, they change at a fixed minute."""

    cluster: str
    threshold: Annotated[float, Meta(gt=0, le=1)]
    window_minutes: WindowMinutes
    max_sample_gap_ms: Positive
    provisional_minutes: Count  # between statements of the open hour; 0 for none
    policies: tuple[str, ...] = ()  # the ids of the reclaim rules
    policies_from_ms: Instant = 0  # when those that are new came into force
    usage: bool = False  # whether to write the usage and census topics


class Stop(Change, kw_only=True):
    """The end of a replay. The books close, and findings stay as they are."""


LifecycleRecord = Node | Pod | Ended | Lost | Relisted | Rules | Stop
