"""Describes a route table in OpenAPI 3.1."""

import inspect
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from fallow.dashboard.access import CSRF_HEADER
from fallow.dashboard.routes import Problem, Route

Json = dict[str, Any]

_WHO = {
    "owner": "Open to owners, for their own and their team's workloads.",
    "viewer": "Needs the viewer role.",
    "admin": "Needs the admin role.",
}


def describe(routes: Sequence[Route], cookie_name: str) -> Json:
    answers = [route.gives for route in routes if not route.media_types]
    types = list(dict.fromkeys([Problem, *answers, *(route.takes for route in routes if route.takes)]))
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Fallow", "version": version("fallow")},
        "paths": paths,
        "security": [{"token": []}, {"cookie": []}, {}],
        "components": {
            "schemas": components,
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer"},
                "cookie": {"type": "apiKey", "in": "cookie", "name": cookie_name},
            },
        },
    }


def _operation(route: Route, schemas: dict[Any, Json], components: Json) -> Json:
    summary, _, more = (inspect.getdoc(route.handler) or "").partition("\n")
    content: Json = {each: {} for each in route.media_types} or _json(schemas[route.gives])
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": summary,
        "description": f"{more.strip()} {_WHO[route.role]}".strip(),
        "responses": {
            str(route.status.value): {"description": route.status.phrase, "content": content},
            "default": {"description": "An error, with its cause", "content": _json(schemas[Problem])},
        },
    }
    if route.takes and route.method == "POST":
        operation["requestBody"] = {"required": True, "content": _json(schemas[route.takes])}
        advice = "The csrf_token of /api/v1/session. Not needed with a Bearer token."
        operation["parameters"] = [
            {"name": CSRF_HEADER, "in": "header", "description": advice, "schema": {"type": "string"}}
        ]
    elif route.takes:
        query = components[schemas[route.takes]["$ref"].rpartition("/")[2]]
        operation["parameters"] = list(_parameters(route.path, query))
    return operation


def _parameters(path: str, query: Json) -> Iterator[Json]:
    for name, schema in query["properties"].items():
        place = "path" if f"{{{name}}}" in path else "query"
        required = place == "path" or name in query["required"]
        yield {"name": name, "in": place, "required": required, "schema": schema}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
