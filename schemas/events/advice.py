"""Advice: what to change and what that is worth. It is never acted on."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from common.amounts import Amount
from common.times import Timestamp
from schemas.events.cloudevents import CloudEvent

AdviceKind = Literal["reclaim", "scale_to_zero", "stalled", "fewer_gpus", "smaller_gpu", "remove_nodes"]
Risk = Literal["low", "medium", "high"]
RISKS: tuple[Risk, ...] = ("low", "medium", "high")
MONTH_HOURS = 730


class WorkloadEvidence(Struct, kw_only=True, tag="workload"):
    """Of all of a workload's replicas and restarts."""

    since: Timestamp
    pods: int
    held_gpus: float
    pools: list[str]  # that its pods are in
    unmeasured_percent: float  # of the time, hour by hour for the pod that was least measured
    last_work: Timestamp | None  # null if none showed
    point_readings: bool  # which miss most of a server's requests
    p99_percent: float | None = None  # of the minutes' peak activity, rounded up; for pods with one device
    peak_memory_mib: float | None = None
    memory_is_reserved: bool = False  # it never changed, so it says what was set aside and not what is needed
    quiet_hours: list[str] = []  # such as `Sat 00:00 to Mon 07:00`, in UTC, if it worked at other times


class PoolEvidence(Struct, kw_only=True, tag="pool"):
    since: Timestamp
    autoscaler: str | None  # null for a pool that none is known to scale
    pool_nodes: int  # that it has now
    pods_placed: int
    pods_pinned: int  # kept on their own nodes, since they have a constraint that is not modelled
    node_names: list[str]  # the first of those that can go
    peak_held_gpus: float
    is_exact: bool  # no placement at all needs fewer nodes


class Item(Struct, kw_only=True):
    """Freed cards are not money saved: only `remove_nodes` has a saving."""

    id: str  # the same for as long as the same change is advised
    kind: AdviceKind
    namespace: str | None  # null for a pool
    name: str  # of the top owner, or of the pool
    owner_kind: str | None = None
    team: str | None = None
    person: str | None = None  # its owner, as chat knows them
    summary: str
    change: str  # the command or patch
    gpus: float  # the cards that it frees
    per_month: Amount | None  # their price over 730 hours
    currency: str | None
    list_price: bool
    risk: Risk
    risk_reason: str
    to: int | str | None = None  # cards a pod; a MIG profile; or a time-sliced share, such as `1/4`
    nodes: int | None = None  # how many can go
    nodes_with_advice: int | None = None  # once the workloads' items are taken
    saving_per_month: Amount | None = None  # 0 for committed nodes
    saving_with_advice_per_month: Amount | None = None
    evidence: WorkloadEvidence | PoolEvidence


def ranked(items: Iterable[Item]) -> list[Item]:
    """By money, and then by cards. Those with no price come last."""
    return sorted(items, key=lambda item: (-Decimal(item.per_month or -1), -item.gpus, item.id))


class PoolUse(Struct, kw_only=True):
    """A pool's cards over time. Each list has a mean for every step from `since`."""

    name: str
    since: Timestamp
    step_minutes: int
    size_gpus: list[float]
    held_gpus: list[float]
    busy_gpus: list[float]
    cost_per_month: Amount | None  # at the period's mean size
    floor_gpus: int  # held for nine tenths of the time by workloads that have no item: worth a commitment
    floor_per_month: Amount | None
    list_price: bool = False


class Lead(Struct):
    """Something that is worth a look, but that the evidence does not prove."""

    namespace: str
    name: str
    team: str | None
    summary: str
    gpus: float  # that the workload holds


class Taken(Struct, kw_only=True):
    """An item whose cards were given up, with what came of it so far."""

    item: Item  # as it was promised
    summary: str
    since: Timestamp
    freed_gpus: float  # the mean since then, which falls if cards are taken up again
    freed_per_month: Amount | None


class Review(Struct, kw_only=True):
    """All that advice says besides its items."""

    summary: str
    since: Timestamp
    until: Timestamp
    currency: str | None
    bill_per_month: Amount | None  # of all priced GPU nodes, at the period's mean
    pools: list[PoolUse]  # the dearest first
    leads: list[Lead] = []
    taken: list[Taken] = []


class ClosedItem(Item, kw_only=True):
    reason: Literal["taken", "dismissed", "lapsed"]
    note: str = ""  # who dismissed it, and why


class Step(Struct, kw_only=True):
    """Nodes that can go once some workloads' items are taken. Those of one pool and cell are alternatives."""

    pool: str
    cell: int  # a large pool is proved in parts
    nodes: int
    gpus: float  # of those nodes. The cards that `needs` free are among them.
    saving_per_month: Amount | None
    list_price: bool = False
    needs: list[str]  # the ids of those items
    risk: Risk  # the highest of its own and theirs
    risk_reason: str  # its own
    change: str


class Advice(Struct):
    items: list[Item]  # the largest `per_month` first
    review: Review
    dismissed: list[ClosedItem] = []
    steps: list[Step] = []


class Target(Struct, kw_only=True):
    """The least risky way to save a share of the bill, or else the most that the evidence allows."""

    summary: str
    is_reached: bool
    currency: str | None
    wanted_per_month: Amount | None  # null if no node has a price
    saving_per_month: Amount  # of the steps alone: what the items free is not money saved
    saving_percent: float  # of the bill
    risk: Risk | None  # null if there is nothing to do
    items: list[Item]  # of workloads, to be taken first
    steps: list[Step]  # the largest saving first


class AdviceOpened(CloudEvent, tag="fallow.advice.opened"):
    """A change is advised. The `subject` is the item's id."""

    data: Item


class AdviceUpdated(CloudEvent, tag="fallow.advice.updated"):
    """The item stands, and its change or worth is another. It also comes once a week."""

    data: Item


class AdviceClosed(CloudEvent, tag="fallow.advice.closed"):
    """The item was taken or dismissed, or its evidence no longer holds."""

    data: ClosedItem


class AdviceReviewed(CloudEvent, tag="fallow.advice.reviewed"):
    """It follows each hour's items."""

    data: Review


AdviceEvent = AdviceOpened | AdviceUpdated | AdviceClosed | AdviceReviewed
