"""The OpenAPI document, held against the specification and against what the server really answers."""

from contextlib import closing

import pytest
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

from fallow.dashboard.app import make_app
from fallow.dashboard.model import Model
from fallow.storage import ledger_location
from schemas.records.control import Acted
from schemas.records.ownership import Owner
from sinks.ledger.sink import book_topic
from sinks.ledger.store import Ledger
from tests.fallow.dashboard.visits import ADMIN, bearer, configured, visiting
from tests.support.advice import item as workload_item
from tests.support.advice import message, pool_item
from tests.support.objects import GPU
from tests.support.queues import waiting_pod
from tests.support.scene import at, ms

RULE = {"name": "lab", "window": "2m", "reclaim_after": "4m", "evict_bare_pods": True}
IDLE = {"namespace": "lab", "kind": "Pod", "name": "idle"}
STOPPED = {"namespace": "lab", "kind": "Deployment", "name": "stopped"}
ADVICE = [
    ("opened", workload_item("web")),
    ("opened", pool_item("a")),
    ("closed", workload_item("old", reason="dismissed")),
]
REQUIRED = IDLE | {"month": at(0)[:7]}  # a value for each parameter that a route cannot do without


@pytest.fixture
async def visitor(pipeline, tmp_path, monkeypatch):
    """Of a fleet with something in every table."""
    monkeypatch.chdir(tmp_path)
    settings, bus = configured([RULE], edit_policies=True), pipeline.bus
    await pipeline.start(settings)
    for name, activity in {"idle": 0.0, "busy": 0.9, "dark": None}.items():
        pipeline.add_pod(name, activity)
    pipeline.add(waiting_pod("lab/next", {GPU: 1}))
    await pipeline.run_to(62)
    await pipeline.events()
    prepared = {"spell": "s", "action": "reclaim", "did": "stopped it", "pod_uids": []}
    acted = Acted(id="a", sent_ms=ms(60), namespace="lab", owner=Owner("Deployment", "stopped"), **prepared)
    await bus.send([acted.message(settings.topics())])
    await bus.send([message(settings.topics(), ms(60), *each) for each in ADVICE])
    with closing(Ledger(ledger_location(settings))) as ledger:
        await book_topic(bus, settings.topics(), ledger)
    await (model := Model(settings, bus)).catch_up()
    async with visiting(settings, bus, model) as visitor:
        _, visitor.document = await visitor.get("/openapi.json")
        yield visitor


def check(document, schema, value):
    OAS31Validator(schema | {"components": document["components"]}).validate(value)


async def call(visitor, method, path, values):
    """As a client that knows only the document. Returns the status, once the answer is found to fit."""
    operation = visitor.document["paths"][path][method]
    if method == "post":
        sent = {"json": values}
    else:
        names = [each["name"] for each in operation.get("parameters", []) if each["in"] == "query"]
        sent = {"params": {name: values[name] for name in names if name in values}}
    async with visitor.http.request(method, path.format(**values), headers=bearer(ADMIN), **sent) as response:
        promised = operation["responses"].get(str(response.status)) or operation["responses"]["default"]
        if schema := promised["content"][response.content_type].get("schema"):
            check(visitor.document, schema, await response.json())
        else:
            assert await response.read()
        return response.status


def choices(schema):
    return [*schema.get("enum", []), *(each for part in schema.get("anyOf", []) for each in choices(part))]


async def test_it_is_valid_and_leaves_no_route_out(bus):
    async with visiting(configured(), bus) as visitor:
        _, document = await visitor.get("/openapi.json")
    OpenAPIV31SpecValidator(document).validate()
    routes = make_app(configured(), bus).router.routes()
    served = {(each.method.lower(), each.resource.canonical) for each in routes}
    described = {(verb, path): it for path, item in document["paths"].items() for verb, it in item.items()}
    assert described.keys() == {each for each in served if each[1].startswith("/api/")}
    assert all(operation["summary"] for operation in described.values())


async def test_every_read_answers_as_it_says_for_every_choice_that_it_offers(visitor):
    for path, item in visitor.document["paths"].items():
        if "get" in item:
            parameters = item["get"].get("parameters", [])
            least = {each["name"]: REQUIRED[each["name"]] for each in parameters if each["required"]}
            others = [{each["name"]: value} for each in parameters for value in choices(each["schema"])]
            for more in ({}, *others):
                assert await call(visitor, "get", path, least | more) == 200, (path, more)
    for table in ("nodes", "workloads", "pods", "actions"):  # or the rows would have gone unchecked
        assert (await visitor.get(f"/{table}"))[1][table]["rows"]
    assert (await visitor.get("/costs"))[1]["teams"]


async def test_every_change_takes_and_answers_what_it_says(visitor):
    bodies = {
        "actions/reclaim": IDLE,
        "actions/snooze": STOPPED | {"seconds": 60},
        "actions/lift": STOPPED,
        "actions/restore": STOPPED,
        "advice/dismiss": {"item": "reclaim/shop/Deployment/web", "reason": "a launch"},
        "advice/bring-back": {"item": "reclaim/shop/Deployment/old"},
        "policies/edit": {"rule": "lab", "priority": 9000, "idle_threshold_seconds": 60},
        "policies/reset": {"rule": "lab"},
    }
    for path, item in visitor.document["paths"].items():
        if "post" in item:
            body = bodies[path.removeprefix("/api/v1/")]
            body = body | {"revision": (await visitor.rule("lab"))["revision"]} if "rule" in body else body
            check(
                visitor.document, item["post"]["requestBody"]["content"]["application/json"]["schema"], body
            )
            assert [await call(visitor, "post", path, each) for each in (body, {})] == [202, 400]


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/nodes?page=0", 400, ">= 1 - at `page`"),
        ("/nodes?limit=5", 400, "unknown parameter 'limit'. This route takes "),
        ("/nodes?page=1&page=2", 400, "given twice"),
        ("/overview?range=1y", 400, "'1y' - at `range`"),
        ("/session?user=ops", 400, "This route takes none"),
        ("/costs/export", 400, "`month`"),
        ("/costs/export?month=2026-01", 404, "ledger"),
        ("/pods/lab/typo", 404, "no pod lab/typo"),
        ("/actions/reclaim", 405, "Method Not Allowed: GET"),
    ],
)
async def test_a_bad_query_is_told_its_cause(bus, path, status, cause):
    async with visiting(configured(), bus) as visitor:
        got, answer = await visitor.get(path)
    assert got == status
    assert cause in answer["error"]
