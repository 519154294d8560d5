"""Remarks on nodes, from the fleet fold to a report of any period."""

from common.times import HOUR_MS, parse_time
from schemas.records.objects import NodeInfo
from sinks.ledger.booking import book
from sinks.ledger.remarks import remarks_in
from sinks.ledger.selection import Selection
from streams.cluster.state import Transition
from streams.folds.fleet.node_remarks import NodeRemarks
from tests.sinks.ledger.statements import report_of

START_MS = parse_time("2026-09-17T00:00:00Z")


def told(*steps):
    """Each step is the hour, the node's name, and its fields or None once it is gone."""
    remarks, hosts, events = NodeRemarks(), {}, []
    for hour, name, fields in steps:
        time_ms = START_MS + int(hour * HOUR_MS)
        host = NodeInfo(time_ms=time_ms, uid=name, name=name, labels={}, allocatable={}, **fields or {})
        before, hosts[name] = hosts.get(name), None if fields is None else host
        events += remarks.follow([Transition(before, hosts[name], host)], "lab", time_ms)
    return events


def test_a_report_has_the_remarks_of_its_period(ledger):
    guess, known = {"cards": 4, "is_open": True}, {"cards": 1}
    events = told(
        (0.1, "booting", guess),
        (0.2, "booting", known),
        (0.1, "late", guess),
        (2.5, "late", known),
        (3, "tpu", {"unknown_accelerators": ("google.com/tpu",)}),
        (3.5, "brief", guess),
        (3.6, "brief", None),
    )
    with ledger.writing() as connection:
        assert not book(connection, ledger.calendar, [*reversed(events), *events])

    def nodes(start, end, clusters=()):
        selection = Selection(None, START_MS + start * HOUR_MS, START_MS + end * HOUR_MS, clusters)
        with ledger.reading() as connection:
            return sorted(node for node, _ in remarks_in(connection, ledger.calendar, selection))

    assert [nodes(0, 2), nodes(2, 3), nodes(3, 4), nodes(4, 9)] == [["late"], [], ["brief", "tpu"], ["tpu"]]
    assert nodes(0, 9, ("other",)) == []
    (note,) = report_of(ledger, "team", start="2026-09-17T04:00:00Z").doubts
    assert "google.com/tpu" in note
