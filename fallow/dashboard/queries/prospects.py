"""What a waiting job could use, and what would start it, as the fleet fold's own placement code says."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from threading import Lock
from typing import NamedTuple
from weakref import finalize

import numpy as np
from msgspec.structs import replace

from fallow.dashboard.queries.nodes import Site, taint_in_words
from fallow.dashboard.queries.tables import in_cards
from fallow.dashboard.responses.topology import KeptOff, NodeRoom, Plan, Prospect, QueueQuota, UsableModel
from schemas.events.stranded import Stranded
from schemas.records.objects import key_of
from schemas.records.scheduling import Toleration, is_gpu, tolerated
from streams.cluster.pod_index import PodIndex
from streams.folds.fleet.fold import FleetFold
from streams.folds.fleet.reclaim.workloads import MOST_PODS
from streams.folds.fleet.waiting import why_not
from streams.placement.capacity import CapacityCache
from streams.placement.demand import Demand, of_shape, waiting_jobs
from streams.placement.diagnosis import Diagnosis
from streams.placement.group_quota import queues_from
from streams.placement.launches import Launches
from streams.placement.quota import Quotas
from streams.placement.survey import Survey

_MOST_NODES = 8  # that an entry names
_EVERY_TAINT = (Toleration(operator="Exists"),)


class Reach(NamedTuple):
    """For the map."""

    nodes: set[str]  # that the job may use
    free_cards: dict[str, float]  # that it could have there, by node


def job_id(job: Demand) -> str:
    return f"{job.kind}/{job.namespace}/{job.name}"


class Prospects:
    """Of one checkpoint. A job is looked into only when it is shown, since thousands may wait.

    `sites` must be of the same checkpoint. Any thread may ask.
    """

    def __init__(self, fold: FleetFold, now_ms: int) -> None:
        """The fold must still have all of its pods."""
        self._cluster = cluster = copy(fold.cluster)
        finalize(self, cluster.drop_views)
        self._stranded, self._nominated = fold.stranded.open, fold.nominated_until_ms
        self._now_ms, self._lock = now_ms, Lock()
        self._shown: dict[str, Prospect] = {}
        self.waiting = waiting_jobs(cluster, held_too=True)
        shapes = (of_shape(cluster, shape) for shape in (cluster.rules.shapes if cluster.rules else ()))
        self._jobs = {job_id(job): job for job in (*self.waiting, *shapes)}
        if self._jobs:
            cluster.view(CapacityCache)  # once it has counted them, most pods without GPUs can be forgotten
        cluster.bound_pods = {
            key: pod
            for key, pod in cluster.bound_pods.items()
            if self._jobs and (pod.ownership or pod.workload or pod.group or pod.placed_by_kueue)
        }

    def of(self, ids: Sequence[str], sites: Sequence[Site]) -> dict[str, Prospect]:
        with self._lock:
            for each in ids:
                if each in self._jobs and each not in self._shown:
                    self._shown[each] = self._prospect(self._jobs[each], sites)
            return {each: self._shown[each] for each in ids if each in self._jobs}

    def reach(self, id_: str, sites: Sequence[Site]) -> Reach:
        with self._lock:
            diagnosis = self._survey.diagnose(self._quotas.narrowed(self._jobs[id_]).parts)
            return _reach(diagnosis, sites)

    def names_of(self, id_: str) -> list[str]:
        """Its queue, and its pods with their owners."""
        if not (job := self._jobs.get(id_)):
            return []
        owners = (f"{pod.namespace}/{pod.owner.name}" for pod in job.pods if pod.owner)
        return [self._queue(job) or "", *(pod.key for pod in job.pods), *owners]

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self._cluster, self._now_ms)

    @cached_property
    def _quotas(self) -> Quotas:
        return Quotas(self._cluster)

    def _prospect(self, whole: Demand, sites: Sequence[Site]) -> Prospect:
        job = self._quotas.narrowed(whole)
        diagnosis, stranded = self._survey.diagnose(job.parts), self._stranded.get(job.uid)
        reach, fits = _reach(diagnosis, sites), diagnosis.verdict == "fits"
        layer = next(filter(None, (part[0].pod_set.needs.layer for part in job.parts)), None)
        roomiest = sorted(reach.free_cards.items(), key=lambda each: -each[1])[:_MOST_NODES]
        is_promised = any(pod.nominated or pod.key in self._nominated for pod in job.pods)
        plan = None if layer else _told(stranded) if stranded else self._plan(job, diagnosis)
        blocked = self._quotas.blocks(job)
        return Prospect(
            id=job_id(job),
            resource=diagnosis.fragments.resource,
            requested_gpus=diagnosis.requested_gpus,
            free_gpus=diagnosis.free_gpus,
            no_room=None if fits or layer else why_not(diagnosis),
            models=_models(reach, sites),
            free_nodes=len(reach.free_cards),
            roomiest=[NodeRoom(node, in_cards(cards)) for node, cards in roomiest],
            kept_off=self._kept_off(job, diagnosis.fragments.resource),
            queue=self._queue(job),
            quota=[
                QueueQuota(*each)
                for each in self._quotas.standings(whole)
                if is_gpu(each.resource) or each.asked > each.left
            ],
            quota_blocked=blocked,
            held=self._why_held(job),
            layer=layer,
            unmodelled=list(job.unmodelled),
            room_is_coming=not (fits or stranded or job.held)
            and (is_promised or Launches(self._cluster, self._now_ms).take(diagnosis)),
            plan=plan,
            plan_frees_quota=bool(blocked and plan and self._frees_quota(whole, plan)),
        )

    def _plan(self, job: Demand, diagnosis: Diagnosis) -> Plan:
        if diagnosis.verdict == "fits":
            return Plan(placement=self._survey.placement(diagnosis.attempt))
        remedy = self._survey.relief(job.parts)
        return Plan(
            unblock=remedy.unblock[:MOST_PODS],
            unblock_exact=remedy.exact,
            awaits=list(remedy.awaits),
            never_fits=remedy.never_fits,
            placement=remedy.placement,
        )

    def _frees_quota(self, job: Demand, plan: Plan) -> bool:
        """Kueue takes a Workload's quota back only when all of its pods have gone."""
        index = self._cluster.view(PodIndex)
        going = {each.pod_uid for each in plan.unblock} | {each.pod_uid for each in plan.awaits}
        pods = [
            pod
            for pod in filter(None, map(index.by_uid.get, going))
            if all(
                each.uid in going
                for each in index.of_workload.get(key_of(pod.namespace, pod.workload), {}).values()
            )
        ]
        return self._quotas.without(pods).allowed_parts(job) is not None

    def _kept_off(self, job: Demand, resource: str) -> list[KeptOff]:
        """The nodes that it could use but for their taints."""
        layout, free = self._survey.layout, self._survey.capacity.free(resource)
        gangs = [gang for part in job.parts for gang in part if resource in gang.pod_set.needs.requests]
        may_use = np.logical_or.reduce([gang.usable(layout) for gang in gangs])
        nodes: dict[str, set[int]] = defaultdict(set)
        for gang in gangs:
            needs = gang.pod_set.needs
            tolerant = gang.changed(needs=replace(needs, tolerations=_EVERY_TAINT))
            for node in np.flatnonzero(tolerant.usable(layout) & layout.schedulable & ~may_use).tolist():
                host = layout.hosts[node]
                for taint in host.taints if host.allocatable.get(resource) else ():
                    if not tolerated((taint,), needs.tolerations):
                        nodes[taint_in_words(taint)].add(node)
        found = (KeptOff(taint, len(own), int(free[list(own)].clip(0).sum())) for taint, own in nodes.items())
        return sorted(found, key=lambda each: (-each.free_gpus, each.taint))

    def _queue(self, job: Demand) -> str | None:
        if job.kind == "workload":
            workload = self._cluster.workloads[job.key]
            return queue.name if (queue := self._cluster.queue_of(workload)) else workload.queue or None
        if job.kind == "podgroup":
            return self._cluster.pod_groups[job.key].queue.rpartition("/")[2] or None
        return None

    def _why_held(self, job: Demand) -> str | None:
        if not job.held:
            return None
        cluster = self._cluster
        if job.kind != "workload":
            group = cluster.pod_groups[job.key] if job.kind == "podgroup" else cluster.group_of(job.pods[0])
            if group and any(queue.inactive for queue in queues_from(cluster, group.queue)):
                return "its queue is closed"
            return "its scheduler holds it back for something other than room"
        workload = cluster.workloads[job.key]
        local = cluster.local_queues.get(key_of(workload.namespace, workload.queue))
        queue = cluster.queue_of(workload)
        if (local and local.inactive) or (queue and queue.inactive):
            return "its queue is on hold, or lacks a flavor or an admission check"
        if workload.waits_for == "requeue":
            return "Kueue has yet to put it back in its queue"
        if workload.waits_for == "other":
            return "Kueue holds it back for something other than room"
        if workload.waits_for != "flavor" and queue and queue.strict_order:
            return "its queue keeps a strict order, and another job is ahead of it"
        return "none of its queue's flavors suits it"


