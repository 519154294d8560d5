"""Objects of Volcano and KAI for tests, in the shapes that their API types give."""

from tests.support.objects import GPU, container, kube
from tests.support.queues import waiting_pod

VOLCANO, KAI = "scheduling.volcano.sh/v1beta1", "scheduling.run.ai/v2alpha2"
_JOINS_BY = {VOLCANO: ("scheduling.k8s.io/group-name", "volcano"), KAI: ("pod-group-name", "kai-scheduler")}


def volcano_group(name, members, phase="Inqueue", owner=None, **spec):
    refused = {"type": "Unschedulable", "status": "True", "reason": "NotEnoughResources"}
    spec, status = (
        {"minMember": members, "queue": "default"} | spec,
        {"phase": phase, "conditions": [refused]},
    )
    return kube(VOLCANO, "PodGroup", name, owner=owner, spec=spec, status=status)


def volcano_queue(name="default", state="Open", allocated=None, **spec):
    return kube(VOLCANO, "Queue", name, spec=spec, status={"state": state, "allocated": allocated or {}})


def volcano_job(name, tasks, retries=0, **spec):
    """`tasks` has the replicas and the resources of each, by name."""
    spec["tasks"] = [
        {"name": task, "replicas": replicas, "template": {"spec": {"containers": [container(resources)]}}}
        for task, (replicas, resources) in tasks.items()
    ]
    job = kube("batch.volcano.sh/v1alpha1", "Job", name, spec=spec, status={"retryCount": retries})
    job["metadata"]["uid"] = f"uid-{name}"
    return job


def hypernode(name, tier, *selectors, of="Node", **spec):
    """A selector that is text is a name."""
    members = [
        {"type": of, "selector": {"exactMatch": {"name": each}} if isinstance(each, str) else each}
        for each in selectors
    ]
    return kube(
        "topology.volcano.sh/v1alpha1", "HyperNode", name, spec={"tier": tier, "members": members} | spec
    )


def kai_group(name, members, said=(), **spec):
    """`said` has the scheduler's reasons, each with its message."""
    reasons = [{"reason": reason, "message": message} for reason, message in said]
    conditions = [{"type": "UnschedulableOnNodePool", "status": "True", "reasons": reasons}] * bool(said)
    spec = {"queue": "team"} | ({} if members is None else {"minMember": members}) | spec
    return kube(KAI, "PodGroup", name, spec=spec, status={"schedulingConditions": conditions})


def kai_queue(name="team", quota=-1, limit=-1, parent="", **status):
    resources = {each: {"quota": -1, "limit": -1} for each in ("cpu", "memory")}
    spec = {"parentQueue": parent, "resources": resources | {"gpu": {"quota": quota, "limit": limit}}}
    return kube("scheduling.run.ai/v2", "Queue", name, spec=spec, status=status)


def kai_topology(levels, name="fabric"):
    spec = {"levels": [{"nodeLabel": each, "alias": each.rpartition("/")[2]} for each in levels]}
    return kube("kai.scheduler/v1alpha1", "Topology", name, spec=spec)


def join(pod, group):
    annotation, scheduler = _JOINS_BY[group["apiVersion"]]
    pod["metadata"]["annotations"][annotation] = group["metadata"]["name"]
    pod["spec"]["schedulerName"] = scheduler
    return pod


def members(group, count, gpus, role="pod", **more):
    """Pods that wait."""
    name = "{namespace}/{name}".format(**group["metadata"])
    resources = {GPU: gpus} if isinstance(gpus, int) else gpus
    return [join(waiting_pod(f"{name}-{role}-{index}", resources, **more), group) for index in range(count)]
