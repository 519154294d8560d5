"""The cloud's invoices as the ledger keeps them, and how each ties out to the books."""

from msgspec import Struct

from common.amounts import Amount, SignedAmount
from common.billing import Month
from common.times import Timestamp


class Invoice(Struct, frozen=True, order=True):
    """What one cloud billed one account for one billing period."""

    month: Month
    cloud: str  # empty if the bill does not show it, and so is the account
    account: str
    currency: str

    def __str__(self) -> str:
        return " ".join(filter(None, (self.cloud or "Invoice", self.account, self.month)))


class BillPart(Struct, frozen=True, kw_only=True):
    """One file's lines of one invoice."""

    invoice: Invoice
    file: str
    format: str
    by_day: bool | None  # whether no line of running time is shorter; null if there is none
    digest: str  # of its lines with their amounts, in any order
    content_id: str  # of its pieces
    lines: int
    billed: SignedAmount
    period_start: Timestamp  # of the lines that can be booked
    period_end: Timestamp


class BillPiece(Struct):
    """A piece of a part's lines, summed and packed for Fallow's own use."""

    summary: str
    cluster: str  # whose topic keeps it
    content_id: str
    piece: int
    pieces: int
    packed: bytes


class TieOutItem(Struct, frozen=True):
    what: str
    cost: SignedAmount
    instances: tuple[str, ...] = ()  # the dearest few


class BookedCost(Struct, frozen=True):
    """In the ledger's currency."""

    usage_month: Month
    cluster: str
    currency: str
    cost: SignedAmount


class TieOut(Struct, kw_only=True):
    """In the invoice's currency. `teams` and the three lists add up to `billed`, exactly."""

    invoice: Invoice
    month: Month  # the invoice's or, if that was closed, the first that was open
    files: list[str]  # the first few
    billed: SignedAmount
    teams: SignedAmount = "0"  # before any overhead is spread
    platform: list[TieOutItem] = []
    outside: list[TieOutItem] = []
    unexplained: list[TieOutItem] = []
    booked: list[BookedCost] = []  # `teams` and `platform`, as the ledger has them
    rates: dict[str, dict[str, Amount]] = {}  # what 1 of its currency was worth, by currency and day
