"""The advice that stands, ranked once for all requests."""

from typing import NamedTuple

from common.times import parse_time
from schemas.events.advice import AdviceEvent, AdviceReviewed, Item, Review, ranked
from schemas.records.control import Dismissed
from sinks.advice_items import AdviceItems, ItemState


class Ranking(NamedTuple):
    open: list[Item]  # the dearest first
    dismissed: list[ItemState]  # the latest first


class StandingAdvice:
    def __init__(self) -> None:
        self.review: Review | None = None
        self._reviewed_ms = 0
        self._items = AdviceItems({}, {})
        self._ranking: Ranking | None = None

    def take_event(self, event: AdviceEvent) -> None:
        if not isinstance(event, AdviceReviewed):
            self._items.take_event(event)
        elif (time_ms := parse_time(event.time)) >= self._reviewed_ms:
            self.review, self._reviewed_ms = event.data, time_ms
            self._items.expire(time_ms)
        self._ranking = None

    def take_request(self, said: Dismissed) -> None:
        self._items.take_request(said)
        self._ranking = None

    def state_of(self, item_id: str) -> ItemState | None:
        return self._items.state_of(item_id, self._reviewed_ms)

    def ranking(self) -> Ranking:
        if self._ranking is None:
            states = self._items.states(self._reviewed_ms)
            dismissed = [each for each in states if each.status == "dismissed"]
            self._ranking = Ranking(
                ranked([each.item for each in states if each.status == "open"]),
                sorted(dismissed, key=lambda each: (-each.time_ms, each.item.id)),
            )
        return self._ranking
