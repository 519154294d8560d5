"""What every handler can get from `request.app`."""

from aiohttp import web

from fallow.dashboard.model import Model
from schemas.bus import Bus
from schemas.settings import Settings

MODEL = web.AppKey("model", Model)
SETTINGS = web.AppKey("settings", Settings)
BUS: web.AppKey[Bus] = web.AppKey("bus")
