"""The topology map: racks, nodes and cards by state, and the jobs that wait."""

from typing import Literal

from msgspec import Struct

from common.times import Timestamp
from fallow.dashboard.responses.common import CardsByState, Freshness, Page, PageNumber, PageSize, Range, Text
from schemas.events.jobs import Wait
from schemas.events.ledger import State
from schemas.events.stranded import JobKind, Stranded
from schemas.records.objects import Outcome


class TopologyQuery(Struct, frozen=True, kw_only=True):
    search: Text = ""  # for a node's name, model, taints or domain, or a pod on it
    state: State | None = None  # only nodes with some of a card in this state
    page: PageNumber = 1
    page_size: PageSize = 128  # nodes


class WaitingQuery(Struct, frozen=True, kw_only=True):
    page: PageNumber = 1
    page_size: PageSize = 25


class ShapesQuery(Struct, frozen=True, kw_only=True):
    range: Range = "24h"


class CardPart(Struct):
    state: State
    share: float  # of the card
    namespace: str | None  # of the pod that holds it
    pod: str | None
    gpu_percent: float | None  # of that pod


class Card(Struct):
    """Kubernetes does not say which card a pod has, so a card's place in its node means nothing."""

    state: State  # that of the largest share
    parts: list[CardPart]  # more than one under MIG or time-slicing; the shares add up to 1


class MapNode(Struct):
    name: str
    gpu_model: str | None
    condition: Literal["ready", "cordoned", "not_ready"]
    cards: list[Card]


class Domain(Struct):
    """A rack, or whatever the narrowest level above a node is."""

    name: str  # the values of `labels`, joined with " / "; empty for nodes with none
    labels: dict[str, str]  # widest first
    total_nodes: int  # like `by_state`, of the whole domain
    by_state: CardsByState
    nodes: list[MapNode]  # those on this page


class Topology(Struct):
    freshness: Freshness
    levels: list[str]  # node labels, widest first
    by_state: CardsByState  # of the whole cluster
    domains: list[Domain]
    total: int  # nodes on all pages, after the filters
    page: int
    pages: int
    page_size: int


class WaitingJob(Struct):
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
    stranded: int  # of the jobs on all pages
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
