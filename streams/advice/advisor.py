"""Keeps the evidence for advice, within the last fold, and gives the advice.

A running Fallow reviews its items each hour. A replay only gathers, and is asked once, after its end.
"""

from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct, field

from common.amounts import to_money
from common.times import DAY_MS, HOUR_MS, LATEST_MS, MINUTE_MS, floor_to, format_time
from common.words import counted
from schemas.events.advice import Advice, AdviceEvent, AdviceReviewed, Item, PoolEvidence, Review, ranked
from schemas.events.cloudevents import envelope
from schemas.events.idle import IdleClosed
from schemas.records.activity import NodeActivity
from schemas.records.control import Dismissed
from schemas.records.fleet import FindingRecord
from schemas.records.lifecycle import Change
from schemas.records.objects import FleetRules, Reported, key_of
from streams.advice.evidence import Evidence
from streams.advice.follow_up import FollowUp
from streams.advice.history import History
from streams.advice.pool_history import PoolHistory, pools_of
from streams.advice.pool_use import cost_per_month, use_of
from streams.advice.pools import item_id, judge_pools
from streams.advice.workloads import Proposal, judge_workloads
from streams.cluster.pod_index import PodIndex
from streams.cluster.registers import Register
from streams.cluster.state import Cluster, Transition

_MOST_LISTED = 50  # of pools, leads and taken items, so that a review stays a small event


