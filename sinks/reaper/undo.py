"""Finds what Fallow has done to an owner, and undoes it. The reaper and `fallow restore` share this."""

from contextlib import suppress

from connectors.kubernetes.client import REQUEST_ERRORS
from sinks.reaper.kube_events import post_event
from sinks.reaper.levers import Lever, possible_levers
from sinks.reaper.live import Found, Namespace
from sinks.reaper.receipts import receipts_on


async def pulled_levers(top: Found, namespace: Namespace) -> list[Lever]:
    """With those that are no longer in force, oldest first."""
    found = [Lever(obj, each) for obj in await possible_levers(top, namespace) for each in receipts_on(obj)]
    return sorted(found, key=lambda lever: lever.receipt.time_ms)


def in_force(levers: list[Lever]) -> list[Lever]:
    return [lever for lever in levers if lever.receipt.is_in_force(lever.object)]


async def undo(lever: Lever, top: Found, namespace: Namespace, by: str, now_ms: int) -> None:
    obj, receipt = lever
    await namespace.api.patch(obj.path, receipt.undoing(obj, by, now_ms))
    with suppress(*REQUEST_ERRORS):  # few people may write Events, and the deed is done
        message = f"Restored for {by}. Fallow had {receipt.did}."
        await post_event(namespace, top.as_owner(), receipt.spell, "Restored", message, now_ms)
