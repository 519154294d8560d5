"""`fallow ledger savings`."""

from enum import StrEnum
from typing import Annotated

import typer
from rich.console import Console

from fallow.commands.ledger.options import Clusters, From, Location, MonthOption, To, opened, selection_of
from fallow.options import Config, Format, Output, echo_json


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
