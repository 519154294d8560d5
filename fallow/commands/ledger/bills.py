"""`fallow ledger reconcile`, `charge` and `undo`, which make the books equal the invoices."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from common.amounts import MONEY_DIGITS, to_units
from common.errors import FallowError
from common.times import parse_time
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
    publish_now,
    require_config,
    selection_of,
)
from fallow.options import Config, Format, Output
from schemas.settings.ledger import Assignment, Payer, assigned

_AMOUNT = re.compile(r"[+-]?\d{1,9}(\.\d{1,9})?", re.ASCII)
_CURRENCY = re.compile(r"[A-Z]{3}")


def reconcile(
    bills: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[BILL]...",
            help="FOCUS or AWS CUR, as CSV or Parquet: files, or folders of them. Else those stored.",
        ),
    ] = None,
    month: MonthOption = None,
    start: From = None,
    end: To = None,
    clusters: Clusters = None,
    part: Annotated[
        bool, typer.Option("--part", help="Add these lines, though stored ones look the same.")
    ] = False,
    reissue: Annotated[
        bool, typer.Option("--reissue", help="Put these files in the place of those that they overlap.")
    ] = False,
    new_rates: Annotated[
        bool,
        typer.Option("--new-rates", help="Convert these invoices again, at the config's exchange rates."),
    ] = False,
    reason: Reason = "",
    dry_run: DryRun = False,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Store the cloud's bill, book the difference to it, and show how each invoice ties out."""
    from fallow.progress import shown_task
    from fallow.report.reconciliation import show_reconciliation
    from sinks.ledger.reconcile import run

    if part and reissue:
        raise FallowError("give --part or --reissue, but not both.")
    adjustment = new_adjustment("reconcile", reason)
    with opened(config, location) as (settings, ledger):
        with shown_task("Reconciling") as advance:
            change, found = run.reconcile(
                ledger,
                bills or [],
                selection_of(ledger, month, start, end, clusters),
                settings,
                adjustment,
                meant="part" if part else "reissue" if reissue else None,
                new_rates=new_rates,
                dry_run=dry_run,
                advance=advance,
            )
        show_reconciliation(found, change, adjustment, output, dry_run=dry_run)
        if change.is_any and not dry_run:
            publish_now(settings, ledger)


def charge(
    amount: Annotated[str, typer.Option(metavar="NUMBER", help="Such as 1200.50, or -300 for a credit.")],
    reason: Reason = "",
    month: MonthOption = None,
    day: Annotated[str, typer.Option(metavar="YYYY-MM-DD", help="Else the month's first.")] = "",
    team: Annotated[str, typer.Option(metavar="NAME", help="Else the platform bears it.")] = "",
    cost_centre: Annotated[str, typer.Option(metavar="NAME", help="Else the team's, by `attribution`.")] = "",
    cluster: Annotated[str, typer.Option(metavar="NAME", help="Else the config's.")] = "",
    currency: Annotated[str, typer.Option(metavar="CODE", help="Else the config's.")] = "",
    dry_run: DryRun = False,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Book a manual charge or credit, to a team or to the platform."""
    from fallow.report.adjustment import show_change
    from sinks.ledger.extra_charges import book_charge, charge_entry

    adjustment, currency = new_adjustment("charge", reason.strip()), currency.strip().upper()
    if not adjustment.reason:
        raise FallowError("say what the charge is for, with --reason.")
    if not _AMOUNT.fullmatch(amount) or not (nanos := to_units(amount, MONEY_DIGITS)):
        raise FallowError(
            f"--amount {amount!r:.60} is not a number such as 1200.50 or -300, under a billion."
        )
    if currency and not _CURRENCY.fullmatch(currency):
        raise FallowError(f"--currency {currency!r:.60} is not a currency's code, such as EUR.")
    if not (cluster and currency):
        require_config(config, location, "has the cluster and the currency, unless the options do")
    with opened(config, location) as (settings, ledger):
        payer = _payer(team.strip(), cost_centre.strip(), settings.attribution)
        hour_ms = ledger.calendar.day_start_ms(_day(month, day))
        if hour_ms > parse_time(adjustment.made):
            raise FallowError("that day has not begun yet.")
        if cluster and cluster != settings.cluster and not currency:
            raise FallowError(f"give --currency, or the config of {cluster}.")
        (cluster,) = selection_of(ledger, None, None, None, [cluster or settings.cluster]).clusters
        entry = charge_entry(
            adjustment.reason,
            nanos,
            currency or settings.currency,
            team=payer.team,
            cost_centre=payer.cost_centre,
        )
        change = book_charge(ledger, cluster, hour_ms, entry, adjustment, dry_run=dry_run)
        show_change(change, adjustment, {}, output, dry_run=dry_run)
        if change.is_any and not dry_run:
            publish_now(settings, ledger)


def _day(month: str | None, day: str) -> date:
    if bool(month) == bool(day):
        raise FallowError("say when it is for, with either --month or --day.")
    try:
        found = date.fromisoformat(day or f"{month}-01")
    except ValueError:
        found = date.min
    if not 2002 <= found.year < 2200:
        raise FallowError(f"{day or month!r:.60} is not a date such as 2026-09-17.")
    return found


def _payer(team: str, cost_centre: str, mapping: list[Assignment]) -> Payer:
    from sinks.ledger.dimensions import PLATFORM, UNATTRIBUTED

    if team in ("", PLATFORM):
        if cost_centre:
            raise FallowError("--cost-centre needs --team.")
        return Payer("", "", "")
    if made_up := {PLATFORM, UNATTRIBUTED}.intersection((team, cost_centre)):
        raise FallowError(f"{made_up.pop()} is a row of the reports, and not a name to charge.")
    return assigned(mapping, "", "", Payer("", team, cost_centre))


def undo(
    adjustment_id: Annotated[
        str, typer.Argument(metavar="ID", help="An adjustment's, as `fallow ledger history` shows it.")
    ],
    reason: Reason = "",
    dry_run: DryRun = False,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Take an adjustment back, by a further one."""
    from fallow.report.adjustment import show_change
    from sinks.ledger.undo import undo

    adjustment = new_adjustment("undo", reason)
    with opened(config, location) as (settings, ledger):
        change, adjustment = undo(
            ledger, adjustment_id.strip().lower(), settings, adjustment, dry_run=dry_run
        )
        show_change(change, adjustment, {}, output, dry_run=dry_run)
        if change.is_any and not dry_run:
            publish_now(settings, ledger)
