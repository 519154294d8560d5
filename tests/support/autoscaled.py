"""A simulated fleet in which half the nodes leave, with the truth about it at the clouds' list prices."""

import csv
import random
from collections import Counter
from typing import NamedTuple

from common.times import HOUR_MS, LATEST_MS, MINUTE_MS
from tests.support.default_stack import BOOT_MS, GIB, GPU, DefaultStack

_PROVIDERS = {
    "ec2": "aws:///us-east-1a/i-{number:017x}",
    "hyperpod": "aws:///use1-az4/sagemaker/cluster/hyperpod-abc-i-{number:017x}",
    "gke": "gce://lab/europe-west4-a/{name}",
    "aks": "azure:///subscriptions/0/resourceGroups/mc_lab_ml_westeurope/providers/Microsoft.Compute"
    "/virtualMachineScaleSets/aks-{number}-vmss/virtualMachines/0",
}


class Shape(NamedTuple):
    provider: str
    kind: str
    price: float
    vcpus: int
    gib: float
    model: str
    cards: int
    units: int  # that the node advertises; 0 if its driver never comes up
    profile: str = ""  # under the "single" MIG strategy


SHAPES = (
    Shape("ec2", "p5.48xlarge", 55.04, 192, 1999, "NVIDIA H100 80GB HBM3", 8, 8),
    Shape("ec2", "g4dn.xlarge", 0.526, 4, 15.4, "Tesla T4", 1, 4),
    Shape("ec2", "g5.12xlarge", 5.672, 48, 186, "NVIDIA A10G", 4, 4),
    Shape("aks", "Standard_NC48ads_A100_v4", 9.55, 48, 433, "NVIDIA A100 80GB PCIe", 2, 4, "3g.40gb"),
    Shape("gke", "g2-standard-24", 2.102975, 24, 94, "NVIDIA L4", 2, 2),
    Shape("gke", "n1-standard-8", 1.118336, 8, 29.4, "Tesla T4", 2, 4),
    Shape("aks", "Standard_ND96isr_MI300X_v5", 48.0, 96, 1820, "AMD Instinct MI300X OAM", 8, 8),
    Shape("hyperpod", "g5.xlarge", 1.006, 4, 15.4, "NVIDIA A10G", 1, 1),
    Shape("ec2", "g6.xlarge", 0.8048, 4, 15.4, "NVIDIA L4", 1, 0),
)


class Amounts:
    """GPU-hours and cost, each by "all", by "held", by node, and by the name of each idle pod."""

    def __init__(self):
        self.hours, self.cost = Counter(), Counter()

    def add(self, keys, hours, cost):
        for key in keys:
            self.hours[key] += hours
            self.cost[key] += cost

    @classmethod
    def of_ledger(cls, path):
        amounts = cls()
        with path.open() as file:
            for row in csv.DictReader(file):
                keys = ["all", row["node"], *["held"] * bool(row["pod"])]
                keys += ["idle", row["pod"]] * (row["state"] == "idle")
                amounts.add(keys, float(row["gpu_seconds"]) / 3600, float(row["cost"] or 0))
        return amounts


class AutoscaledFleet:
    def __init__(self, start_ms, hours, nodes, **external_labels):
        self.stack = DefaultStack(start_ms, start_ms + hours * HOUR_MS, **external_labels)
        self.truth = Amounts()
        self._chance = chance = random.Random(nodes)
        half_ms = hours * HOUR_MS // 2
        self.stack.node("system", _PROVIDERS["ec2"].format(number=10**6), {"cpu": 4}, ec2_type="m5.xlarge")
        for number in range(nodes):
            life, address = (0, LATEST_MS), None
            if number >= nodes // 2:  # of each two that leave, the second gets the address of the first
                since_ms = start_ms + number % 2 * half_ms
                life = (
                    since_ms + chance.randrange(half_ms // 20),
                    since_ms + int(half_ms * chance.uniform(0.8, 1)),
                )
                address = f"10.9.{number // 500}.{number // 2 % 250}"
            self._add_node(number, SHAPES[number % len(SHAPES)], life, address)

    def _add_node(self, number, shape, life, address):
        name, is_amd = f"{shape.provider}-{number}", shape.model.startswith("AMD")
        resource = "amd.com/gpu" if is_amd else GPU
        room = {"cpu": shape.vcpus, "memory": int(shape.gib * GIB)} | (
            {resource: shape.units} if shape.units else {}
        )
        provider_id = _PROVIDERS[shape.provider].format(number=number, name=name)
        ec2_type = shape.kind if provider_id.startswith("aws") else None
        node = self.stack.node(name, provider_id, room, *life, address=address, ec2_type=ec2_type)
        self._book(["all", name], shape, shape.cards, node.start_ms, node.end_ms)
        self.stack.taint(node, resource)
        agent = self.stack.pod(f"kube-system/proxy-{number}", node, {"cpu": 0.1}, owner="DaemonSet/proxy")
        agent("tolerations", {"operator": "Exists"})
        for device in range(shape.units if shape.profile else min(shape.cards, shape.units)):
            self._fill(node, shape, resource, device)

    def _fill(self, node, shape, resource, device):
        """A device is free until a pod comes. That works until it has finished, or idles until the end."""
        stack, chance = self.stack, self._chance
        card, labels, share = device, {}, shape.cards / shape.units
        if shape.profile:
            card, share = device // 2, 3 / 7
            labels = {"GPU_I_ID": str(1 + device % 2), "GPU_I_PROFILE": shape.profile}
        free_ms, end_ms = (
            max(node.start_ms + BOOT_MS, stack.start_ms),
            min(node.end_ms, stack.end_ms + HOUR_MS),
        )
        since_ms = node.start_ms
        for turn in range(10**6):
            bound_ms = (free_ms + chance.randrange(MINUTE_MS, 20 * MINUTE_MS)) // 1000 * 1000
            is_idle = chance.random() < 0.4
            length_ms = chance.randrange(HOUR_MS, 8 * HOUR_MS) * (3 if is_idle else 1)
            ended_ms = min(end_ms, (bound_ms + length_ms) // 1000 * 1000)
            if ended_ms < bound_ms + 20 * MINUTE_MS:
                break
            name = f"{'book' if is_idle else 'train'}-{node.name}-{device}-{turn}"
            owner = f"{'StatefulSet' if is_idle else 'Job'}/{name}"
            more = stack.pod(f"ml/{name}", node, {resource: 1, "cpu": 0.5}, bound_ms, ended_ms, owner=owner)
            more("tolerations", {"key": resource, "operator": "Exists"})
            stack.card(node, card, shape.model, None, 0, since_ms, bound_ms, **labels)
            stack.card(
                node, card, shape.model, f"ml/{name}", 0 if is_idle else 85, bound_ms, ended_ms, **labels
            )
            self._book(["held", *["idle", name] * is_idle], shape, share, bound_ms, ended_ms)
            since_ms = free_ms = ended_ms
        if since_ms < end_ms:
            stack.card(node, card, shape.model, None, 0, since_ms, **labels)

    def _book(self, keys, shape, cards, start_ms, end_ms):
        hours = max(0, min(end_ms, self.stack.end_ms) - max(start_ms, self.stack.start_ms)) / HOUR_MS
        self.truth.add(keys, cards * hours, cards * hours * shape.price / shape.cards)
