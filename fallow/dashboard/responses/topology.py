"""The topology map: racks, nodes and cards by state, and the jobs that wait."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from common.times import Timestamp
from fallow.dashboard.responses.common import CardsByState, Freshness, Page, PageNumber, PageSize, Range, Text
from schemas.events.jobs import Wait
from schemas.events.ledger import State
from schemas.events.stranded import JobKind, Move, Placement, Release, RunningPod, Stranded
from schemas.records.objects import Outcome

JOBS_ON_A_PAGE = 10  # of the dashboard, where each comes with its plan


class TopologyQuery(Struct, frozen=True, kw_only=True):
    search: Text = ""  # for a node's name, model, taints or domain, or a pod on it
    state: State | None = None  # only nodes with some of a card in this state
    # The `id` of a waiting job, to mark what it could use. Where the nodes fill more than a page, only those
    # with free cards for it or with pods of its plan are given, or failing any, those that it may use.
    job: Annotated[str, Meta(max_length=400)] = ""
    page: PageNumber = 1
    page_size: PageSize = 128  # nodes


class WaitingQuery(Struct, frozen=True, kw_only=True):
    search: Text = ""  # for its namespace/name, team, shape or queue, or a pod of it
    page: PageNumber = 1
    page_size: PageSize = 25


class ShapesQuery(Struct, frozen=True, kw_only=True):
    range: Range = "24h"


class CardPart(Struct, gc=False):  # a page has thousands, which would set the collector going
    state: State
    share: float  # of the card
    namespace: str | None  # of the pod that holds it
    pod: str | None
    gpu_percent: float | None  # of that pod
    usable: bool = False  # by the query's `job`, as things are


class Card(Struct, gc=False):
    """Kubernetes does not say which card a pod has, so a card's place in its node means nothing."""

    state: State  # that of the largest share
    parts: list[CardPart]  # more than one under MIG or time-slicing; the shares add up to 1


class MapNode(Struct):
    name: str
    gpu_model: str | None
    condition: Literal["ready", "cordoned", "not_ready"]
    cards: list[Card]
    taints: list[str]  # that keep pods off, but for those that `condition` stands for
    may_use: bool | None  # whether the query's `job` may; null without one


class Domain(Struct):
    """A rack, or whatever the narrowest level above a node is."""

    name: str  # the values of `labels`, joined with " / "; empty for nodes with none
    labels: dict[str, str]  # widest first
    total_nodes: int  # like `by_state`, of the whole domain
    by_state: CardsByState
    nodes: list[MapNode]  # those on this page


class UsableModel(Struct):
    """The nodes of one model that a job may use, by its selectors, tolerations and flavors."""

    gpu_model: str
    nodes: int
    cards: int
    free_cards: float


class NodeRoom(Struct):
    node: str
    free_cards: float


class KeptOff(Struct):
    """Nodes that a job could use if it tolerated their taints, of which this is one."""

    taint: str
    nodes: int
    free_gpus: int


class QueueQuota(Struct):
    """Amounts are as the scheduler counts them, so CPU is in millicores."""

    queue: str
    part: str  # a flavor, `non-preemptible`, or empty
    resource: str
    asked: int
    limit: int
    used: int
    left: int  # with what it may borrow, and less what it has lent


class Plan(Struct):
    """What would make room. The fields are those of a stranded job's events."""

    unblock: list[Release] = []
    unblock_exact: bool = True
    moves: list[Move] = []
    moves_exact: bool = True
    awaits: list[RunningPod] = []
    never_fits: bool = False
    placement: Placement | None = None


class Prospect(Struct, kw_only=True):
    """What a waiting job could use, and what would start it. GPUs are in units of `resource`."""

    id: str
    resource: str
    requested_gpus: int
    free_gpus: int
    no_room: str | None  # why it does not fit, in words; null if it does, or a `layer` decides
    models: list[UsableModel]
    free_nodes: int  # that have free cards for it
    roomiest: list[NodeRoom]  # the first few of those
    kept_off: list[KeptOff]
    queue: str | None
    quota: list[QueueQuota]  # of GPUs, and of whatever else is short
    quota_blocked: bool | None  # null where no quota is known to apply
    held: str | None  # why it would not be admitted if there were room, in words
    layer: str | None  # the sharing layer that decides where it fits
    unmodelled: list[str]
    room_is_coming: bool  # a node is launching, or the scheduler is clearing one
    plan: Plan | None  # null under a layer
    plan_frees_quota: bool  # it lacks quota, which the pods to release or to await would give back


class Topology(Struct):
    freshness: Freshness
    levels: list[str]  # node labels, widest first
    by_state: CardsByState  # of the whole cluster
    domains: list[Domain]
    total: int  # nodes on all pages, after the filters
    page: int
    pages: int
    page_size: int
    job: Prospect | None  # the query's, if it still waits


class WaitingJob(Struct):
    id: str  # kind/namespace/name, for the topology's `job`
    kind: JobKind  # a Kueue Workload, a standing shape from the config, or a PodGroup of Volcano or KAI
    namespace: str
    name: str
    team: str | None
    shape: str
    priority: int
    since: Timestamp
    wait_seconds: int
    cause: Literal["shortage", "fragmentation", "quota", "other"]
    stranded: Stranded | None  # with its unblocking plan, if enough GPUs are free by count


class Waiting(Struct):
    freshness: Freshness
    total: int  # whatever the search
    stranded: int  # of those
    jobs: Page[WaitingJob]  # stranded first, then by the longest wait


class ShapeRow(Struct):
    shape: str
    started: int  # jobs
    wait_p50_seconds: float | None
    wait_p95_seconds: float | None
    wait_seconds: Wait  # of all its jobs, by cause
    gpu_hours: dict[Outcome, float]  # of jobs that ended


class JobShapes(Struct):
    freshness: Freshness
    range: Range
    shapes: list[ShapeRow]  # those that waited longest first
    since: Timestamp | None = None  # the range is widened to start on the hour
