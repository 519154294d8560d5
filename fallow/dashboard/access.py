"""Who is asking, and what they may do. A handler calls `session_of(request)`."""

import hmac
import logging
import secrets
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path
from typing import Literal, NamedTuple

from aiohttp import web
from msgspec import Struct

from common.bus import Bus
from common.errors import FallowError
from common.ids import derive_id
from common.times import HOUR_MS
from common.words import printable
from connectors.clock import now_ms
from fallow.config import read_small
from fallow.dashboard.guesses import Guesses
from fallow.dashboard.routes import HttpError
from fallow.dashboard.sessions import Sessions
from schemas.records.control import SignedIn, SignedOut
from schemas.settings.config import Settings
from schemas.settings.dashboard import LEAST_TOKEN_CHARS, AccessRole, Token

log = logging.getLogger(__name__)

CSRF_HEADER = "X-CSRF-Token"
SIGN_IN_LASTS_MS = 12 * HOUR_MS
_MOST_NAME_CHARS = 200
_BLANKS = " \t"  # and no other white space, by which one name could pass for another

Via = Literal["anonymous", "token", "cookie", "proxy"]
_Names = tuple[str, ...]


class Session(Struct, frozen=True):
    """Who is asking, and what they may do."""

    user: str
    role: AccessRole
    via: Via
    names: _Names  # by which they own workloads, the most telling first
    groups: _Names
    csrf_token: str
    can_sign_in: bool  # tokens are configured
    actions_enabled: bool  # snooze, reclaim and restore, for an admin or an owner
    editing_enabled: bool  # of policies, for an admin

    @property
    def by(self) -> str:
        """How the logs name them."""
        door = {"anonymous": "dashboard", "proxy": "dashboard proxy"}.get(self.via, "dashboard token")
        return f"{self.user} ({door})" if self.name == self.user else f"{self.name} ({door} {self.user})"

    @property
    def name(self) -> str:
        """A proxy's user may be an opaque id, and a token's name need not be its person's."""
        return _shown(self.names[0]) if self.names else self.user


SESSION = web.RequestKey("session", Session)


def session_of(request: web.Request) -> Session:
    """Every request has one, but those for the sign-in page and static files."""
    return request[SESSION]


class _Key(NamedTuple):
    name: str
    role: AccessRole
    secret: str
    names: _Names


