"""Judges each pool: the nodes that it could give back, today and once the workloads' items are taken."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from common.amounts import to_money
from common.times import DAY_MS, HOUR_MS, format_time
from common.words import counted, first_few, printable
from schemas.events.advice import MONTH_HOURS, RISKS, Item, PoolEvidence, Risk, Step
from schemas.records.objects import NodeInfo
from schemas.records.scheduling import Needs
from streams.advice.pool_changes import MOST_NAMED, give_back
from streams.advice.pool_history import KARPENTER, PoolHistory, is_committed, saving_an_hour
from streams.advice.pool_use import peak_held_gpus
from streams.advice.proof import Cell, Outcome, cells_of
from streams.advice.risks import together
from streams.advice.workloads import Proposal, price_per_month
from streams.cluster.state import Cluster
from streams.placement.capacity import Capacity
from streams.placement.demand import waiting_jobs
from streams.placement.layout import Layout

MOST_STEPS = 20_000  # of one search of all pools, which they share by their nodes


def judge_pools(
    pools: Sequence[PoolHistory],
    shapes: Mapping[str, Needs],
    proposals: Sequence[Proposal],
    cluster: Cluster,
    *,
    with_steps: bool,
) -> tuple[list[Item], list[Step]]:
    by_workload, nodes = {each.workload: each for each in proposals}, sum(len(pool.hosts) for pool in pools)
    items, steps = list[Item](), list[Step]()
    for pool in pools:
        judge, todays, bests, is_exact = _Pool(pool, cluster), [], [], True
        for number, (lives, lost) in enumerate(cells_of(pool, is_fixed=judge.is_fixed)):
            cell = Cell(pool, lives, lost, shapes, by_workload, cluster)
            today, best, ladder, is_fewest = cell.prove(
                MOST_STEPS * len(lives) // nodes, with_ladder=with_steps
            )
            todays.append(today)
            bests.append(best)
            is_exact = is_fewest and not number
            judge.pods, judge.pinned = judge.pods + cell.pods, judge.pinned + cell.pinned
            steps += [judge.step(each, number) for each in (today, *ladder) if with_steps and each.hosts]
        if any(each.hosts for each in bests):
            items.append(judge.item(_joined(todays), _joined(bests), is_exact=is_exact))
    return items, steps


def item_id(pool: str) -> str:
    return f"remove_nodes/{pool}"


class _Pool:
    def __init__(self, pool: PoolHistory, cluster: Cluster) -> None:
        self._pool, self.pods, self.pinned = pool, 0, 0
        self._node_pool = cluster.node_pools.get(pool.name) if pool.autoscaler == KARPENTER else None
        self.is_fixed = pool.autoscaler is None or bool(self._node_pool and self._node_pool.static)
        empty = Capacity.of(Layout(pool.hosts))
        self._waiting = sum(
            any((empty.layout.usable(needs) & (empty.slots(needs.requests) > 0)).any() for needs in job)
            for job in _waiting_jobs(cluster)
        )

    def item(self, today: Outcome, best: Outcome, *, is_exact: bool) -> Item:
        pool, first = self._pool, today if today.hosts else best
        prices = [host.price for host in first.hosts if host.price]
        risk, reason = self._risk(first)
        if riskier := [each.risk for each in first.needs if RISKS.index(each.risk) > RISKS.index(risk)]:
            risk = max(riskier, key=RISKS.index)
            reason += f" An item that it needs first has a {risk} risk."
        change = give_back(pool, first.hosts, self._node_pool)
        if not today.hosts:
            change = f"# First take {printable(first_few(each.id for each in best.needs))}.\n{change}"
        return Item(
            id=item_id(pool.name),
            kind="remove_nodes",
            namespace=None,
            name=pool.name,
            summary=self._summary(today.hosts, best.hosts),
            change=change,
            gpus=float(sum(host.cards for host in today.hosts)),
            per_month=price_per_month([(host, Fraction(host.cards)) for host in today.hosts])
            if prices
            else None,
            currency=prices[0].currency if prices else None,
            list_price=any(price.list_price for price in prices),
            risk=risk,
            risk_reason=reason,
            nodes=len(today.hosts),
            nodes_with_advice=len(best.hosts),
            saving_per_month=_saving_per_month(today.hosts),
            saving_with_advice_per_month=_saving_per_month(best.hosts),
            evidence=PoolEvidence(
                since=format_time(pool.since_ms),
                autoscaler=pool.autoscaler,
                pool_nodes=len(pool.hosts),
                pods_placed=self.pods,
                pods_pinned=self.pinned,
                node_names=[host.name for host in first.hosts[:MOST_NAMED]],
                peak_held_gpus=peak_held_gpus(pool),
                is_exact=is_exact,
            ),
        )

    def step(self, outcome: Outcome, cell: int) -> Step:
        risk, reason = self._risk(outcome)
        return Step(
            pool=self._pool.name,
            cell=cell,
            nodes=len(outcome.hosts),
            gpus=float(sum(host.cards for host in outcome.hosts)),
            saving_per_month=_saving_per_month(outcome.hosts),
            list_price=any(host.price.list_price for host in outcome.hosts if host.price),
            needs=[each.id for each in outcome.needs],
            risk=max([risk, *(each.risk for each in outcome.needs)], key=RISKS.index),
            risk_reason=reason,
            change=give_back(self._pool, outcome.hosts, self._node_pool),
        )

    def _summary(self, today: Sequence[NodeInfo], best: Sequence[NodeInfo]) -> str:
        first, later = today or best, "once its workloads' items are taken"
        words = f"The pool {self._pool.name} could give back {len(first):,} of its "
        words += counted(len(self._pool.hosts), "node")
        if len(best) > len(today):
            words += f", or {len(best):,} {later}" if today else f" {later}"
        if committed := sum(map(is_committed, first)):
            words += f", though a commitment still pays for {'all' if committed == len(first) else committed}"
            words += " of those"
        return f"{words}."

    def _risk(self, outcome: Outcome) -> tuple[Risk, str]:
        low: tuple[Risk, str] = "low", "No pod runs on those nodes, and a week's pods had room without them."
        return together(list(self._dangers(outcome)) or [low])

    def _dangers(self, outcome: Outcome) -> Iterator[tuple[Risk, str]]:
        period_ms = self._pool.until_ms - self._pool.since_ms
        if period_ms < DAY_MS:
            yield "high", f"It rests on only {counted(period_ms / HOUR_MS, 'hour')}, under a day."
        elif period_ms < 7 * DAY_MS:
            yield "medium", f"It rests on {counted(period_ms / DAY_MS, 'day')}, so it may miss a weekly peak."
        if self._waiting:
            yield (
                "high",
                f"{counted(self._waiting, 'waiting job')} could use this pool, which the proof leaves out.",
            )
        if outcome.restarts:
            yield (
                "medium",
                f"{counted(outcome.restarts, 'running pod')} would have to end or start again elsewhere.",
            )
        if outcome.moves_others:
            yield "medium", "Pods on the nodes that stay may have to move too, to make room."
        if outcome.changes_model:
            yield "high", "Some pods would get another kind of GPU, which their selectors allow."


def _waiting_jobs(cluster: Cluster) -> Iterator[list[Needs]]:
    """What each asks for that has GPUs, on the flavors that its queue offers."""
    for job in waiting_jobs(cluster, held_too=True):
        yield [gang.pod_set.needs for part in job.parts for gang in part if gang.pod_set.needs.gpus]


def _joined(outcomes: Sequence[Outcome]) -> Outcome:
    return Outcome(
        sorted((host for each in outcomes for host in each.hosts), key=lambda host: host.name),
        list({item.id: item for each in outcomes for item in each.needs}.values()),
        sum(each.restarts for each in outcomes),
        any(each.moves_others for each in outcomes),
        any(each.changes_model for each in outcomes),
    )


def _saving_per_month(hosts: Sequence[NodeInfo]) -> str | None:
    """None unless all are priced or committed."""
    savings = [each for each in map(saving_an_hour, hosts) if each is not None]
    return to_money(MONTH_HOURS * sum(savings, Fraction(0))) if len(savings) == len(hosts) else None
