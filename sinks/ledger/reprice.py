"""Prices booked hours again, by the prices that the config now has for their time."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise

import msgspec
import sqlalchemy as sql

from common.amounts import apportion
from connectors.kubernetes.gpu_labels import discovery_labels
from connectors.prices import price_changes_ms, price_of
from schemas.events.ledger import Entry
from schemas.records.prices import Price
from schemas.settings.config import Settings
from sinks.ledger.amounts import Sums, exact_nanos, instant_ms
from sinks.ledger.lost import capacity_of
from sinks.ledger.rates import Rate, at_rates
from sinks.ledger.stated import Outline, Stated
from sinks.ledger.store import Ledger
from sinks.ledger.tables import node_labels

BILLED = "are booked at the cloud's bill, which outranks any price"
UNDESCRIBED = "are of nodes whose labels the ledger does not have"
NO_PRICE = "have no price now, and keep the one that they had"

_Machine = tuple[str, Price | None]
_Stretch = tuple[str, int, int, Price | None]  # a node's UID, its cards, milliseconds and their price


class Repricer:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self.left_alone: Counter[str] = Counter()  # node-hours, by why
        self._ledger = ledger
        self._settings = settings
        self._changes_ms = price_changes_ms(settings)
        self._prices: dict[tuple[object, ...], Price | None] = {}  # until the labels or any price change
        self._versions = lru_cache(maxsize=20_000)(self._read_versions)

    def __call__(self, hour: Stated) -> list[Entry] | None:
        rates = self._new_rates(hour)
        return None if rates is None else at_rates(hour.entries, rates)

    def settles(self, hour: Outline) -> bool:
        return self._new_rates(hour) is None

    def _new_rates(self, hour: Stated) -> Sequence[Rate] | None:
        if any(entry.price_source == "bill" for entry in hour.entries):
            return self._leave(BILLED)
        if not hour.entries:  # its node had left
            return None
        if not hour.capacity or not all(
            self._versions(hour.cluster, each.node_uid) for each in hour.capacity
        ):
            return self._leave(UNDESCRIBED)
        rates = _rates(tuple(self._stretches(hour)))
        old = {(e.node_uid, e.node_hour_price, e.currency, e.purchase, e.list_price) for e in hour.entries}
        new = {(rate.node_uid, *_terms(rate.price)) for rate in rates}
        if {uid for uid, price, *_ in new if price is None} - {
            uid for uid, price, *_ in old if price is None
        }:
            return self._leave(NO_PRICE)
        costs: dict[str, int] = defaultdict(int)
        for rate in rates:
            if rate.price:
                costs[rate.price.currency] += rate.nanos or 0
        return None if (old, Sums.of_entries(hour.entries).nanos) == (new, costs) else rates

    def _leave(self, why: str) -> Sequence[Rate] | None:
        self.left_alone[why] += 1
        return None

    def _stretches(self, hour: Stated) -> Iterator[_Stretch]:
        for each in capacity_of(hour, hour.entries):
            start_ms, end_ms = instant_ms(each.start), instant_ms(each.end)
            versions = self._versions(hour.cluster, each.node_uid)
            cuts_ms = {start_ms, end_ms, *(ms for ms, _ in versions[1:] if start_ms < ms < end_ms)}
            changes_ms = self._changes_ms
            cuts_ms.update(changes_ms[bisect_right(changes_ms, start_ms) : bisect_left(changes_ms, end_ms)])
            for from_ms, to_ms in pairwise(sorted(cuts_ms)):
                # A node's first labels also stand for the time before they were seen.
                version = max(0, bisect_right(versions, from_ms, key=lambda pair: pair[0]) - 1)
                key = hour.cluster, each.node_uid, version, each.cards, bisect_right(changes_ms, from_ms)
                if key not in self._prices:
                    self._prices[key] = price_of(versions[version][1], each.cards, from_ms, self._settings)
                yield each.node_uid, each.cards, to_ms - from_ms, self._prices[key]

    def _read_versions(self, cluster: str, node_uid: str) -> list[tuple[int, dict[str, str]]]:
        query = (
            sql.select(node_labels.c.since_ms, node_labels.c.labels)
            .where(node_labels.c.cluster == cluster, node_labels.c.node_uid == node_uid)
            .order_by(node_labels.c.since_ms)
        )
        with self._ledger.reading() as connection:
            rows = connection.execute(query).all()
        versions, discovered = [], dict[str, str]()
        for since_ms, text in rows:
            labels = msgspec.json.decode(text)
            discovered = discovery_labels(labels) or discovered  # as the connector bridges a driver's restart
            versions.append((since_ms, labels | discovered))
        return versions


@lru_cache(maxsize=20_000)  # fractions are slow, and most hours of a node are alike
def _rates(stretches: tuple[_Stretch, ...]) -> tuple[Rate, ...]:
    """Rounded as a statement is: once for each currency."""
    weights: Counter[_Machine] = Counter()
    exact: dict[str, dict[_Machine, Fraction]] = defaultdict(lambda: defaultdict(Fraction))
    for uid, cards, length_ms, price in stretches:
        weights[uid, price] += cards * length_ms
        if price:
            exact[price.currency][uid, price] += exact_nanos(price.node_hour, length_ms)
    nanos: dict[str, int] = {}
    for shares in exact.values():
        nanos |= apportion(sum(shares.values(), Fraction(0)), {repr(k): v for k, v in shares.items()}, 0)
    return tuple(Rate(*key, weight, nanos.get(repr(key))) for key, weight in weights.items())


def _terms(price: Price | None) -> tuple[str | None, str | None, str | None, bool]:
    """What makes a price another one. Its name does not."""
    return (
        (price.node_hour, price.currency, price.purchase, price.list_price)
        if price
        else (None, None, None, False)
    )
