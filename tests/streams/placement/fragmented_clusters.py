"""Small simulated clusters as Kubernetes manifests. In each, a pod waits whose GPUs no node has free."""

import random

from tests.streams.placement.random_clusters import CLUSTER_LABEL, RandomCluster
from tests.support.objects import GPU, container, node

_OWNER = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "owner", "uid": "owner", "controller": True}
_ROOM = {"cpu": 32, "memory": 128}  # cores and Gi


def fragmented_cluster(seed):
    chance = random.Random(seed)
    while True:
        cluster, free = RandomCluster(f"fragmented-{seed}", [], {}, set(), set(), set(), {}), []
        for number in range(chance.randint(2, 6)):
            free.append(_add_node(chance, cluster, f"{cluster.name}-{number}"))
        if max(free) < (most := min(8, sum(free))):
            asks = {GPU: chance.randint(max(free) + 1, most), "cpu": chance.randint(1, 16), "memory": 16}
            cluster.waiting.update(
                _spec(cluster, asks), tolerations=[{"key": "dedicated", "operator": "Exists"}]
            )
            return cluster


def _spec(cluster, asks, **labels):
    asks = asks | {"memory": f"{asks['memory']}Gi"}
    return {"containers": [container(asks)], "nodeSelector": {CLUSTER_LABEL: cluster.name} | labels}


def _add_node(chance, cluster, name):
    """Returns its free GPUs."""
    left, zone = _ROOM | {GPU: chance.choice((4, 8, 8))}, chance.choice("ab")
    taints = [{"key": "dedicated", "effect": "NoSchedule"}] * (chance.random() < 0.15)
    room = left | {"memory": f"{left['memory']}Gi", "pods": chance.choice((4, 110, 110))}
    labels = {CLUSTER_LABEL: cluster.name, "zone": zone}
    cluster.nodes.append(node(name, left[GPU], labels=labels, resources=room, spec={"taints": taints}))
    for number in range(chance.randint(2, 4)):
        asks = {
            GPU: chance.choice((0, 1, 1, 1, 2, 2, 3, 4)),
            "cpu": chance.randint(1, 12),
            "memory": chance.randint(1, 48),
        }
        if any(asks[resource] > left[resource] for resource in asks):
            continue
        left = {resource: amount - asks[resource] for resource, amount in left.items()}
        spec = _spec(cluster, asks, **{"zone": zone} if chance.random() < 0.2 else {})
        metadata = {"name": f"{name}-{number}", "namespace": "default"}
        metadata["ownerReferences"] = [_OWNER] * (chance.random() < 0.92)
        cluster.pods[metadata["name"]] = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": metadata,
            "spec": spec | {"nodeName": name},
        }
    return left[GPU]
