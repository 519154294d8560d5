"""What a reader with ten seconds is told."""

from typing import NamedTuple

from fallow.report.lines import Line
from fallow.report.policies import PolicySet
from fallow.report.spare import SpareNode
from fallow.report.spend import Spend
from fallow.report.summary import Summary
from fallow.report.words import counted, format_length, format_share
from schemas.ledger import State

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


def headline_of(summary: Summary, spare: list[SpareNode], suggested: PolicySet | None) -> Headline:
    spend, length = summary.spend, format_length(summary.period.end_ms - summary.period.start_ms)
    if not spend.whole.exact.gpu_seconds:
        return Headline("No GPU time was booked.", ["The notes below say what was read."], [])
    tiles = [_idle(spend), _unheld(spend), _spare(spend, spare), _released(spend, suggested)]
    return Headline(_sentence(spend, length), _doubts(spend), tiles)


def _sentence(spend: Spend, length: str) -> str:
    whole, unused = spend.whole, spend.together(*_HELD_QUIET, *_UNHELD)
    of_all = f"the {spend.brief(whole)} {'spent on GPUs ' * spend.is_priced}in {length}"
    if 2 * spend.weight(spend.states["unmeasured"].exact) > spend.weight(whole.exact):
        return f"{spend.share('unmeasured')} of {of_all} could not be measured."
    if not spend.weight(unused.exact):
        return f"None of {of_all} is known to have gone unused."
    went = "paid for GPUs that did no work" if spend.is_priced else "did no work"
    return f"{spend.brief(unused)} {went}: {spend.share(*_HELD_QUIET, *_UNHELD)} of {of_all}."


def _doubts(spend: Spend) -> list[str]:
    whole, unmeasured = spend.whole.exact, spend.states["unmeasured"]
    doubts = []
    if whole.unpriced_gpu_seconds:
        share = format_share(whole.unpriced_gpu_seconds, whole.gpu_seconds)
        so = "is in no cost" if spend.is_priced else "shares are of time and not of money"
        doubts.append(f"{share} of the GPU time has no price, and {so}.")
    if whole.list_price_cost:
        doubts.append(
            f"{format_share(whole.list_price_cost, whole.cost)} of the cost is estimated from list prices."
        )
    if spend.weight(unmeasured.exact):
        doubts.append(f"For {spend.brief(unmeasured)}, nothing says whether the GPUs worked.")
    return doubts


def _idle(spend: Spend) -> Tile:
    title, idle, standby = "Held idle by pods", spend.states["idle"], spend.states["standby"]
    if not spend.is_measured:
        return Tile("pods", title, "Unknown", "No pod's GPU was measured.")
    remark = f"{spend.share('idle')} of the total."
    if standby.exact.gpu_seconds:
        remark += f" Another {spend.brief(standby)} was kept on standby."
    return Tile("pods", title, spend.brief(idle), remark)


def _unheld(spend: Spend) -> Tile:
    unheld, stranded = spend.together(*_UNHELD), spend.states["stranded"]
    remark = f"{spend.share(*_UNHELD)} of the total."
    if stranded.exact.gpu_seconds:
        remark += f" Of it, {spend.brief(stranded)} was stranded while jobs waited."
    return Tile("stranded", "Held by no pod", spend.brief(unheld), remark)


def _spare(spend: Spend, spare: list[SpareNode]) -> Tile:
    remark = "None was found."
    if spare:
        verb = "cost" if spend.is_priced else "had"
        together = Line.sum("", [each.line for each in spare])
        remark = f"{'They' if spare[1:] else 'It'} {verb} {spend.brief(together)} in this period."
    return Tile("nodes", "Nodes that could go", f"{len(spare):,}", remark)


def _released(spend: Spend, suggested: PolicySet | None) -> Tile:
    title = "Suggested policies release"
    if suggested is None:
        return Tile("policies", title, "Unknown", "No pod's GPU was measured.")
    total = suggested.total
    remark = f"By stopping idle work {counted(total.steps, 'time')}."
    if not total.steps:
        remark = "They would have stopped nothing."
    elif total.judged:
        remark += f" {format_share(total.woke, total.judged)} of it woke again within an hour."
    return Tile("policies", title, spend.brief(total.released), remark)
