"""Says what the nodes of a line are and cost, for when no Node object does."""

import re
from itertools import zip_longest

from connectors.clouds.instance_types import known_instance_type
from connectors.prices import INSTANCE_TYPE_LABELS, price_of
from schemas.records.karpenter import Instance, KarpenterLine
from schemas.records.scheduling import HOSTNAME
from schemas.settings.config import Settings

# Every AWS family with NVIDIA GPUs begins with g or p, so a new one is not taken to have none.
_AWS_WITHOUT_GPUS = re.compile(r"[a-fh-oq-z][a-z]*[0-9][a-z0-9-]*\.[a-z0-9-]+")


def add_instances(line: KarpenterLine, pricing: Settings | None) -> KarpenterLine:
    """Price rules see only the labels that the line implies."""
    if line.kind == "created" or not (line.nodes or line.instance_types):
        return line
    pool = line.nodepools[0] if line.nodepools and len(line.nodepools) == 1 else None
    line.instances = []
    for node, instance_type, capacity_type in zip_longest(
        line.nodes or (), line.instance_types or (), line.capacity_types or ()
    ):
        implied = {
            HOSTNAME: node,
            INSTANCE_TYPE_LABELS[0]: instance_type,
            "karpenter.sh/capacity-type": capacity_type,
            "karpenter.sh/nodepool": pool,
            "topology.kubernetes.io/zone": line.zone,
        }
        labels = {key: value for key, value in implied.items() if value}
        cards = _cards(instance_type or "", line.gpus)
        price = price_of(labels, cards or 0, line.time_ms, pricing) if pricing and instance_type else None
        line.instances.append(Instance(instance_type or "", capacity_type or "", cards, price))
    return line


def _cards(instance_type: str, allocatable: int | None) -> int | None:
    if listed := known_instance_type(instance_type):
        return listed.cards
    if allocatable is None and _AWS_WITHOUT_GPUS.fullmatch(instance_type):
        return 0
    return allocatable
