"""What a node costs."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from schemas.amounts import Amount

PriceSource = Literal["config", "card", "list", "bill"]
Purchase = Literal["on-demand", "spot", "committed"]

_MAX_PRICE = 10**9


class Price(Struct, frozen=True):
    """The whole node's price for an hour."""

    node_hour: Amount
    currency: str
    source: PriceSource
    purchase: Purchase = "on-demand"  # how the node is bought
    list_price: bool = False  # an estimate: it is from the bundled list, or not meant for this purchase
    name: str = ""  # which rule, row or list it is

    @property
    def committed(self) -> bool:
        """It is paid whether or not the node runs."""
        return self.purchase == "committed"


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
