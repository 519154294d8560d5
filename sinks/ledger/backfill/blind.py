"""Restates an hour in which the live run was blind, from a history that saw it."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from schemas.events.ledger import Entry, Statement
from schemas.settings.ledger import Payer
from sinks.ledger.amounts import microseconds_of
from sinks.ledger.postings import described_by
from sinks.ledger.rates import at_rates, rates_of
from sinks.ledger.stated import Stated
from sinks.ledger.tables import machines

OTHER_LIFE = "stay as they are, since the history differs on when their node came or went"
_MEASURED = ("busy", "idle", "standby")
# The two sample at other instants, so a smaller difference says nothing.
_NOTICEABLE_MICROSECONDS = 120 * 10**6


class Restater:
    """The node's time and cost stay. Only who held its cards, and how hard they worked, may change."""

    def __init__(self, history: Iterable[Statement]) -> None:
        self._history = {statement.node: statement for statement in history}
        self.other_lives: list[Statement] = []

    def __call__(self, hour: Stated) -> list[Entry] | None:
        seen = self._history[hour.node].entries if hour.node in self._history else []
        if not seen or not _knows_more(seen, hour.entries):
            return None
        if _time(seen) != _time(hour.entries) or len({entry.node_uid for entry in hour.entries}) > 1:
            self.other_lives.append(self._history[hour.node])
            return None
        machine = {name: getattr(hour.entries[0], name) for name in described_by(machines)}
        # The live run had the pods' own labels, and somebody may have corrected them since.
        kept = *Payer._fields, "person"
        payers = {entry.pod_uid: {name: getattr(entry, name) for name in kept} for entry in hour.entries}
        holders = [replace(entry, **machine, **payers.get(entry.pod_uid, {})) for entry in seen]
        return at_rates(holders, rates_of(hour.entries))


def _knows_more(seen: list[Entry], booked: list[Entry]) -> bool:
    measured = _time(seen, _MEASURED) - _time(booked, _MEASURED)
    # A pod that went unseen is booked until that was noticed.
    overstay = _time(booked, ["unmeasured"]) - _time(seen, ["unmeasured"])
    return measured >= _NOTICEABLE_MICROSECONDS or (
        overstay >= _NOTICEABLE_MICROSECONDS > -measured and any(entry.estimated for entry in booked)
    )


def _time(entries: list[Entry], states: Collection[str] = ()) -> int:
    return sum(microseconds_of(entry) for entry in entries if not states or entry.state in states)
