"""Judges each workload, and gives it the first item that holds."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from common.amounts import to_money
from common.times import DAY_MS, HOUR_MS, MINUTE_MS, format_time
from common.words import counted
from schemas.events.advice import MONTH_HOURS, AdviceKind, Item, Lead, Risk, WorkloadEvidence
from schemas.records.activity import LEVEL_STEPS, LEVELS
from schemas.records.lifecycle import pool_of
from schemas.records.objects import BoundPod, NodeInfo
from schemas.records.ownership import Bar, workload_title
from schemas.settings.owner_kinds import BUILT_IN, OwnerKind, same_group
from streams.advice import changes, quiet_hours, risks
from streams.advice.evidence import Day, Evidence, Record
from streams.advice.smaller import Part, labelled_sizes, parts_of, smallest_fit
from streams.cluster.pod_index import PodIndex
from streams.cluster.state import Cluster

_DAY_MINUTES = DAY_MS // MINUTE_MS
_RESERVED_WITHIN = 0.02  # of its peak, for memory to count as unchanged
_LEAST_QUIET_SHARE = Fraction(1, 4)  # of the hours seen, for a schedule to be worth a look


class Proposal(NamedTuple):
    """An item, with what taking it would do to the workload's pods."""

    item: Item
    workload: str  # its key
    units: int  # of its GPU resource that a pod would keep; 0 if the pod would go
    room: Fraction = Fraction(1)  # of a card that each of those would take up, where that would be less
    pod_uids: tuple[str, ...] = ()  # if it is about these alone


class _Change(NamedTuple):
    kind: AdviceKind
    what: str  # the summary, after the workload's name
    command: str
    freed: list[tuple[NodeInfo, Fraction]]  # cards
    risk: tuple[Risk, str]
    units: int = 0
    to: int | str | None = None
    room: Fraction = Fraction(1)
    pod_uids: tuple[str, ...] = ()


def judge_workloads(
    cluster: Cluster,
    evidence: Evidence,
    stalled: Collection[str],
    past_cap: Collection[str],
    kinds: Sequence[OwnerKind],
    now_ms: int,
) -> tuple[list[Proposal], list[Lead]]:
    """`stalled` and `past_cap` have pods' UIDs, and `kinds` are the config's."""
    context = _Context(cluster, {each.kind: each for each in (*BUILT_IN, *kinds)}, past_cap, now_ms)
    proposals, leads = list[Proposal](), list[Lead]()
    for key, pods in sorted(cluster.view(PodIndex).of_owner.items()):
        held = [(pod, host) for _, pod in sorted(pods.items()) if (host := cluster.hosts.get(pod.node))]
        held = [(pod, host) for pod, host in held if host.cards and not (pod.terminating or pod.is_daemon)]
        if held and (record := evidence.records.get(key)):
            workload = _Workload(key, held, record, context)
            if change := workload.first_change(stalled):
                proposals.append(workload.proposal(change))
            else:
                leads += workload.leads()
    return proposals, sorted(leads, key=lambda lead: -lead.gpus)


def price_per_month(cards: Collection[tuple[NodeInfo, Fraction]]) -> str | None:
    """None unless all have a price."""
    total = Fraction(0)
    for host, share in cards:
        if host.price is None:
            return None
        total += Fraction(host.price.node_hour) * share / host.cards
    return to_money(total * MONTH_HOURS)


class _Context:
    def __init__(
        self, cluster: Cluster, kinds: dict[str, OwnerKind], past_cap: Collection[str], now_ms: int
    ) -> None:
        self._cluster, self.kinds, self.past_cap, self.now_ms = cluster, kinds, past_cap, now_ms
        self._parts: dict[tuple[str, int], list[Part]] = {}

    def parts_of(self, host: NodeInfo) -> list[Part]:
        if (key := (host.gpu_model, host.card_memory_mib)) not in self._parts:
            self._parts[key] = parts_of(host, self._labelled_mib[host.gpu_model])
        return self._parts[key]

    @cached_property
    def _labelled_mib(self) -> dict[str, dict[str, int]]:
        sizes: dict[str, dict[str, int]] = defaultdict(dict)
        for _, host in sorted(self._cluster.hosts.items()):
            if any(pool.slices for pool in host.pools.values()):
                sizes[host.gpu_model] |= labelled_sizes(host)
        return sizes


