"""What stands against the removal of a node, whether or not it is empty."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from common.times import LATEST_MS, format_time
from schemas.events.consolidation import Blocker, Why
from schemas.records.objects import BoundPod, DisruptionBudget, NodeClaim, NodeInfo, NodePool, key_of
from schemas.records.scheduling import DISRUPTED_TAINT, selects, tolerated
from streams.cluster.state import Cluster
from streams.folds.consolidation.machines import Remark

_RANKS = {why: rank for rank, why in enumerate(get_args(Why))}
# Karpenter names the object within its sentence, and from v1.5 after it.
_SAID_PDB = re.compile(r'(?:pdb "|PodDisruptionBudget=\[?)([\w.-]+)/([\w.-]+)', re.IGNORECASE)
_SAID_SETTING = re.compile(r'nodepool "([\w.-]+)" has (?:non-empty )?consolidation ', re.IGNORECASE)
_SAID_NEVER = re.compile(r'nodepool "([\w.-]+)" has consolidation disabled', re.IGNORECASE)


def in_rank_order(blockers: Iterable[Blocker]) -> tuple[Blocker, ...]:
    """A pod is listed once, for the weightiest of its reasons."""
    unique: dict[object, Blocker] = {}
    for each in sorted(blockers, key=lambda each: (_RANKS[each.why], each.kind, each.namespace, each.name)):
        unique.setdefault((each.namespace, each.name) if each.kind == "Pod" else each, each)
    return tuple(unique.values())


def of_node(host: NodeInfo, claim: NodeClaim | None, pool: NodePool | None) -> Iterator[Blocker]:
    if host.unrequested:
        yield Blocker("Node", host.name, "unrequested_work")
    if host.do_not_disrupt:
        yield Blocker("Node", host.name, "do_not_disrupt")
    elif claim and claim.do_not_disrupt:
        yield Blocker("NodeClaim", claim.name, "do_not_disrupt")
    if pool and pool.static:
        yield Blocker("NodePool", pool.name, "static")
    elif pool and pool.consolidate_after_ms is None:
        yield Blocker("NodePool", pool.name, "never")


def is_outdated(remark: Remark, cluster: Cluster, *, sees_budgets: bool) -> bool:
    """An Event outlives its cause: the budget that it names has gone, or the pool has been changed."""
    if said := _SAID_PDB.search(remark.message):
        return sees_budgets and key_of(*said.groups()) not in cluster.disruption_budgets
    if (said := _SAID_SETTING.search(remark.message)) and (pool := cluster.node_pools.get(said[1])):
        is_never = _SAID_NEVER.search(remark.message)
        return pool.consolidate_after_ms is not None if is_never else pool.policy != "WhenEmpty"
    return False


def of_remark(remark: Remark, cluster: Cluster) -> Iterator[Blocker]:
    """Karpenter's word is taken only for an object that was not seen."""
    if said := _SAID_PDB.search(remark.message):
        namespace, name = said.groups()
        if key_of(namespace, name) not in cluster.disruption_budgets:
            yield Blocker("PodDisruptionBudget", name, "no_disruptions_allowed", namespace)
    if (said := _SAID_NEVER.search(remark.message)) and said[1] not in cluster.node_pools:
        yield Blocker("NodePool", said[1], "never")


class Protections:
    """Those that pods have."""

    def __init__(self, budgets: Iterable[DisruptionBudget], now_ms: int) -> None:
        self._now_ms = now_ms
        self.lapses_ms = LATEST_MS  # the first of those that were met
        # By namespace and a label that it requires, so that a pod is tried against only a few.
        self._budgets: dict[tuple[str, ...], list[DisruptionBudget]] = defaultdict(list)
        for budget in budgets:
            required = next((each for each in budget.selector or () if each.operator == "In"), None)
            if required:
                for value in dict.fromkeys(required.values):
                    self._budgets[budget.namespace, required.key, value].append(budget)
            elif budget.selector is not None:
                self._budgets[(budget.namespace,)].append(budget)

    def against_karpenter(self, pods: Sequence[BoundPod]) -> Iterator[Blocker]:
        """A daemon's count too, although it does not keep a node from being empty."""
        for pod in pods:
            if pod.terminating:
                continue
            if pod.do_not_disrupt_until_ms:
                yield from self._until(pod, "do_not_disrupt", pod.do_not_disrupt_until_ms)
            # Karpenter does not evict a mirror pod, nor one that would come straight back.
            if (
                self._budgets
                and pod.controller != "Node"
                and not tolerated((DISRUPTED_TAINT,), pod.needs.tolerations)
            ):
                yield from _against(self._covering(pod), is_unready=not pod.ready)

    def in_group(self, keepers: Sequence[BoundPod], *, moving: bool) -> Iterator[Blocker]:
        """Most pins only forbid a move: a pod that has one may still be reclaimed."""
        for pod in keepers:
            if pod.terminating or pod.expendable:
                continue
            covering = self._covering(pod) if self._budgets else []
            yield from _against(covering)
            for pin in pod.pins:
                if (moving or pin.why == "do_not_disrupt") and not (pin.unless_budgeted and covering):
                    yield from self._until(pod, pin.why, pin.until_ms or LATEST_MS)

    def _until(self, pod: BoundPod, why: Why, until_ms: int) -> Iterator[Blocker]:
        if until_ms > self._now_ms:
            self.lapses_ms = min(self.lapses_ms, until_ms)
            until = format_time(until_ms) if until_ms < LATEST_MS - 1 else None
            yield Blocker("Pod", pod.name, why, pod.namespace, until)

    def _covering(self, pod: BoundPod) -> list[DisruptionBudget]:
        keys = [(pod.namespace,), *((pod.namespace, *label) for label in pod.labels.items())]
        near = (budget for key in keys for budget in self._budgets.get(key, ()))
        return [budget for budget in near if selects(budget.selector or (), pod.labels)]


def _against(covering: list[DisruptionBudget], *, is_unready: bool = False) -> Iterator[Blocker]:
    for budget in covering:
        if not (budget.allows_eviction or (budget.always_evicts_unready and is_unready)):
            yield Blocker("PodDisruptionBudget", budget.name, "no_disruptions_allowed", budget.namespace)
        elif len(covering) > 1:  # the eviction API refuses such a pod
            yield Blocker("PodDisruptionBudget", budget.name, "overlapping", budget.namespace)
