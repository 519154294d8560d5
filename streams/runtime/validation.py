"""What a record must be, beyond what its schema can say. A fold relies on it, and does not look again."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from common.times import HOUR_MS, parse_time
from schemas.records.fleet import Account, FindingRecord, HourTally, NodeTerms
from schemas.records.lifecycle import MOST_NODE_PARTS, Node
from schemas.records.samples import ROW, Scrape

_MOST_KNOWN_LABELS = 30_000

# How many devices the labels with this hash name, so that a node's are decoded only when they change.
_device_counts: dict[int, int] = {}


def fault_of(record: object) -> str | None:
    check = _CHECKS.get(type(record))
    return check(record) if check else None


def _of_node(node: Node) -> str | None:
    if node.cards * node.parts_per_card > MOST_NODE_PARTS:
        return f"the node's cards, slices and replicas divide it into more than {MOST_NODE_PARTS:,} parts"
    return None


def _of_scrape(scrape: Scrape) -> str | None:
    if (key := hash(bytes(scrape.devices))) not in _device_counts:
        if len(_device_counts) >= _MOST_KNOWN_LABELS:
            _device_counts.clear()
        try:
            _device_counts[key] = len(scrape.labels())
        except (ValueError, RecursionError) as error:
            return f"devices: {error}"
    if len(scrape.values) != _device_counts[key] * ROW.size:
        return f"the scrape does not have {ROW.size} bytes of values for each of its devices"
    return None


def _of_tally(tally: HourTally) -> str | None:
    unbooked: Counter[NodeTerms] = Counter()
    for term in tally.terms:
        if not tally.start_ms <= term.start_ms <= term.end_ms <= tally.end_ms <= tally.start_ms + HOUR_MS:
            return "the tally has time outside its hour"
        unbooked[term.terms] += term.terms.cards * term.terms.parts_per_card * (term.end_ms - term.start_ms)
    booked: dict[Account, int] = dict(tally.part_ms)
    if len(booked) < len(tally.part_ms):
        return "the tally has an account twice"
    for account, part_ms in booked.items():
        unbooked[account.terms] -= part_ms
    for vacancy in tally.vacancies:
        free_ms = vacancy.parts * max(0, vacancy.end_ms - vacancy.start_ms)
        booked[vacancy.account] = booked.get(vacancy.account, 0) - free_ms
    if any(unbooked.values()) or not all(0 <= part_ms < 2**63 for part_ms in booked.values()):
        return "the tally's accounts do not add up to the node's time"
    if tally.repeats and [term.end_ms - term.start_ms for term in tally.terms] != [HOUR_MS]:
        return "the tally repeats, but is not of one whole hour"
    return None


def _of_finding(record: FindingRecord) -> str | None:
    try:
        parse_time(record.event.data.since)
    except ValueError as error:
        return f"since: {error}"
    return None


_CHECKS: dict[type, Callable[[Any], str | None]] = {
    Node: _of_node,
    Scrape: _of_scrape,
    HourTally: _of_tally,
    FindingRecord: _of_finding,
}
