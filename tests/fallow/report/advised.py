"""A simulated day with something to advise on. A rented card costs 1 an hour, and an owned one 3."""

from tests.support.objects import kube

DAY = 1440
POOL = "eks.amazonaws.com/nodegroup"


def advised_fleet(scene):
    """Of four rented nodes of two cards, two can go today, and three once the idle servers have."""
    scene.config["prices"] = [{"match": {POOL: "owned"}, "gpu_hour": 3, "committed": True}, {"gpu_hour": 1}]
    for index in range(4):
        scene.node(f"r{index}", 2, labels={POOL: "rented"})
    for index in range(2):
        scene.node(f"o{index}", 2, labels={POOL: "owned"})

    def serve(name, node, cards, percent, team):
        owner = scene.add(kube("apps/v1", "Deployment", f"ml/{name}", spec={"replicas": 1}))
        scene.pod(f"ml/{name}", node, {"nvidia.com/gpu": cards}, owner=owner, labels={"team": team})
        for card in range(cards):
            scene.gpu(node, card, f"ml/{name}", percent, end=DAY, every=1)

    serve("warm", "r0", 2, 0, "vision")
    target = {"scaleTargetRef": {"kind": "Deployment", "name": "warm"}, "minReplicaCount": 1}
    scene.add(kube("keda.sh/v1alpha1", "ScaledObject", "ml/warm", spec=target))
    serve("old", "r1", 1, 0, "search")
    serve("busy", "r2", 1, 90, "search")
    serve("train", "o0", 1, 90, "search")
    return scene
