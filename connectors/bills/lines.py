"""A line of a bill, whichever format it came in."""

import re
from decimal import Decimal
from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from common.times import HOUR_MS
from schemas.records.prices import Purchase

_BY_TIME = re.compile(r"hour|\bhrs?\b|second|month", re.IGNORECASE)
_HOURS = re.compile(r"(1 )?(hours?|hrs?)", re.IGNORECASE)


class LineKind(StrEnum):
    """What a line is for. Ledgers store these by name."""

    RUNNING = "the running time of an instance"
    AMENDMENT = "a discount, credit or correction on an instance"
    COMMITMENT = "a commitment's fee, which the bill does not spread over usage"
    UNUSED = "unused commitments"
    CREDIT = "credits"
    TRAFFIC = "data transfer and other metered use on instances"
    UNNAMED_VM = "scale sets and instances whose lines name no machine"
    UNNAMED_GPU = "GPU instances whose lines name no machine"
    FEE = "other fees and purchases"
    TAX = "tax"
    OTHER = "other services"
    UNKNOWN = "lines of a type that Fallow does not know"


class Pool(NamedTuple):
    """What a commitment can cover."""

    kind: Literal["block", "resources", "spend"]
    region: str = ""
    family: str = ""  # an instance type, a machine series or a GPU model
    resource: str = ""  # gpu, cpu, ram or ssd, if they are committed apart


class BillLine(Struct, kw_only=True, gc=False):
    kind: LineKind
    cost: Decimal  # amortised
    billed: Decimal  # as on the invoice
    currency: str
    cloud: str  # empty if the line does not show it
    account: str
    billing_start_ms: int  # 0 if the bill does not say
    start_ms: int
    end_ms: int
    resource: str
    instance: str  # empty unless the resource is one
    project: str = ""  # where the instance's name alone does not tell
    meter: str
    quantity: Decimal | None
    unit: str
    used_ms: int  # how long the instance ran, or 0 if the line does not say
    purchase: Purchase
    gpu_type: str  # empty unless the line shows that the instance has GPUs
    share: str = ""  # tells apart the lines into which the cloud split one charge
    pool: Pool | None = None  # of a fee, or of running time that one may cover
    reservation: str = ""
    covered: Decimal = Decimal(0)  # what a commitment has taken off `cost`
    has_credits: bool = False  # which are netted into `cost`
    is_net: bool = False  # use whose amounts already have the account's discounts
    is_gross_discount: bool = False  # it counts only if the account's use is not net


def is_by_time(unit: str) -> bool:
    return bool(_BY_TIME.search(unit))


def running_ms(quantity: Decimal | None, unit: str) -> int:
    return round(quantity * HOUR_MS) if quantity and _HOURS.fullmatch(unit) else 0
