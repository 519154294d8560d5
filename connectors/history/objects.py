"""Rebuilds an object's watch events from what kube-state-metrics said of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from common.times import LATEST_MS, format_time
from connectors.history.implied import IMPLIED
from connectors.history.keys import Keys
from connectors.history.kinds import GATED, INIT_REQUESTS, REQUESTS, TAINT, TOLERATIONS, StateMetric
from connectors.history.state import Fact, Identity, ObjectLife
from connectors.kubernetes.parsing import kept_annotations

Document = dict[str, Any]

SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class Context(NamedTuple):
    """What it takes to read an object's facts, besides those."""

    keys: Keys
    priorities: Mapping[str, int] = SYSTEM_PRIORITIES  # kube-state-metrics has only a class's name
    has_tolerations: bool = True


class _Known(dict[tuple[str, ...], Fact]):
    """The facts that stand at some time, by slot."""

    def labels(self, metric: str) -> dict[str, str]:
        return fact.labels if (fact := self.get((metric,))) else {}

    def number(self, metric: str) -> int | None:
        return round(fact.value) if (fact := self.get((metric,))) else None

    def moment(self, metric: str) -> str | None:
        return format_time(seconds * 1000) if (seconds := self.number(metric)) else None

    def each(self, metric: str) -> list[Fact]:
        slots = [slot for slot in self if slot[0] == metric]
        return [self[slot] for slot in sorted(slots)] if slots else []


def watch_events(identity: Identity, life: ObjectLife, context: Context) -> Iterator[Document]:
    """An object that is missing for a while, and comes back as the same one, was there all along."""
    known, last, sent_ms, spans = _Known(), None, 0, life.spans
    missing_since_ms = {back_ms: gone_ms for (_, gone_ms), (back_ms, _) in pairwise(spans)}
    # A node left, on average, halfway to the next scrape. A pod's cards may be another's by then.
    lag_ms = life.interval_ms // 2 if identity.kind == "Node" else 0
    # Of two series at one time, that with more labels wins: a pod's gains its node when it is bound.
    facts = sorted(life.facts, key=lambda fact: (fact.time_ms, len(fact.labels)))
    for time_ms, news in groupby(facts, key=lambda fact: fact.time_ms):
        known.update((fact.slot, fact) for fact in news)
        document = _document(identity, known, context, facts[0].time_ms)
        if last and time_ms in missing_since_ms and _created(document) != _created(last):
            yield event_of("DELETED", max(missing_since_ms[time_ms] + lag_ms, sent_ms) + 1, last)
            last = None
        # A pod with no condition is neither bound nor known to wait.
        if document != last and (identity.kind != "Pod" or document["status"]["conditions"]):
            yield event_of("MODIFIED" if last else "ADDED", time_ms, document)
            last, sent_ms = document, time_ms
    if last and spans and spans[-1][1] < LATEST_MS:
        yield event_of("DELETED", max(spans[-1][1] + lag_ms, sent_ms) + 1, last)


def event_of(change: str, time_ms: int, document: Document) -> Document:
    return {"time": format_time(time_ms), "type": change, "object": document}


def _created(document: Document) -> object:
    return document["metadata"]["creationTimestamp"]


def _document(identity: Identity, known: _Known, context: Context, first_ms: int) -> Document:
    keys, owner = context.keys, known.labels("owner")
    has_owner = owner.get("owner_kind", "<none>") != "<none>" and "owner_name" in owner
    metadata = {
        "name": identity.name,
        "namespace": identity.namespace,
        "uid": identity.uid,
        "creationTimestamp": known.moment("created") or format_time(first_ms),
        "deletionTimestamp": known.moment("deletion_timestamp"),
        "labels": keys.restore(known.labels("labels"), "label_"),
        "annotations": kept_annotations(keys.restore(known.labels("annotations"), "annotation_")),
        "ownerReferences": [_reference(owner)] if has_owner else [],
    }
    return {
        "kind": identity.kind,
        "metadata": metadata,
        **_BODIES.get(identity.kind, _workload)(known, context),
    }


def _reference(owner: dict[str, str]) -> Document:
    is_controller = owner.get("owner_is_controller") == "true"
    return {"kind": owner["owner_kind"], "name": owner["owner_name"], "controller": is_controller}


