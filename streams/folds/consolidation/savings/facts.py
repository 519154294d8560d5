"""The little of the cluster's history that savings depend on. A fraction is kept as its text."""

from collections.abc import Iterator
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from schemas.events.consolidation import (
    ConsolidationBlocked,
    ConsolidationCandidate,
    ConsolidationCleared,
    ConsolidationEvent,
)
from schemas.records.objects import BoundPod, NodeInfo, NodePool
from schemas.records.ownership import workload_key
from schemas.records.scheduling import Resources
from streams.cluster.state import Transition
from streams.folds.consolidation.machines import Machine, Settlement
from streams.folds.consolidation.node_pods import holds_gpus


class Dated(Struct, kw_only=True, tag=True, omit_defaults=True, gc=False):
    time_ms: int


class Began(Dated, kw_only=True):
    spell: str


class Ended(Dated, kw_only=True):
    spell: str
    why: str


class Forgotten(Dated, kw_only=True):
    spell: str


class PoolSeen(Dated, kw_only=True):
    pool: NodePool


class NodeSeen(Dated, kw_only=True):
    host: NodeInfo  # with GPUs, and without its labels


class NodeJudged(Dated, kw_only=True):
    node: str
    is_spare: bool  # all its pods fit elsewhere


class NodeRemoved(Dated, kw_only=True):
    """An autoscaler removed it for want of use. The figures are net of its part of any replacement."""

    node: str
    uid: str
    decided_ms: int
    cards: str
    per_hour: str | None
    list_price: bool


class NodeGone(Dated, kw_only=True):
    node: str


class PodSeen(Dated, kw_only=True):
    """It holds GPUs."""

    uid: str
    node: str
    workload: str
    gpus: Resources
    devices: tuple[str, ...] = ()
    fraction: tuple[int, int] | None = None
    terminating: bool = False

    def cards_on(self, host: NodeInfo) -> Fraction:
        return Fraction(*self.fraction) if self.fraction else host.cards_of(self.gpus)


class PodGone(Dated, kw_only=True):
    uid: str


class OtherWork(Dated, kw_only=True):
    """A pod without GPUs has come or gone, which starts an autoscaler's wait again."""

    node: str


Fact = (
    Began
    | Ended
    | Forgotten
    | PoolSeen
    | NodeSeen
    | NodeJudged
    | NodeRemoved
    | NodeGone
    | PodSeen
    | PodGone
    | OtherWork
)


def facts_of_change(transition: Transition) -> Iterator[Fact]:
    """They are dated as their records are, which is how the costs are booked too."""
    before, after, cause = transition
    time_ms = cause.time_ms
    match after or before:
        case NodePool() as pool if after:
            yield PoolSeen(time_ms=time_ms, pool=pool)
        case NodeInfo() as host if after is None:
            yield NodeGone(time_ms=time_ms, node=host.name)
        case NodeInfo() as host if host.cards:
            yield NodeSeen(time_ms=time_ms, host=replace(host, labels={}, allocatable={}))
        case BoundPod() as pod if pod.is_daemon or pod.placeholder:
            return
        case BoundPod() as pod if not holds_gpus(pod):
            if not (before and after):
                yield OtherWork(time_ms=time_ms, node=pod.node)
        case BoundPod() as pod if after is None:
            yield PodGone(time_ms=time_ms, uid=pod.uid)
        case BoundPod() as pod:
            yield PodSeen(
                time_ms=time_ms,
                uid=pod.uid,
                node=pod.node,
                workload=workload_key(pod.namespace, pod.ownership.owner) if pod.ownership else "",
                gpus=pod.needs.gpus_alone.requests,
                devices=pod.devices,
                fraction=pod.fraction,
                terminating=pod.terminating,
            )


def facts_of_verdict(event: ConsolidationEvent, end_ms: int) -> Iterator[Fact]:
    if isinstance(event, ConsolidationCandidate | ConsolidationBlocked | ConsolidationCleared):
        yield NodeJudged(time_ms=end_ms, node=event.data.node, is_spare=event.data.reason == "underutilized")


def facts_of_removal(machine: Machine, settlement: Settlement) -> Iterator[Fact]:
    """Drift, expiry and interruptions take a node whatever runs on it, and an unknown reason may be one."""
    attempt = machine.open_attempt
    if attempt and attempt.reason in ("empty", "underutilized", "consolidation"):
        yield NodeRemoved(
            time_ms=machine.gone_ms - 1,  # so that it is known when the node goes
            node=machine.name,
            uid=machine.uid,
            decided_ms=attempt.started_ms,
            cards=settlement.cards,
            per_hour=settlement.saving_per_hour,
            list_price=settlement.list_price,
        )
