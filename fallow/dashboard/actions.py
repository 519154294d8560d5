"""Snooze, lift, reclaim, restore and dismiss: the records that chat's buttons send.

What is refused here spares somebody a wait. It is the fold and the reaper that keep a working pod safe.
"""

from http import HTTPStatus

from aiohttp import web

from common.times import SECOND_MS, floor_to, format_time
from fallow.dashboard.access import session_of
from fallow.dashboard.changes import Accepted, DismissRequest, ItemRequest, SnoozeRequest, WorkloadRequest
from fallow.dashboard.context import MODEL
from fallow.dashboard.me import check_answerer
from fallow.dashboard.model import find_group
from fallow.dashboard.responses.overview import WorkloadRow
from fallow.dashboard.routes import HttpError, Routes
from fallow.dashboard.sending import Signature, accepted, on_the_topic, send, signature
from schemas.records.control import Dismissed, ReclaimNow, Restore, Snoozed
from schemas.records.ownership import SNOOZE_UNTIL, Owner, workload_key
from schemas.records.protections import Protections

_CHECKS_FIRST = "Fallow checks first, and may refuse. The workload's page will say what came of it."

api = Routes()


@api.post("/actions/snooze", role="owner")
async def snooze(request: web.Request, body: SnoozeRequest) -> Accepted:
    """Hold off every step against a workload
    It replaces the last snooze, also a longer one. A cap may end it sooner, and the answer then says so.
    """
    _find(request, body)
    if _key(body) not in request.app[MODEL].snapshot.groups:  # or it would hold for the name's next user
        raise HttpError(HTTPStatus.NOT_FOUND, f"no {_title(body)} holds or waits for a GPU")
    signed, protections = _signed(request, body)
    until_ms = asked_ms = signed["sent_ms"] + body.seconds * SECOND_MS
    outlook = "A step that is under way may still finish."
    if (latest_ms := protections.latest_snooze_ms(signed["sent_ms"])) and latest_ms < asked_ms:
        until_ms, cap = latest_ms, protections.caps["snooze"]
        if until_ms <= signed["sent_ms"]:
            why = f"it has reached {cap}, and has not worked since"
            raise HttpError(HTTPStatus.CONFLICT, f"{_title(body)} cannot be snoozed: {why}")
        outlook = f"That is as long as {cap} allows. {outlook}"
    record = _replacing(
        body, signed, protections, until_ms, body.reason.strip() or f"asked by {signed['by']}"
    )
    what = f"{_title(body)} until {format_time(floor_to(until_ms, SECOND_MS))}"
    await send(request, record, f"{record.by} snoozed {what}: {record.reason}")
    return accepted(request, record, f"Asked to snooze {what}.", outlook)


@api.post("/actions/lift", role="owner")
async def lift(request: web.Request, body: WorkloadRequest) -> Accepted:
    """End a workload's snooze
    No step follows without a new warning and its whole lead time.
    """
    if not _find(request, body).snoozed_until:
        async with on_the_topic("Nothing was changed."):
            await request.app[MODEL].read_newer()  # it may have been snoozed a moment ago
        if not _find(request, body).snoozed_until:
            raise HttpError(HTTPStatus.CONFLICT, f"{_title(body)} is not snoozed")
    signed, protections = _signed(request, body)
    record = _replacing(body, signed, protections, signed["sent_ms"], "")
    await send(request, record, f"{record.by} lifted the snooze of {_title(body)}")
    outlook = "If it stays idle, a new warning comes before any step."
    return accepted(request, record, f"Asked to lift the snooze of {_title(body)}.", outlook)


@api.post("/actions/reclaim", role="owner")
async def reclaim(request: web.Request, body: WorkloadRequest) -> Accepted:
    """Ask for an idle workload to be reclaimed now
    It waives the wait and the warning. Every other check of its rule and of the reaper still applies.
    """
    _find(request, body)
    forecast, key = request.app[MODEL].snapshot.forecast, _key(body)
    if why := forecast.why_no_request(forecast.known.units([key]).get(key)):
        raise HttpError(HTTPStatus.CONFLICT, f"{_title(body)} cannot be reclaimed: {why}")
    record = ReclaimNow(**signature(request), namespace=body.namespace, owner=Owner(body.kind, body.name))
    await send(request, record, f"{record.by} asked to reclaim {_title(body)}")
    _, held = forecast.hold(body.namespace)
    return accepted(request, record, f"Asked to reclaim {_title(body)}.", held or _CHECKS_FIRST)


@api.post("/actions/restore", role="owner")
async def restore(request: web.Request, body: WorkloadRequest) -> Accepted:
    """Ask for the latest action on a workload to be undone"""
    if not _find(request, body).can_restore:
        raise HttpError(HTTPStatus.CONFLICT, f"no action on {_title(body)} is known that could be undone")
    record = Restore(**signature(request), namespace=body.namespace, owner=Owner(body.kind, body.name))
    await send(request, record, f"{record.by} asked to restore {_title(body)}")
    hold, held = request.app[MODEL].snapshot.forecast.hold(body.namespace)
    outlook = held if hold == "dry_run" else _CHECKS_FIRST  # a pause holds up no restore
    return accepted(request, record, f"Asked to restore {_title(body)}.", outlook)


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


def _find(request: web.Request, body: WorkloadRequest) -> WorkloadRow:
    if not session_of(request).actions_enabled:
        raise HttpError(HTTPStatus.FORBIDDEN, "the config has no policies, so Fallow acts on nothing")
    check_answerer(request, _key(body))
    return find_group(request.app[MODEL].snapshot, body.namespace, Owner(body.kind, body.name)).row


def _key(body: WorkloadRequest) -> str:
    return workload_key(body.namespace, Owner(body.kind, body.name))


def _signed(request: web.Request, body: WorkloadRequest) -> tuple[Signature, Protections]:
    """The signature of a snooze, and what that snooze meets."""
    known, key = request.app[MODEL].snapshot.forecast.known, _key(body)
    signed, protections = signature(request), known.protections(key, known.units([key]).get(key))
    signed["sent_ms"] = protections.next_set_ms(signed["sent_ms"])
    return signed, protections


def _replacing(
    body: WorkloadRequest, signed: Signature, protections: Protections, until_ms: int, reason: str
) -> Snoozed:
    """Refuses one that would change nothing, so that the log tells of none as if it had."""
    if stays := protections.outlasting(until_ms, signed["sent_ms"]):
        if stays.is_back_off:
            why = f"the reaper is backing off, since {stays.reason}"
        elif stays.set_ms:
            why = f"only `fallow snooze {body.namespace}/{body.kind}/{body.name}` can change that"
        else:
            why = f"that is the annotation {SNOOZE_UNTIL} on its pod, an owner or its namespace"
        until = format_time(floor_to(stays.until_ms, SECOND_MS))
        raise HttpError(HTTPStatus.CONFLICT, f"{_title(body)} stays snoozed until {until}: {why}")
    owner = Owner(body.kind, body.name)
    return Snoozed(
        **signed, namespace=body.namespace, owner=owner, until_ms=until_ms, reason=reason, replaces=True
    )


def _title(body: WorkloadRequest) -> str:
    return f"{body.kind} {body.namespace}/{body.name}"
