"""One action: checked against the live cluster, carried out, or found to have been carried out."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from connectors.kubernetes.client import REQUEST_ERRORS
from schemas.actions import Action
from sinks.reaper.budgets import check_budgets
from sinks.reaper.checks import check_custody, check_still_waiting, find_workload
from sinks.reaper.cpu import check_cpu
from sinks.reaper.eviction import evict, evicted_ms
from sinks.reaper.kube_events import post_event
from sinks.reaper.levers import Lever, choose_lever
from sinks.reaper.live import Found, Namespace
from sinks.reaper.receipts import receipts_on
from sinks.reaper.undo import pulled_levers

log = logging.getLogger(__name__)


@dataclass
class Deed:
    action: Action
    namespace: Namespace
    top: Found
    lever: Lever | None  # None for a bare pod

    @property
    def did(self) -> str:
        return self.lever.receipt.did if self.lever else _evicted(self.action)

    async def carry_out(self, now_ms: int) -> None:
        if self.lever is None:
            message = f"Fallow is evicting this pod. {_grounds(self.action)}"
            await evict(self.action, self.top.as_owner(), self.namespace, message, now_ms)
            return
        obj, receipt = self.lever
        await self.namespace.api.patch(obj.path, receipt.doing(obj))
        await self.post_event(now_ms)

    async def post_event(self, now_ms: int) -> None:
        action = self.action
        reason = "Shared" if action.action == "share" else "Reclaimed"
        message = (
            f"Fallow {self.did}. {_grounds(action)} "
            f"To undo it: fallow restore {action.namespace}/{self.top.kind}/{self.top.name}"
        )
        try:
            await post_event(self.namespace, self.top.as_owner(), action.spell, reason, message, now_ms)
        except REQUEST_ERRORS as error:
            log.warning("no Kubernetes Event for %s in %s: %s", self.top, action.namespace, error)


async def prepare(action: Action, namespace: Namespace, stopping: Collection[str], now_ms: int) -> Deed:
    """Only reads. Raises a Refusal if the cluster stands against the action."""
    workload = await find_workload(action, namespace)
    check_custody(action, workload, namespace, now_ms)
    is_eviction = workload.top.kind == "Pod" and action.action == "reclaim"
    lever = None if is_eviction else await choose_lever(action, workload.top, namespace, now_ms)
    if lever:
        receipts_on(lever.object)  # refuses to write over one from a newer Fallow
    if job := action.for_job:
        await check_still_waiting(job, Namespace(namespace.api, namespace.settings, job.namespace))
    await check_budgets(action, workload, namespace, stopping)
    # Also for a move to the shared pool, which restarts the pods and so ends their work all the same.
    if "skip_cpu_check" not in action.rule.consents:
        await check_cpu(workload.pods, namespace, now_ms)
    return Deed(action, namespace, workload.top, lever)


async def already_done(action: Action, namespace: Namespace, now_ms: int) -> tuple[str, int] | None:
    """What was done, in words, and when, if the cluster shows that the action has been carried out."""
    if action.owner.kind == "Pod":
        time_ms = await evicted_ms(action, namespace)
        return None if time_ms is None else (_evicted(action), time_ms)
    if top := await namespace.owner(action.owner):
        for lever in await pulled_levers(top, namespace):
            if lever.receipt.spell == action.spell:
                await Deed(action, namespace, top, lever).post_event(now_ms)
                return lever.receipt.did, lever.receipt.time_ms
    return None


def _evicted(action: Action) -> str:
    return f"evicted Pod {action.owner.name}"


def _grounds(action: Action) -> str:
    job = action.for_job
    waiting = f", and {job.namespace}/{job.name} waits for GPUs" if job else ""
    return f"It has been {action.reason} since {action.since}{waiting} (rule {action.rule.name})."
