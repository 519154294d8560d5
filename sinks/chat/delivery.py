"""Compares what should be said with what has been, and posts or edits the difference."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial

import aiohttp
from msgspec import Struct, field

from common import metrics
from common.ids import derive_id
from schemas.records.control import Delivered
from schemas.settings.chat import ChatSettings
from sinks.chat.clock import Clock
from sinks.chat.notice import Notice
from sinks.chat.people import People, channel_of
from sinks.chat.send_queues import Failure, SendJob
from sinks.chat.slack_api import PostedMessage, SlackApi
from sinks.chat.store import Store
from sinks.chat.webhooks import post_to_webhook

log = logging.getLogger(__name__)

_MOST_MARKS = 100  # remembered for one notice
_CANNOT_EDIT = (
    "message_not_found",
    "channel_not_found",
    "cant_update_message",
    "edit_window_closed",
    "is_inactive",
    "is_archived",
)
_CANNOT_READ = ("missing_scope", "not_in_channel", "no_permission", "access_denied")
_REPLACED = "A newer message has replaced this one."
_ABANDONED = "This notice no longer applies."


class Post(Struct):
    """The latest message about one notice."""

    channel: str
    ts: str = ""  # Slack's id for it; empty if it cannot be edited
    fingerprint: str = ""  # of the notice that it shows
    is_open: bool = True
    told_ms: dict[str, int] = field(default_factory=dict)  # by mark, over all the notice's messages


class Outdated(Struct):
    channel: str
    ts: str
    text: str  # to replace it with


class Delivery:
    def __init__(
        self,
        store: Store,
        chat: ChatSettings,
        cluster: str,
        session: aiohttp.ClientSession,
        api: SlackApi | None,
        people: People | None,
        clock: Clock,
    ) -> None:
        self._store = store
        self._chat = chat
        self._cluster = cluster
        self._session = session
        self._api = api
        self._people = people
        self._clock = clock
        self._posts = store.shelf("posts", Post)
        self._outdated = store.shelf("outdated", Outdated)
        # By Slack channel, whether all that was posted there is on record. It is false during each
        # post, so that after a crash or a lost answer the channel's history settles the matter.
        self._on_record = store.shelf("channels", bool)
        self._unrouted: set[str] = set()

    def notice_id_at(self, channel: str, ts: str) -> str | None:
        return next(
            (key for key, post in self._posts.items() if (post.channel, post.ts) == (channel, ts)), None
        )

    def receipts(self, notices: Mapping[str, Notice]) -> list[Delivered]:
        """For the warnings that have been posted, and that the control topic does not know of yet."""
        return [
            Delivered(id=f"delivered/{mark}", sent_ms=post.told_ms[mark], by="chat", spell=warning)
            for notice in notices.values()
            for mark, warning in notice.receipts.items()
            if (post := self._posts.get(notice.id)) and mark in post.told_ms
        ]

    def jobs(self, notices: Mapping[str, Notice]) -> list[SendJob]:
        """The most urgent first: warnings that a step waits for, then other posts, then edits."""
        self._forget_all_but(notices)
        ordered = sorted(notices.values(), key=lambda each: (not each.receipts, not self._untold(each)))
        jobs = [job for notice in ordered if (job := self._job(notice, notices))]
        return [*jobs, *self._tidying(notices)]

    def _untold(self, notice: Notice) -> set[str]:
        """The marks that call for a new post."""
        post = self._posts.get(notice.id)
        if post is None:
            return notice.alarms | notice.news
        marks = notice.alarms if post.ts else notice.marks if post.told_ms else notice.alarms | notice.news
        return marks - post.told_ms.keys()

    def _job(self, notice: Notice, notices: Mapping[str, Notice]) -> SendJob | None:
        post, untold = self._posts.get(notice.id), self._untold(notice)
        if post and not untold:
            if not (self._api and post.ts and post.fingerprint != notice.fingerprint):
                return None
            return SendJob("slack", post.channel, notice.id, partial(self._edit, self._api, notice, post))
        if not untold and not notice.is_open:
            return None
        person, channel = notice.audience.person, channel_of(notice.audience, self._chat)
        if person and self._people and not notice.audience.channel:
            if self._people.needs_look_up(person):
                return SendJob("slack", "look-ups", f"person {person}", partial(self._people.look_up, person))
            channel = self._people.direct_channel(person) or channel
        if channel in self._chat.webhooks:
            return (
                SendJob(channel, channel, notice.id, partial(self._send, channel, notice)) if untold else None
            )
        if channel is None or self._api is None:
            if untold and notice.id not in self._unrouted:
                self._unrouted.add(notice.id)
                log.warning("nobody is told, for want of a route or chat.default_channel: %r", notice.title)
            return None
        if not self._on_record.get(channel):
            return self._survey_job(self._api, channel, notices)
        if not untold:
            self._posts[notice.id] = Post(channel)  # there is nothing to say, and no message to edit
            return None
        return SendJob("slack", channel, notice.id, partial(self._post, self._api, channel, notice))

    def _tidying(self, notices: Mapping[str, Notice]) -> Iterator[SendJob]:
        if self._api is None:
            return
        for channel, on_record in self._on_record.items():
            if not on_record:
                yield self._survey_job(self._api, channel, notices)
        for key, outdated in self._outdated.items():
            yield SendJob("slack", outdated.channel, key, partial(self._retire, self._api, key))

    def _survey_job(self, api: SlackApi, channel: str, notices: Mapping[str, Notice]) -> SendJob:
        survey = partial(self._survey, api, channel, notices)
        return SendJob("slack", channel, f"history {channel}", survey, only_reads=True)

    def _forget_all_but(self, notices: Mapping[str, Notice]) -> None:
        self._unrouted.intersection_update(notices)
        for notice_id in self._posts.keys() - notices.keys():
            with self._store.transaction():
                if (post := self._posts.pop(notice_id)).is_open:
                    self._outdate(post, _ABANDONED)

    async def _send(self, name: str, notice: Notice) -> None:
        post_id = derive_id(notice.id, sorted(self._untold(notice)))
        webhook = self._chat.webhooks[name]
        await post_to_webhook(self._session, webhook, notice, post_id, self._cluster, self._clock.now_ms())
        metrics.DELIVERIES.add(name)
        with self._store.transaction():
            self._record(notice, Post(name), notice.marks, self._clock.now_ms())

    async def _post(self, api: SlackApi, channel: str, notice: Notice) -> None:
        self._on_record[channel] = False
        try:
            ts = await api.post(channel, notice, notice.marks)
        except Failure as failure:
            self._on_record[channel] = failure.refused
            raise
        metrics.DELIVERIES.add("slack")
        with self._store.transaction():
            self._record(notice, Post(channel, ts, notice.fingerprint), notice.marks, self._clock.now_ms())
            self._on_record[channel] = True

    async def _edit(self, api: SlackApi, notice: Notice, post: Post) -> None:
        marks = notice.marks
        try:
            await api.edit(post.channel, post.ts, notice, marks)
        except Failure as failure:
            if failure.reason not in _CANNOT_EDIT:
                raise
            post.ts, marks = "", set()
        self._record(notice, Post(post.channel, post.ts, notice.fingerprint), marks, self._clock.now_ms())

    async def _retire(self, api: SlackApi, key: str) -> None:
        outdated = self._outdated[key]
        try:
            await api.retire(outdated.channel, outdated.ts, outdated.text)
        except Failure as failure:
            if failure.reason not in _CANNOT_EDIT:
                raise
        del self._outdated[key]

    async def _survey(self, api: SlackApi, channel: str, notices: Mapping[str, Notice]) -> None:
        """Takes over the channel's messages that are newer than the record."""
        newest: dict[str, PostedMessage] = {}
        try:
            async for found in api.own_messages(channel):
                newest.setdefault(found.notice_id, found)
        except Failure as failure:
            if failure.reason not in _CANNOT_READ:
                raise
            log.warning("cannot read the history of %s (%s), so a post there may repeat", channel, failure)
        with self._store.transaction():
            for notice_id in newest.keys() & notices.keys():
                found, known = newest[notice_id], self._posts.get(notice_id)
                if not (known and known.ts and float(known.ts) >= float(found.ts)):
                    self._record(notices[notice_id], Post(channel, found.ts), set(found.marks), found.time_ms)
            self._on_record[channel] = True

    def _record(self, notice: Notice, post: Post, marks: set[str], time_ms: int) -> None:
        earlier = self._posts.get(notice.id, post)
        if (earlier.channel, earlier.ts) != (post.channel, post.ts):
            self._outdate(earlier, _REPLACED)
        told_ms = {mark: told for mark, told in earlier.told_ms.items() if mark not in marks}
        told_ms |= {mark: earlier.told_ms.get(mark, time_ms) for mark in marks}
        post.told_ms, post.is_open = dict(list(told_ms.items())[-_MOST_MARKS:]), notice.is_open
        self._posts[notice.id] = post

    def _outdate(self, post: Post, text: str) -> None:
        if post.ts:
            self._outdated[f"{post.channel}/{post.ts}"] = Outdated(post.channel, post.ts, text)
