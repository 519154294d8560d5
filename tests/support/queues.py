"""Waiting pods and Kueue's objects for tests. Each is valid for a real API server."""

from tests.support.objects import GPU, container, kube

HOST, BLOCK, RACK = "kubernetes.io/hostname", "example.com/block", "example.com/rack"
V1BETA1, V1BETA2 = "kueue.x-k8s.io/v1beta1", "kueue.x-k8s.io/v1beta2"


def waiting_pod(name, resources, *, reason="Unschedulable", spec=None, **metadata):
    refused = {"type": "PodScheduled", "status": "False", "reason": reason}
    spec = {"containers": [container(resources)]} | (spec or {})
    return kube(
        "v1", "Pod", name, spec=spec, status={"phase": "Pending", "conditions": [refused]}, **metadata
    )


def topology(levels, name="fabric", api=V1BETA2):
    return kube(api, "Topology", name, spec={"levels": [{"nodeLabel": level} for level in levels]})


def flavor(name="gpu", api=V1BETA2, **spec):
    return kube(api, "ResourceFlavor", name, spec={"topologyName": "fabric"} | spec)


def cluster_queue(name="main", quotas=None, *, api=V1BETA2, kind="ClusterQueue", resource=GPU, **spec):
    """`quotas` has for each flavor its nominal quota, or that and its limits."""
    flavors = [
        {
            "name": key,
            "resources": [
                {"name": resource} | (quota if isinstance(quota, dict) else {"nominalQuota": quota})
            ],
        }
        for key, quota in (quotas or {"gpu": 1000}).items()
    ]
    return kube(api, kind, name, spec={"resourceGroups": [{"flavors": flavors}]} | spec)


def local_queue(name="lab/main", cluster_queue="main", api=V1BETA2):
    return kube(api, "LocalQueue", name, spec={"clusterQueue": cluster_queue})


def queues(levels=(RACK, HOST), api=V1BETA2, **queue):
    """One topology, flavor and queue, for the namespace lab."""
    return [topology(levels, api=api), flavor(api=api), cluster_queue(api=api, **queue), local_queue(api=api)]


def pod_set(count, resources=None, *, name="main", spec=None, **topology_request):
    template = {
        "spec": {"containers": [container({GPU: 1} if resources is None else resources)]} | (spec or {})
    }
    return {"name": name, "count": count, "template": template, "topologyRequest": topology_request}


def workload(name, *pod_sets, api=V1BETA2, status=None, owner=None, **spec):
    """By default, Kueue has tried it and found no room."""
    spec = {"queueName": "main", "podSets": list(pod_sets)} | spec
    return kube(api, "Workload", name, spec=spec, status=refused() if status is None else status, owner=owner)


def admitted(seats, time=None, *, api=V1BETA2, level=HOST, queue="main", flavor="gpu"):
    """The status of a Workload of one-GPU pods. `seats` has the pods in each domain."""
    if api == V1BETA1:
        domains = {"domains": [{"values": [name], "count": pods} for name, pods in seats.items()]}
    else:
        values = {"individual": {"prefix": "".join(seats)[:1], "roots": [name[1:] for name in seats]}}
        counts = {"individual": list(seats.values())}
        domains = {"slices": [{"domainCount": len(seats), "valuesPerLevel": [values], "podCounts": counts}]}
    assignment = {
        "name": "main",
        "flavors": {GPU: flavor},
        "resourceUsage": {GPU: str(sum(seats.values()))},
        "topologyAssignment": {"levels": [level], **domains},
    }
    return {
        "admission": {"clusterQueue": queue, "podSetAssignments": [assignment]},
        "conditions": [condition("QuotaReserved", time), condition("Admitted", time)],
    }


NO_ROOM = 'topology "fabric" allows to fit only 1 out of 2 pod(s)'


def no_flavor(*reasons):
    """Kueue's message, with the reasons of each pod set."""
    return "; ".join(f"couldn't assign flavors to pod set s{i}: {each}" for i, each in enumerate(reasons))


def refused(message=None, reason="Pending", *others, **status):
    """The status of a Workload that Kueue has tried. `others` are further conditions."""
    message = no_flavor(NO_ROOM) if message is None else message
    said = condition("QuotaReserved", status="False", reason=reason, message=message)
    return {"conditions": [said, *others]} | status


def condition(kind, time=None, **more):
    return {"type": kind, "status": "True", "lastTransitionTime": time} | more
