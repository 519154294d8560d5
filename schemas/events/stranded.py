"""Events of the stranded family: a job waits although enough GPUs are free."""

from typing import Literal

from msgspec import Struct

from common.amounts import Amount
from common.times import Timestamp
from schemas.events.cloudevents import CloudEvent

JobKind = Literal["pod", "workload", "shape", "podgroup"]
# The job has started, has gone, has room at last, no longer has enough free GPUs, has a node coming,
# or is held by its queue or scheduler for something other than room.
CloseReason = Literal["placed", "gone", "fits", "shortage", "launching", "held"]


class Release(Struct):
    """An idle pod in an unblocking plan."""

    namespace: str
    pod: str
    pod_uid: str
    node: str
    gpus: float  # cards
    priority: int
    idle_since: Timestamp
    do_not_disrupt: bool


class RunningPod(Struct):
    """A pod that stands in the job's way."""

    namespace: str
    pod: str
    pod_uid: str
    node: str
    gpus: float  # cards


class Move(RunningPod):
    """A pod whose controller would make it again, and a node that would have room for it."""

    to_node: str


class Seat(Struct):
    """Pods of one set on one node."""

    pod_set: str
    node: str
    pods: int


class FabricEvidence(Struct):
    """The smallest imported test that covers a placement's nodes, or untested if none does.

    Among tests of one size, all_reduce is preferred, and then the slowest.
    """

    status: Literal["tested", "untested"]
    bus_gb_per_second: float | None = None
    collective: str | None = None
    tested_nodes: int | None = None  # more than the placement has, if the test spanned others too
    source: str | None = None


class Placement(Struct):
    domain: dict[str, str]  # the labels of the narrowest domain that holds it all
    seats: list[Seat]
    fabric: FabricEvidence


class Backfill(Struct):
    """What could run on the fragments meanwhile, outside the domains that the job is nearest to getting."""

    gpus: int
    largest_pod_gpus: int
    keep_clear: list[dict[str, str]]  # their labels; empty if the job would not fit even an empty cluster


class Stranded(Struct):
    """What every event of the family says. GPUs are counted in units of `resource`."""

    summary: str
    kind: JobKind
    namespace: str  # empty for a standing shape
    name: str
    uid: str
    team: str | None
    shape: str
    priority: int
    since: Timestamp
    resource: str
    requested_gpus: int
    free_gpus: int
    placeable_gpus: int
    largest_fit_gpus: int
    level: str
    cause: str
    cost_per_hour: Amount | None
    currency: str | None
    list_price: bool
    quota_blocked: bool | None  # null where no quota is known to apply
    unmodelled: list[str]
    unblock: list[Release]
    unblock_exact: bool  # no plan is less disruptive; with no plan, that there is none
    placement: Placement | None  # where the job would go once `unblock` or `moves` is carried out
    backfill: Backfill
    moves: list[Move] = []  # where no release would do. They are advice, and nothing acts on them.
    moves_exact: bool = False  # no moves are fewer; with none, and no release, that none would do
    awaits: list[RunningPod] = []  # failing both, pods whose end would make room
    never_fits: bool = False  # not even if the nodes that it may use were empty


class NoLongerStranded(Stranded, kw_only=True):
    """The figures are the last that held."""

    reason: CloseReason


class StrandedOpened(CloudEvent, tag="fallow.stranded.opened"):
    """A waiting job has enough free GPUs by count, but no valid placement."""

    data: Stranded


class StrandedUpdated(CloudEvent, tag="fallow.stranded.updated"):
    """The job is still stranded, but the cause or a plan has changed, or after 15 minutes the figures."""

    data: Stranded


class StrandedClosed(CloudEvent, tag="fallow.stranded.closed"):
    """The job is no longer stranded."""

    data: NoLongerStranded


StrandedEvent = StrandedOpened | StrandedUpdated | StrandedClosed
