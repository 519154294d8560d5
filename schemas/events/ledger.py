"""What the ledger holds, and the events of the ledger topic, from which all of it can be rebuilt."""

import hashlib
from enum import StrEnum
from typing import Literal, get_args

import msgspec
from msgspec import Struct

from common.amounts import Amount, SignedAmount
from common.billing import Month
from common.times import Timestamp
from schemas.events.cloudevents import CloudEvent
from schemas.events.invoices import BillPart, BillPiece, TieOut
from schemas.events.remarks import NodeRemark
from schemas.records.prices import Price, PriceSource, Purchase

State = Literal["busy", "idle", "standby", "unmeasured", "free", "stranded", "unavailable"]
STATES: tuple[State, ...] = get_args(State)
HELD_STATES = STATES[:4]
# Money with no GPU time. It is its team's or, if it has none, the platform's.
EntryState = Literal[State, "charge"]
CHARGE: EntryState = "charge"

# Who bears the cost of what no pod held.
Overhead = Literal["platform", "gpu-hours", "even"]
AdjustmentKind = Literal["reprice", "reattribute", "reconcile", "backfill", "charge", "undo"]
# `retried` ends one attempt of a pod that goes on. `unknown` is a pod that went while nobody watched.
PodOutcome = Literal["succeeded", "failed", "failed_start", "preempted", "retried", "stopped", "unknown"]
Source = Literal["kubernetes", "dcgm", "karpenter"]


CLOSE_KEY_PREFIX = "close/"


class Doubt(StrEnum):
    """What a month may be closed in spite of."""

    GAPS = "gaps"
    ESTIMATES = "estimates"
    UNPRICED = "unpriced"
    UNEXPLAINED = "unexplained"


class Entry(Struct, kw_only=True, gc=False):
    """The time that one pod, or nobody, spent in one state at one price."""

    id: str
    namespace: str
    pod: str
    team: str
    cost_centre: str = ""
    state: EntryState
    gpu_seconds: Amount
    cost: Amount | None
    currency: str | None
    node_hour_price: Amount | None
    price_source: PriceSource | None
    price_name: str | None = None
    purchase: Purchase | None = None
    list_price: bool = False  # the cost is an estimate
    estimated: bool  # the pod or node went while nobody watched
    workload: str
    pod_uid: str
    attempt: int = 0  # how often the pod's GPU containers had started over
    node_uid: str
    provider_id: str
    capacity_type: str
    instance_type: str
    region: str
    node_pool: str
    gpu_model: str
    person: str = ""  # whose pod it is. It must stay the last field: see digest_of


class Capacity(Struct, gc=False):
    """A stretch of time in which one machine had so many cards, at one price."""

    start: Timestamp
    end: Timestamp
    node_uid: str
    cards: int
    price: Price | None


class Statement(Struct, kw_only=True):
    """A node's hour. Its entries add up to its capacity's cards x time and price x time, exactly."""

    summary: str
    id: str  # shared by the provisional statements of the hour and its final one
    cluster: str
    node: str
    period_start: Timestamp
    period_end: Timestamp
    provisional: bool
    gpu_seconds: Amount
    cost: Amount | None  # null if unpriced, or if the currency changed within the hour
    capacity: list[Capacity] = []
    entries: list[Entry]


class Hour(Struct):
    """A cluster was watched for this part of a clock hour, and all of its final statements are sent."""

    summary: str
    cluster: str
    period_start: Timestamp
    period_end: Timestamp
    statements: int


class Gap(Struct):
    """A connector was out, so what is booked for this time may lack what only it could have seen."""

    summary: str
    cluster: str
    source: Source
    period_start: Timestamp
    period_end: Timestamp


class NodeLabels(Struct):
    """A GPU node's labels from now on, so that it can be priced again later."""

    summary: str
    cluster: str
    node: str
    node_uid: str
    since: Timestamp
    labels: dict[str, str]


class Ending(Struct):
    """How one attempt of a GPU pod ended."""

    summary: str
    cluster: str
    namespace: str
    pod: str
    pod_uid: str
    attempt: int
    outcome: PodOutcome


class Saving(Struct, kw_only=True):
    """What one action brought on one node, within one clock hour. It is no part of any cost."""

    summary: str
    id: str
    cluster: str
    kind: Literal["released", "realised"]
    spell: str  # of the action that caused it
    namespace: str
    workload: str
    team: str
    node: str
    period_start: Timestamp
    period_end: Timestamp
    gpu_seconds: SignedAmount
    amount: SignedAmount | None  # null if unpriced
    currency: str | None
    list_price: bool
    ended: str | None = None  # why, in the last one


class Adjustment(Struct, frozen=True):
    """One run of a command that corrects the ledger."""

    id: str
    kind: AdjustmentKind
    made: Timestamp
    by: str
    reason: str
    undoes: str | None = None  # the id of another adjustment
    follows_bills: bool = False  # it makes the books follow the stored bills


