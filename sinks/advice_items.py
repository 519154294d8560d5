"""Which items of advice stand, by their events and by what people have asked for since.

Records may come in any order, and more than once.
"""

from collections.abc import MutableMapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from common.times import DAY_MS, HOUR_MS, parse_time
from schemas.events.advice import AdviceClosed, AdviceOpened, AdviceUpdated, Item
from schemas.records.control import Dismissed

_OPEN_FOR_MS = 8 * DAY_MS  # an open item is sent again each week, unless the fold has lost its state
_RETURNS_WITHIN_MS = 2 * HOUR_MS  # the next review opens it again, if it still holds
_KEPT_MS = 30 * DAY_MS  # as the topics do, so that a restart changes nothing


class ItemState(Struct):
    item: Item
    status: Literal["open", "taken", "dismissed", "lapsed"]
    time_ms: int
    note: str = ""  # who dismissed it, and why


class AdviceItems:
    def __init__(self, told: MutableMapping[str, ItemState], asked: MutableMapping[str, Dismissed]) -> None:
        """Both are by the item's id, and hold only the newest."""
        self._told, self._asked = told, asked

    def take_event(self, event: AdviceOpened | AdviceUpdated | AdviceClosed) -> None:
        state = ItemState(event.data, "open", parse_time(event.time))
        if isinstance(event, AdviceClosed):
            state.status, state.note = event.data.reason, event.data.note
        self._told[event.data.id] = max(state, self._told.get(event.data.id, state), key=_order)

    def take_request(self, said: Dismissed) -> None:
        earlier = self._asked.get(said.item, said)
        self._asked[said.item] = max(said, earlier, key=lambda each: (each.sent_ms, each.id))

    def state_of(self, item_id: str, now_ms: int) -> ItemState | None:
        """A request shows at once, though the fold's answer may take an hour."""
        told, said = self._told.get(item_id), self._asked.get(item_id)
        if told is None or told.status not in ("open", "dismissed"):
            return told
        if said and said.reason and said.sent_ms >= told.time_ms:
            note = f"{said.by}: {said.reason}" if said.by else said.reason
            return ItemState(told.item, "dismissed", said.sent_ms, note)
        if told.status == "open":
            return told if now_ms < told.time_ms + _OPEN_FOR_MS else replace(told, status="lapsed")
        if said and not said.reason:
            is_awaited = now_ms < said.sent_ms + _RETURNS_WITHIN_MS
            return ItemState(told.item, "open" if is_awaited else "lapsed", said.sent_ms)
        return told

    def states(self, now_ms: int) -> list[ItemState]:
        return [state for item_id in self._told if (state := self.state_of(item_id, now_ms))]

    def expire(self, now_ms: int) -> None:
        for key in [key for key, told in self._told.items() if told.time_ms + _KEPT_MS < now_ms]:
            del self._told[key]
        for key in [key for key, said in self._asked.items() if said.sent_ms + _KEPT_MS < now_ms]:
            del self._asked[key]

    def clear(self) -> None:
        self._told.clear()
        self._asked.clear()


def _order(state: ItemState) -> tuple[int, bool]:
    """Within a minute, the fold closes an item before it opens it."""
    return state.time_ms, state.status == "open"