def _told(job: Stranded) -> Plan:
    return Plan(**{name: getattr(job, name) for name in Plan.__struct_fields__})


def _reach(diagnosis: Diagnosis, sites: Sequence[Site]) -> Reach:
    """Placement numbers the nodes in the order of their names, which is also that of the sites."""
    fragments = diagnosis.fragments
    claimed = fragments.claim(diagnosis.free_gpus, {})
    hosts = (sites[node].host for node in np.flatnonzero(fragments.usable).tolist())
    free_cards = {sites[node].host.name: float(cards) for node, cards in claimed.items()}
    offering = {host.name for host in hosts if host.allocatable.get(fragments.resource)}
    return Reach(offering | free_cards.keys(), free_cards)


def _models(reach: Reach, sites: Sequence[Site]) -> list[UsableModel]:
    by_model: dict[str, list[Site]] = defaultdict(list)
    for site in sites:
        if site.row.name in reach.nodes:
            by_model[site.row.gpu_model or "unknown"].append(site)
    models = (
        UsableModel(
            gpu_model=model,
            nodes=len(own),
            cards=sum(site.row.cards for site in own),
            free_cards=in_cards(sum(reach.free_cards.get(site.row.name, 0.0) for site in own)),
        )
        for model, own in by_model.items()
    )
    return sorted(models, key=lambda each: (-each.free_cards, -each.cards, each.gpu_model))
