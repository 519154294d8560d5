"""Trades a token for a cookie. The form posts `token` and `next`, and may be sent back with `failed=1`."""

import re
from http import HTTPStatus
from urllib.parse import parse_qsl, urlencode

from aiohttp import web

from common.times import SECOND_MS
from fallow.dashboard.access import ACCESS, SIGN_IN_LASTS_MS
from fallow.dashboard.guard import SIGN_IN
from fallow.dashboard.guesses import TooManyGuesses
from fallow.dashboard.pages.rendering import render

_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")  # browsers read //host and /\host as another site


async def sign_in(request: web.Request) -> web.Response:
    access, form = request.app[ACCESS], dict(parse_qsl((await request.read()).decode(errors="replace")))
    target = form["next"] if _OWN_PATH.fullmatch(form.get("next", "")) else "/"
    try:
        cookie = await access.sign_in(request, form.get("token", ""))
    except TooManyGuesses as refusal:
        response = render(request, "sign_in", refusal.status, has_tokens=True, next=target, wait=str(refusal))
        response.headers.update(refusal.headers)
        return response
    if not cookie:
        return _see(f"{SIGN_IN}?{urlencode({'failed': 1, 'next': target})}")
    await access.sign_out(request)  # of the cookie that this one replaces
    response = _see(target)
    response.set_cookie(
        access.cookie_name,
        cookie,
        max_age=SIGN_IN_LASTS_MS // SECOND_MS,
        httponly=True,
        samesite="Lax",  # so that a link from elsewhere still opens a page
        secure=request.headers.get("Origin", "").startswith("https:"),
    )
    return response


async def sign_out(request: web.Request) -> web.Response:
    await request.app[ACCESS].sign_out(request)
    response = _see("/")
    response.del_cookie(request.app[ACCESS].cookie_name)
    return response


def _see(location: str) -> web.Response:
    return web.Response(status=HTTPStatus.SEE_OTHER, headers={"Location": location})
