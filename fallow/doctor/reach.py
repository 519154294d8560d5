"""The running GPU pods that no reclaim rule reaches."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from common.errors import FallowError
from common.words import counted
from connectors.clock import now_ms
from connectors.kubernetes.api.client import ApiError, Kubernetes
from connectors.kubernetes.api.watch import list_once
from connectors.kubernetes.api.watcher import AUTOSCALING, DEVICES, GANGS, PLACES, QUEUES, everything
from fallow.doctor.caps import check_caps
from fallow.doctor.checks import Check, few, ok, skipped
from fallow.doctor.cluster import Look
from fallow.doctor.timeouts import Patience
from fallow.offline.node_listing import survey_nodes
from fallow.storage import has_topics, open_bus
from schemas.records.lifecycle import Pod
from schemas.settings.config import Settings
from streams.folds.fleet.reclaim.fold import Reclaim
from streams.runtime.stage import FleetStage, Snapshot

NAME = "policies"


async def check_reach(api: Kubernetes, settings: Settings, look: Look, patience: Patience) -> list[Check]:
    if not (pods := [pod for node in look.nodes for pod in node.pods]):
        return []
    total = counted(len(pods), "running GPU pod")
    if not settings.policies:
        return [ok(NAME, f"The config has none, so no rule reaches the {total}. Findings are only reported.")]
    # A rule may match on an owner's kind and labels.
    kinds = [
        each for each in everything(settings) if each not in PLACES + DEVICES + QUEUES + GANGS + AUTOSCALING
    ]
    try:
        owners = await list_once(api, kinds, lambda _: None)
    except ApiError as error:
        if error.status != 403:
            raise
        return [skipped(NAME, "It needs the right to list the pods' owners.")]
    nodes, _ = survey_nodes(
        [*owners, *look.observations], replace(settings, prices=[], rate_cards=[]), now_ms()
    )
    pods = [pod for node in nodes for pod in node.pods]
    doubted = [pod for pod in pods if pod.rule and not pod.rule.apply_to_running]
    saved = await _saved(settings, patience) if doubted or settings.caps().lengths_ms else None
    reclaim = saved.fold.reclaim if saved else Reclaim()
    # Only the folds know since when a rule has been in force.
    reached = {uid for uid, ruled in reclaim.assigned.items() if ruled.rule}
    older = [
        pod
        for pod in doubted
        if pod.uid not in reached and (not saved or pod.bound_ms < saved.folded_until_ms)
    ]
    return [
        _reach(pods, older, total, is_known=saved is not None),
        *check_caps(pods, settings, reclaim, now_ms()),
    ]


def _reach(pods: list[Pod], older: list[Pod], total: str, *, is_known: bool) -> Check:
    unmatched = [pod for pod in pods if pod.rule is None]
    if not (unmatched or older):
        return ok(NAME, f"A rule reaches each of the {total}.")

    causes = [f"none matches {len(unmatched):,} ({few(_names(unmatched))})"] if unmatched else []
    causes += [f"{len(older):,} ran before the rule that matches ({few(_names(older))})"] if older else []
    summary = f"No rule reaches {len(unmatched) + len(older):,} of {total}: {', and '.join(causes)}."
    check = Check(NAME, "ok", summary, subjects=_names(unmatched) + _names(older))
    if older:  # to leave pods out of every `match` is a choice, but this is usually an oversight
        rules = few(sorted({pod.rule.name for pod in older if pod.rule}))
        check.status, check.paste = "warning", "apply_to_running: true"
        check.summary += (
            "" if is_known else " That is as for a first start, since no state of Fallow's was read."
        )
        check.remedy = f"They are spared for as long as they run. To reach them, add to the rule {rules}:"
    return check


async def _saved(settings: Settings, patience: Patience) -> Snapshot[Any] | None:
    with suppress(FallowError, OSError):  # the checks of Kafka and of the state tell of that
        async with patience.for_an_answer():
            if await has_topics(settings):
                async with open_bus(settings) as bus:
                    return await FleetStage.saved(bus, settings.topics(), 0)
    return None


def _names(pods: list[Pod]) -> list[str]:
    return sorted(f"{pod.namespace}/{pod.name}" for pod in pods)
