"""Counts cards and their cost by state, and what the folds have open, in a fixed number of series."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import product
from typing import get_args

import msgspec

from common import metrics
from common.bus import Bus
from common.metrics import Labels, Metric
from connectors.bus.reader import read_backwards
from connectors.kubernetes.gpu_labels import first_label
from connectors.prices.labels import NODE_POOL_LABELS
from schemas.events.advice import AdviceKind
from schemas.events.idle import Finding
from schemas.events.ledger import STATES, State
from schemas.events.stranded import JobKind
from schemas.records.batches import Batch
from schemas.records.objects import NodeInfo
from schemas.records.prices import Price
from schemas.records.usage import NodeUsage
from schemas.topics import Topics
from streams.folds.consolidation.fold import ConsolidationFold
from streams.folds.fleet.fold import FleetFold
from streams.placement import fragmentation

MOST_GROUPS = 50  # pairs of GPU model and node pool
_MOST_MESSAGES_A_PARTITION = 32
_DIGITS = 6  # so that a sum of sevenths reads as a whole number
_DECODER = msgspec.json.Decoder(Batch[NodeUsage])


Gauges = dict[Metric, Mapping[Labels, float]]

OTHER = "other"
# A cause may also be any resource that a pod names.
CAUSES = ("topology", "mig", "cpu", "memory", "ephemeral-storage", "pods", OTHER)
_VERDICTS = ("candidate", "blocked")


async def card_gauges(bus: Bus, topics: Topics, fold: FleetFold, minute_ms: int) -> Gauges:
    """`minute_ms` starts the last minute that the fold has had."""
    hosts = {name: host for name, host in fold.cluster.hosts.items() if host.cards}
    stranded = {
        node: sum(claim.cards[0] / claim.cards[1] for claim in claims)
        for node, claims in fold.stranded_time.claims.items()
    }
    usages = await _latest_usage(bus, topics, hosts.keys(), minute_ms)
    # With no usage at all, it is the topic that is lacking and not the samples.
    return _count_cards(hosts, usages, stranded) if usages or not hosts else {}


def _count_cards(
    hosts: Mapping[str, NodeInfo], usages: Mapping[str, NodeUsage], stranded: Mapping[str, float]
) -> Gauges:
    # Few nodes differ in these, so the rest is done once for each kind.
    kinds: dict[tuple[Labels, Price | None, int], dict[State, float]] = {}
    sizes: dict[Labels, float] = defaultdict(float)
    for name, host in hosts.items():
        usage = usages.get(name)
        kind = _group(host, usage), host.price, host.cards
        # Every state has its series, so that an empty one reads as 0.
        states = kinds.get(kind) or kinds.setdefault(kind, dict.fromkeys(STATES, 0))
        _add_states(states, host, usage, stranded.get(name, 0))
        sizes[kind[0]] += host.cards
    # Ties go by name, so that a series does not come and go from one minute to the next.
    named = set(sorted(sizes, key=lambda group: (-sizes[group], group))[:MOST_GROUPS])

    cards: dict[Labels, float] = defaultdict(float)
    costs: dict[Labels, float] = defaultdict(float)
    for (own, price, node_cards), states in kinds.items():
        group = own if own in named else (OTHER, OTHER)
        for state, count in states.items():
            cards[state, *group] += count
            if price:
                costs[state, *group, price.currency] += float(price.node_hour) * count / node_cards
    return {
        metrics.CARDS: {labels: round(count, _DIGITS) for labels, count in cards.items()},
        metrics.COST: {labels: round(cost, _DIGITS) for labels, cost in costs.items()},
        metrics.UNPRICED: {(): sum(host.cards for host in hosts.values() if host.price is None)},
    }


def _group(host: NodeInfo, usage: NodeUsage | None) -> Labels:
    """Never empty, since Prometheus takes an empty label for a missing one."""
    model = usage.gpu_model if usage else ""
    return model or "unknown", first_label(host.labels, NODE_POOL_LABELS) or "none"


def _add_states(states: dict[State, float], host: NodeInfo, usage: NodeUsage | None, stranded: float) -> None:
    if usage is None:
        states["unmeasured"] += host.cards
        return
    for pod in usage.pods:
        for state, cards in pod.cards.items():
            states[state] += cards
    stranded = min(usage.free, stranded)
    states["stranded"] += stranded
    states["free"] += usage.free - stranded
    states["unavailable"] += usage.unavailable


async def _latest_usage(
    bus: Bus, topics: Topics, nodes: Collection[str], from_ms: int
) -> dict[str, NodeUsage]:
    """Read from the topic's end, so that a worker that takes the fleet over has its gauges at once."""
    found: dict[str, NodeUsage] = {}
    missing, messages_left = set(nodes), _MOST_MESSAGES_A_PARTITION * topics.partitions
    async for message in read_backwards(bus, topics.usage, 0):
        with suppress(ValueError, RecursionError):
            batch = _DECODER.decode(message.value)
            for usage in reversed(batch.records):
                if usage.node in missing and usage.time_ms >= from_ms:
                    found[usage.node] = usage
                    missing.remove(usage.node)
            if batch.watermark_ms < from_ms:  # and so is all that its partition wrote earlier
                missing = {node for node in missing if topics.partition_of(node) != batch.writer}
        messages_left -= 1
        if not (missing and messages_left):
            break
    return found


