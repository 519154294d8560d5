"""Waits for an action to take effect, since a controller may ignore the field that was set.

Only then is it `applied`. One that has no effect is taken back and `refused`, or it would strike unannounced
at the next restart of a pod. What is under way is kept only here: a new reaper finds it by its receipt.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from common.times import MINUTE_MS, SECOND_MS, format_time
from common.words import first_few
from connectors.kubernetes.api.client import REQUEST_ERRORS
from schemas.events.actions import NO_EFFECT, Action
from sinks.reaper.departures import Departures, departures
from sinks.reaper.kube_events import post_event
from sinks.reaper.live import CLUSTER_ERRORS, LiveNamespace
from sinks.reaper.patches import FieldPatch
from sinks.reaper.publisher import Publisher
from sinks.reaper.refusal import BRIEF, Refusal
from sinks.reaper.state import ReaperState
from sinks.reaper.undo import pulled_patches

log = logging.getLogger(__name__)

# For the next pod to begin to stop. A rolling move first waits for a node, an image and a model.
PATIENCE_MS = {"reclaim": 5 * MINUTE_MS, "share": 20 * MINUTE_MS}
# A deletion cannot be taken back, so a long grace period need not hold up the news or the restore button.
_SHUTDOWN_MS = 2 * MINUTE_MS
_EAGER_MS, _LATER_MS = MINUTE_MS, 30 * SECOND_MS
_BY = "Fallow"


@dataclass
class Underway:
    action: Action
    did: str
    acted_ms: int
    progress_ms: int  # when a pod last began to stop, or was gone
    left: tuple[int, int]  # how many were then staying, and leaving
    next_ms: int = 0

    def is_overdue(self, now_ms: int, last_grace_ms: int = 0) -> bool:
        return now_ms >= max(self.progress_ms, last_grace_ms) + PATIENCE_MS[self.action.action]


class OutcomeWatch:
    def __init__(
        self,
        memory: ReaperState,
        publisher: Publisher,
        look: Callable[[str], LiveNamespace],
        clock: Callable[[], int],
    ) -> None:
        self.underway: dict[str, Underway] = {}  # by spell
        self._memory = memory
        self._publisher = publisher
        self._look = look
        self._clock = clock

    async def expect(self, action: Action, did: str, acted_ms: int) -> None:
        acted_ms = min(acted_ms, self._clock())  # it may be from an annotation, which anybody can edit
        self.underway[action.spell] = it = Underway(action, did, acted_ms, acted_ms, (len(action.pods), 0))
        await self._follow(it, self._look(action.namespace))

    async def follow(self) -> None:
        look = cache(self._look)
        for it in list(self.underway.values()):
            if self._clock() >= it.next_ms:
                await self._follow(it, look(it.action.namespace))

    async def _follow(self, it: Underway, namespace: LiveNamespace) -> None:
        action, now = it.action, self._clock()
        it.next_ms = now + _LATER_MS * (now - it.acted_ms > _EAGER_MS)
        try:
            is_settled = await self._settle(it, namespace, now)
        except (Refusal, *CLUSTER_ERRORS) as error:
            refusal = Refusal.of(error)
            log.warning("cannot follow up on %s/%s: %s", action.namespace, action.owner.name, refusal.why)
            if refusal.reason == "conflict":  # until it is taken back, the change may yet strike
                it.next_ms = now
            if is_settled := refusal.reason not in BRIEF and it.is_overdue(now):
                trouble = f"it cannot tell if the pods went, because {refusal.why}"
                await self._give_up(it, namespace, f"{trouble}.{_how_to_undo(action)}")
        if is_settled:
            del self.underway[action.spell]

    async def _settle(self, it: Underway, namespace: LiveNamespace, now_ms: int) -> bool:
        """Returns whether the decision has had its answer."""
        action, field_patch = it.action, None
        if action.owner.kind != "Pod":
            if (top := await namespace.owner(action.owner)) is None:
                await self._lose_owner(it)
                return True
            patches = await pulled_patches(top, namespace)
            field_patch = next((each for each in patches if each.receipt.spell == action.spell), None)
        if field_patch and action.action == "reclaim":
            action = it.action = replace(action, patched=field_patch.patched())
        if field_patch and field_patch.receipt.failure:  # the last reaper got no further
            await self._give_up(it, namespace, _taken_back(field_patch.receipt.failure))
            return True

        pods = await departures(action, namespace, it.acted_ms)
        if (left := (len(pods.staying), len(pods.leaving))) != it.left:
            it.left, it.progress_ms = left, now_ms
        if action.owner.kind != "Pod" and not (
            field_patch and field_patch.receipt.is_in_force(field_patch.object)
        ):
            if pods.has_begun:  # the follow-up then tells who undid it
                await self._publisher.applied(action, it.did, it.acted_ms)
            else:
                await self._give_up(it, namespace, "somebody undid that before any pod had stopped.")
            return True
        if self._memory.spells[action.spell].has_woken and not pods.has_begun:
            # A controller that is only late would now stop work.
            await self._take_back(
                it, field_patch, namespace, "it got back to work before any pod stopped", now_ms
            )
            return True
        if shortfall := pods.shortfall(_pool_of(field_patch)):
            if is_overdue := it.is_overdue(now_ms, pods.last_grace_ms):
                await self._take_back(it, field_patch, namespace, shortfall, now_ms)
            return is_overdue
        if pods.leaving and now_ms < it.acted_ms + _SHUTDOWN_MS:
            return False
        await self._publisher.applied(action, it.did, it.acted_ms, _still_leaving(pods))
        return True

    async def _lose_owner(self, it: Underway) -> None:
        """Its deletion ends the pods too, so only those that were seen to stop before are Fallow's doing."""
        if it.left[0]:
            why = "it was deleted before its pods had stopped"
            await self._publisher.refused(it.action, "gone", why, will_retry=False)
        else:
            await self._publisher.applied(it.action, it.did, it.acted_ms)

    async def _take_back(
        self,
        it: Underway,
        field_patch: FieldPatch | None,
        namespace: LiveNamespace,
        shortfall: str,
        now_ms: int,
    ) -> None:
        trouble = f"{shortfall}."
        if field_patch:
            patch = replace(field_patch.receipt, failure=shortfall).undoing(field_patch.object, _BY, now_ms)
            try:
                await namespace.api.patch(field_patch.object.path, patch)
                trouble = _taken_back(shortfall)
            except REQUEST_ERRORS as error:
                refusal = Refusal.of(error)
                if refusal.reason in BRIEF and not it.is_overdue(now_ms - PATIENCE_MS["reclaim"]):
                    raise
                trouble += f" It could not take the change back: {refusal.why}.{_how_to_undo(it.action)}"
        await self._give_up(it, namespace, trouble)

    async def _give_up(self, it: Underway, namespace: LiveNamespace, trouble: str) -> None:
        action, story = it.action, f"Fallow {it.did}, but {trouble}"
        reason = "NotShared" if action.action == "share" else "NotReclaimed"
        with suppress(*REQUEST_ERRORS):  # the event in the topic says it too
            await post_event(namespace, action.owner, action.spell, reason, story, self._clock())
        await self._publisher.fell_short(action, NO_EFFECT, story)


def _pool_of(field_patch: FieldPatch | None) -> dict[str, str] | None:
    """By the receipt, since the config may have changed."""
    if field_patch is None or field_patch.receipt.action != "share":
        return None
    return {edit.path[-1]: edit.after for edit in field_patch.receipt.edits if "nodeSelector" in edit.path}


def _taken_back(shortfall: str) -> str:
    return f"{shortfall}. It has taken the change back."


def _how_to_undo(action: Action) -> str:
    owner = action.owner
    command = f" To undo it: fallow restore {action.namespace}/{owner.kind}/{owner.name}"
    return command * (owner.kind != "Pod")


def _still_leaving(pods: Departures) -> str:
    if not pods.leaving:
        return ""
    until = format_time(max(pods.leaving.values()))
    return f" Still shutting down, with a grace period until {until}: {first_few(pods.leaving)}."
