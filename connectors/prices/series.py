"""Keeps a look-up quick, whether a rate card has thousands of machines or thousands of dates."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from connectors.prices.labels import Facts
from connectors.prices.rates import Rate
from schemas.times import LATEST_MS


class Series:
    """Rates that differ only in their dates and amounts."""

    def __init__(self, wants: Facts, rates: Sequence[Rate]) -> None:
        self.wants = wants
        self.first = rates[0]
        self._rates = sorted(rates, key=lambda rate: rate.from_ms)
        self._changes_ms = changes_ms(rates)

    def at(self, time_ms: int) -> Rate | None:
        """Of those in force, the one that started last."""
        started = bisect_right(self._rates, time_ms, key=lambda rate: rate.from_ms)
        latest_first = (self._rates[index] for index in reversed(range(started)))
        return next((rate for rate in latest_first if time_ms < rate.until_ms), None)

    def changes_after(self, time_ms: int) -> list[int]:
        return self._changes_ms[bisect_right(self._changes_ms, time_ms) :]


class Index:
    """Files each series under the rarest fact that it wants, so that a node meets few but its own."""

    def __init__(self, rates: Iterable[Rate], wants_of: Callable[[Mapping[str, str]], Facts]) -> None:
        groups = defaultdict(list)
        for rate in rates:
            groups[wants_of(rate.match), rate.origin, rate.purchase, rate.per].append(rate)
        self._series = [Series(wants, group) for (wants, *_), group in groups.items()]
        self._by_fact: dict[tuple[str, str] | None, list[int]] = defaultdict(list)
        counts = Counter(fact for series in self._series for fact in series.wants)
        for position, series in enumerate(self._series):
            self._by_fact[min(series.wants, key=counts.__getitem__, default=None)].append(position)

    def matching(self, facts: Facts) -> list[Series]:
        """In the order of their rates."""
        near = sorted(position for fact in (None, *facts) for position in self._by_fact.get(fact, ()))
        return [self._series[position] for position in near if self._series[position].wants <= facts]


def changes_ms(rates: Iterable[Rate]) -> list[int]:
    return sorted({time_ms for rate in rates for time_ms in (rate.from_ms, rate.until_ms)} - {0, LATEST_MS})