def _pod(known: _Known, context: Context) -> Document:
    info, keys = known.labels("info"), context.keys
    sidecars = {fact.slot[1] for fact in known.each("init_container_info")}
    # Their order is not kept. Sidecars usually come last, and so run beside no other init container.
    inits = sorted(_containers(known, INIT_REQUESTS, keys), key=lambda each: each["name"] in sidecars)
    tolerations = _entries(known, TOLERATIONS) if context.has_tolerations else [{"operator": "Exists"}]
    spec = {
        "nodeName": info.get("node", ""),
        "nodeSelector": keys.restore(known.labels("nodeselectors"), "nodeselector_"),
        "priority": context.priorities.get(info.get("priority_class", "")),
        "schedulerName": known.labels("scheduler").get("name"),
        "tolerations": tolerations,
        "containers": _containers(known, REQUESTS, keys),
        "initContainers": [each | {"restartPolicy": "Always" * (each["name"] in sidecars)} for each in inits],
    }
    ending = next((fact.slot[1] for fact in known.each("status_phase") if fact.value), None)
    finished_at = known.moment("completion_time") if ending else None
    if spec["nodeName"]:
        scheduled: Document = {"status": "True", "lastTransitionTime": known.moment("status_scheduled_time")}
    else:
        scheduled = _waiting(known) if known.number("status_unschedulable") else {}
    status = {
        "phase": ending or ("Running" if spec["nodeName"] else "Pending"),
        "conditions": [{"type": "PodScheduled", **scheduled}] if scheduled else [],
        "startTime": known.moment("start_time"),
        "containerStatuses": [{"state": {"terminated": {"finishedAt": finished_at}}}] if finished_at else [],
    }
    # A document with a null where its class has none is several times slower to parse.
    return {"spec": {key: part for key, part in spec.items() if part is not None}, "status": status}


def _waiting(known: _Known) -> Document:
    """kube-state-metrics calls a pod unschedulable also while a gate keeps it from the scheduler."""
    gate = known.get((GATED.name,))
    reason = "SchedulingGated" if gate and gate.value else "Unschedulable"
    return {"status": "False", "reason": reason, "lastTransitionTime": gate and format_time(gate.time_ms)}


def _containers(known: _Known, metric: StateMetric, keys: Keys) -> list[Document]:
    if not (facts := known.each(metric.name)):
        return []
    requests = defaultdict(list)
    for fact in facts:
        requests[fact.slot[1]].append(fact)
    return [{"name": name, "resources": {"requests": _amounts(own, keys)}} for name, own in requests.items()]


def _entries(known: _Known, metric: StateMetric) -> list[Document]:
    """Of a list whose fields are the labels that tell its series apart."""
    return [
        dict(zip(metric.by, fact.slot[1:], strict=True)) for fact in known.each(metric.name) if fact.value
    ]


def _node(known: _Known, context: Context) -> Document:
    info, allocatable = known.labels("info"), _amounts(known.each("status_allocatable"), context.keys)
    capacity = _amounts(known.each("status_capacity"), context.keys)
    status = {
        "capacity": capacity or allocatable,
        "allocatable": allocatable or capacity,
        "conditions": [{"type": "Ready", "status": str(known.number("status_condition") != 0)}],
        "addresses": [{"address": info["internal_ip"]}] if "internal_ip" in info else [],
    }
    spec = {"providerID": info.get("provider_id"), "unschedulable": bool(known.number("spec_unschedulable"))}
    return {
        "spec": spec | {"taints": _entries(known, TAINT)},
        "status": status,
        IMPLIED: {fact.slot[1]: fact.labels for fact in known.each(IMPLIED)},
    }


def _autoscaler(known: _Known, _: Context) -> Document:
    info = known.labels("info")
    target = {key: info.get(f"scaletargetref_{key}", "") for key in ("kind", "name")}
    return {
        "spec": {"scaleTargetRef": target, "minReplicas": known.number("spec_min_replicas")},
        "status": {"currentReplicas": known.number("status_current_replicas")},
    }


def _cron_job(known: _Known, _: Context) -> Document:
    return {"spec": {"concurrencyPolicy": known.labels("info").get("concurrency_policy")}}


def _workload(known: _Known, _: Context) -> Document:
    return {"spec": {"replicas": known.number("spec_replicas") or known.number("replicas")}}


_BODIES: dict[str, Callable[[_Known, Context], Document]] = {
    "Pod": _pod,
    "Node": _node,
    "HorizontalPodAutoscaler": _autoscaler,
    "CronJob": _cron_job,
}


def _amounts(facts: list[Fact], keys: Keys) -> dict[str, str]:
    return {keys.resource(fact.slot[-1]): f"{fact.value:.3f}".removesuffix(".000") for fact in facts}