def fleet_gauges(fold: FleetFold) -> Gauges:
    share = fragmentation.of_cluster(fold.cluster)
    return {
        metrics.FINDINGS: _findings(fold),
        metrics.STRANDED_JOBS: _stranded_jobs(fold),
        metrics.FRAGMENTATION: {} if share is None else {(): share},
    }


def consolidation_gauges(fold: ConsolidationFold) -> Gauges:
    nodes: dict[Labels, float] = {(verdict,): 0 for verdict in _VERDICTS}
    savings: dict[Labels, float] = defaultdict(float)
    for machine in fold.identities.machines():
        if machine.price:
            for verdict in _VERDICTS:
                savings.setdefault((verdict, machine.price.currency), 0)
        if told := machine.told:
            verdict = "blocked" if told.verdict.blocked else "candidate"
            nodes[verdict,] += 1
            if told.saving_per_hour and machine.price:
                savings[verdict, machine.price.currency] += float(told.saving_per_hour)
    advice = _advice(fold, {currency for _, currency in savings})
    return {metrics.CONSOLIDATION: nodes, metrics.CONSOLIDATION_SAVING: savings} | advice


def _advice(fold: ConsolidationFold, currencies: Collection[str]) -> Gauges:
    """With no item, each series reads as 0."""
    items: dict[Labels, float] = {(kind,): 0 for kind in get_args(AdviceKind)}
    freed = defaultdict[Labels, float](float, dict.fromkeys(product(get_args(AdviceKind), currencies), 0))
    savings = defaultdict[Labels, float](float, {(currency,): 0 for currency in currencies})
    for item in (each.item for each in fold.advisor.follow_up.open.values()):
        items[item.kind,] += 1
        if item.currency:
            freed[item.kind, item.currency] += float(item.per_month or 0)
            savings[item.currency,] += float(item.saving_per_month or 0)
    return {metrics.ADVICE: items, metrics.ADVICE_WORTH: freed, metrics.ADVICE_SAVING: savings}


def _findings(fold: FleetFold) -> Mapping[Labels, float]:
    pods: dict[Labels, float] = {(kind, flag): 0 for kind in get_args(Finding) for flag in ("false", "true")}
    for quiet in fold.reclaim.findings.values():
        pods[quiet.finding.finding, str(quiet.finding.standby).lower()] += 1
    return pods


def _stranded_jobs(fold: FleetFold) -> Mapping[Labels, float]:
    jobs: dict[Labels, float] = dict.fromkeys(product(get_args(JobKind), CAUSES), 0)
    for job in fold.stranded.open.values():
        jobs[job.kind, job.cause if job.cause in CAUSES else OTHER] += 1
    return jobs
