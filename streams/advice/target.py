"""The least risky way to save a share of the bill. Only nodes that go save money."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

from common.amounts import to_money
from common.words import counted
from schemas.events.advice import RISKS, Advice, Item, Step, Target


def reach(advice: Advice, share: Fraction) -> Target:
    """`share` is of the bill, as 1/5 is for 20%."""
    bill, currency = Fraction(advice.review.bill_per_month or 0), advice.review.currency
    wanted, by_id = share * bill, {item.id: item for item in advice.items}
    for most in range(len(RISKS)):
        cells: dict[tuple[str, int], list[Step]] = defaultdict(list)
        for step in advice.steps:
            if RISKS.index(step.risk) <= most and _saving(step):
                cells[step.pool, step.cell].append(step)
        if sum(max(map(_saving, steps)) for steps in cells.values()) >= wanted:
            break
    steps = sorted(_least(list(cells.values()), wanted, by_id), key=lambda step: -_saving(step))
    needed, saving = {key for step in steps for key in step.needs}, sum(map(_saving, steps), Fraction(0))
    percent = float(100 * saving / bill) if bill else 0.0
    risk = max((step.risk for step in steps), key=RISKS.index, default=None)
    mark = "≈" * any(step.list_price for step in steps)
    how = (
        f"giving back {counted(sum(step.nodes for step in steps), 'node')}"
        + f" after {counted(len(needed), 'change')} to workloads" * bool(needed)
        + f" saves {mark}{float(saving):,.0f} {currency} a month, {percent:.1f}% of the bill, at {risk} risk"
    )
    is_reached, aim = bool(bill) and saving >= wanted, f"{float(100 * share):g}%"
    if not bill:
        summary = "No GPU node has a price, so there is no bill to take a share of."
    elif steps:
        summary = (
            f"{aim} can be reached: {how}." if is_reached else f"The evidence stops short of {aim}: {how}."
        )
    else:
        summary = "Nothing needs to change." if is_reached else f"The evidence shows no saving towards {aim}."
    return Target(
        summary=summary,
        is_reached=is_reached,
        currency=currency,
        wanted_per_month=to_money(wanted) if bill else None,
        saving_per_month=to_money(saving),
        saving_percent=round(percent, 1),
        risk=risk,
        items=[item for item in advice.items if item.id in needed],
        steps=steps,
    )


def _least(cells: Sequence[Sequence[Step]], wanted: Fraction, items: Mapping[str, Item]) -> list[Step]:
    """Starts from each cell's most, and gives up what is not wanted, the riskiest first."""

    def burden(step: Step) -> tuple[int, ...]:
        risks = [items[key].risk for key in step.needs]
        return RISKS.index(step.risk), *(risks.count(each) for each in reversed(RISKS))

    best = [(min(steps, key=lambda step: (-_saving(step), burden(step))), steps) for steps in cells]
    spare = max(Fraction(0), sum((_saving(step) for step, _ in best), -wanted))
    chosen = []
    for most, steps in sorted(best, key=lambda each: (burden(each[0]), -_saving(each[0])), reverse=True):
        spare -= _saving(most)
        if spare < 0:
            enough = (step for step in steps if spare + _saving(step) >= 0)
            chosen.append(min(enough, key=lambda step: (burden(step), -_saving(step))))
            spare += _saving(chosen[-1])
    return chosen


def _saving(step: Step) -> Fraction:
    return Fraction(step.saving_per_month or 0)
