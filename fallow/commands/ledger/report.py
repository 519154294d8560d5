"""`fallow ledger report`."""

from typing import Annotated

import typer
from rich.console import Console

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


def report(
    month: MonthOption = None,
    start: From = None,
    end: To = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="team (the default), cost-centre, namespace, workload, pod, outcome, state, cluster, "
            "node-pool, gpu-model, node, kind, month, usage-month or day. May be repeated.",
        ),
    ] = None,
    overhead: OverheadOption = None,
    clusters: Clusters = None,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Show what a period cost, beside the period before. With no period, the whole ledger."""
    from fallow.report.ledger import print_report, report_document
    from sinks.ledger.dimensions import dimensions_of
    from sinks.ledger.report import build_report

    dimensions = dimensions_of(by or ["team"])
    with opened(config, location) as (settings, ledger):
        selection = selection_of(ledger, month, start, end, clusters)
        rule = overhead or settings.ledger.overhead
        with ledger.reading() as connection:
            built = build_report(
                connection, ledger.calendar, selection, dimensions, rule, override=bool(overhead)
            )
    if output is Format.JSON:
        echo_json(report_document(built))
    else:
        print_report(built, Console())
