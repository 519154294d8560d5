"""What a node costs at any instant. docs/prices.md has the rules."""

from collections.abc import Mapping
from functools import lru_cache

from connectors.prices.book import PriceBook
from connectors.prices.card import read_card
from connectors.prices.labels import INSTANCE_TYPE_LABELS
from schemas.records.prices import Price
from schemas.settings.config import Settings

__all__ = ["INSTANCE_TYPE_LABELS", "price_book", "price_changes_ms", "price_of"]


def price_of(labels: Mapping[str, str], cards: int, time_ms: int, settings: Settings) -> Price | None:
    return price_book(settings).price(labels, cards, time_ms)


def price_changes_ms(settings: Settings) -> list[int]:
    """The instants at which any price may change, in order."""
    return price_book(settings).changes_ms


def price_book(settings: Settings) -> PriceBook:
    """The rate cards are read on first use, so that a broken one stops only what needs prices."""
    return _open(_Identity(settings))


class _Identity:
    """Settings that are loaded again are not the same, as their rate cards may have changed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __hash__(self) -> int:
        return id(self.settings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.settings is self.settings


@lru_cache(maxsize=16)
def _open(identity: _Identity) -> PriceBook:
    return PriceBook(
        identity.settings, [read_card(name, identity.settings) for name in identity.settings.rate_cards]
    )
