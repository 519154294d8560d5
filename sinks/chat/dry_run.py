"""With `dry_run_channel`, sends there all that concerns namespaces where the reaper is not switched on."""

from dataclasses import replace

from msgspec import structs

from schemas.settings.chat import ChatSettings
from schemas.settings.reaper import ReaperSettings
from sinks.chat.notice import Audience, Notice
from sinks.chat.people import channel_of
from sinks.chat.state import ChatState


class DryRun:
    def __init__(self, reaper: ReaperSettings, chat: ChatSettings, state: ChatState) -> None:
        self._reaper = reaper
        self._chat = chat
        self._state = state

    def covers(self, namespace: str) -> bool:
        """What is of no namespace, such as a budget, is covered until the reaper acts anywhere."""
        if not self._chat.dry_run_channel:
            return False
        if not namespace:
            return not self._reaper.is_switched_on
        return not self._reaper.acts_in(namespace, is_selected=self._state.selected.get(namespace, False))

    def channel_of(self, audience: Audience) -> str | None:
        """For a row of a digest."""
        is_covered = self.covers(audience.namespace)
        return self._chat.dry_run_channel if is_covered else channel_of(audience, self._chat)

    def diverted(self, notice: Notice) -> Notice:
        """It says whom it would have reached, so that the routes can be checked."""
        audience = notice.audience
        if audience.channel == self._chat.dry_run_channel:
            return notice
        channel = channel_of(audience, self._chat) or "nobody"
        meant = f"{audience.person}, or else {channel}" if audience.person and self._chat.slack else channel
        return replace(
            notice,
            audience=structs.replace(audience, channel=self._chat.dry_run_channel),
            lines=[*notice.lines, f"After the dry run, this would go to {meant}."],
        )