class _Workload:
    def __init__(
        self, key: str, held: list[tuple[BoundPod, NodeInfo]], record: Record, context: _Context
    ) -> None:
        self._key, self._held, self._record, self._context = key, held, record, context
        self._pod, self._host = held[0]
        assert self._pod.ownership
        self._ownership, self._owner = self._pod.ownership, self._pod.ownership.owner
        self._now_ms = context.now_ms
        held_minutes, unmeasured_minutes, self._working_cards = record.last_day(self._now_ms)
        self._is_known = record.since_ms + DAY_MS <= self._now_ms and 10 * unmeasured_minutes <= held_minutes
        # One that runs for a part of the day has not shown what it does for a day.
        self._has_day = self._is_known and _is_enough(held_minutes, unmeasured_minutes)
        self._has_kept_size = record.resized_ms + DAY_MS <= self._now_ms

    def first_change(self, stalled: Collection[str]) -> _Change | None:
        return self._idle() or self._stalled(stalled) or self._fewer() or self._smaller()

    def proposal(self, change: _Change) -> Proposal:
        namespace, owner, prices = self._pod.namespace, self._owner, [host.price for host, _ in change.freed]
        item = Item(
            id=f"{change.kind}/{self._key}",
            kind=change.kind,
            namespace=namespace,
            name=owner.name,
            owner_kind=owner.kind,
            team=self._pod.team or None,
            person=self._ownership.person or None,
            summary=f"{workload_title(namespace, owner)} {change.what}.",
            change=change.command,
            gpus=round(float(sum(cards for _, cards in change.freed)), 6),
            per_month=price_per_month(change.freed),
            currency=prices[0].currency if prices[0] else None,
            list_price=any(price.list_price for price in prices if price),
            risk=change.risk[0],
            risk_reason=change.risk[1],
            to=change.to,
            evidence=self._evidence(),
        )
        return Proposal(item, self._key, change.units, change.room, change.pod_uids)

    def leads(self) -> Iterator[Lead]:
        if not self._has_day or self._has_exemption:
            return
        title, quiet = workload_title(self._pod.namespace, self._owner), quiet_hours.quiet_spans(self._record)
        seen_hours = min(quiet_hours.WEEK_HOURS, (self._now_ms - self._record.since_ms) // HOUR_MS)
        said = []
        if self._is_reserved and (part := self._part_for(0)):
            said.append(
                f"{title} would fit {_named(part)} by its activity, but holds {self._peak} "
                "and that never changes. If that is only reserved, as vLLM's is, lower it and look again."
            )
        if (hours := sum(length for _, length in quiet)) >= _LEAST_QUIET_SHARE * seen_hours:
            longest = quiet_hours.in_words(max(quiet, key=lambda span: span[1]))
            said.append(
                f"{title} was quiet in {hours} of {seen_hours} hours of the week, "
                f"the longest from {longest} UTC. A schedule could stop it then."
            )
        gpus = round(float(sum(cards for _, cards in self._all_cards)), 6) if said else 0
        yield from (
            Lead(self._pod.namespace, self._owner.name, self._pod.team or None, each, gpus) for each in said
        )

    def _idle(self) -> _Change | None:
        if not self._has_day or self._record.worked_ms + DAY_MS > self._now_ms or self._has_exemption:
            return None
        kind, pods = self._context.kinds.get(self._owner.kind), [pod for pod, _ in self._held]
        kind = kind if kind and same_group(kind.api_version, self._owner.api_version) else None
        stopping = changes.stop(self._pod.namespace, self._owner, kind, pods)
        days = counted((self._now_ms - max(self._record.worked_ms, self._record.since_ms)) // DAY_MS, "day")
        idle = f"has done no work for {days} on {counted(float(sum(c for _, c in self._all_cards)), 'GPU')}"
        risk = risks.of_stopping(self._record, [pod.ownership for pod in pods if pod.ownership], self._now_ms)
        if minimums := [bar for bar in self._bars if bar.reason == "standby"]:
            when = " in its quiet hours" * bool(quiet_hours.quiet_spans(self._record))
            what = f"{idle}, and {minimums[0].words}: let it scale to zero{when}"
            command = changes.lift(minimums, stopping)
            return _Change("scale_to_zero", what, command, self._all_cards, risks.of_scaling_to_zero(risk))
        return _Change("reclaim", f"{idle}: stop it", stopping, self._all_cards, risk)

    def _stalled(self, stalled: Collection[str]) -> _Change | None:
        if not (own := [(pod, host) for pod, host in self._held if pod.uid in stalled]):
            return None
        freed = [(host, host.cards_held(pod)) for pod, host in own]
        gpus = counted(float(sum(cards for _, cards in freed)), "GPU")
        what = f"reads as busy on {gpus} but computes nothing, as a hung job does: end or restart it"
        command, uids = changes.delete([pod for pod, _ in own]), tuple(pod.uid for pod, _ in own)
        return _Change("stalled", what, command, freed, risks.STALLED, pod_uids=uids)

    def _fewer(self) -> _Change | None:
        to = self._working_cards
        if not (self._has_day and self._has_kept_size and to and self._resource):
            return None
        freed = [
            (host, host.cards_in(self._resource, pod.needs.gpus - to))
            for pod, host in self._held
            if pod.needs.gpus > to
        ]
        if not freed:
            return None
        has = max(pod.needs.gpus for pod, _ in self._held)
        what = f"has used at most {to} of the {has} GPUs of a pod for a day: ask for {to}"
        command = changes.ask_for(
            self._pod.namespace, self._owner, self._pod.gpu_container, {self._resource: to}
        )
        return _Change("fewer_gpus", what, command, freed, risks.of_fewer(self._record), to, to)

    def _smaller(self) -> _Change | None:
        if not (
            self._is_known and self._whole.peak_mib >= 0 and (part := self._part_for(self._whole.peak_mib))
        ):
            return None
        freed = [(host, cards - part.cards) for host, cards in self._all_cards]
        what = (
            f"uses up to {float(100 * (self._p99 or 0)):g}% and {self._peak} of its GPU: "
            f"move it to {_named(part)}"
        )
        note = (
            f"It needs a node of this model with {part.name} instances, under the mixed MIG strategy."
            if part.is_mig
            else f"It needs a node whose cards are time-sliced {part.cards.denominator} ways, and renamed."
        )
        amounts = {self._resource: None, part.resource: 1}
        command = changes.ask_for(self._pod.namespace, self._owner, self._pod.gpu_container, amounts, note)
        risk = risks.of_smaller(self._record, part, is_reserved=self._is_reserved)
        return _Change("smaller_gpu", what, command, freed, risk, 1, part.name, part.room)

    def _part_for(self, peak_mib: float) -> Part | None:
        """For pods that each have one device of one kind, which no other pod shares."""
        whole, resource = self._whole, self._resource
        if not (
            resource and self._p99 is not None and _is_enough(whole.held_minutes, whole.unmeasured_minutes)
        ):
            return None
        if not self._has_kept_size:
            return None
        alike = {(pod.needs.gpus, host.gpu_model, host.cards_in(resource, 1)) for pod, host in self._held}
        if len(alike) > 1 or self._pod.needs.gpus > 1:
            return None
        parts = self._context.parts_of(self._host)
        is_cut = bool(pool_of(self._host.pools, resource).slices)
        parts = [part for part in parts if part.is_mig or not is_cut]
        return smallest_fit(parts, self._host.cards_in(resource, 1), self._p99, peak_mib)

    def _evidence(self) -> WorkloadEvidence:
        record, whole = self._record, self._whole
        return WorkloadEvidence(
            since=format_time(record.since_ms),
            pods=len(self._held),
            held_gpus=round(float(sum(cards for _, cards in self._all_cards)), 6),
            pools=sorted({host.pool for _, host in self._held}),
            unmeasured_percent=round(100 * whole.unmeasured_minutes / max(1, whole.held_minutes), 1),
            last_work=format_time(record.worked_ms) if record.worked_ms else None,
            point_readings=record.point_readings,
            p99_percent=None if self._p99 is None else float(100 * self._p99),
            peak_memory_mib=whole.peak_mib if whole.peak_mib >= 0 else None,
            memory_is_reserved=self._is_reserved,
            quiet_hours=list(map(quiet_hours.in_words, quiet_hours.quiet_spans(record))),
        )

    @cached_property
    def _all_cards(self) -> list[tuple[NodeInfo, Fraction]]:
        return [(host, host.cards_held(pod)) for pod, host in self._held]

    @cached_property
    def _resource(self) -> str:
        """That all its pods ask for, if its units are devices that no other pod shares. Or else empty."""
        resource = self._pod.needs.gpu_resource or ""
        is_plain = all(
            pod.needs.gpu_resource == resource
            and not pod.devices
            and pool_of(host.pools, resource).replicas == 1
            and host.cards_held(pod) == host.cards_in(resource, pod.needs.gpus)
            for pod, host in self._held
        )
        return resource * is_plain

    @cached_property
    def _whole(self) -> Day:
        return self._record.whole()

    @cached_property
    def _p99(self) -> Fraction | None:
        """None if it is too high for any smaller part, or not known."""
        totals = list(accumulate(self._whole.levels))
        level = next((level for level, total in enumerate(totals) if 100 * total >= 99 * totals[-1]), LEVELS)
        return Fraction(level, LEVEL_STEPS) if level < LEVELS - 1 else None

    @property
    def _peak(self) -> str:
        return f"{self._whole.peak_mib / 1024:,.1f} GiB"

    @property
    def _is_reserved(self) -> bool:
        whole = self._whole
        return whole.least_mib > 0 and whole.peak_mib - whole.least_mib <= _RESERVED_WITHIN * whole.peak_mib

    @cached_property
    def _bars(self) -> list[Bar]:
        bars = (bar for pod, _ in self._held if pod.ownership for bar in pod.ownership.bars)
        return [bar for bar in dict.fromkeys(bars) if bar.until_ms is None or self._now_ms < bar.until_ms]

    @property
    def _has_exemption(self) -> bool:
        is_used_up = any(pod.uid in self._context.past_cap for pod, _ in self._held)
        return not is_used_up and any(bar.reason == "exempt" for bar in self._bars)


def _is_enough(held_minutes: int, unmeasured_minutes: int) -> bool:
    return 10 * held_minutes >= 9 * _DAY_MINUTES and 10 * unmeasured_minutes <= held_minutes


def _named(part: Part) -> str:
    return f"a {part.name} slice" if part.is_mig else f"a {part.name} share"
