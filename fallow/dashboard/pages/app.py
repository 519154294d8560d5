"""Each page's address, and the questions that it puts to the model."""

import logging
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from common.errors import FallowError
from fallow.dashboard import reads
from fallow.dashboard.context import MODEL, SETTINGS
from fallow.dashboard.guard import FOR_OWNERS, ME, SIGN_IN
from fallow.dashboard.me import me
from fallow.dashboard.model import NotFoundError
from fallow.dashboard.pages.rendering import add_assets, read, render
from fallow.dashboard.policies import policies
from fallow.dashboard.responses.advice import AdviceQuery
from fallow.dashboard.responses.control import FrameworksQuery, PodQuery, PodsQuery, WorkloadQuery
from fallow.dashboard.responses.costs import ActionsQuery, CostsQuery
from fallow.dashboard.responses.me import MeQuery
from fallow.dashboard.responses.overview import NodesQuery, OverviewQuery, WorkloadsQuery
from fallow.dashboard.responses.topology import JOBS_ON_A_PAGE, Plan, ShapesQuery, TopologyQuery, WaitingQuery
from fallow.dashboard.routes import HttpError
from fallow.report.advice import FIRST

_pages = web.RouteTableDef()


log = logging.getLogger(__name__)


def add_pages(app: web.Application) -> None:
    # Just inside `errors_as_json`, so that it also sees what the guard refuses.
    app.middlewares.insert(1, errors_as_pages)
    app.add_routes(_pages)
    app[FOR_OWNERS].update((mine, workload, pod))
    add_assets(app)


@_pages.get(ME)
async def mine(request: web.Request) -> web.Response:
    query = read(request, MeQuery)
    return render(request, "me", answer=await me(request, query), query=query)


@_pages.get("/")
async def overview(request: web.Request) -> web.Response:
    model = request.app[MODEL]
    nodes_query = read(request, NodesQuery, "nodes.")
    workloads_query = read(request, WorkloadsQuery, "workloads.", holding=True)
    return render(
        request,
        "overview",
        answer=await model.overview(read(request, OverviewQuery)),
        costs=await model.costs(CostsQuery()),
        advice=await model.advice(AdviceQuery(page_size=FIRST)),
        nodes=(await model.nodes(nodes_query)).nodes,
        nodes_query=nodes_query,
        workloads=(await model.workloads(workloads_query)).workloads,
        workloads_query=workloads_query,
    )


@_pages.get("/advice")
async def advice(request: web.Request) -> web.Response:
    query = read(request, AdviceQuery)
    return render(request, "advice", answer=await request.app[MODEL].advice(query), query=query)


@_pages.get("/control")
async def control(request: web.Request) -> web.Response:
    model, query = request.app[MODEL], read(request, WorkloadsQuery)
    return render(
        request,
        "control",
        answer=await model.frameworks(read(request, FrameworksQuery)),
        policies=await policies(request),
        workloads=(await model.workloads(query)).workloads,
        query=query,
    )


@_pages.get("/workload")
async def workload(request: web.Request) -> web.Response:
    return render(request, "workload", answer=await reads.workload(request, read(request, WorkloadQuery)))


@_pages.get("/pods")
async def pods(request: web.Request) -> web.Response:
    query = read(request, PodsQuery)
    return render(request, "pods", answer=await request.app[MODEL].pods(query), query=query)


@_pages.get("/pod")
async def pod(request: web.Request) -> web.Response:
    return render(request, "pod", answer=await reads.pod(request, read(request, PodQuery)))


@_pages.get("/topology")
async def topology(request: web.Request) -> web.Response:
    model, query = request.app[MODEL], read(request, TopologyQuery)
    jobs_query = read(request, WaitingQuery, "jobs.", page_size=JOBS_ON_A_PAGE)
    answer, waiting = await model.topology(query), await model.waiting(jobs_query)
    prospects = await model.prospects(waiting.jobs.rows)
    if answer.job:
        plan = answer.job.plan or Plan()
        planned = {(step.namespace, step.pod) for step in (*plan.moves, *plan.awaits)}
        releases = plan.unblock
    else:
        planned = set()
        releases = [step for each in prospects.values() if each.plan for step in each.plan.unblock]
    return render(
        request,
        "topology",
        answer=answer,
        query=query,
        waiting=waiting,
        jobs_query=jobs_query,
        prospects=prospects,
        planned=planned | {(step.namespace, step.pod) for step in releases},
        shapes=await model.shapes(read(request, ShapesQuery)),
    )


@_pages.get("/costs")
async def costs(request: web.Request) -> web.Response:
    return render(request, "costs", answer=await request.app[MODEL].costs(read(request, CostsQuery)))


@_pages.get("/actions")
async def actions(request: web.Request) -> web.Response:
    query = read(request, ActionsQuery)
    return render(request, "actions", answer=await request.app[MODEL].actions(query), query=query)


@_pages.get(SIGN_IN)
async def sign_in(request: web.Request) -> web.Response:
    return render(request, "sign_in", has_tokens=bool(request.app[SETTINGS].dashboard.tokens))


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
