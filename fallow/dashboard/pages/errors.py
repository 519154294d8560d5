"""Answers a page that cannot be shown with one that says why."""

import logging
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from fallow.dashboard.model import NotFoundError
from fallow.dashboard.pages.rendering import render
from fallow.dashboard.routes import HttpError
from schemas.errors import FallowError

log = logging.getLogger(__name__)


@web.middleware
async def errors_as_pages(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.method != "GET" or request.path.startswith("/api/"):
        return await handler(request)
    try:
        return await handler(request)
    except HttpError as refusal:
        status, cause = refusal.status, str(refusal)
    except NotFoundError as error:
        status, cause = HTTPStatus.NOT_FOUND, str(error)
    except FallowError as error:
        status, cause = HTTPStatus.BAD_REQUEST, str(error)
    except web.HTTPError as error:
        status, cause = HTTPStatus(error.status), f"there is no page at {request.path}"
    except (web.HTTPException, ConnectionResetError):
        raise
    except Exception:
        log.exception("GET %r failed", request.path)
        status, cause = HTTPStatus.INTERNAL_SERVER_ERROR, "Fallow failed; its log says why"
    return render(request, "error", status, title=status.phrase.capitalize(), cause=cause)
