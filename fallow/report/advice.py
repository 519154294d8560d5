"""Advice in a reader's words, for the terminal and the page. Freed cards are never called a saving."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import compress
from statistics import fmean

from common.times import DAY_MS, parse_time
from common.words import counted, first_few
from fallow.report.table import Table
from fallow.report.words import format_amount, format_length, format_moment, format_share
from schemas.events.advice import MONTH_HOURS, Advice, Item, PoolEvidence, PoolUse, Review, WorkloadEvidence

FIRST = 3
FREED_IS_NOT_SAVED = "A freed GPU lowers the bill only once its node goes."
_TITLES = {
    "reclaim": "Stop {name}",
    "scale_to_zero": "Let {name} scale to zero",
    "stalled": "End or restart {name}",
    "fewer_gpus": "Give {name} fewer GPUs",
    "smaller_gpu": "Move {name} to a part of a GPU",
}
_WHYS = {
    "reclaim": "No work for a day or more",
    "scale_to_zero": "Kept running, with no work for a day or more",
    "stalled": "It looks hung: busy, but computing nothing",
    "fewer_gpus": "Some of its GPUs did no work for a day",
    "smaller_gpu": "It needs only a part of one",
    "remove_nodes": "Every pod would fit on the other nodes",
}
_ONCE = "once the workloads are changed"


def in_reading_order(items: Iterable[Item]) -> list[Item]:
    """The largest saving leads, since nothing else lowers the bill by itself. Then each goes by its worth.

    Nodes that save nothing today, being committed or still needed, come last.
    """

    def order(item: Item) -> tuple[bool, Decimal, float]:
        worth = item.saving_per_month if item.kind == "remove_nodes" else item.per_month
        is_empty = item.nodes == 0 or (worth is not None and not Decimal(worth))
        return is_empty, -Decimal(worth or 0), -item.gpus

    ranked = sorted(items, key=order)
    best = next((item for item in ranked if Decimal(item.saving_per_month or 0)), None)
    return sorted(ranked, key=lambda item: item is not best)


def title_of(item: Item) -> str:
    if item.kind != "remove_nodes":
        return _TITLES[item.kind].format(name=f"{item.namespace}/{item.name}")
    nodes = counted(item.nodes or item.nodes_with_advice or 0, "node")
    return f"{'Give' if item.nodes else 'Later, give'} back {nodes} of the pool {item.name}"


def why_of(item: Item) -> str:
    return _WHYS[item.kind] + f" {_ONCE}" * (item.nodes == 0)


def worth_of(item: Item) -> tuple[str, str]:
    """A few words, and the rest of their sentence."""
    gpus = counted(item.gpus, "GPU")
    saving, later = (
        Decimal(each or 0) for each in (item.saving_per_month, item.saving_with_advice_per_month)
    )
    if item.nodes == 0:
        return "Saves nothing yet", f"but {_monthly(later, item)} {_ONCE}" if later else "and is still needed"
    if saving:
        more = f", or {_monthly(later, item)} {_ONCE}" * (later > saving)
        return f"Saves {_monthly(saving, item)}", f"off the bill{more}"
    if item.saving_per_month is not None:
        return "Saves nothing", f"since that is {gpus} already paid for"
    return f"Frees {gpus}", f"worth {_monthly(item.per_month, item)}" if item.per_month else "with no price"


def evidence_of(item: Item) -> str:
    evidence = item.evidence
    said = _of_pool(evidence, item) if isinstance(evidence, PoolEvidence) else _of_workload(evidence, item)
    return " ".join(said)


def _of_workload(evidence: WorkloadEvidence, item: Item) -> Iterable[str]:
    yield (
        f"It holds {counted(evidence.held_gpus, 'GPU')} in {counted(evidence.pods, 'pod')}, "
        f"in the pool {first_few(evidence.pools)}."
    )
    measured = 100 - evidence.unmeasured_percent
    yield f"It was measured for {measured:g}% of its time since {_at(evidence.since)}."
    if item.kind == "stalled":
        return  # its readings pass for work
    yield f"Work last showed on {_at(evidence.last_work)}." if evidence.last_work else "No work showed."
    if evidence.last_work and evidence.p99_percent is not None:
        yield f"In 99% of its minutes, activity was at most {evidence.p99_percent:g}%."
    if evidence.peak_memory_mib:
        unchanged = " and never changed, so it may be only reserved" * evidence.memory_is_reserved
        yield f"Its memory reached {evidence.peak_memory_mib / 1024:,.1f} GiB{unchanged}."
    if evidence.quiet_hours:
        yield f"Its quiet hours, in UTC: {first_few(evidence.quiet_hours)}."


def _of_pool(evidence: PoolEvidence, item: Item) -> Iterable[str]:
    empty = f"{item.nodes or item.nodes_with_advice:,} of the nodes empty" + f", {_ONCE}" * (not item.nodes)
    scaled = f"{evidence.autoscaler} scales" if evidence.autoscaler else "no autoscaler is known to scale"
    yield f"The pool has {counted(evidence.pool_nodes, 'node')}, which {scaled}."
    yield (
        f"Since {_at(evidence.since)}, pods held at most {counted(evidence.peak_held_gpus, 'GPU')} at once, "
        f"and placing {counted(evidence.pods_placed, 'pod')} again left {empty}."
    )
    if evidence.pods_pinned:
        yield f"Not moved, for a constraint that is not modelled: {counted(evidence.pods_pinned, 'pod')}."
    if evidence.node_names:
        yield f"Those that can go: {first_few(evidence.node_names)}."


def outlook_of(advice: Advice) -> list[str]:
    """What all the items come to. Savings and freed cards each have a sentence of their own."""
    pools = [item for item in advice.items if item.kind == "remove_nodes"]
    workloads = [item for item in advice.items if item.kind != "remove_nodes"]
    said = [] if advice.items else ["No change is advised."]
    if saved := _saving_of(pools, advice.review):
        said.append(saved)
    if workloads:
        priced = [item for item in workloads if item.per_month]
        total = sum((Decimal(item.per_month or 0) for item in priced), Decimal(0))
        worth = f", worth {'at least ' * (priced != workloads)}{_monthly(total, *priced)}" if priced else ""
        frees = f"would free {counted(sum(item.gpus for item in workloads), 'GPU')}{worth}"
        said.append(f"Changing {counted(len(workloads), 'workload')} {frees}. {FREED_IS_NOT_SAVED}")
    return said + too_short(advice.review)


def _saving_of(pools: Sequence[Item], review: Review) -> str:
    """Empty if these items save nothing."""
    today = sum((Decimal(item.saving_per_month or 0) for item in pools), Decimal(0))
    # The later saving is null if one of its further nodes has no price.
    bests = [Decimal(item.saving_with_advice_per_month or item.saving_per_month or 0) for item in pools]
    later, saving = sum(bests, Decimal(0)), list(compress(pools, bests))

    def of_bill(amount: Decimal) -> str:
        bill = Decimal(review.bill_per_month or 0)
        return _monthly(amount, *saving) + f" ({format_share(amount, bill)} of the bill)" * (amount <= bill)

    if not today:
        return f"Giving back nodes would save {of_bill(later)}, but only {_ONCE}." if later else ""
    more = f", or {of_bill(later)} {_ONCE}" if later > today else ""
    return f"Giving back nodes would save {of_bill(today)}{more}."


def marks_of(items: Sequence[Item]) -> list[str]:
    listed = " ≈ marks those that rest on list prices." * any(item.list_price for item in items)
    return [f"Amounts are for a month of {MONTH_HOURS} hours.{listed}"] * any(
        item.per_month for item in items
    )


def too_short(review: Review) -> list[str]:
    length_ms = parse_time(review.until) - parse_time(review.since)
    if length_ms >= DAY_MS:
        return []
    has = f"only {format_length(length_ms)}" if length_ms > 0 else "none yet"
    return [f"Advice on workloads needs a day of history, except for a hung job, and there is {has}."]


def use_of(pool: PoolUse, currency: str | None) -> str:
    size, held, busy = (fmean(each or [0]) for each in (pool.size_gpus, pool.held_gpus, pool.busy_gpus))
    said = f"On average {_tenths(held)} of {counted(round(size, 1), 'GPU')} held, and {_tenths(busy)} busy."
    if pool.floor_gpus:
        floor = pool.floor_per_month
        cost = f" ({marked(floor, currency, is_listed=pool.list_price)} a month)" if floor else ""
        said += f" A steady floor of {counted(pool.floor_gpus, 'GPU')}{cost} would be worth a commitment."
    return said


def cost_of(pool: PoolUse, currency: str | None) -> str:
    if not pool.cost_per_month:
        return "unpriced"
    cost = marked(pool.cost_per_month, currency, is_listed=pool.list_price)
    return f"{'' if pool.list_price else 'about '}{cost} a month"


def taken_table(review: Review) -> Table:
    rows = [
        [
            title_of(each.item),
            each.since[:10],
            *(f"{gpus:,.4g}" for gpus in (each.item.gpus, each.freed_gpus)),
            *(
                f"{Decimal(it):,.0f}" if it else "unpriced"
                for it in (each.item.per_month, each.freed_per_month)
            ),
        ]
        for each in review.taken
    ]
    columns = ["Item", "Taken", "GPUs promised", "GPUs freed", "Worth promised", "Worth freed"]
    unit = f", with their worth in {review.currency} a month" if review.currency else ""
    return Table(f"What taken items have freed{unit}", columns, rows, 2)


def marked(amount: Decimal | str, currency: str | None, *, is_listed: bool) -> str:
    """As in the report's tables, if it rests on list prices."""
    return "≈" * is_listed + format_amount(Decimal(amount), currency)


def _monthly(amount: Decimal | str, *items: Item) -> str:
    return f"{marked(amount, items[0].currency, is_listed=any(item.list_price for item in items))} a month"


def _tenths(figure: float) -> str:
    return f"{figure:,.1f}".removesuffix(".0")


def _at(timestamp: str) -> str:
    return f"{format_moment(parse_time(timestamp))} UTC"
