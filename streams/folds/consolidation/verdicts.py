"""Judges each GPU node: a candidate for removal, blocked, or neither.

A node is Karpenter's, or else goes by the rules of its group.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from common.times import LATEST_MS, MINUTE_MS
from schemas.events.consolidation import Blocker, Why
from schemas.records.objects import BoundPod, NodeInfo
from streams.cluster.state import Cluster
from streams.folds.consolidation import blockers
from streams.folds.consolidation.budgets import Budgets
from streams.folds.consolidation.judged_nodes import JudgedNode
from streams.folds.consolidation.machines import NodeVerdict, Remark
from streams.folds.consolidation.node_pods import holds_gpus
from streams.folds.consolidation.repacking import Repacking
from streams.placement.capacity import CapacityCache

BOOT_MS = 15 * MINUTE_MS  # Karpenter's own limit for a node to register
REMARK_MS = 20 * MINUTE_MS  # Karpenter repeats one that still holds at least every 15
_UNDERUTILIZED = NodeVerdict(False, "underutilized")
# The labels by which a pod asks for this machine, or for one with GPUs.
_OF_MACHINE = re.compile(r"hostname$|metadata\.name$|instance-(type|family|category)$|gpu|accelerator")


class Judgement(NamedTuple):
    verdict: NodeVerdict
    judged: JudgedNode
    remark: Remark | None
    expected_ms: int | None = None
    destinations: tuple[str, ...] = ()
    is_replaceable: bool = False  # its pods would go to a cheaper node, which is yet to be chosen


class Judge:
    """Serves one minute."""

    def __init__(
        self,
        cluster: Cluster,
        judged_nodes: list[JudgedNode],
        going: set[str],
        now_ms: int,
        *,
        sees_budgets: bool,
    ) -> None:
        """`going` has the names of the nodes that are."""
        self._cluster = cluster
        self._sees_budgets = sees_budgets
        self._nodes, self._going = judged_nodes, going
        self._now_ms = now_ms
        self._protections = blockers.Protections(cluster.disruption_budgets.values(), now_ms)
        initialized: dict[str, list[NodeInfo]] = defaultdict(list)
        for judged in judged_nodes if cluster.node_pools else ():
            if judged.is_initialized:
                initialized[judged.machine.pool].append(judged.host)
        self._budgets = {
            name: Budgets(pool, initialized[name], now_ms) for name, pool in cluster.node_pools.items()
        }
        self._timers_ms = [budgets.changes_ms for budgets in self._budgets.values()]

    @property
    def holds_until_ms(self) -> int:
        """When the judgements may change with time alone."""
        return min(self._protections.lapses_ms, *self._timers_ms, LATEST_MS)

    def judgements(self) -> dict[str, Judgement]:
        """By node name."""
        by_name: dict[str, Judgement] = {}
        movable, idle = [], self._cluster.idle
        for judged in [each for each in self._nodes if each.anchor_uid is None or each.anchor_uid in idle]:
            if judged.anchor_uid is not None and self._may_work(judged):
                continue
            machine = judged.machine
            has_rules = machine.is_managed or judged.group
            if not (machine.cards and has_rules) or judged.name in self._going or self._is_booting(judged):
                continue
            judgement = self._where_it_stands(judged)
            if judgement:
                by_name[machine.name] = judgement
            if (judgement is None or judgement.verdict.blocked) and self._may_be_emptied(judged):
                movable.append(judged)
        candidates = [each.judged for each in by_name.values() if not each.verdict.blocked]
        moved = list(self._underutilized(movable, candidates))
        for judged in movable:
            if judged.name in by_name and _may_be_replaced(judged):
                remark, expected_ms = self._remark(judged), self._expected_ms(judged, "underutilized")
                by_name[judged.name] = Judgement(
                    _UNDERUTILIZED, judged, remark, expected_ms, is_replaceable=True
                )
        counted_on = {name for each in moved for name in each.destinations}
        kept = {
            name: each for name, each in by_name.items() if each.verdict.blocked or name not in counted_on
        }
        return kept | {each.judged.name: each for each in moved}

    def _is_booting(self, judged: JudgedNode) -> bool:
        if judged.is_up:
            return False
        booted_ms = (judged.host.created_ms or judged.machine.named_ms) + BOOT_MS
        if booted_ms <= self._now_ms:
            return False
        self._timers_ms.append(booted_ms)
        return True

    def _where_it_stands(self, judged: JudgedNode) -> Judgement | None:
        """The verdict with no search for room."""
        group = judged.group
        # The autoscaler knows its own settings, and more constraints.
        if group and group.unneeded_ms and judged.node_pods.keepers and not self._holds(judged, "empty"):
            return Judgement(_UNDERUTILIZED, judged, None, self._expected_ms(judged, "underutilized"))
        may_work = self._may_work(judged)
        if may_work and judged.node_pods.keepers:
            return None
        kept = [
            Blocker("Pod", pod.name, self._why_it_keeps(pod), pod.namespace)
            for pod in judged.node_pods.keepers
        ]
        only_idle = all(each.why == "idle" for each in kept)
        moves = not only_idle and judged.consolidates_pods
        holds = self._holds(judged, "underutilized" if moves else "empty")
        ordered, remark = blockers.in_rank_order([*holds, *kept]), self._remark(judged)
        if holds or not only_idle:
            return None if may_work else Judgement(NodeVerdict(True, ordered[0].why, ordered), judged, remark)
        if kept:
            return Judgement(NodeVerdict(False, "idle", ordered), judged, remark)
        return Judgement(NodeVerdict(False, "empty"), judged, remark, self._expected_ms(judged, "empty"))

    def _may_work(self, judged: JudgedNode) -> bool:
        """A pod that is not known to be idle counts as working."""
        return not all(map(self._cluster.idle.__contains__, judged.node_pods.gpu_uids))

    def _why_it_keeps(self, pod: BoundPod) -> Why:
        if not holds_gpus(pod):
            return "cpu_only"
        return "standby" if self._cluster.idle[pod.uid].standby else "idle"

    def _holds(self, judged: JudgedNode, reason: str) -> list[Blocker]:
        holds = [*blockers.of_node(judged.host, judged.claim, judged.pool)]
        if judged.group:
            return [*holds, *self._protections.in_group(judged.node_pods.keepers, moving=reason != "empty")]
        if judged.node_pods.has_protection or self._cluster.disruption_budgets:
            holds += self._protections.against_karpenter(judged.node_pods.pods)
        if not judged.is_initialized:
            holds.append(Blocker("Node", judged.name, "uninitialized"))
        if judged.pool and (budgets := self._budgets[judged.pool.name]).may_block:
            holds += budgets.blockers(reason, self._due_ms(judged))
        if remark := self._remark(judged):
            holds += blockers.of_remark(remark, self._cluster)
        return holds

    def _remark(self, judged: JudgedNode) -> Remark | None:
        remark = judged.machine.remark
        if remark is None or remark.happened_ms < judged.machine.pod_event_ms:
            return None
        if remark.happened_ms + REMARK_MS <= self._now_ms:
            return None
        if blockers.is_outdated(remark, self._cluster, sees_budgets=self._sees_budgets):
            return None
        self._timers_ms.append(remark.happened_ms + REMARK_MS)
        return remark

    def _may_be_emptied(self, judged: JudgedNode) -> bool:
        if not (judged.node_pods.keepers and judged.consolidates_pods):
            return False
        # Karpenter's own simulation knows more constraints than this one.
        remark = self._remark(judged)
        return not (remark and remark.reason == "Unconsolidatable") and not self._holds(
            judged, "underutilized"
        )

    def _underutilized(self, movable: list[JudgedNode], candidates: list[JudgedNode]) -> Iterator[Judgement]:
        if not movable:
            return
        # Earlier candidates go first, so that like nodes do not take turns. Then those with least to move.
        movable.sort(key=lambda judged: (not _was_underutilized(judged), *_load(judged)))
        may_go = {judged.name for judged in (*candidates, *movable)}
        others, now_ms = [judged for judged in self._nodes if judged.name not in may_go], self._now_ms
        staying = [judged for judged in others if judged.rested_ms <= now_ms]
        if len(staying) < len(others):
            staying += sorted(
                [each for each in others if each.rested_ms > now_ms], key=attrgetter("rested_ms")
            )
        # Karpenter would fill a spare node of a group, unless an autoscaler is about to remove that.
        if not all(judged.group for judged in movable):
            staying += [each for each in candidates if each.group and not each.group.unneeded_ms]
        destinations = {each.name: each for each in [*staying, *reversed(movable)] if each.takes_pods}
        for name in self._going:
            destinations.pop(name, None)
        repacking = Repacking(self._cluster.view(CapacityCache).capacity(), destinations)
        for judged in self._nodes if self._going else ():
            if judged.name in self._going and judged.node_pods.keepers:  # their pods need room first
                repacking.empty(judged.name, judged.node_pods.moves)
        for judged in movable:
            if (names := repacking.empty(judged.name, judged.node_pods.moves)) is not None:
                expected_ms = self._expected_ms(judged, "underutilized", map(destinations.__getitem__, names))
                yield Judgement(_UNDERUTILIZED, judged, self._remark(judged), expected_ms, tuple(names))

    def _due_ms(self, judged: JudgedNode) -> int:
        return max(self._now_ms, judged.rested_ms)

    def _expected_ms(
        self, judged: JudgedNode, reason: str, destinations: Iterable[JudgedNode] = ()
    ) -> int | None:
        if group := judged.group:
            due_ms = min(group.unneeded_ms + group.wait_ms, LATEST_MS - 1)
            return max(self._now_ms, due_ms) if group.unneeded_ms else None
        # Under Balanced, Karpenter moves pods only if a score of its own says that it pays.
        if judged.pool is None or (judged.pool.policy == "Balanced" and reason != "empty"):
            return None
        due_ms = max(map(self._due_ms, (judged, *destinations)))
        return self._budgets[judged.pool.name].opening_ms(reason, due_ms)


def _may_be_replaced(judged: JudgedNode) -> bool:
    """By a node without GPUs. If no NodePool offers one, Karpenter will say so."""
    keepers = judged.node_pods.keepers
    if judged.group or judged.machine.avoidable_per_hour == 0 or any(map(holds_gpus, keepers)):
        return False
    terms = (term for pod in keepers for term in (pod.needs.selector, *(pod.needs.affinity or ())))
    return not any(
        each.operator in ("In", "Exists") and _OF_MACHINE.search(each.key) for term in terms for each in term
    )


def _was_underutilized(judged: JudgedNode) -> bool:
    told = judged.machine.told
    return told is not None and told.verdict == _UNDERUTILIZED


def _load(judged: JudgedNode) -> tuple[int, int, float]:
    price = judged.machine.price
    avoidable = float(price.node_hour) if price and not price.committed else 0
    return judged.node_pods.keepers_gpus, len(judged.node_pods.keepers), -avoidable
