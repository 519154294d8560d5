"""What a node costs."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from schemas.amounts import Amount

PriceSource = Literal["config", "list"]

_MAX_PRICE = 10**9


class Price(Struct, frozen=True):
    """The whole node's price for an hour. One from the bundled list is an estimate."""

    node_hour: Amount
    currency: str
    source: PriceSource
    committed: bool = False  # it is paid whether or not the node runs


class PriceRule(Struct, forbid_unknown_fields=True):
    """An entry of `prices` in the config. With no `match`, it matches every node."""

    match: dict[str, str] = field(default_factory=dict)
    node_hour: Decimal | None = None
    gpu_hour: Decimal | None = None
    committed: bool = False

    def matches(self, labels: dict[str, str]) -> bool:
        return self.match.items() <= labels.items()

    def __post_init__(self) -> None:
        given = {key: rate for key in ("node_hour", "gpu_hour") if (rate := getattr(self, key)) is not None}
        if len(given) != 1:
            raise ValueError("give exactly one of node_hour and gpu_hour")
        for key, rate in given.items():
            if not rate.is_finite() or rate.is_signed() or rate >= _MAX_PRICE or rate.adjusted() < -18:
                raise ValueError(f"{key} must be a number from 0 up to {_MAX_PRICE:,}, not {rate}")
