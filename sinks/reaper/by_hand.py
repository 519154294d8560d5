"""Snoozes and restores a workload with a person's own credentials. No Fallow needs to be running."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from common.errors import FallowError
from common.times import SECOND_MS, Duration, floor_to, format_time
from common.user import user_name
from connectors.bus.clock_check import right_time_ms
from connectors.clock import now_ms
from connectors.kubernetes.api.access import signed_in_as
from connectors.kubernetes.api.client import REQUEST_ERRORS, ApiError, Kubernetes, connect
from connectors.kubernetes.parsing import parse_object
from schemas.records.ownership import SNOOZE_REASON, SNOOZE_SET, SNOOZE_UNTIL
from schemas.settings.config import Settings
from sinks.reaper.live import LiveNamespace, LiveObject
from sinks.reaper.patches import FieldPatch
from sinks.reaper.receipts import receipts_on
from sinks.reaper.refusal import Refusal
from sinks.reaper.undo import in_force, pulled_patches, undo

_TARGET = re.compile(r"([a-z0-9-]+)/(?:([A-Za-z0-9]+)/)?([a-z0-9][a-z0-9.-]*)")
_TRIES = 5
_ELSEWHERE = "That replaces any from chat or the dashboard, but none that is on a pod or the namespace."


async def snooze(settings: Settings, target: str, length_ms: int, reason: str) -> str:
    """A length of 0 lifts a snooze, by moving its end to the present."""
    async with _connected(settings, target) as (api, place, kind, name):
        cap_ms = settings.caps().of(place).get("snooze")
        if cap_ms and length_ms > cap_ms:
            raise FallowError(f"--for may be at most {Duration(cap_ms)}, which is the config's max_snooze.")
        tops = await _tops(LiveNamespace(api, settings, place), kind, name)
        top = _only(tops, target)
        set_ms = await right_time_ms(api)  # the date decides which snooze replaces which
        until = format_time(floor_to(set_ms + length_ms, SECOND_MS) if length_ms else set_ms)
        annotations = {
            SNOOZE_UNTIL: until,
            SNOOZE_SET: f"{format_time(set_ms)}/{until}",
            SNOOZE_REASON: reason or None,
        }
        await api.patch(top.path, {"metadata": {"uid": top.uid, "annotations": annotations}})
    if length_ms:
        # Only the running Fallow knows how much of a cap is left, and this may not be its config.
        capped = " An admin's cap may end it sooner." if cap_ms or not settings.policies else ""
        return f"Snoozed {top} in {place} until {until}. {_ELSEWHERE}{capped}"
    return f"Lifted the snooze of {top} in {place}, if it had one. {_ELSEWHERE} A new warning comes first."


async def restore(settings: Settings, target: str) -> str:
    """Undoes the latest action that is still in force."""
    async with _connected(settings, target) as (api, place, kind, name):
        by = await signed_in_as(api) or user_name()
        for _ in range(_TRIES):
            try:
                return await _restore(LiveNamespace(api, settings, place), kind, name, target, by)
            except ApiError as error:
                if error.status != 409:
                    raise
    raise FallowError(f"{target} keeps changing. Try again in a moment.")


async def _restore(namespace: LiveNamespace, kind: str | None, name: str, target: str, by: str) -> str:
    tops = await _tops(namespace, kind, name)
    patches = {top.uid: await _patches_in_force(top, namespace) for top in tops}
    if not tops:
        raise FallowError(f"found no {target}. A bare pod that was evicted cannot be restored.")
    if not (acted_on := [top for top in tops if patches[top.uid]]):
        raise FallowError(f"nothing to restore: no action of Fallow's is in force on {tops[0]}.")
    top = _only(acted_on, target)
    *earlier, field_patch = patches[top.uid]
    await undo(field_patch, top, namespace, by, now_ms())
    more = f" It had also {earlier[-1].receipt.did}. Run this again to undo that." if earlier else ""
    return f"Restored {top} in {namespace.name}. Fallow had {field_patch.receipt.did}.{more}"


async def _patches_in_force(top: LiveObject, namespace: LiveNamespace) -> list[FieldPatch]:
    """Few people may list KEDA's and Kueue's kinds, even where they are absent. What was done to the
    owner itself can be undone all the same."""
    try:
        return in_force(await pulled_patches(top, namespace))
    except ApiError as error:
        own = in_force([FieldPatch(top, receipt) for receipt in receipts_on(top)])
        if error.status != 403 or not own:
            raise
        return sorted(own, key=lambda field_patch: field_patch.receipt.time_ms)


@asynccontextmanager
async def _connected(
    settings: Settings, target: str
) -> AsyncIterator[tuple[Kubernetes, str, str | None, str]]:
    if not (match := _TARGET.fullmatch(target)):
        raise FallowError(f"{target!r} is not NAMESPACE/NAME or NAMESPACE/KIND/NAME.")
    kinds = {kind.lower(): kind for kind in ("Pod", *settings.kinds())}
    if match[2] and match[2].lower() not in kinds:
        raise FallowError(f"the kind {match[2]} is not one of {', '.join(kinds.values())}.")
    async with connect(settings.kubernetes) as api:
        try:
            yield api, match[1], kinds.get((match[2] or "").lower()), match[3]
        except Refusal as refusal:
            raise FallowError(f"{target}: {refusal.why}.") from None
        except REQUEST_ERRORS as error:
            raise FallowError(f"a request to {api.host} failed: {error or type(error).__name__}") from error


async def _tops(namespace: LiveNamespace, kind: str | None, name: str) -> list[LiveObject]:
    """The top owners of all that has this name. A kind that the person may not read is passed over."""
    tops, refusals = {}, []
    for each in [kind] if kind else ["Pod", *namespace.kinds]:
        try:
            resource = namespace.resource_of(each)
            found = await namespace.get(resource, name) if resource else None
        except ApiError as error:
            if error.status != 403:
                raise
            refusals.append(error)
            continue
        if found:
            top = await _top_of(found, namespace)
            tops[top.uid] = top
    if not tops and len(refusals) == (1 if kind else 1 + len(namespace.kinds)):
        raise refusals[0]
    return list(tops.values())


async def _top_of(found: LiveObject, namespace: LiveNamespace) -> LiveObject:
    """Under an owner of an unknown kind, the highest object that is known."""
    obj = parse_object(found.document)
    owners = await namespace.owners([obj])
    for above in reversed(owners.lineage(obj)[1:]):
        resource = namespace.resource_of(above.kind)
        if (
            resource
            and above.kind in namespace.kinds
            and (top := await namespace.named(resource, above.metadata.name))
        ):
            return top
    return found


def _only(tops: list[LiveObject], target: str) -> LiveObject:
    if not tops:
        raise FallowError(f"found no pod or workload {target} that you may read.")
    if len(tops) > 1:
        choices = " or ".join(f"{target.partition('/')[0]}/{top.kind}/{top.name}" for top in tops)
        raise FallowError(f"{target} may mean {choices}. Say which.")
    return tops[0]
