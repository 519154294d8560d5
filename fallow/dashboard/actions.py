"""Snooze, reclaim, restore and dismiss: the records that chat's buttons send.

What is refused here spares somebody a wait. It is the fold and the reaper that keep a working pod safe.
"""

from http import HTTPStatus

from aiohttp import web

from common.times import SECOND_MS, format_time
from fallow.dashboard.access import session_of
from fallow.dashboard.changes import Accepted, DismissRequest, ItemRequest, SnoozeRequest, WorkloadRequest
from fallow.dashboard.context import MODEL, SETTINGS
from fallow.dashboard.me import check_answerer
from fallow.dashboard.responses.control import WorkloadQuery
from fallow.dashboard.responses.overview import WorkloadRow
from fallow.dashboard.routes import HttpError, Routes
from fallow.dashboard.sending import accepted, send, signature
from schemas.records.control import Dismissed, ReclaimNow, Restore, Snoozed
from schemas.records.ownership import Owner

api = Routes()


@api.post("/actions/snooze", role="owner")
async def snooze(request: web.Request, body: SnoozeRequest) -> Accepted:
    """Hold off every step against a workload
    Of several snoozes, the one that ends last counts.
    """
    await _find(request, body)
    signed = signature(request)
    record = Snoozed(
        **signed,
        namespace=body.namespace,
        owner=Owner(body.kind, body.name),
        until_ms=signed["sent_ms"] + body.seconds * SECOND_MS,
        reason=body.reason.strip() or f"asked by {signed['by']}",
    )
    what = f"{_title(body)} until {format_time(record.until_ms - record.until_ms % SECOND_MS)}"
    await send(request, record, f"{record.by} snoozed {what}: {record.reason}")
    return accepted(request, record, f"Asked to snooze {what}.", "A step that is under way may still finish.")


@api.post("/actions/reclaim", role="owner")
async def reclaim(request: web.Request, body: WorkloadRequest) -> Accepted:
    """Ask for an idle workload to be reclaimed now
    It waives the wait and the warning. Every other check of its rule and of the reaper still applies.
    """
    workload = await _find(request, body)
    if not workload.can_reclaim:
        why = "no rule applies to it" if workload.rule is None else "not all of its pods have been found idle"
        raise HttpError(HTTPStatus.CONFLICT, f"{_title(body)} cannot be reclaimed: {why}")
    if workload.snoozed_until:
        raise HttpError(HTTPStatus.CONFLICT, f"{_title(body)} is snoozed until {workload.snoozed_until}")
    record = ReclaimNow(**signature(request), namespace=body.namespace, owner=Owner(body.kind, body.name))
    await send(request, record, f"{record.by} asked to reclaim {_title(body)}")
    return accepted(request, record, f"Asked to reclaim {_title(body)}.", _outlook(request, body))


@api.post("/actions/restore", role="owner")
async def restore(request: web.Request, body: WorkloadRequest) -> Accepted:
    """Ask for the latest action on a workload to be undone"""
    if not (await _find(request, body)).can_restore:
        raise HttpError(HTTPStatus.CONFLICT, f"no action on {_title(body)} is known that could be undone")
    record = Restore(**signature(request), namespace=body.namespace, owner=Owner(body.kind, body.name))
    await send(request, record, f"{record.by} asked to restore {_title(body)}")
    return accepted(request, record, f"Asked to restore {_title(body)}.", _outlook(request, body))


@api.post("/advice/dismiss")
async def dismiss(request: web.Request, body: DismissRequest) -> Accepted:
    """Keep an item of advice away until its evidence changes"""
    if not (reason := body.reason.strip()):
        raise HttpError(HTTPStatus.BAD_REQUEST, "give a reason, for whoever reads the advice next")
    _require(request, body, "open")
    record = Dismissed(**signature(request), item=body.item, reason=reason)
    await send(request, record, f"{record.by} dismissed the advice {body.item}: {reason}")
    return Accepted(record.id, record.by, "Dismissed. It stays away until its evidence changes.")


@api.post("/advice/bring-back")
async def bring_back(request: web.Request, body: ItemRequest) -> Accepted:
    """Undo the dismissal of an item of advice"""
    _require(request, body, "dismissed")
    record = Dismissed(**signature(request), item=body.item, reason="")
    await send(request, record, f"{record.by} brought back the advice {body.item}")
    return Accepted(record.id, record.by, "Brought back. The next hour's review checks that it still holds.")


def _require(request: web.Request, body: ItemRequest, status: str) -> None:
    if (state := request.app[MODEL].item(body.item)) is None:
        raise HttpError(HTTPStatus.NOT_FOUND, f"there is no item of advice {body.item}")
    if state.status != status:
        raise HttpError(HTTPStatus.CONFLICT, f"the item {body.item} is {state.status}, and not {status}")


async def _find(request: web.Request, body: WorkloadRequest) -> WorkloadRow:
    if not session_of(request).actions_enabled:
        raise HttpError(HTTPStatus.FORBIDDEN, "the config has no policies, so Fallow acts on nothing")
    check_answerer(request, body.namespace, body.kind, body.name)
    query = WorkloadQuery(namespace=body.namespace, kind=body.kind, name=body.name, range="1h", page_size=1)
    return (await request.app[MODEL].workload(query)).workload


def _outlook(request: web.Request, body: WorkloadRequest) -> str:
    is_selected = request.app[MODEL].is_selected(body.namespace)
    if not request.app[SETTINGS].reaper.acts_in(body.namespace, is_selected=is_selected):
        return f"The reaper is not switched on for {body.namespace}, so it will change nothing."
    return "Fallow checks first, and may refuse. The log of actions will say what came of it."


def _title(body: WorkloadRequest) -> str:
    return f"{body.kind} {body.namespace}/{body.name}"
