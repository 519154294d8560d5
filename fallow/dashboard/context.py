"""What every handler can get from `request.app`."""

from aiohttp import web

from schemas.bus import Bus
from schemas.settings import Settings

SETTINGS = web.AppKey("settings", Settings)
BUS: web.AppKey[Bus] = web.AppKey("bus")
