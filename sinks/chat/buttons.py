"""Turns a press into a control record, if the button still stands and the person may press it."""

import logging
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from common.bus import Bus
from common.ids import derive_id
from common.times import SECOND_MS
from schemas.records.control import MOST_REASON_CHARS, Control, Dismissed, ReclaimNow, Restore, Snoozed
from schemas.topics import Topics
from sinks.chat.clock import Clock
from sinks.chat.notice import Button, Dismissal, Notice
from sinks.chat.people import People
from sinks.chat.send_queues import Failure, backoff_ms, describe
from sinks.chat.slack_api import SlackApi

log = logging.getLogger(__name__)

_REPLY_ATTEMPTS = 3
_OUTDATED = "That button is out of date, so nothing was done. See the latest message about this workload."
_FORBIDDEN = "Only this workload's owner, its team or an admin may do that. Nothing was done."
_NO_REASON = "Give a reason to dismiss it. Nothing was done."
_IN_DOUBT = "Fallow could not check with Slack whether you may do that. Nothing was done; please try again."
_FAILED = "Fallow could not pass that on. Please try again."


class _User(Struct):
    id: str
    username: str = ""


class _Container(Struct):
    channel_id: str
    message_ts: Annotated[str, Meta(min_length=1)]


class _Action(Struct):
    action_id: str
    action_ts: str = ""
    value: str | None = None  # what was typed into a field

    @property
    def reason(self) -> str:
        return (self.value or "").strip()[:MOST_REASON_CHARS]


class Press(Struct):
    """All that is read of Slack's payload. The workload comes from Fallow's own record of the message."""

    type: Literal["block_actions"]
    user: _User
    container: _Container
    actions: Annotated[list[_Action], Meta(min_length=1)]


class Buttons:
    def __init__(
        self,
        bus: Bus,
        topics: Topics,
        api: SlackApi,
        people: People,
        notice_at: Callable[[str, str], Awaitable[Notice | None]],
        clock: Clock,
    ) -> None:
        self._bus = bus
        self._topics = topics
        self._api = api
        self._people = people
        self._notice_at = notice_at
        self._clock = clock

    async def take(self, payload: dict[str, Any]) -> None:
        try:
            press = msgspec.convert(payload, Press)
        except ValueError:  # also half of a surrogate pair, which JSON allows
            log.warning("Slack sent an interaction that is not a press on a message's button")
            return
        try:
            refusal = await self._carry_out(press)
        except Failure as failure:
            log.warning("cannot tell whether %s may press a button: %s", press.user.id, failure)
            refusal = _IN_DOUBT
        except Exception as error:
            log.error("a press by %s is lost: %s", press.user.id, describe(error))
            refusal = _FAILED
        if refusal:
            await self._reply(press, refusal)

    async def _carry_out(self, press: Press) -> str | None:
        """Returns why not, if so."""
        if not (found := await self._find(press)):
            return _OUTDATED
        notice, button = found
        audience = button.audience if isinstance(button, Dismissal) else notice.audience
        if not await self._people.may_answer(press.user.id, audience):
            log.warning("refused %r by %s on %r", button.label, press.user.id, notice.title)
            return _FORBIDDEN
        if isinstance(button, Dismissal) and not press.actions[0].reason:
            return _NO_REASON
        if not (found := await self._find(press)):  # Slack may have taken its time
            return _OUTDATED
        await self._bus.send([self._record(press, *found).message(self._topics)])
        log.info("%s pressed %r on %r", press.user.id, button.label, notice.title)
        return None

    async def _find(self, press: Press) -> tuple[Notice, Button | Dismissal] | None:
        notice = await self._notice_at(press.container.channel_id, press.container.message_ts)
        if notice is None:
            return None
        offered: list[Button | Dismissal] = [*notice.buttons, *notice.dismissals]
        return next(((notice, each) for each in offered if each.id == press.actions[0].action_id), None)

    def _record(self, press: Press, notice: Notice, button: Button | Dismissal) -> Control:
        now_ms, user = self._clock.now_ms(), press.user
        common: dict[str, Any] = {
            "id": derive_id(user, press.container, button.id),  # the same if Slack delivers it again
            "sent_ms": now_ms,
            "by": f"{user.username} (Slack {user.id})" if user.username else f"Slack {user.id}",
        }
        # A reason may be given again for an item that has come back, and a snooze after it was lifted.
        if isinstance(button, Dismissal) or button.verb.startswith("snooze"):
            common["id"] = derive_id(press)
        if isinstance(button, Dismissal):
            return Dismissed(**common, item=button.item, reason=press.actions[0].reason)
        common |= {"namespace": notice.audience.namespace, "owner": button.owner}
        if button.verb.startswith("snooze"):
            common["sent_ms"] = set_ms = max(now_ms, notice.snooze_set_ms)
            until_ms = int(button.value) + (set_ms if button.verb == "snooze" else 0)
            return Snoozed(**common, until_ms=until_ms, reason=f"asked by {common['by']}", replaces=True)
        return ReclaimNow(**common) if button.verb == "reclaim" else Restore(**common)

    async def _reply(self, press: Press, text: str) -> None:
        for attempt in range(1, _REPLY_ATTEMPTS + 1):
            try:
                await self._api.whisper(press.container.channel_id, press.user.id, text)
                return
            except Failure as failure:
                log.warning("cannot answer %s: %s", press.user.id, failure)
                await self._clock.sleep(max(failure.wait_ms, backoff_ms(attempt)) / SECOND_MS)
