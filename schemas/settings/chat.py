"""The `chat` section of the config. No error here repeats a value, since it may be a misplaced secret."""

import base64
import re
from collections.abc import Iterator
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from msgspec import Meta, field

from common.times import DAY_MS, HOUR_MS, MINUTE_MS, Duration
from schemas.settings.sections import Section, check_url

_CHANNEL, _USER, _MEMBER = (re.compile(f"[{first}][A-Z0-9]{{2,}}") for first in ("CG", "UW", "UWS"))
# In lower case, so that the environment can name one, and so that none looks like a Slack id.
_WEBHOOK_NAME = re.compile(r"[a-z][a-z0-9_-]{0,62}")
_LEAST_KEY_BYTES = 24
_MOST_URL_CHARS = 1000


class SlackSettings(Section):
    bot_token: str
    """The app's `xoxb-` token. With no `chat` section, nothing is posted."""
    app_token: str | None = None
    """Its `xapp-` token, for buttons."""
    api_url: str = "https://slack.com/api/"
    """The Web API."""

    def __post_init__(self) -> None:
        # A secret that comes from a file often ends in a newline.
        self.bot_token = self.bot_token.strip()
        self.app_token = self.app_token and self.app_token.strip()
        if not re.fullmatch(r"xoxb-[!-~]+", self.bot_token):
            raise ValueError("bot_token must be a bot token, which starts with xoxb-")
        if self.app_token and not re.fullmatch(r"xapp-[!-~]+", self.app_token):
            raise ValueError("app_token must be an app-level token, which starts with xapp-")
        _check_secret_url("api_url", self.api_url)


class Webhook(Section):
    kind: Literal["mattermost", "teams", "generic"]
    url: str
    secret: str | None = None

    def check(self, key: str) -> None:
        self.url = self.url.strip()
        _check_secret_url(f"{key}.url", self.url)
        if (self.kind == "generic") != bool(self.secret):
            raise ValueError(f"{key}: a generic webhook needs a secret, and no other kind takes one")
        if self.secret and len(self.signing_key()) < _LEAST_KEY_BYTES:
            raise ValueError(f"{key}.secret must be whsec_ and at least {_LEAST_KEY_BYTES} bytes in base64")

    def signing_key(self) -> bytes:
        try:
            return base64.b64decode((self.secret or "").strip().removeprefix("whsec_"), validate=True)
        except ValueError:
            return b""


class Route(Section):
    """Where a team or a namespace hears of its workloads, and who may answer for it."""

    channel: str | None = None  # a Slack channel's id, or a webhook's name
    members: list[str] = field(default_factory=list)  # ids of Slack users and user groups


class ChatSettings(Section):
    """Present only where notices are wanted."""

    slack: SlackSettings | None = None
    webhooks: dict[str, Webhook] = field(default_factory=dict)
    """By name: `kind`, `url` and, for `generic`, a `secret`."""
    people: dict[str, str] = field(default_factory=dict)
    """Slack user ids, by owner annotation or JupyterHub user."""
    email_domain: Annotated[str, Meta(pattern=r"^[A-Za-z0-9.-]+\Z")] | None = None
    """Added to any other owner's name, to find them in Slack by e-mail address."""
    teams: dict[str, Route] = field(default_factory=dict)
    """By team: a `channel`, and the `members` who may press buttons."""
    namespaces: dict[str, Route] = field(default_factory=dict)
    """The same by namespace, which may have wildcards."""
    default_channel: str | None = None
    """For what has no other route."""
    sre_channel: str | None = None
    """For stranded jobs, blocked nodes and the breaker."""
    dry_run_channel: str | None = None
    """Gets [all notices of a dry run](chat.md#a-dry-run), in place of people and other channels."""
    help_url: str | None = None
    """The site's own page about Fallow. Every notice links to it."""
    sre_after: Duration = Duration(30 * MINUTE_MS)
    """How long a job must be stranded, or a node blocked; up to `7d`."""
    admins: list[str] = field(default_factory=list)
    """Slack users and user groups who may press any button."""
    snoozes: Annotated[list[Duration], Meta(min_length=1, max_length=5)] = field(
        default_factory=lambda: [Duration(4 * HOUR_MS), Duration(DAY_MS), Duration(7 * DAY_MS)]
    )
    """Up to five snooze buttons, of at most `7d`."""
    digest_at: str = "09:00"
    """When the daily digest goes out, or `never`."""
    time_zone: str = "UTC"
    """Of that time, and of those in notices."""

    def __post_init__(self) -> None:
        if not (self.slack or self.webhooks):
            raise ValueError("needs slack or webhooks, to have somewhere to post")
        for name, webhook in self.webhooks.items():
            if not _WEBHOOK_NAME.fullmatch(name):
                raise ValueError("each of webhooks needs a name of lower-case letters, digits, - and _")
            webhook.check(f"webhooks.{name}")
        if self.help_url is not None:
            _check_secret_url("help_url", self.help_url)
            if len(self.help_url) > _MOST_URL_CHARS:
                raise ValueError(f"help_url may have at most {_MOST_URL_CHARS} characters")
        self._check_channels()
        self._check_people()
        self._check_times()

    def _routes(self) -> Iterator[tuple[str, Route]]:
        for key, routes in (("teams", self.teams), ("namespaces", self.namespaces)):
            for name, route in routes.items():
                yield f"{key}.{name}", route

    def check_channel(self, key: str, channel: str | None) -> None:
        if channel is None or channel in self.webhooks:
            return
        if not _CHANNEL.fullmatch(channel):
            raise ValueError(
                f"{key} must be a Slack channel's id, such as C024BE91L, or the name of one of webhooks"
            )
        if not self.slack:
            raise ValueError(f"{key} is a Slack channel, which needs slack.bot_token")

    def _check_channels(self) -> None:
        channels = {f"{key}.channel": route.channel for key, route in self._routes()}
        channels |= {"default_channel": self.default_channel, "sre_channel": self.sre_channel}
        channels["dry_run_channel"] = self.dry_run_channel
        for key, channel in channels.items():
            self.check_channel(key, channel)
        if not self.slack and not any(channels.values()):
            raise ValueError("no route uses a webhook. Give its name as default_channel.")

    def _check_people(self) -> None:
        groups = {f"{key}.members": route.members for key, route in self._routes()} | {"admins": self.admins}
        for key, members in groups.items():
            if not all(map(_MEMBER.fullmatch, members)):
                raise ValueError(f"{key} must be ids of Slack users or groups, like U024BE7LH or S0614TZR7")
        for person, user in self.people.items():
            if not _USER.fullmatch(user):
                raise ValueError(f"people.{person} must be a Slack user's id, such as U024BE7LH")

    def _check_times(self) -> None:
        self._check_range("sre_after", "0s", "7d")
        if not all(MINUTE_MS <= snooze.ms <= 7 * DAY_MS for snooze in self.snoozes):
            raise ValueError("each of snoozes must be from 1m to 7d")
        if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]|never", self.digest_at):
            raise ValueError("digest_at must be a time of day such as 09:00, or never")
        try:
            ZoneInfo(self.time_zone)
        except (KeyError, ValueError, OSError):
            raise ValueError("time_zone must be a name such as UTC or Europe/Berlin") from None


def _check_secret_url(key: str, url: str) -> None:
    try:
        check_url(key, url)
    except ValueError:  # the parser's own errors quote the URL
        raise ValueError(f"{key} must be a URL that starts with http:// or https://") from None
