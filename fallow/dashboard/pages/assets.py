"""The style sheet and the scripts, all from this installation, so that the pages work offline."""

from importlib.metadata import distribution
from pathlib import Path

from aiohttp import web

from fallow.dashboard.guard import STATIC

_PLOTLY = distribution("plotly")  # found and not imported, since only its copy of plotly.js is wanted
PLOTLY_URL = f"{STATIC}plotly-{_PLOTLY.version}.js"


def add_assets(app: web.Application) -> None:
    app.router.add_get(PLOTLY_URL, _plotly)
    app.router.add_static(STATIC, Path(__file__).with_name("static"))


async def _plotly(request: web.Request) -> web.FileResponse:
    path = str(_PLOTLY.locate_file("plotly/package_data/plotly.min.js"))
    return web.FileResponse(path, headers={"Cache-Control": "max-age=31536000, immutable"})
