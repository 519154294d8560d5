"""Nodes that could go: an autoscaler's candidates, and any others that hardly worked."""

from decimal import Decimal
from math import ceil
from typing import NamedTuple

from common.times import DAY_MS
from fallow.report.lines import Line
from fallow.report.summary import Summary
from schemas.events.ledger import State
from sinks.ledger.totals import Breakdown, Totals

MOST_NEEDED_PERCENT = 5
_MAY_BE_NEEDED: tuple[State, ...] = ("busy", "standby", "unmeasured", "stranded")
_CANDIDATES = {
    "empty": "Empty at the end",
    "idle": "Only idle pods keep it",
    "underutilized": "Its pods could run elsewhere",
}
_MOSTLY: dict[State, str] = {
    "free": "Mostly free",
    "idle": "Mostly held by idle pods",
    "unavailable": "Mostly out of service",
}


class SpareNode(NamedTuple):
    line: Line  # all of its time in the period
    why: str
    busy_gpu_seconds: Decimal


def spare_nodes(summary: Summary) -> list[SpareNode]:
    """The dearest first. One that an autoscaler is kept from removing is not among them."""
    totals, (start_ms, end_ms) = summary.totals, summary.period
    long_enough_ms = min(DAY_MS, (end_ms - start_ms) // 2)  # a new node has had no chance to work
    reasons = {
        node: _mostly(totals.nodes[node])
        for node, (since_ms, until_ms) in totals.node_spans_ms.items()
        if until_ms >= end_ms and until_ms - since_ms >= long_enough_ms and _hardly_worked(totals.nodes[node])
    }
    # Nobody gives up a node of a fixed pool for what its last minute was like.
    candidates, blocked = summary.consolidations.candidates(), summary.consolidations.blocked()
    reasons |= {each.node: _CANDIDATES[each.reason] for each in candidates if each.autoscaler}
    for node in (each.node for each in blocked if each.autoscaler):
        reasons.pop(node, None)
    names = sorted(reasons, key=lambda node: (-summary.spend.weight(totals.nodes[node].total), node))
    parts = [(node, totals.nodes[node].total) for node in names]
    whole = Line.sum("", [Line.of(*part) for part in parts])
    return [
        SpareNode(line, reasons[line.name], totals.nodes[line.name].states["busy"].gpu_seconds)
        for line in Line.of("", whole.exact).split(parts)
    ]


def _hardly_worked(node: Breakdown) -> bool:
    needed = sum(node.states[state].gpu_seconds for state in _MAY_BE_NEEDED)
    return 100 * needed < MOST_NEEDED_PERCENT * node.total.gpu_seconds


def _mostly(node: Breakdown) -> str:
    return _MOSTLY[max(_MOSTLY, key=lambda state: node.states[state].gpu_seconds)]


def peak_percent(totals: Totals, *states: State) -> int:
    """The largest share of an hour's GPU time that was in these states, rounded up."""
    return max(
        ceil(100 * sum(hour.states[state].gpu_seconds for state in states) / hour.total.gpu_seconds)
        for hour in totals.hours.values()
    )
