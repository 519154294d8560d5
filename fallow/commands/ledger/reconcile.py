"""`fallow ledger reconcile`."""

from pathlib import Path
from typing import Annotated

import typer

from fallow.commands.ledger.options import (
    Clusters,
    DryRun,
    From,
    Location,
    MonthOption,
    Reason,
    To,
    new_adjustment,
    opened,
    selection_of,
)
from fallow.commands.ledger.publishing import publish_now
from fallow.options import Config, Format, Output


def reconcile(
    bills: Annotated[
        list[Path],
        typer.Argument(
            metavar="BILL...", help="FOCUS or AWS CUR, as CSV or Parquet: files, or folders of them."
        ),
    ],
    month: MonthOption = None,
    start: From = None,
    end: To = None,
    clusters: Clusters = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Book the difference to the cloud's bill, for its period or a part, and show what does not match."""
    from fallow.report.reconciliation import show_reconciliation
    from sinks.ledger.reconcile import run

    adjustment = new_adjustment("reconcile", reason)
    with opened(config, location) as (settings, ledger):
        selection = selection_of(ledger, month, start, end, clusters)
        change, found = run.reconcile(ledger, bills, selection, settings, adjustment, dry_run=dry_run)
        show_reconciliation(found, change, adjustment, output, dry_run=dry_run)
        if change.corrected and not dry_run:
            publish_now(settings, ledger)