class Access:
    def __init__(self, settings: Settings, bus: Bus) -> None:
        self._settings = settings
        self._keys = read_keys(settings)
        self._csrf_secret = secrets.token_hex()
        self._guesses = Guesses()
        self.sessions = Sessions(bus, settings.topics())
        # Browsers share cookies among a host's ports, as among the port-forwards to several clusters.
        self.cookie_name = f"fallow-{settings.cluster}"

    async def identify(self, request: web.Request, *, is_change: bool) -> Session | None:
        # The proxy comes first, since it may pass on an Authorization header that was meant for itself.
        if session := self._from_proxy(request):
            return session
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            if not (key := self._key_of(request, token)):
                raise HttpError(HTTPStatus.UNAUTHORIZED, "that token is not one of dashboard.tokens")
            return self._session(key.name, key.role, "token", key.names)
        cookie = request.cookies.get(self.cookie_name, "")
        if session := await self._from_cookie(cookie, is_change=is_change):
            return session
        role = self._settings.dashboard.anonymous_role()
        return self._session("anonymous", role, "anonymous") if role else None

    async def sign_in(self, request: web.Request, token: str) -> str | None:
        """A cookie that is signed with the token, and so ends when that is changed. Raises TooManyGuesses."""
        if not (key := self._key_of(request, token)):
            log.warning("refused a sign-in from %s", request.remote)
            return None
        claim = f"{key.name}:{secrets.token_hex(16)}"
        cookie = f"{claim}:{_sign(key.secret, claim)}"
        log.info("%s signed in from %s", key.name, request.remote)
        await self._record(SignedIn, key, cookie)
        return cookie

    async def sign_out(self, request: web.Request) -> None:
        if not (cookie := request.cookies.get(self.cookie_name)):
            return
        # While the topic is away, another copy may have opened a session that this one does not know.
        may_be_open = not await self.sessions.catch_up() or self.sessions.is_open(_session_id(cookie))
        if may_be_open and (key := self._signer_of(cookie)):
            log.info("%s signed out from %s", key.name, request.remote)
            await self._record(SignedOut, key, cookie)

    async def _record(self, kind: type[SignedIn], key: _Key, cookie: str) -> None:
        session, sent_ms = _session_id(cookie), now_ms()
        by, record_id = f"{key.name} (dashboard token)", derive_id(kind.__name__, session)
        await self.sessions.record(
            kind(id=record_id, sent_ms=sent_ms, by=by, session=session, until_ms=sent_ms + SIGN_IN_LASTS_MS)
        )

    def _key_of(self, request: web.Request, token: str) -> _Key | None:
        matches = [key for key in self._keys if is_same(token.strip(), key.secret)]
        self._guesses.judge(request, matches[0].name if matches else None)
        return matches[0] if matches else None

    async def _from_cookie(self, cookie: str, *, is_change: bool) -> Session | None:
        """A signature alone is not enough, or a made-up cookie would be a way to try tokens without limit."""
        if cookie and not await self.sessions.catch_up() and is_change:
            raise HttpError(
                HTTPStatus.SERVICE_UNAVAILABLE, "the control topic did not answer, so nothing was changed"
            )
        if self.sessions.is_open(_session_id(cookie)) and (key := self._signer_of(cookie)):
            return self._session(key.name, key.role, "cookie", key.names, csrf=_sign(cookie, "csrf"))
        return None

    def _signer_of(self, cookie: str) -> _Key | None:
        claim, _, signature = cookie.rpartition(":")
        key = next((each for each in self._keys if each.name == claim.partition(":")[0]), None)
        return key if key and is_same(signature, _sign(key.secret, claim)) else None

    def _from_proxy(self, request: web.Request) -> Session | None:
        proxy = self._settings.dashboard.proxy
        if not (proxy and request.remote and proxy.is_at(request.remote)):
            return None
        user, *others = (_only(request, header) for header in (proxy.user_header, *proxy.name_headers))
        if not user:
            return None
        lines = request.headers.getall(proxy.groups_header, ())
        groups = [each.strip(_BLANKS) for line in lines for each in line.split(proxy.groups_separator)]
        is_admin = user in proxy.admin_users or any(each in proxy.admin_groups for each in groups)
        return self._session(
            _shown(user),
            "admin" if is_admin else proxy.role,
            "proxy",
            _texts([*others, user]),
            _texts(groups),
        )

    def _session(
        self, user: str, role: AccessRole, via: Via, names: _Names = (), groups: _Names = (), csrf: str = ""
    ) -> Session:
        settings = self._settings
        return Session(
            user=user,
            role=role,
            via=via,
            names=names,
            groups=groups,
            csrf_token=csrf or _sign(self._csrf_secret, f"{via} {user}"),
            can_sign_in=bool(self._keys),
            actions_enabled=bool(settings.policies),
            editing_enabled=bool(settings.policies) and settings.dashboard.edit_policies,
        )


ACCESS = web.AppKey("access", Access)


def is_same(given: str, secret: str) -> bool:
    """Takes as long wherever they differ, and whatever the secret's length."""
    return hmac.compare_digest(_sign("", given), _sign("", secret))


def _sign(secret: str, text: str) -> str:
    key, message = (each.encode(errors="backslashreplace") for each in (secret, text))
    return hmac.digest(key, message, "sha256").hex()


def _session_id(cookie: str) -> str:
    """Whoever reads the control topic cannot make the cookie from it."""
    return _sign(cookie, "session")


def _only(request: web.Request, header: str) -> str:
    if len(values := request.headers.getall(header, [""])) > 1:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"the proxy must replace {header}, not add to it")
    return values[0].strip(_BLANKS)


def _texts(names: Iterable[str]) -> _Names:
    return tuple(dict.fromkeys(name for name in names if name and name.isprintable()))


def _shown(name: str) -> str:
    return printable(name)[:_MOST_NAME_CHARS]


def read_keys(settings: Settings) -> list[_Key]:
    keys = [_read_key(name, each) for name, each in settings.dashboard.tokens.items()]
    if len({key.secret for key in keys}) < len(keys):
        raise FallowError("two of dashboard.tokens are the same, so the log could not say who used it.")
    return keys


def _read_key(name: str, token: Token) -> _Key:
    text = token.token or read_small(Path(token.token_file or ""), "token file").decode(
        "utf-8-sig", "replace"
    )
    secret = text.strip()
    if len(secret) < LEAST_TOKEN_CHARS or not all("!" <= each <= "~" for each in secret):
        raise FallowError(
            f"dashboard.tokens.{name} must be at least {LEAST_TOKEN_CHARS} ASCII characters, with no space. "
            "`openssl rand -hex 32` makes one."
        )
    return _Key(name, token.role, secret, _texts([token.person or ""]))
