"""Builds Karpenter's objects and log lines into a scene. Times are minutes."""

import json

from tests.support import objects
from tests.support.objects import GPU, kube
from tests.support.scene import at, minute_of

TYPE = "node.kubernetes.io/instance-type"
MANAGED = {"karpenter.sh/nodepool": "gpu", "karpenter.sh/initialized": "true"}
TAINT = {"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
PRICES = {"g5.12xlarge": 6, "g5.xlarge": 1, "g6.xlarge": 0.8, "m5.large": 0.1}


class Lab:
    def __init__(self, scene):
        self.scene = scene
        self.log = []
        scene.config["prices"] = [{"match": {TYPE: kind}, "node_hour": each} for kind, each in PRICES.items()]

    def pool(self, policy="WhenEmpty", after="5m", budgets=None, name="gpu", **spec):
        disruption = {"consolidationPolicy": policy, "consolidateAfter": after}
        disruption |= {} if budgets is None else {"budgets": budgets}
        return self.scene.add(
            kube("karpenter.sh/v1", "NodePool", name, spec=spec | {"disruption": disruption})
        )

    def node(self, name, kind="g5.xlarge", *, start=0, end=None, labels=None, annotations=None, **spec):
        cards = {"g5.12xlarge": 4, "m5.large": 0}.get(kind, 1)
        labels = MANAGED | {TYPE: kind} | (labels or {})
        labels |= {} if cards else {f"{GPU}.count": None, f"{GPU}.product": None}
        resources = {"cpu": 8} | ({GPU: cards} if cards else {})
        node = objects.node(name, cards, labels=labels, resources=resources, spec=spec)
        node["metadata"]["annotations"] = annotations or {}
        return self.scene.add(node, start, end)

    def pod(self, name, node, resources=None, *, start=0, end=None, spec=None, controller=None, **metadata):
        owner = controller and {
            "apiVersion": "apps/v1",
            "kind": controller,
            "metadata": {"name": "o", "uid": "o"},
        }
        pod = objects.pod(f"lab/{name}", node, resources, owner=owner, **metadata)
        pod["spec"] |= spec or {}
        pod["status"]["startTime"] = at(start)
        return self.scene.add(pod, start, end)

    def idle_pod(self, name, node, percent=0, **more):
        self.scene.gpu(node, 0, f"lab/{name}", percent, end=30, every=1)
        return self.pod(name, node, **more)

    def halves(self, node):
        """Two pods that share a card under KAI, and the pod that reserves it for them."""
        group, card = {"runai-gpu-group": "g1"}, objects.card_labels(node, 0, None)["UUID"]
        self.pod("reservation", node, labels=group, annotations={"run.ai/reserve_for_gpu_index": card})
        half = {"labels": group, "annotations": {"gpu-fraction": "0.5"}, "controller": "ReplicaSet"}
        return [self.pod(f"half-{number}", node, {"cpu": 1}, **half) for number in (1, 2)]

    def pod_budget(self, name, labels, allowed=0):
        spec, status = {"selector": {"matchLabels": labels}}, {"disruptionsAllowed": allowed}
        return self.scene.add(
            kube("policy/v1", "PodDisruptionBudget", f"lab/{name}", spec=spec, status=status)
        )

    def claim(self, name, node, kind="g5.xlarge", *, start=0, end=None, spec=None, **status):
        labels = {"karpenter.sh/nodepool": "gpu", TYPE: kind}
        status |= {"nodeName": node} if node else {}
        claim = kube("karpenter.sh/v1", "NodeClaim", name, labels=labels, spec=spec or {}, status=status)
        return self.scene.add(claim, start, end)

    def change(self, minute, obj, **parts):
        for part, fields in parts.items():
            obj[part] |= fields
        self.scene.see(minute, "MODIFIED", obj)

    def mark(self, minute, node, claim, reason):
        """As Karpenter does on a decision. With no reason, as it does when it gives up."""
        condition = {
            "type": "DisruptionReason",
            "status": "True",
            "reason": reason,
            "lastTransitionTime": at(minute),
        }
        if node:
            self.change(minute, node, spec={"taints": [TAINT] if reason else []})
        if claim:
            self.change(minute, claim, status={"conditions": [condition] if reason else []})

    def delete(self, begun, ended, *things):
        for obj in things:
            taints = {"spec": {"taints": [TAINT]}} if obj["kind"] == "Node" else {}
            self.change(begun, obj, metadata={"deletionTimestamp": at(begun)}, **taints)
            self.scene.see(ended, "DELETED", obj)

    def event(self, minute, kind, name, reason, message=""):
        about = {"involvedObject": {"kind": kind, "name": name}, "reason": reason, "message": message}
        self.scene.add(kube("v1", "Event", f"default/e{len(self.scene.events)}", **about), minute)

    def line(self, minute, message, node=None, claim=None, **fields):
        line = {"level": "INFO", "time": at(minute), "message": message}
        line |= ({"Node": {"name": node}} if node else {}) | ({"NodeClaim": {"name": claim}} if claim else {})
        self.log.append(json.dumps(line | {key.replace("_", "-"): value for key, value in fields.items()}))

    def decide(self, minute, reason, nodes, instead=None, **fields):
        """In the words of v1.0. `nodes` is a name, or instance types by name."""
        nodes = {nodes: "g5.xlarge"} if isinstance(nodes, str) else nodes
        listed = ", ".join(f"{name}/{kind}/on-demand" for name, kind in nodes.items())
        action, rest = (
            ("replace", f" and replacing with node from types {instead}") if instead else ("delete", "")
        )
        message = (
            f"disrupting nodeclaim(s) via {action}, terminating {len(nodes)} nodes (1 pods) {listed}{rest}"
        )
        self.line(minute, message, reason=reason, **fields)

    def replay(self, end=30):
        self.scene.events.sort(key=lambda event: minute_of(event["time"]))
        if self.log:
            (self.scene.recording / "karpenter.log").write_text("\n".join(self.log) + "\n")
        self.result = self.scene.replay(end)
        assert not self.result.dead_letters
        return self

    def told(self, *types):
        return [each for each in self.result.told("consolidation.") if each["type"] in types]

    def verdicts(self):
        told = self.told("candidate", "blocked", "cleared")
        return [(each["minute"], each["node"], each["type"], each["reason"]) for each in told]

    def attempts(self):
        return [
            (each["minute"], each["node"], each["type"], each["reason"], each["saving_per_hour"])
            for each in self.told("started", "completed", "failed")
        ]

    def blockers(self):
        """Those that were told last, by node."""
        return {
            each["node"]: [(one["kind"], one["name"], one["why"]) for one in each["blockers"]]
            for each in self.told("blocked")
        }