class Advisor(Struct):
    rules: FleetRules | None = None
    history: History = field(default_factory=History)
    evidence: Evidence = field(default_factory=Evidence)
    follow_up: FollowUp = field(default_factory=FollowUp)
    stalled: Register[bool] = {}  # pods with that finding open, by UID
    pool_items: list[Item] = []  # their proof takes seconds, so a running Fallow makes it once a day
    pools_due_ms: int = 0
    past_cap: list[str] = []  # pods whose exemption was used up at the last hour's end, by UID

    def next_minute_ms(self, from_ms: int) -> int:
        return floor_to(from_ms, HOUR_MS) + HOUR_MS - MINUTE_MS if self.history.nodes else LATEST_MS

    def follow(self, transition: Transition, cluster: Cluster) -> None:
        if self._has_begun(cluster, transition.cause.time_ms):
            self.history.follow(transition, cluster)

    def step(
        self, changes: Sequence[Change], cluster: Cluster, end_ms: int, *, is_last: bool = False
    ) -> list[AdviceEvent]:
        """`cluster` has been through the changes. Only a replay's last minute may end early."""
        if not (self._has_begun(cluster, end_ms) and self.rules):
            return []
        events: list[AdviceEvent] = []
        for change in changes:
            if isinstance(change, FindingRecord):
                finding = change.event.data
                self.stalled.pop(finding.pod_uid, None)
                if finding.finding == "stalled" and not isinstance(change.event, IdleClosed):
                    self.stalled[finding.pod_uid] = True
            elif isinstance(change, Reported) and isinstance(change.control, Dismissed):
                events += self.follow_up.dismiss(change.control, self.rules.cluster, end_ms)
        if is_last or end_ms % HOUR_MS == 0:
            self._close_hour([each for each in changes if isinstance(each, NodeActivity)], end_ms)
            if self.rules.advice_period_ms and not is_last:
                self.history.forget_before(end_ms - self.rules.advice_period_ms)
                self.evidence.forget_before(end_ms - self.rules.advice_period_ms)
                events += self._review(cluster, self.rules.cluster, end_ms)
        return events

    def advice(self, cluster: Cluster) -> Advice:
        """As of the last hour's end, or of a replay's."""
        proposals, review = self._judge(cluster, pools := pools_of(self.history))
        proposals = self._undismissed(proposals)
        items, steps = judge_pools(pools, self.history.shapes, proposals, cluster, with_steps=True)
        dismissed = {item.id for item in items if self.follow_up.is_dismissed(item)}
        items = ranked(
            [*(each for each in items if each.id not in dismissed), *(each.item for each in proposals)]
        )
        steps = [step for step in steps if item_id(step.pool) not in dismissed]
        return Advice(items, self._summed_up(review, items), self.follow_up.dismissed(), steps)

    def _has_begun(self, cluster: Cluster, time_ms: int) -> bool:
        if cluster.rules and self.rules is None:
            self.history.begin(cluster, time_ms)
            self.pools_due_ms = time_ms + DAY_MS
        self.rules = cluster.rules or self.rules
        return self.rules is not None

    def _close_hour(self, records: list[NodeActivity], end_ms: int) -> None:
        history, start_ms = self.history, max(self.history.since_ms, floor_to(end_ms - 1, HOUR_MS))
        if history.until_ms >= end_ms:
            return
        history.until_ms = end_ms
        activities = {pod.uid: pod for record in records for pod in record.pods}
        self.past_cap = sorted(uid for record in records for uid in record.past_cap)
        stays = history.close_hour(end_ms)
        self.evidence.close_hour(stays, activities, history.nodes, start_ms, end_ms)
        busy = ((stay, activities[uid]) for uid, stay in stays if uid in activities)
        history.note_busy(((stay.node_uid, stay.cards * own.busy_minutes / 60) for stay, own in busy), end_ms)

    def _judge(self, cluster: Cluster, pools: Sequence[PoolHistory]) -> tuple[list[Proposal], Review]:
        history, kinds = self.history, self.rules.owner_kinds if self.rules else ()
        proposals, leads = judge_workloads(
            cluster, self.evidence, self.stalled, set(self.past_cap), kinds, history.until_ms
        )
        prices = sorted(life.host.price.currency for life in history.nodes.values() if life.host.price)
        costs = {pool.name: cost_per_month(pool) for pool in pools}
        advised = {each.workload for each in self._undismissed(proposals)}
        review = Review(
            summary="",
            since=format_time(history.since_ms),
            until=format_time(history.until_ms),
            currency=prices[0] if prices else None,
            bill_per_month=to_money(sum(costs.values(), Fraction(0))) if prices else None,
            pools=[
                use_of(pool, history.busy_cards.get(pool.name, ()), advised)
                for pool in sorted(pools, key=lambda pool: -costs[pool.name])[:_MOST_LISTED]
            ],
            leads=leads[:_MOST_LISTED],
        )
        return proposals, review

    def _undismissed(self, proposals: Sequence[Proposal]) -> list[Proposal]:
        return [each for each in proposals if not self.follow_up.is_dismissed(each.item)]

    def _summed_up(self, review: Review, items: Sequence[Item]) -> Review:
        review.taken = self.follow_up.taken()[:_MOST_LISTED]
        review.summary = f"Advice as of {review.until} has {counted(len(items), 'item')}."
        return review

    def _review(self, cluster: Cluster, name: str, end_ms: int) -> list[AdviceEvent]:
        proposals, review = self._judge(cluster, pools := pools_of(self.history))
        if end_ms >= self.pools_due_ms:
            taken, self.pools_due_ms = self._undismissed(proposals), end_ms + DAY_MS
            self.pool_items, _ = judge_pools(pools, self.history.shapes, taken, cluster, with_steps=False)
        self.pool_items = [item for item in self.pool_items if not _names_a_lost_node(item, cluster)]
        items = ranked([*self.pool_items, *(each.item for each in proposals)])
        events = list(self.follow_up.update(items, lambda item: _cards_now(item, cluster), name, end_ms))
        review = self._summed_up(review, [each.item for each in self.follow_up.open.values()])
        return [*events, AdviceReviewed(**envelope(AdviceReviewed, (), name, end_ms, name), data=review)]


def _names_a_lost_node(item: Item, cluster: Cluster) -> bool:
    return isinstance(item.evidence, PoolEvidence) and any(
        name not in cluster.hosts for name in item.evidence.node_names
    )


def _cards_now(item: Item, cluster: Cluster) -> float:
    if item.namespace is None:
        return sum(host.cards for host in cluster.hosts.values() if host.pool == item.name)
    pods = cluster.view(PodIndex).of_owner.get(key_of(item.namespace, f"{item.owner_kind}/{item.name}"), {})
    return float(sum(host.cards_held(pod) for pod in pods.values() if (host := cluster.hosts.get(pod.node))))
