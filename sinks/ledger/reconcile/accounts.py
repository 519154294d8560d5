"""Where each invoice's money goes, apart from what booked hours get."""

from collections import Counter, defaultdict
from enum import StrEnum
from typing import NamedTuple

from schemas.events.invoices import Invoice


class Platform(StrEnum):
    """A charge's id holds the name."""

    UNUSED = "unused commitments"
    CREDIT = "credits"
    NO_NODE = "instances' time with no node"


class Outside(StrEnum):
    NO_GPU = "instances with no GPU that the bill shows"
    NO_CLUSTER = "GPU instances that are in no cluster"
    OTHER_COMMITMENTS = "commitments for other instances"
    OTHER_CLOUD = "credits and commitments on a cloud that no cluster is on"
    BEFORE = "time before Fallow watched"
    TO_COME = "paid in advance, for hours to come"
    AMORTISED = "paid in advance, less what is spread over this invoice's use"
    ROUNDING = "rounding of lines to 9 places"


class Unexplained(StrEnum):
    UNWATCHED = "time that the ledger has not booked"
    NO_FEE = "time under a commitment whose fee is on no bill yet"
    NO_HOURS = "fees of Capacity Blocks whose hours are on no bill yet"
    LATE = "late lines that wait for the invoice of their own month"
    NO_LINE = "discounts and corrections of time that is on no bill yet"
    UNTRACED = "a remainder that Fallow cannot trace"
    NOT_BOOKED = "not booked yet, which `fallow ledger reconcile` with no selection does"


class Owed(NamedTuple):
    """By the platform."""

    invoice: Invoice
    what: Platform
    time_ms: int
    cluster: str  # empty if it is of all that the invoice bills


class Accounts:
    """In each invoice's currency."""

    def __init__(self) -> None:
        self.platform = Counter[Owed]()
        # By invoice and what it is, and then by instance, if it has one.
        self.outside = defaultdict[tuple[Invoice, str], Counter[str]](Counter)
        self.unexplained = defaultdict[tuple[Invoice, str], Counter[str]](Counter)
