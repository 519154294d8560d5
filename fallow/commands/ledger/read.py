"""`fallow ledger report`, `savings`, `export` and `history`, which only read."""

import signal
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from common.words import counted
from fallow.commands.ledger.options import (
    Clusters,
    From,
    Location,
    MonthOption,
    OverheadOption,
    To,
    opened,
    selection_of,
)
from fallow.options import Config, Format, Output, echo_json
from fallow.report.table import Table
from schemas.events.ledger import Overhead
from schemas.settings.config import Settings
from sinks.ledger.exports.formats import FileFormat, format_for

if TYPE_CHECKING:
    from sinks.ledger.adjust import Made
    from sinks.ledger.selection import Selection
    from sinks.ledger.store import Ledger

_TOP, _TOP_DATES = 100, 1000  # the second is more than a month of hours


def report(
    month: MonthOption = None,
    start: From = None,
    end: To = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="team (the default), cost-centre, namespace, person, workload, pod, outcome, state, "
            "cluster, node-pool, gpu-model, node, kind, month, usage-month, day or hour. May be repeated.",
        ),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help=f"Show so many rows, or all with 0. By default {_TOP}, or {_TOP_DATES:,} by date.",
        ),
    ] = None,
    overhead: OverheadOption = None,
    currency: Annotated[
        str | None,
        typer.Option(metavar="CODE", help="Total all in this one, by the config's exchange_rates."),
    ] = None,
    clusters: Clusters = None,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Show what a period cost, beside the period before. With no period, the whole ledger."""
    from rich.console import Console

    from fallow.process import reuse_freed_memory
    from fallow.report.ledger import print_report, report_document
    from sinks.ledger.conversion import Conversion
    from sinks.ledger.dimensions import dimensions_of
    from sinks.ledger.report import build_report
    from sinks.ledger.rows import DATES

    dimensions = dimensions_of(by or ["team"])
    if top is None:
        top = _TOP_DATES if dimensions[0] in DATES else _TOP
    most_rows = top if top and output is not Format.JSON else None
    reuse_freed_memory()
    with opened(config, location, cache_mib=2) as (settings, ledger):  # it reads each page once
        selection = selection_of(ledger, month, start, end, clusters)
        rule = _rule(overhead, settings, ledger, selection)
        conversion = Conversion(settings, currency.strip().upper()) if currency else None
        with ledger.reading() as connection:
            built = build_report(
                connection, ledger.calendar, selection, dimensions, rule, conversion=conversion, top=most_rows
            )
    if output is Format.JSON:
        echo_json(report_document(built))
    else:
        print_report(built, Console(), most_rows)


def _rule(asked: Overhead | None, settings: Settings, ledger: "Ledger", selection: "Selection") -> Overhead:
    """For the open months. It says so if a closed month of the period keeps another."""
    from sinks.ledger.months import closed_months

    if asked:
        start_ms, end_ms = selection.hours_ms(calendar := ledger.calendar)
        with ledger.reading() as connection:
            closes = closed_months(connection)
        for month, close in closes.items():
            is_after_start = start_ms is None or start_ms < calendar.month_end_ms(month)
            is_before_end = end_ms is None or calendar.month_start_ms(month) < end_ms
            if is_after_start and is_before_end and close.overhead != asked:
                typer.echo(
                    f"note: {month} is closed, and keeps its overhead rule, {close.overhead}.", err=True
                )
    return asked or settings.ledger.overhead


class By(StrEnum):
    TEAM = "team"
    NAMESPACE = "namespace"
    WORKLOAD = "workload"
    NODE = "node"
    ACTION = "action"


def savings(
    month: MonthOption = None,
    start: From = None,
    end: To = None,
    by: Annotated[By, typer.Option(case_sensitive=False, help="What each row is.")] = By.TEAM,
    clusters: Clusters = None,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Show what the reaper's actions have released, and what they have realised."""
    from rich.console import Console

    from fallow.report.savings import print_savings, savings_document
    from sinks.ledger.savings import savings_report

    with opened(config, location) as (_, ledger):
        selection = selection_of(ledger, month, start, end, clusters)
        with ledger.reading() as connection:
            report = savings_report(connection, ledger.calendar, selection, by)
    if output is Format.JSON:
        echo_json(savings_document(report))
    else:
        print_savings(report, Console())


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write. An older file is replaced.")],
    wanted: Annotated[
        FileFormat | None,
        typer.Option("--format", help="Else by the file's ending. FOCUS is CSV, or Parquet in a .parquet."),
    ] = None,
    month: MonthOption = None,
    start: From = None,
    end: To = None,
    team: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this team's, with nothing about any other.")
    ] = None,
    person: Annotated[str | None, typer.Option(metavar="NAME", help="Only this person's entries.")] = None,
    overhead: OverheadOption = None,
    clusters: Clusters = None,
    location: Location = None,
    config: Config = None,
) -> None:
    """Write a period's entries, or its statement for finance. With no period, the whole ledger."""
    from sinks.ledger.exports.export import export

    chosen = format_for(file, wanted)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the unfinished file is removed
    with opened(config, location) as (settings, ledger):
        selection = selection_of(ledger, month, start, end, clusters)
        rule = _rule(overhead, settings, ledger, selection)
        count = export(ledger, selection, file, chosen, rule, team=team, person=person)
    one, many = ("team's sheet", "teams' sheets") if chosen is FileFormat.XLSX else ("entry", "entries")
    print(f"Wrote {file}, with {count:,} {one if count == 1 else many} for {selection}.")


def history(location: Location = None, config: Config = None, output: Output = Format.TEXT) -> None:
    """List who has closed a month or made an adjustment, and why."""
    from rich.console import Console

    from fallow.report.terminal import print_table
    from sinks.ledger.adjust import adjustments_made, short_id
    from sinks.ledger.months import closed_months

    with opened(config, location) as (_, ledger), ledger.reading() as connection:
        closes, adjustments = list(closed_months(connection).values()), adjustments_made(connection)
    if output is Format.JSON:
        return echo_json({"closes": closes, "adjustments": adjustments})
    rows = [[each.made, short_id(each.id), each.by, _what(each), each.reason] for each in adjustments]
    rows += [[each.closed, "", each.by, f"close {each.month}", "; ".join(each.accepted)] for each in closes]
    if not rows:
        return print("No month has been closed, and nothing has been adjusted.")
    columns = ["When", "ID", "Who", "What", "Why, or what was accepted"]
    return print_table(Table("Closes and adjustments", columns, sorted(rows), len(columns)), Console())


def _what(made: "Made") -> str:
    from sinks.ledger.adjust import short_id

    what = f"undo of {short_id(made.undoes)}:" if made.undoes else made.kind
    counts = (made.node_hours, "node-hour"), (made.charges, "charge")
    reach = " and ".join(counted(*each) for each in counts if each[0])
    return f"{what} {reach}, {made.period_start} to {made.period_end}" if reach else f"{what} no entries"
