"""One machine's price, as time passes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from schemas.prices import Price


class Timeline:
    def __init__(
        self, since_ms: int, later_ms: Iterable[int], price_at: Callable[[int], Price | None]
    ) -> None:
        self.price = price_at(since_ms)
        self._later_ms = deque(later_ms)
        self._price_at = price_at

    def pass_to(self, time_ms: int) -> Iterator[int]:
        """Stops at each instant, up to and including this one, at which `price` has become another."""
        while self._later_ms and self._later_ms[0] <= time_ms:
            change_ms, earlier = self._later_ms.popleft(), self.price
            self.price = self._price_at(change_ms)
            if self.price != earlier:
                yield change_ms
