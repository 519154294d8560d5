"""Tells the other folds what only a node's samples show, whenever that changes."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from common.times import MINUTE_MS
from schemas.records.fleet import CardCount, NodeReport
from schemas.records.lifecycle import Rules
from schemas.records.samples import card_of
from streams.folds.node.devices import Device, faults_of
from streams.folds.node.minute_summary import Span
from streams.folds.node.occupancy import NodeLife
from streams.folds.node.unrequested import Unclaimed, working


class Reporter(Struct, omit_defaults=True):
    # By device. It counts for a window after its last work, which may come in bursts.
    unrequested_until_ms: dict[str, int] = {}
    last: NodeReport | None = None  # with no time set; None if it was empty

    def note_work(
        self, left: Unclaimed, spans: dict[str, list[Span]], last_left_ms: int, end_ms: int, rules: Rules
    ) -> None:
        """`last_left_ms` is when a pod last left the node. The exporter shows its work a little longer."""
        noted = self.unrequested_until_ms.items()
        kept = {key: ms for key, ms in noted if end_ms < ms and (key in left.devices or key not in spans)}
        found = working(left, spans, last_left_ms + rules.max_sample_gap_ms, kept)
        self.unrequested_until_ms = kept | dict.fromkeys(found, end_ms + rules.window_minutes * MINUTE_MS)

    def carries_on(self, devices: Collection[str], start_ms: int, end_ms: int, rules: Rules) -> bool:
        """For the fast paths: just these devices worked with no request in every minute of that time.

        Returns whether that is as before, and notes it only then.
        """
        if not (noted := self.unrequested_until_ms):
            return not devices
        # Once a note has run out, the next work may be that of a pod which has just gone.
        if noted.keys() != set(devices) or min(noted.values()) <= start_ms + MINUTE_MS:
            return False
        self.unrequested_until_ms = dict.fromkeys(noted, end_ms + rules.window_minutes * MINUTE_MS)
        return True

    def report(
        self, name: str, machine: NodeLife | None, shown: dict[str, Device], start_ms: int
    ) -> list[NodeReport]:
        faults = faults_of(shown)
        if machine and not (machine.count or self.unrequested_until_ms or faults or self.last):
            return []
        report, earlier = NodeReport(time_ms=0, node=name, uid=""), self.last
        cards = len(set(map(card_of, shown)))
        if machine:
            report.uid, report.count = machine.node.uid, machine.count
            report.unrequested = tuple(sorted(self.unrequested_until_ms))
            # A card that has fallen off the bus is no longer shown, and its last fault says why.
            if earlier and earlier.uid == report.uid and cards < machine.node.cards:
                report.faults = {key: text for key, text in earlier.faults.items() if key not in shown}
            report.faults |= faults
        else:
            self.unrequested_until_ms, report.count = {}, CardCount(cards) if cards else None
        self.last = None if report.is_empty else report
        return [] if self.last == earlier else [replace(report, time_ms=start_ms)]
