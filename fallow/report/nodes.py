"""The rows of `fallow nodes`."""

from collections import Counter
from math import ceil

from msgspec import Struct

from common.words import counted
from connectors import mig
from connectors.kubernetes.gpu_labels import single_profile
from connectors.kubernetes.sharing import reservations
from fallow.offline.node_listing import GpuNode
from fallow.report.table import Table
from schemas.events.remarks import Remark
from schemas.records.scheduling import CORDON_TAINTS, DRA_PREFIX, UNREADY_TAINTS
from streams.rules.remarks import remarks_on


class Units(Struct):
    allocatable: int
    held: int


class NodeRow(Struct):
    name: str
    status: str
    gpus: int  # physical cards
    product: str | None
    mig_strategy: str | None
    mig_instances: dict[str, int]  # by profile
    sharing: list[str]
    replicas: int
    resources: dict[str, Units]  # in the units that pods ask for
    pods: int
    held_gpus: float
    free_gpus: float
    unavailable_gpus: float
    remarks: list[Remark]


def row_of(node: GpuNode) -> NodeRow:
    record, labels = node.record, node.host.labels
    pools = {resource: pool for resource, pool in sorted(record.pools.items()) if pool.allocatable}
    taken = sum((Counter(pod.units_taken()) for pod in node.pods), Counter[str]())
    instances: Counter[str] = Counter()
    for resource, pool in pools.items():
        if pool.slices:
            instances[_profile(resource, labels) or _size(pool.slices, record.card_slices)] += ceil(
                pool.allocatable / pool.replicas
            )
    # Compute instances are booked like replicas, but each has its own part of the card.
    replicas = max((pool.replicas // mig.compute_instances(name) for name, pool in pools.items()), default=1)
    sharing = (
        [record.layer or ("mps" if record.mps else "time-slicing")] if replicas > 1 or record.layer else []
    )
    has_fractions = any(device.share for pod in node.pods for device in pod.devices)
    sharing += [reservations.LAYER] if has_fractions and not record.layer else []
    sharing += ["dra"] if any(resource.startswith(DRA_PREFIX) for resource in pools) else []
    return NodeRow(
        name=record.node,
        status=_status(node),
        gpus=record.cards,
        product=record.gpu_model or None,
        mig_strategy=labels.get("nvidia.com/mig.strategy"),
        mig_instances=dict(instances),
        sharing=sharing,
        replicas=replicas,
        resources={
            name: Units(record.pool(name).allocatable, taken[name]) for name in sorted({*pools, *taken})
        },
        pods=len(node.pods),
        held_gpus=float(node.held),
        free_gpus=float(node.free),
        unavailable_gpus=float(node.unavailable),
        remarks=remarks_on(node.host),
    )


def table_of(rows: list[NodeRow], title: str) -> Table:
    columns = ["Name", "Status", "Product", "MIG", "Sharing", "GPUs", "Held", "Free", "Unavailable"]
    cells = [
        [
            row.name,
            row.status.replace(",", ", "),  # so that it can wrap
            row.product or "unknown",
            _mig_text(row),
            ", ".join(_sharing_text(way, row.replicas) for way in row.sharing),
            *map(_cards_text, (row.gpus, row.held_gpus, row.free_gpus, row.unavailable_gpus)),
        ]
        for row in rows
    ]
    return Table(title, columns, cells, 5)


def total_of(rows: list[NodeRow]) -> str:
    parts = {
        "held": sum(row.held_gpus for row in rows),
        "free": sum(row.free_gpus for row in rows),
        "unavailable": sum(row.unavailable_gpus for row in rows),
    }
    gpus = sum(row.gpus for row in rows)
    split = ", ".join(f"{_cards_text(cards)} {state}" for state, cards in parts.items())
    return f"{counted(gpus, 'GPU')} on {counted(len(rows), 'node')}: {split}."


def _status(node: GpuNode) -> str:
    """As kubectl words it."""
    keys = {taint.key for taint in node.host.taints}
    status = "Ready" if node.record.schedulable or keys.isdisjoint(UNREADY_TAINTS) else "NotReady"
    return status if keys.isdisjoint(CORDON_TAINTS) else f"{status},SchedulingDisabled"


def _profile(resource: str, labels: dict[str, str]) -> str:
    """Under the single strategy, only a label names it."""
    name = resource.partition("/")[2].removeprefix("mig-").removesuffix(".shared")
    return name if mig.profile_slices(name) else single_profile(labels)


def _size(slices: int, card_slices: int) -> str:
    """For instances of which only the exporter has told."""
    return f"1/{card_slices // slices}" if card_slices == mig.PARTITIONED_CARD_SLICES else f"{slices}g"


def _mig_text(row: NodeRow) -> str:
    instances = ", ".join(f"{count}x{profile}" for profile, count in row.mig_instances.items())
    return ": ".join(filter(None, [row.mig_strategy, instances]))


def _sharing_text(way: str, replicas: int) -> str:
    return {"dra": "DRA", "mps": f"MPS x{replicas}", "time-slicing": f"{way} x{replicas}"}.get(way, way)


def _cards_text(cards: float) -> str:
    return f"{cards:,.2f}".rstrip("0").rstrip(".")
