"""One machine's price, as time passes."""

from collections.abc import Callable, Iterable, Iterator

from schemas.prices import Price
from schemas.times import LATEST_MS


class Timeline:
    def __init__(
        self, since_ms: int, later_ms: Iterable[int], price_at: Callable[[int], Price | None]
    ) -> None:
        self.price = price_at(since_ms)
        self._later_ms = list(later_ms)  # there are few, and an empty deque takes 600 bytes
        self._price_at = price_at

    @property
    def next_ms(self) -> int:
        """The price holds at least until then."""
        return self._later_ms[0] if self._later_ms else LATEST_MS

    def pass_to(self, time_ms: int) -> Iterator[int]:
        """Stops at each instant, up to and including this one, at which `price` has become another."""
        while self._later_ms and self._later_ms[0] <= time_ms:
            change_ms, earlier = self._later_ms.pop(0), self.price
            self.price = self._price_at(change_ms)
            if self.price != earlier:
                yield change_ms
