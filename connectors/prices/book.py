"""Finds a node's price: in the config's rules, else in the rate cards, else in the bundled list."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal

from connectors.prices.aws import LIST_CURRENCY, LIST_NAME, aws_instances
from connectors.prices.labels import Facts, instance_type, loose_facts, node_facts, purchase_of
from connectors.prices.rates import Rate, rate_of
from connectors.prices.timeline import Timeline
from schemas.errors import FallowError
from schemas.prices import Price, PriceRule, Purchase
from schemas.settings import Settings
from schemas.times import LATEST_MS


class _Index:
    """Files each rate under the rarest fact that it asks for, so that a node meets few but its own."""

    def __init__(self, rates: Sequence[Rate], wants: Sequence[Facts]) -> None:
        self._rates, self._wants = rates, wants
        self._by_fact: dict[tuple[str, str] | None, list[int]] = defaultdict(list)
        counts = Counter(fact for facts in wants for fact in facts)
        for position, facts in enumerate(wants):
            self._by_fact[min(facts, key=counts.__getitem__, default=None)].append(position)

    def matching(self, facts: Facts) -> list[tuple[Facts, Rate]]:
        near = sorted(position for fact in (None, *facts) for position in self._by_fact.get(fact, ()))
        return [(self._wants[each], self._rates[each]) for each in near if self._wants[each] <= facts]


class PriceBook:
    def __init__(self, settings: Settings, rows: Sequence[Rate]) -> None:
        """`rows` are those of the rate cards, in the order in which they are tried."""
        self._settings = settings
        self.rules = [self._rule(f"prices[{index}]", rule) for index, rule in enumerate(settings.prices)]
        self.rows = rows
        self.changes_ms = _changes_ms([*self.rules, *rows])
        self.uses_list = LIST_CURRENCY in (settings.currency, *settings.exchange_rates)
        self._rules = _Index(self.rules, [frozenset(rate.match.items()) for rate in self.rules])
        self._rows = _Index(rows, [loose_facts(rate.match) for rate in rows])

    def price(self, labels: Mapping[str, str], cards: int, time_ms: int) -> Price | None:
        return self._choose(self._matching(labels, cards), purchase_of(labels), cards, time_ms)

    def timeline(self, labels: Mapping[str, str], cards: int, since_ms: int) -> Timeline:
        found, bought = self._matching(labels, cards), purchase_of(labels)
        later_ms = [each for each in _changes_ms([rate for _, rate in found]) if each > since_ms]
        return Timeline(since_ms, later_ms, lambda time_ms: self._choose(found, bought, cards, time_ms))

    def rates_for(self, labels: Mapping[str, str]) -> list[Rate]:
        """All that could price a GPU node with these labels, at any time."""
        return [rate for _, rate in self._matching(labels, 1)]

    def _rule(self, origin: str, rule: PriceRule) -> Rate:
        try:
            return rate_of(rule, "config", origin, self._settings)
        except ValueError as error:
            raise FallowError(f"{origin}: {error}") from None

    def _matching(self, labels: Mapping[str, str], cards: int) -> list[tuple[Facts, Rate]]:
        found = self._rules.matching(frozenset(labels.items())) if self.rules else []
        found += self._rows.matching(node_facts(labels)) if self.rows else []
        found += [(frozenset(), rate) for rate in self._listed(instance_type(labels))]
        return [
            (wants, rate)
            for wants, rate in found
            if (cards or rate.per == "node") and (rate.purchase != "spot" or purchase_of(labels) == "spot")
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

    def _choose(
        self, found: list[tuple[Facts, Rate]], bought: Purchase, cards: int, time_ms: int
    ) -> Price | None:
        found = [(wants, rate) for wants, rate in found if rate.from_ms <= time_ms < rate.until_ms]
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


def _changes_ms(rates: Sequence[Rate]) -> list[int]:
    return sorted({time_ms for rate in rates for time_ms in (rate.from_ms, rate.until_ms)} - {0, LATEST_MS})
