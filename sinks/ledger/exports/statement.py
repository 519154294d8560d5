"""The xlsx statement: summaries by team, cost centre and person, savings, invoices, and a sheet a team."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from typing import BinaryIO

import sqlalchemy as sql

from common.billing import Calendar
from common.times import SECOND_MS, parse_time
from sinks.ledger.amounts import gpu_hours
from sinks.ledger.dimensions import PLATFORM, UNATTRIBUTED, Dimension
from sinks.ledger.exports.columns import AMOUNTS, CHANGE, FIRST, LAST, Cents, cells, change_cells, rounded
from sinks.ledger.exports.invoices_sheet import write_invoices
from sinks.ledger.exports.items import Item, ReportBy, read_items
from sinks.ledger.exports.savings_sheet import write_savings
from sinks.ledger.exports.workbook import Column, Link, Sheet, Value, Workbook
from sinks.ledger.report import Report
from sinks.ledger.rows import CENT_NANOS, Figures, Names, Row
from sinks.ledger.selection import Selection

_NAMES = Column("Cluster", 16), Column("Namespace", 24), Column("Workload", 46), Column("Cost centre", 16)


def write_statement(connection: sql.Connection, report_by: ReportBy, only: str | None, file: BinaryIO) -> int:
    """Returns the count of teams that have a sheet. With `only`, it says nothing about any other team."""
    everyone = report_by([Dimension.TEAM])
    report = everyone if only is None else report_by([Dimension.TEAM], team=only)
    payers = report_by([Dimension.TEAM, Dimension.COST_CENTRE], team=only)
    centres = report_by([Dimension.COST_CENTRE], team=only)
    people = report_by([Dimension.PERSON], team=only)
    selection, calendar = report.selection, Calendar(report.time_zone)
    facts = [("Period", _period(selection, calendar)), ("Status", _status(report, calendar))]
    facts += [("Clusters", ", ".join(selection.clusters))] if selection.clusters else []
    facts += [("For the team", only)] if only else []
    before = _period(report.before, calendar) if report.before else "Nothing to compare with"
    rows = {(*row.names, row.currency): row for row in _rows(report) if row.figures != Figures()}
    payer_rows = {(*row.names, row.currency): row for row in _rows(payers)}

    team_cents = rounded(_rows(everyone))
    payer_cents = rounded(_rows(payers), team_cents)

    with closing(Workbook()) as book:
        summary = Sheet(book, "Summary", (Column("Team", 30), *FIRST, *CHANGE, *LAST))
        by_centre = Sheet(book, "Cost centres", (Column("Cost centre", 30), *FIRST, *CHANGE, *LAST))
        has_people = any(row.names[0] not in (PLATFORM, UNATTRIBUTED) for row in _rows(people))
        by_person = (
            Sheet(book, "People", (Column("Person", 30), *FIRST, *CHANGE, *LAST)) if has_people else None
        )
        write_savings(book, connection, calendar, selection, only, facts)
        if only is None and selection.month:
            write_invoices(book, connection, calendar, selection, facts)
        sheets = {
            team: Sheet(book, team, (*_NAMES, *FIRST, *LAST))
            for team in dict.fromkeys(team for team, _ in rows)
        }

        summary.begin("GPU cost statement", [*facts, ("Period before", before)])
        _write_rows(summary, report, team_cents, sheets)
        summary.add_notes("Method", _method(report))
        summary.add_notes("Less than certain", list(_doubts(report, is_whole=only is None)))
        summary.end()

        by_centre.begin("Cost by cost centre", [*facts, ("Period before", before)])
        _write_rows(by_centre, centres, _summed(payer_cents), {})
        by_centre.end()

        if by_person:
            by_person.begin("Cost by person", [*facts, ("Period before", before)])
            wholes = _summed({key: cents for key, cents in team_cents.items() if only in (None, key[0][0])})
            _write_rows(by_person, people, rounded(_rows(people), wholes), {})
            by_person.end()

        # Items that cancel out may leave a team with no row.
        items = read_items(connection, report, report_by, only)
        for team, own in groupby((it for it in items if (it.team, it.currency) in rows), attrgetter("team")):
            sheets[team].begin(team, facts)
            for currency, alike in groupby(own, attrgetter("currency")):
                for centre, lines in groupby(alike, attrgetter("cost_centre")):
                    row = payer_rows.get((team, centre, currency)) or Row((team, centre), currency)
                    _write_items(sheets[team], lines, row.figures, payer_cents[row.names, currency])
                total = cells(rows[team, currency].figures, team_cents[(team,), currency], currency)
                sheets[team].add(["Total", None, None, None, *total], "total")
            sheets[team].end()
        book.save(file)
    return len(sheets)


def _rows(report: Report) -> list[Row]:
    return [*report.rows, *report.emptied]


def _summed(payer_cents: dict[tuple[Names, str], Cents]) -> dict[tuple[Names, str], Cents]:
    """Over the teams, which are the first of the names."""
    sums: dict[tuple[Names, str], Cents] = defaultdict(Counter)
    for (names, currency), cents in payer_cents.items():
        sums[names[1:], currency].update(cents)
    return sums


def _write_rows(
    sheet: Sheet, report: Report, cents: dict[tuple[Names, str], Cents], sheets: dict[str, Sheet]
) -> None:
    def line(row: Row, own: Cents) -> list[Value]:
        values = cells(row.figures, own, row.currency)
        return [*values[: len(FIRST)], *change_cells(row), *values[len(FIRST) :]]

    # Unpriced time has a table of its own only beside several currencies, and it comes last.
    for total in sorted(report.totals, key=lambda total: not total.currency):
        whole: Cents = Counter()
        for row in _rows(report):
            if row.currency == total.currency:
                (name,), own = row.names, cents[row.names, row.currency]
                sheet.add([Link(name, sheets[name]) if name in sheets else name, *line(row, own)])
                whole.update(own)
        sheet.add(["Total", *line(total, whole)], "total")
        sheet.add([])


def _write_items(sheet: Sheet, items: Iterable[Item], exact: Figures, totals: Cents) -> None:
    """Each line is rounded up or down, and what is left over is carried to the next."""
    carried = {name: _first_carry(getattr(exact, name), totals[name]) for name in AMOUNTS}
    for item in items:
        cents: Cents = Counter()
        for name in AMOUNTS:
            cents[name], carried[name] = divmod(getattr(item.figures, name) + carried[name], CENT_NANOS)
        sheet.add([*item.names, item.cost_centre, *cells(item.figures, cents, item.currency)])


def _first_carry(exact_nanos: int, cents: int) -> int:
    """Half a cent, or the nearest to it with which the lines come to `cents`."""
    least = cents * CENT_NANOS - exact_nanos
    return min(max(CENT_NANOS // 2, least), least + CENT_NANOS - 1)


def _period(selection: Selection, calendar: Calendar) -> str:
    ends = zip(("from", "to"), selection.hours_ms(calendar), strict=True)
    hours = " ".join(f"{word} {_local(time_ms, calendar)}" for word, time_ms in ends if time_ms is not None)
    if not hours:
        return "All time"
    return (
        f"{selection.month}, {hours} ({calendar.name})"
        if selection.month
        else f"The hours {hours} ({calendar.name})"
    )


def _status(report: Report, calendar: Calendar) -> str:
    if close := report.close:
        return (
            f"Closed by {close.by} on {_local(parse_time(close.closed), calendar)}. These figures are final."
        )
    if report.selection.month:
        return "Open. These figures can still change."
    return "Not a billing month. Late usage and adjustments can still change these figures."


def _local(time_ms: int, calendar: Calendar) -> str:
    return f"{datetime.fromtimestamp(time_ms // SECOND_MS, calendar.zone):%Y-%m-%d %H:%M}"


def _method(report: Report) -> list[str]:
    if not report.totals:
        return ["Nothing is booked in this period."]
    return [
        "A node's whole price is spread evenly over its GPUs. "
        "A team pays for the time that its pods held them, busy or idle.",
        *report.overhead_in_words(),
        "Totals are rounded once, to the cent, and their lines are rounded so that they add up.",
    ]


def _doubts(report: Report, *, is_whole: bool) -> Iterator[str]:
    if microseconds := sum(total.figures.unmeasured_microseconds for total in report.totals):
        yield (
            f"{gpu_hours(microseconds):,.2f} GPU-hours were unmeasured: held and charged for, "
            "with no reading to say whether they were busy or idle."
        )
    yield from report.doubts
    if (close := report.close) and is_whole:
        yield from (f"Accepted at the close: {each}" for each in close.accepted)
        yield from (f"The close did not wait for the cluster {each}." for each in close.retired)
