"""Finds a node's price: in the config's rules, else in the rate cards, else in the bundled list."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from connectors.prices.aws import LIST_CURRENCY, LIST_NAME, aws_instances
from connectors.prices.card import Card
from connectors.prices.labels import TRAITS, instance_type, loose_facts, node_facts, purchase_of
from connectors.prices.rates import Rate, rate_of
from connectors.prices.series import Index, Series, changes_ms
from connectors.prices.timeline import Timeline
from schemas.errors import FallowError
from schemas.prices import Price, PriceRule, Purchase
from schemas.settings import Settings


class PriceBook:
    def __init__(self, settings: Settings, cards: Sequence[Card]) -> None:
        self._settings = settings
        self.rules = [self._rule(f"prices[{index}]", rule) for index, rule in enumerate(settings.prices)]
        self.rows = rows = [rate for card in cards for rate in card.rates]
        self.notes = [note for card in cards for note in card.notes]
        self.changes_ms = changes_ms([*self.rules, *rows])
        self.uses_list = LIST_CURRENCY in (settings.currency, *settings.exchange_rates)
        self._rules = Index(self.rules, lambda match: frozenset(match.items()))
        self._rows = Index(rows, loose_facts)

    def price(self, labels: Mapping[str, str], cards: int, time_ms: int) -> Price | None:
        return self._choose(self._matching(labels, cards), purchase_of(labels), cards, time_ms)

    def timeline(self, labels: Mapping[str, str], cards: int, since_ms: int) -> Timeline:
        found, bought = self._matching(labels, cards), purchase_of(labels)
        later_ms = sorted({time_ms for series in found for time_ms in series.changes_after(since_ms)})
        return Timeline(since_ms, later_ms, lambda time_ms: self._choose(found, bought, cards, time_ms))

    def origins_for(self, labels: Mapping[str, str]) -> set[str]:
        """The rules and rate cards that could price a GPU node with these labels, at any time."""
        return {series.first.origin for series in self._matching(labels, 1)}

    def label_keys(self) -> set[str]:
        """Those that some rate looks at."""
        keys = {key for rate in (*self.rules, *self.rows) for key in rate.match}
        return keys.union(*(TRAITS.get(key, ()) for key in keys))

    def _rule(self, origin: str, rule: PriceRule) -> Rate:
        try:
            return rate_of(rule, "config", origin, self._settings)
        except ValueError as error:
            raise FallowError(f"{origin}: {error}") from None

    def _matching(self, labels: Mapping[str, str], cards: int) -> list[Series]:
        found = self._rules.matching(frozenset(labels.items())) if self.rules else []
        found += self._rows.matching(node_facts(labels)) if self.rows else []
        found += [Series(frozenset(), [rate]) for rate in self._listed(instance_type(labels))]
        return [
            series
            for series in found
            if (cards or series.first.per == "node")
            and (series.first.purchase != "spot" or purchase_of(labels) == "spot")
        ]

    def _listed(self, kind: str) -> list[Rate]:
        instance = aws_instances().get(kind)
        if not (instance and instance.usd_per_hour and self.uses_list):
            return []
        amount, name = Decimal(instance.usd_per_hour), f"{kind}, {LIST_NAME}"
        return [
            rate_of(
                PriceRule(node_hour=amount, currency=LIST_CURRENCY, name=name), "list", "", self._settings
            )
        ]

    def _choose(self, matching: list[Series], bought: Purchase, cards: int, time_ms: int) -> Price | None:
        found = [(series.wants, rate) for series in matching if (rate := series.at(time_ms))]
        if bought == "spot":
            found = [(wants, rate) for wants, rate in found if rate.is_for_spot] or found
        if not found:
            return None
        first_wants, first = found[0]
        alike = [rate for wants, rate in found if (wants, rate.source) == (first_wants, first.source)]
        if first.purchase:  # a price list gives one machine a rate for each way to buy it
            wanted = "committed" if bought == "committed" else "on-demand"
            first = next((rate for rate in alike if rate.purchase == wanted), first)
        rate = max((each for each in alike if each.kind == first.kind), key=lambda each: each.from_ms)
        stands_in = bought == "spot" and not rate.is_for_spot
        return Price(
            node_hour=rate.node_hour(cards),
            currency=self._settings.currency,
            source=rate.source,
            purchase="committed" if rate.purchase == "committed" and not stands_in else bought,
            list_price=stands_in or rate.source == "list",
            name=rate.name,
        )
