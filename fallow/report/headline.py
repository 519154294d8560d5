"""What a reader with ten seconds is told."""

from typing import NamedTuple

from common.words import counted
from fallow.report.page_extras import PageExtras
from fallow.report.spend import Spend
from fallow.report.summary import Summary
from fallow.report.words import format_length, format_share
from schemas.events.advice import Item
from schemas.events.ledger import State

_HELD_QUIET: tuple[State, ...] = ("idle", "standby")
_UNHELD: tuple[State, ...] = ("free", "stranded", "unavailable")


class Tile(NamedTuple):
    section: str
    title: str
    figure: str
    remark: str


class Headline(NamedTuple):
    sentence: str
    doubts: list[str]
    tiles: list[Tile]


def headline_of(summary: Summary, evidence: PageExtras) -> Headline:
    spend, length = summary.spend, format_length(summary.period.end_ms - summary.period.start_ms)
    if not spend.whole.exact.gpu_seconds:
        return Headline("No GPU time was booked.", ["The notes below say what was read."], [])
    tiles = [_idle(spend), _unheld(spend), _removable(summary.advice.items), _released(spend, evidence)]
    return Headline(_sentence(spend, length), _doubts(spend), tiles)


def _sentence(spend: Spend, length: str) -> str:
    whole, unused = spend.whole, spend.together(*_HELD_QUIET, *_UNHELD)
    of_all = f"the {spend.brief(whole)} {'spent ' * spend.is_priced}in {length}"
    if 2 * spend.weight(spend.states["unmeasured"].exact) > spend.weight(whole.exact):
        return f"GPU use was not measured for {spend.share('unmeasured')} of {of_all}."
    if not spend.weight(unused.exact):
        return f"Of {of_all}, nothing is known to have gone unused."
    came_to = f"{'cost' if spend.is_priced else 'took'} {spend.brief(unused)}"
    return f"GPUs that did little or no work {came_to}: {spend.share(*_HELD_QUIET, *_UNHELD)} of {of_all}."


def _doubts(spend: Spend) -> list[str]:
    whole, unmeasured = spend.whole.exact, spend.states["unmeasured"]
    doubts = []
    if whole.unpriced_gpu_seconds:
        share = format_share(whole.unpriced_gpu_seconds, whole.gpu_seconds).replace("100%", "All")
        so = "and is in no cost" if spend.is_priced else "so shares are of time and not of money"
        doubts.append(f"{share} of the GPU time has no price, {so}.")
    if whole.list_price_cost:
        share = format_share(whole.list_price_cost, whole.cost).replace("100%", "All")
        doubts.append(f"{share} of the cost is estimated from list prices.")
    if spend.weight(unmeasured.exact):
        doubts.append(f"The {spend.brief(unmeasured)} that went unmeasured is not counted as unused.")
    return doubts


def _idle(spend: Spend) -> Tile:
    title, idle, standby = "Held idle by pods", spend.states["idle"], spend.states["standby"]
    if not spend.is_measured:
        return Tile("pods", title, "Unknown", "No pod's GPU was measured.")
    remark = f"{spend.share('idle')} of the total."
    if standby.exact.gpu_seconds:
        remark += f" Another {spend.brief(standby)} sat unused on standby."
    return Tile("pods", title, spend.brief(idle), remark)


def _unheld(spend: Spend) -> Tile:
    unheld, stranded = spend.together(*_UNHELD), spend.states["stranded"]
    remark = f"{spend.share(*_UNHELD)} of the total."
    if stranded.exact.gpu_seconds:
        remark += f" Of it, {spend.brief(stranded)} was stranded while jobs waited."
    return Tile("stranded", "Held by no pod", spend.brief(unheld), remark)


def _removable(items: list[Item]) -> Tile:
    today, later = sum(item.nodes or 0 for item in items), sum(item.nodes_with_advice or 0 for item in items)
    remark = "Every pod would still have fitted." if today else "No pool was shown to have one to spare."
    if later > today:
        remark = f"{later:,} once the workloads are changed."
    return Tile("nodes", "Nodes that could go", f"{today:,}", remark)


def _released(spend: Spend, evidence: PageExtras) -> Tile:
    title = "Suggested policies release"
    if evidence.suggested is None:
        return Tile("policies", title, "Unknown", "No pod's GPU was measured.")
    total = evidence.suggested.total
    remark = f"From {counted(total.steps, 'stop')}." if total.steps else ""
    if total.judged:
        remark += f" {format_share(total.woke, total.judged)} woke again within an hour."
    if more := evidence.with_bare_pods:
        remark += f" {spend.brief(more.released)} more if pods with no owner may be stopped."
    return Tile(
        "policies", title, spend.brief(total.released), remark.strip() or "They would have stopped nothing."
    )
