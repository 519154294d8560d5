"""Records of the control topic: what people ask for, and what the sinks have to tell one another.

Many processes write it, one record to a message. The Kubernetes connector relays those that the fold
needs into the objects topic, so that the fold meets each at a fixed minute.
"""

from collections.abc import Mapping, MutableMapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from common.bus import Message
from common.times import LATEST_MS, Instant
from schemas.records.ownership import Owner, Patched, workload_key
from schemas.records.protections import REPLACES_FOR_MS, Snooze
from schemas.settings.policies import Tuning
from schemas.topics import Topics

MOST_REASON_CHARS = 500
BY_THE_REAPER = "the reaper"
_BACK_OFF = "/back-off"


class Control(Struct, kw_only=True, tag_field="type", tag=str.lower):
    id: str  # the same for a repeat
    sent_ms: Instant
    by: str = ""
    version: Literal[1] = 1

    def message(self, topics: Topics) -> Message:
        return Message(topics.control, 0, self.id.encode(), msgspec.json.encode(self))


class AboutWorkload(Control, kw_only=True):
    namespace: str
    owner: Owner


class Snoozed(AboutWorkload, kw_only=True):
    """Of several, the one that ends last counts, unless one that was sent later replaces it."""

    until_ms: Instant
    reason: str = ""
    replaces: bool = False  # the earlier ones. With an `until_ms` of `sent_ms`, it lifts them.

    @property
    def snooze(self) -> Snooze:
        if self.by == BY_THE_REAPER:
            return Snooze(self.until_ms, self.reason, is_back_off=True)
        return Snooze(self.until_ms, self.reason, self.sent_ms, self.replaces)

    @property
    def kept_until_ms(self) -> int:
        """What it has replaced may be an annotation, which stays."""
        return max(self.until_ms, min(self.sent_ms + REPLACES_FOR_MS, LATEST_MS - 1) if self.replaces else 0)

    def keep_in(self, snoozes: MutableMapping[str, "Snoozed"]) -> "Snoozed":
        """Returns the one that counts now. A back-off is kept apart, since nobody may lift it."""
        new = self.snooze
        key = workload_key(self.namespace, self.owner) + _BACK_OFF * new.is_back_off
        if kept := snoozes.get(key):
            old = kept.snooze
            if kept.id == self.id or old.ends(new) or (old >= new and not new.ends(old)):
                return kept
        snoozes[key] = self
        return self


def snoozes_of(key: str, snoozes: Mapping[str, Snoozed]) -> list[Snooze]:
    """A workload's, of those that `keep_in` has kept."""
    return [snoozes[each].snooze for each in (key, key + _BACK_OFF) if each in snoozes]


class ReclaimNow(AboutWorkload, kw_only=True):
    """Waives the wait and the warning, and nothing else."""


class Restore(AboutWorkload, kw_only=True):
    """For the reaper."""


class Delivered(Control, kw_only=True):
    """A spell's warning reached a place where its owner can see it, at `sent_ms`."""

    spell: str  # followed by /dry-run if the notice said that nothing will happen


class Declined(Control, kw_only=True):
    """The reaper will not carry out a decision soon, so a waiting job should not count on it."""

    spell: str
    lapsed: bool = False  # it never will, as the warning is too old. The fold starts over with a new one.


class Acted(AboutWorkload, kw_only=True):
    """The reaper carried out an action at `sent_ms`. Savings count from nothing else."""

    spell: str
    action: Literal["share", "reclaim"]
    did: str  # in words, after "Fallow"
    pod_uids: list[str]
    team: str = ""
    patched: Patched | None = None


class Undone(Control, kw_only=True):
    """An action stopped being in force at `sent_ms`."""

    spell: str
    how: Literal["restored", "reverted", "deleted"]


class Dismissed(Control, kw_only=True):
    """An item of advice is to stay away until its evidence changes. With no reason, it is to come back."""

    item: Annotated[str, Meta(max_length=1000)]
    reason: Annotated[str, Meta(max_length=MOST_REASON_CHARS)]


class Paused(Control, kw_only=True):
    """The reaper's pause switch. Switching it off also resets the breaker."""

    paused: bool
    reason: str = ""


class Edited(Control, kw_only=True):
    """Lays a tuning over a rule of the config, or takes it off. Of two rivals, the first counts."""

    rule: str  # its name at the time
    rule_id: str  # as the config has it, so that the edit does not outlive a change there
    revision: Annotated[int, Meta(ge=1, lt=10**18)]  # one more than its sender had seen
    tuning: Tuning | None
    lapsed: str = ""  # why, if it is Fallow that takes the tuning off

    def summary(self) -> str:
        if self.tuning:
            return f"{self.by} set rule {self.rule} to {self.tuning}."
        if self.lapsed:
            return f"The edit of rule {self.rule} lapsed, since {self.lapsed}."
        return f"{self.by} put rule {self.rule} back to the config's."


class Kept(Control, kw_only=True):
    """The Kubernetes connector's daily copy of the edit that counts, since this topic forgets."""

    edit: Edited


class SignedIn(Control, kw_only=True):
    """A browser has traded a token for a cookie of the dashboard."""

    session: Annotated[str, Meta(max_length=64)]  # a hash of the cookie
    until_ms: Instant


class SignedOut(SignedIn, kw_only=True):
    """That cookie is void before its `until_ms`."""


ControlRecord = (
    Snoozed
    | ReclaimNow
    | Restore
    | Delivered
    | Declined
    | Acted
    | Undone
    | Dismissed
    | Paused
    | Edited
    | Kept
    | SignedIn
    | SignedOut
)
