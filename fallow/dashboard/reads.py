"""The API's GET routes: the model's answers, as the pages get them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from fallow.dashboard.context import MODEL
from fallow.dashboard.me import check_reader
from fallow.dashboard.model import NotFoundError
from fallow.dashboard.queries.ledger_reader import BusyError
from fallow.dashboard.responses.advice import AdviceOverview, AdviceQuery
from fallow.dashboard.responses.common import Freshness
from fallow.dashboard.responses.control import (
    Frameworks,
    FrameworksQuery,
    PodDetail,
    PodQuery,
    Pods,
    PodsQuery,
    WorkloadDetail,
    WorkloadQuery,
)
from fallow.dashboard.responses.costs import Actions, ActionsQuery, Costs, CostsQuery, ExportQuery
from fallow.dashboard.responses.overview import (
    Nodes,
    NodesQuery,
    Overview,
    OverviewQuery,
    Workloads,
    WorkloadsQuery,
)
from fallow.dashboard.responses.topology import (
    JobShapes,
    ShapesQuery,
    Topology,
    TopologyQuery,
    Waiting,
    WaitingQuery,
)
from fallow.dashboard.routes import HttpError, Routes
from fallow.explain.subject import find_pod
from schemas.records.ownership import Owner, workload_key
from sinks.ledger.store import LedgerUnavailable

_CHUNK_BYTES = 256 * 1024
_MEDIA_TYPES = {
    ".csv": "text/csv",
    ".parquet": "application/vnd.apache.parquet",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}

api = Routes()


@api.get("/freshness", role="owner")
async def freshness(request: web.Request) -> Freshness:
    """How far each kind of data has come"""
    return await request.app[MODEL].freshness()


@api.get("/overview")
async def overview(request: web.Request, query: OverviewQuery) -> Overview:
    """Nodes and cards: how many are allocated, and how much they are used"""
    return await request.app[MODEL].overview(query)


@api.get("/advice")
async def advice(request: web.Request, query: AdviceQuery) -> AdviceOverview:
    """What to change, ranked by money, with the pools, the leads, and what was taken or dismissed"""
    return await request.app[MODEL].advice(query)


@api.get("/nodes")
async def nodes(request: web.Request, query: NodesQuery) -> Nodes:
    """Every node, with or without GPUs"""
    return await request.app[MODEL].nodes(query)


@api.get("/frameworks")
async def frameworks(request: web.Request, query: FrameworksQuery) -> Frameworks:
    """Each framework's cards, status and rules"""
    return await request.app[MODEL].frameworks(query)


@api.get("/workloads")
async def workloads(request: web.Request, query: WorkloadsQuery) -> Workloads:
    """The workloads that hold GPUs, wait for them, or were reclaimed"""
    return await request.app[MODEL].workloads(query)


@api.get("/workloads/{namespace}/{kind}/{name}", role="owner")
async def workload(request: web.Request, query: WorkloadQuery) -> WorkloadDetail:
    """One workload, with its pods and their use over time
    A bare pod has the kind Pod.
    """
    may_read = check_reader(request, workload_key(query.namespace, Owner(query.kind, query.name)))
    with _refusing():
        return await request.app[MODEL].workload(query, may_read)


@api.get("/pods")
async def pods(request: web.Request, query: PodsQuery) -> Pods:
    """The pods that hold GPUs"""
    return await request.app[MODEL].pods(query)


@api.get("/pods/{namespace}/{name}", role="owner")
async def pod(request: web.Request, query: PodQuery) -> PodDetail:
    """One pod, with its use over time"""
    subject = find_pod(request.app[MODEL].snapshot.forecast.known, query.namespace, query.name)
    may_read = check_reader(request, subject.key if subject else "")
    with _refusing():
        return await request.app[MODEL].pod(query, may_read)


@api.get("/topology")
async def topology(request: web.Request, query: TopologyQuery) -> Topology:
    """GPU nodes by rack, with each card's state"""
    return await request.app[MODEL].topology(query)


@api.get("/waiting")
async def waiting(request: web.Request, query: WaitingQuery) -> Waiting:
    """The jobs that wait, with the plans that would unblock them"""
    return await request.app[MODEL].waiting(query)


@api.get("/shapes")
async def shapes(request: web.Request, query: ShapesQuery) -> JobShapes:
    """Waits and outcomes by job shape"""
    return await request.app[MODEL].shapes(query)


@api.get("/costs")
async def costs(request: web.Request, query: CostsQuery) -> Costs:
    """A month's costs and savings, by team and over time
    They are those of `fallow ledger report` and `fallow ledger savings` for this cluster.
    """
    return await request.app[MODEL].costs(query)


@api.get("/costs/export", *_MEDIA_TYPES.values())
async def export(request: web.Request, query: ExportQuery) -> web.StreamResponse:
    """A month of this cluster, as `fallow ledger export` writes it"""
    with _refusing():
        async with request.app[MODEL].export(query) as path:
            return await _send(request, path)


@api.get("/actions")
async def actions(request: web.Request, query: ActionsQuery) -> Actions:
    """The log of what Fallow did, and of what people asked for"""
    return await request.app[MODEL].actions(query)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise HttpError(HTTPStatus.NOT_FOUND, str(error)) from None
    except (BusyError, LedgerUnavailable) as error:
        raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None


async def _send(request: web.Request, path: Path) -> web.StreamResponse:
    """A `FileResponse` would open the file only after the handler, by when it has gone."""
    response = web.StreamResponse(headers={"Content-Disposition": f'attachment; filename="{path.name}"'})
    response.content_type, response.content_length = _MEDIA_TYPES[path.suffix], path.stat().st_size
    await response.prepare(request)
    with path.open("rb") as file:
        while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            await response.write(chunk)
    return response