class Correction(Struct, kw_only=True):
    """An adjustment's part in one statement, or a charge, which has no node and no statement but itself.

    It books the same GPU time that it reverses, unless it ends an estimated node or undoes that.
    """

    summary: str
    id: str
    adjustment: Adjustment
    statement_id: str
    cluster: str
    node: str
    period_start: Timestamp
    period_end: Timestamp
    billing_month: Month | None  # null for the month of its period
    reverses: list[Entry]
    books: list[Entry]


class Reconciled(Struct, kw_only=True):
    """A step of a reconciliation: first the parts that come and go, and at last the tie-outs."""

    summary: str
    id: str
    cluster: str  # whose topic keeps it
    revision: int  # counts the steps of the whole ledger
    adjustment: Adjustment
    removed: list[BillPart] = []
    added: list[BillPart] = []
    tie_outs: list[TieOut] = []
    is_finished: bool = False


class ClosedTotal(Struct, frozen=True):
    cluster: str
    currency: str | None
    gpu_seconds: SignedAmount
    cost: SignedAmount


class ClosedSavings(Struct):
    """A cluster's savings come hour by hour. A close holds these of this hour, and whole earlier hours."""

    hour: Timestamp
    ids: list[str]
    # Counted back from that hour, less those that an earlier close holds. An older close has null: all.
    earlier_hours: list[int] | None = None


class Close(Struct, kw_only=True):
    """A month is frozen."""

    month: Month
    time_zone: str
    closed: Timestamp
    by: str
    overhead: Overhead
    accepted: list[str]  # what was less than certain, in words
    retired: dict[str, Timestamp]  # clusters that were not waited for, and how far each had got
    totals: list[ClosedTotal]
    tie_outs: list[TieOut] = []
    savings: dict[str, ClosedSavings] | None = None  # by cluster; null in an older close, which holds all


class ClosePart(Struct):
    """Says which of a cluster's statements a closed month holds. Any other is late."""

    summary: str
    close: Close
    cluster: str
    part: int
    covered: list[tuple[str, Timestamp, Timestamp]]  # node, start and end


class LedgerStatement(CloudEvent, tag="fallow.ledger.statement"):
    """A node's hour, or the part of it so far."""

    data: Statement


class LedgerHour(CloudEvent, tag="fallow.ledger.hour"):
    """It follows the hour's statements, and comes even if there are none."""

    data: Hour


class LedgerGap(CloudEvent, tag="fallow.ledger.gap"):
    """A connector is back from an outage. `time` ends the minute in which that began."""

    data: Gap


class LedgerNode(CloudEvent, tag="fallow.ledger.node"):
    """A GPU node is new, or its labels have changed."""

    data: NodeLabels


class LedgerRemark(CloudEvent, tag="fallow.ledger.remark"):
    """A node has something that its statements do not show, or no longer has."""

    data: NodeRemark


class LedgerEnding(CloudEvent, tag="fallow.ledger.ending"):
    """A GPU pod has ended, or its containers have started over."""

    data: Ending


class LedgerSaving(CloudEvent, tag="fallow.ledger.saving"):
    """An action has freed GPUs, or let a node go."""

    data: Saving


class LedgerCorrection(CloudEvent, tag="fallow.ledger.correction"):
    """A node's hour has another price, or is charged to somebody else."""

    data: Correction


class LedgerBill(CloudEvent, tag="fallow.ledger.bill"):
    """A bill's lines have been stored."""

    data: BillPiece


class LedgerReconciled(CloudEvent, tag="fallow.ledger.reconciled"):
    """Other bills are in force, or the books have followed them."""

    data: Reconciled


class LedgerClose(CloudEvent, tag="fallow.ledger.close"):
    """A month has been closed."""

    data: ClosePart


LedgerEvent = (
    LedgerStatement
    | LedgerHour
    | LedgerGap
    | LedgerNode
    | LedgerRemark
    | LedgerEnding
    | LedgerSaving
    | LedgerCorrection
    | LedgerBill
    | LedgerReconciled
    | LedgerClose
)


def digest_of(statement: Statement) -> str:
    """One that names no person has the digest that it had before entries could."""
    encoded = msgspec.json.encode([statement.capacity, statement.entries])
    return hashlib.sha256(encoded.replace(b',"person":""}', b"}")).hexdigest()[:16]


def ledger_key(event: LedgerEvent) -> str:
    """The topic is compacted, so only a repeat, or the next provisional statement, may share a key."""
    match event:
        case LedgerStatement(data=statement) if statement.provisional:
            return f"provisional/{statement.node}"
        case LedgerStatement(data=statement):
            return f"{statement.id}/{digest_of(statement)}"
        case LedgerClose():
            return f"{CLOSE_KEY_PREFIX}{event.id}"
    return event.id
