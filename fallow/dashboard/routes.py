"""The API's route table. A handler's annotations say what it takes and gives:

    api = Routes()

    @api.get("/pods/{namespace}/{name}")
    async def pod(request: web.Request, query: PodQuery) -> Pod:
        '''The first line is its summary in OpenAPI.'''

A GET's Struct is filled from the path and the query string, and a POST's from the JSON body. A handler
that takes nothing has only `request`. One that sends a file returns a `web.StreamResponse`, and names its
media types after its path.
"""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal, TypeVar, get_type_hints

import msgspec
from aiohttp import web
from msgspec import Struct

from schemas.settings.dashboard import AccessRole

PREFIX = "/api/v1"
MAX_BODY_BYTES = 16 * 1024

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


class Problem(Struct):
    """The body of every error."""

    error: str


class _Nothing(Struct):
    pass


class HttpError(Exception):
    """Ends a request with a status, and a cause that its sender can act on."""

    def __init__(self, status: HTTPStatus, cause: str) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST"]
    path: str
    handler: Callable[..., Awaitable[Any]]
    takes: type[Struct] | None
    gives: Any
    role: AccessRole
    status: HTTPStatus
    media_types: tuple[str, ...] = ()  # of a file; none for JSON

    async def serve(self, request: web.Request) -> web.StreamResponse:
        given = await self._read(request, self.takes or _Nothing)
        answer = await (self.handler(request, given) if self.takes else self.handler(request))
        return answer if isinstance(answer, web.StreamResponse) else json_response(answer, self.status)

    async def _read(self, request: web.Request, kind: type[Struct]) -> Struct:
        try:
            if self.method == "POST":
                return msgspec.json.decode(await request.read(), type=kind)
            return msgspec.convert(_parameters(request, kind), kind, strict=False)
        except (ValueError, RecursionError) as error:
            raise HttpError(HTTPStatus.BAD_REQUEST, str(error).replace("`$.", "`")) from None


class Routes(list[Route]):
    """With the role `owner`, a route lets in anybody with a name, and its handler checks what is theirs."""

    def get(self, path: str, *media_types: str, role: AccessRole = "viewer") -> Callable[[Handler], Handler]:
        return self._adder("GET", path, role, HTTPStatus.OK, media_types)

    def post(self, path: str, role: AccessRole = "admin") -> Callable[[Handler], Handler]:
        """A change is only ever accepted here. The pipeline decides what comes of it."""
        return self._adder("POST", path, role, HTTPStatus.ACCEPTED, ())

    def _adder(
        self,
        method: Literal["GET", "POST"],
        path: str,
        role: AccessRole,
        status: HTTPStatus,
        media_types: tuple[str, ...],
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            hints, (_, *rest) = get_type_hints(handler), inspect.signature(handler).parameters
            takes = hints[rest[0]] if rest else None
            self.append(
                Route(method, PREFIX + path, handler, takes, hints["return"], role, status, media_types)
            )
            return handler

        return add


def json_response(answer: object, status: int = HTTPStatus.OK) -> web.Response:
    return web.Response(body=msgspec.json.encode(answer), status=status, content_type="application/json")


def _parameters(request: web.Request, kind: type[Struct]) -> dict[str, Any]:
    """One that is left empty, as by a form, counts as not given."""
    known = [name for name in kind.__struct_encode_fields__ if name not in request.match_info]
    for name in request.query:
        if name not in known:
            raise ValueError(f"unknown parameter {name!r}. This route takes {', '.join(known) or 'none'}.")
        if len(request.query.getall(name)) > 1:
            raise ValueError(f"the parameter {name} is given twice")
    return {name: value for name, value in request.query.items() if value} | dict(request.match_info)
