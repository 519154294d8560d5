"""The weekly digest of advice: for each channel, its own items."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal

from msgspec import Struct

from common.ids import derive_id
from common.words import counted
from schemas.events.advice import Item, ranked
from schemas.settings.chat import ChatSettings
from sinks.advice_items import AdviceItems
from sinks.chat.digest import last_due_ms
from sinks.chat.dry_run import DryRun
from sinks.chat.notice import Audience, Dismissal, Notice
from sinks.chat.store import Store
from sinks.chat.wording import inert

_MONDAY = 0
_MOST_ITEMS = 5  # each comes with its command and a field
_MOST_COMMAND_CHARS = 800  # so that all the items fit a message
_ENDS = {"taken": "It has been taken.", "lapsed": "It no longer holds."}


class _Listing(Struct):
    items: list[Item]
    more: int


class _Edition(Struct):
    due_ms: int
    listings: dict[str, _Listing]  # by channel


class AdviceDigest:
    def __init__(
        self,
        store: Store,
        items: AdviceItems,
        chat: ChatSettings,
        dry_run: DryRun,
        cluster: str,
        began_ms: int,
    ) -> None:
        self._editions = store.shelf("advice digest", _Edition)
        self._items = items
        self._chat = chat
        self._dry_run = dry_run
        self._cluster = cluster
        # With new state nobody knows whether this week's has gone out, so the first is the next one due.
        self._before_first = _Edition(began_ms, {})

    def notices(self, now_ms: int) -> Iterator[Notice]:
        """Those of the latest edition, which is written now if it is due."""
        if self._chat.digest_at == "never":
            return
        due_ms = last_due_ms(self._chat, now_ms, _MONDAY)
        if due_ms > self._editions.get("latest", self._before_first).due_ms:
            self._editions["latest"] = _Edition(due_ms, self._listings(now_ms))
        yield from self.written(now_ms)

    def written(self, now_ms: int) -> Iterator[Notice]:
        """Each shows what has become of its items."""
        edition = self._editions.get("latest", self._before_first)
        for channel, listing in edition.listings.items():
            notice = Notice(
                id=derive_id(self._cluster, "advice", channel, edition.due_ms),
                kind="advice",
                audience=Audience(channel=channel),
                title=f"Weekly advice for GPUs in {self._cluster}",
                lines=[],
                alarms={"advice"},
            )
            for number, item in enumerate(listing.items, 1):
                self._add(notice, number, item, now_ms)
            if listing.more:
                notice.lines.append(
                    f"The dashboard and fallow advise have {counted(listing.more, 'more item')}."
                )
            yield notice

    def _listings(self, now_ms: int) -> dict[str, _Listing]:
        own: dict[str, list[Item]] = defaultdict(list)
        chat = self._chat
        of_pools = (
            chat.dry_run_channel if self._dry_run.covers("") else chat.sre_channel or chat.default_channel
        )
        for item in ranked([each.item for each in self._items.states(now_ms) if each.status == "open"]):
            if channel := self._dry_run.channel_of(_audience(item)) if item.namespace else of_pools:
                own[channel].append(item)
        return {
            channel: _Listing(all_[:_MOST_ITEMS], len(all_[_MOST_ITEMS:])) for channel, all_ in own.items()
        }

    def _add(self, notice: Notice, number: int, listed: Item, now_ms: int) -> None:
        state = self._items.state_of(listed.id, now_ms)
        item, status = (state.item, state.status) if state else (listed, "lapsed")
        notice.lines.append(f"{number}. {item.summary}")
        if status == "open":
            notice.lines += [f"{_worth(item)} Risk: {item.risk}. {item.risk_reason}", *_command(item)]
            name = f"{item.namespace}/{item.name}" if item.namespace else f"the pool {item.name}"
            notice.dismissals.append(Dismissal(item.id, f"Dismiss {number}, {name}", _audience(item)))
            notice.commands.append(
                f"To dismiss {number}: fallow dismiss {shlex.quote(item.id)} --reason TEXT"
            )
        else:
            notice.lines.append(_ENDS.get(status) or f"Dismissed by {state and state.note}")


def _audience(item: Item) -> Audience:
    return Audience(item.namespace or "", item.team, item.person)


def _worth(item: Item) -> str:
    def monthly(amount: str | None) -> str:
        listed = " at list price" * item.list_price
        return (
            "an unknown amount"
            if amount is None
            else f"{Decimal(amount):,.0f} {item.currency} a month{listed}"
        )

    if item.namespace:
        price = f", priced at {monthly(item.per_month)}" if item.per_month else ""
        return f"It frees {counted(item.gpus, 'GPU')}{price}."
    if item.saving_with_advice_per_month and not Decimal(item.saving_with_advice_per_month):
        return "Those nodes are already paid for, so it saves nothing."
    if item.nodes:
        return f"It takes {monthly(item.saving_per_month)} off the bill."
    return f"After the workloads' items, it takes {monthly(item.saving_with_advice_per_month)} off the bill."


def _command(item: Item) -> list[str]:
    """One that chat would cut short or alter must not be there to be copied."""
    lines = item.change.splitlines()
    is_whole = len(item.change) <= _MOST_COMMAND_CHARS and all(inert(line) == line for line in lines)
    return lines if is_whole else ["The dashboard and fallow advise have the command."]
