"""What a reconciliation found. This is also its JSON."""

from enum import StrEnum

from msgspec import Struct

from common.amounts import Amount, SignedAmount
from common.times import Timestamp
from schemas.events.invoices import TieOut


class WhyUnbilled(StrEnum):
    NO_PROVIDER_ID = "no provider ID"
    NO_LINE = "no line"
    OUTSIDE = "outside the bill's period"
    FREE = "billed at nothing"
    WAITS = "waits for another bill"
    NEW = "booked during this run"


class WhyUnbooked(StrEnum):
    UNKNOWN = "not in the ledger"
    MORE_TIME = "more time than is booked"
    NOT_SELECTED = "outside the selection"


class Compared(Struct, kw_only=True):
    """In the ledger's currency. The total of a currency has no instance."""

    instance: str = ""
    cluster: str = ""
    node: str = ""
    currency: str
    gpu_seconds: Amount
    unpriced_gpu_seconds: Amount  # of those, before
    booked_before: Amount
    billed: Amount
    difference: SignedAmount


class Unbilled(Struct, kw_only=True):
    """It keeps the price that it had."""

    instance: str
    cluster: str
    node: str
    why: WhyUnbilled
    currency: str | None
    gpu_seconds: Amount
    cost: Amount | None


class Unbooked(Struct, kw_only=True):
    instance: str
    gpu_type: str
    why: WhyUnbooked
    cost: SignedAmount


class Rest(Struct):
    what: str
    cost: SignedAmount


class BillAccount(Struct, kw_only=True):
    """The given files' whole invoices, amortised. `matched`, `gpu_instances` and `rest` make `total`."""

    files: list[str]
    lines: int
    period_start: Timestamp
    period_end: Timestamp
    currency: str
    total: SignedAmount
    matched: SignedAmount
    gpu_instances: list[Unbooked]
    rest: list[Rest]


class Reconciliation(Struct, kw_only=True):
    selection: str
    totals: list[Compared]
    matched: list[Compared]
    booked_not_billed: list[Unbilled]
    bill: BillAccount | None  # null unless the invoices have one currency
    replaced: list[str]  # the files whose place a reissue has taken
    tie_outs: list[TieOut]
