"""Tells the ledger when a remark on a node begins to hold, and when it ends."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from common.times import HOUR_MS, floor_to, format_time
from schemas.events.cloudevents import envelope
from schemas.events.ledger import LedgerRemark
from schemas.events.remarks import NodeRemark, Remark
from schemas.records.objects import NodeInfo
from streams.cluster.registers import Register
from streams.cluster.state import Transition
from streams.rules.remarks import notes_of, remarks_on


class NodeRemarks(Struct):
    standing: Register[list[tuple[Remark, int]]] = {}  # each with its start, by node UID

    def follow(self, transitions: Sequence[Transition], cluster: str, end_ms: int) -> Iterator[LedgerRemark]:
        """Takes one minute's transitions. Only how the minute leaves a node counts."""
        last = {
            host.uid: (host, each)
            for each in transitions
            if isinstance(host := each.after or each.before, NodeInfo)
        }
        for host, (_, after, cause) in last.values():
            now_ms = cause.time_ms
            earlier = dict(self.standing.pop(host.uid, ()))
            standing = {each: earlier.get(each, now_ms) for each in remarks_on(host)} if after else {}
            self.standing |= {host.uid: list(standing.items())} if standing else {}
            for remark, since_ms in earlier.items():
                if remark not in standing:
                    # A node fold restates the open hour once it knows the count, so no guess is left in it.
                    is_restated = remark.kind == "guessed_count" and after
                    until_ms = max(since_ms, floor_to(now_ms, HOUR_MS) if is_restated else now_ms)
                    yield _event(host, remark, since_ms, until_ms, cluster, end_ms)
            for remark in (each for each in standing if each not in earlier):
                yield _event(host, remark, now_ms, None, cluster, end_ms)


def _event(
    host: NodeInfo, remark: Remark, since_ms: int, until_ms: int | None, cluster: str, end_ms: int
) -> LedgerRemark:
    since, until = format_time(since_ms), None if until_ms is None else format_time(until_ms)
    (note,) = notes_of([(host.name, remark)])
    summary = f"No longer so. {note}" if until else note
    return LedgerRemark(
        **envelope(
            LedgerRemark, (host.uid, remark.kind, remark.about, since, until), host.name, end_ms, cluster
        ),
        data=NodeRemark(summary, cluster, host.name, host.uid, remark.kind, remark.about, since, until),
    )
