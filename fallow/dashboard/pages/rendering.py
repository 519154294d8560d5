"""Turns a template and some answers into a page, and an address into queries."""

import gc
import re
from functools import cache, partial
from http import HTTPStatus
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple, TypeVar, get_args, get_type_hints
from urllib.parse import urlencode

import msgspec
from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct

from common.times import parse_time
from fallow.dashboard.access import SESSION
from fallow.dashboard.changes import Policies, PolicyInForce
from fallow.dashboard.context import MODEL
from fallow.dashboard.guard import STATIC
from fallow.dashboard.me import may_answer
from fallow.dashboard.pages import charts
from fallow.dashboard.pages.formats import FILTERS
from fallow.dashboard.responses.control import FrameworkRow, RuleInUse
from fallow.dashboard.routes import HttpError
from fallow.report import advice
from fallow.report.budget_status import percent_used, status_of

_PLOTLY = distribution("plotly")  # found and not imported, since only its copy of plotly.js is wanted
PLOTLY_URL = f"{STATIC}plotly-{_PLOTLY.version}.js"

Query = TypeVar("Query", bound=Struct)


def add_assets(app: web.Application) -> None:
    app.router.add_get(PLOTLY_URL, _plotly)
    app.router.add_static(STATIC, Path(__file__).with_name("static"))


async def _plotly(request: web.Request) -> web.FileResponse:
    path = str(_PLOTLY.locate_file("plotly/package_data/plotly.min.js"))
    return web.FileResponse(path, headers={"Cache-Control": "max-age=31536000, immutable"})


class FrameworkRule(NamedTuple):
    name: str
    in_force: PolicyInForce | None  # None if only running pods still have it
    kept: list[RuleInUse]  # what running pods have instead


def rules_of(framework: FrameworkRow, policies: Policies) -> list[FrameworkRule]:
    """Those that its pods have, and those written for it alone, which its next pod may get."""
    own = [rule.rule for rule in policies.rules if rule.frameworks == [framework.framework]]
    shown = []
    for name in dict.fromkeys([*(rule.name for rule in framework.rules), *own]):
        named = (rule for rule in policies.rules if rule.rule == name)
        in_force = next((rule for rule in named if framework.framework in rule.frameworks), None)
        kept = [
            rule
            for rule in framework.rules
            if rule.name == name and (in_force is None or _tuning(rule) != _tuning(in_force))
        ]
        shown.append(FrameworkRule(name, in_force, kept))
    return shown


def _tuning(rule: RuleInUse | PolicyInForce) -> tuple[int, int]:
    return rule.priority, rule.idle_threshold_seconds


def read(request: web.Request, kind: type[Query], prefix: str = "", **fixed: object) -> Query:
    """Where a page has several tables, the parameters of each have a prefix: `nodes.sort`."""
    given = {name: value for name in kind.__struct_fields__ if (value := request.query.get(prefix + name))}
    try:
        return msgspec.convert(given | fixed, kind, strict=False)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`$.", f"`{prefix}").replace("`", '"')
        cause = re.sub(r"Invalid enum value (.*) - at (.*)", r"\2 cannot be \1", cause)
        raise HttpError(HTTPStatus.BAD_REQUEST, f"this address is not valid: {cause}") from None


def render(
    request: web.Request, template: str, status: int = HTTPStatus.OK, **values: object
) -> web.Response:
    page = _environment().get_template(f"{template}.html.jinja")
    text = page.render(
        values,
        session=request.get(SESSION),
        parameters=request.query,
        here=partial(_here, request),
        may_answer=partial(may_answer, request),
        hold_in=lambda namespace: request.app[MODEL].snapshot.forecast.hold(namespace)[0],
    )
    # Jinja's macros leave a few objects in cycles, which hold on to the page's whole answer. Hundreds
    # would pile up before the collector came by, and every request would wait while it freed them.
    gc.collect(0)
    return web.Response(
        body=text.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8"
    )


def _link(path: str, /, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value}, errors="replace")
    return f"{path}?{query}" if query else path


def _here(request: web.Request, changes: dict[str, object]) -> str:
    """This page's address with some parameters changed. None drops one."""
    return _link(request.path, **{**request.query, **changes})


def options(query: Struct, field: str) -> list[str]:
    """The values that a field of a query may have, for a filter to offer."""
    choices = get_args(get_type_hints(type(query))[field])
    return [value for literal in choices for value in get_args(literal)]


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= FILTERS | {"json": lambda value: msgspec.json.encode(value).decode()}
    environment.globals |= {
        "budget_percent": percent_used,
        "budget_status": status_of,
        "charts": charts,
        "link": _link,
        "rules_of": rules_of,
        "options": options,
        "parse_time": parse_time,
        "plotly_url": PLOTLY_URL,
        "wording": advice,
    }
    return environment
