"""A notice: what should be said about one subject now, whatever has been said before."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal
from urllib.parse import quote

from msgspec import Struct

from common.ids import derive_id
from schemas.records.ownership import Owner

Kind = Literal["workload", "stalled", "stranded", "blocked", "breaker", "digest", "advice", "budget"]


class Audience(Struct, frozen=True):
    namespace: str = ""
    team: str | None = None
    person: str | None = None
    channel: str | None = None  # if it is fixed, and not a matter of routes or the person


class Button(Struct, frozen=True):
    verb: Literal["snooze", "snooze_until", "reclaim", "restore"]
    value: str  # a length or an end in milliseconds, or the spell that the button was shown for
    label: str
    owner: Owner
    confirmation: str = ""

    @property
    def id(self) -> str:
        return f"{self.verb}:{self.value}"


class Link(Struct, frozen=True):
    """To a place that the config names. Nobody else's text may make one."""

    label: str
    url: str

    @classmethod
    def to(cls, label: str, url: str) -> "Link":
        """With nothing in it that would end a link in Markdown."""
        return cls(label, quote(url, safe="%/:?#[]=&+,;@"))


class Dismissal(Struct, frozen=True):
    """A field for the reason to dismiss an item of advice."""

    item: str
    label: str
    audience: Audience  # the item's own, since a channel may hear of several teams' items

    @property
    def id(self) -> str:
        return f"dismiss:{mark(self.item)}"


@dataclass(kw_only=True)
class Notice:
    """Its text is plain, and not yet safe for any chat.

    A mark stands for one fact in the text. Posts record their marks, so that no fact is announced twice.
    """

    id: str
    kind: Kind
    audience: Audience
    title: str
    lines: list[str]
    buttons: list[Button] = field(default_factory=list)
    dismissals: list[Dismissal] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)  # for where there are no buttons
    snooze_set_ms: int = 0  # the earliest date that lets a press replace the last snooze
    is_open: bool = False  # its text will change again
    alarms: set[str] = field(default_factory=set)  # marks that need a new post, as an edit notifies nobody
    news: set[str] = field(default_factory=set)  # marks that need one only if there is no message to edit
    endings: set[str] = field(default_factory=set)  # like news, but only for those who heard the start
    receipts: dict[str, str] = field(default_factory=dict)  # by mark, warnings to report once posted

    @property
    def marks(self) -> set[str]:
        return self.alarms | self.news | self.endings

    @cached_property
    def fingerprint(self) -> str:
        return derive_id(self.title, self.lines, self.buttons, *self.links)


def mark(*parts: object) -> str:
    return derive_id(*parts)[:16]
