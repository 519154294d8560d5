"""Shows what `verify` has found, and what a close has frozen."""

from decimal import Decimal
from typing import Any

import typer

from common.billing import add_months
from common.times import format_time
from common.words import counted, printable
from fallow.report.tie_outs import print_tie_outs
from schemas.events.ledger import Close
from sinks.ledger.overhead import RULES
from sinks.ledger.verify import Verdict

_MOST_LINES = 20


def print_verdict(verdict: Verdict) -> None:
    checked = f"{verdict.statements:,} node-hours and {verdict.corrections:,} corrections"
    if verdict.faults:
        typer.echo(f"Checked {checked}. THE LEDGER IS DAMAGED.")
        _print_list("Faults", verdict.faults, err=False)
    elif verdict.statements or verdict.corrections:
        typer.echo(f"Checked {checked}. Each adds up exactly, and so do the rollups and the closed months.")
    else:
        typer.echo("Nothing is booked for that period.")
    if verdict.unproved:
        typer.echo(
            f"{verdict.unproved:,} node-hours are from before the ledger kept what is needed to prove them."
        )
    print_tie_outs(verdict.tie_outs)
    print_doubts(verdict, err=False)
    typer.echo()
    for cluster, time_ms in verdict.passed_ms.items():
        typer.echo(
            printable(
                f"{cluster} is booked up to {format_time(time_ms)}."
                if time_ms
                else f"{cluster} has no whole hour yet."
            )
        )
    if verdict.unpublished:
        typer.echo(printable(unpublished_note(verdict.unpublished)))


def print_doubts(verdict: Verdict, *, err: bool) -> None:
    for title, items in (
        ("Gaps", verdict.gaps),
        ("Estimates", verdict.estimates),
        ("Unpriced", verdict.unpriced),
    ):
        _print_list(title, items, err=err)
    if verdict.tie_outs or verdict.unexplained:
        _print_list("Unexplained", verdict.unexplained, err=err)


def verdict_document(verdict: Verdict) -> dict[str, Any]:
    fields = vars(verdict).copy()
    booked_until = {name: format_time(ms) if ms else None for name, ms in fields.pop("passed_ms").items()}
    return {"sound": not verdict.faults, **fields, "booked_until": booked_until}


def print_close(close: Close, *, dry_run: bool) -> None:
    typer.echo(f"{'Would close' if dry_run else 'Closed'} {close.month} in {close.time_zone}.")
    for total in close.totals:
        cost = f"{Decimal(total.cost):,.2f} {total.currency}" if total.currency else "unpriced"
        typer.echo(
            printable(f"  {total.cluster}: {Decimal(total.gpu_seconds) / 3600:,.2f} GPU-hours, {cost}")
        )
    typer.echo(RULES[close.overhead])
    print_tie_outs(close.tie_outs)
    if not dry_run:
        typer.echo(f"Late usage and adjustments for it now land in {add_months(close.month, 1)}.")


def unpublished_note(clusters: dict[str, int]) -> str:
    counts = ", ".join(f"{counted(count, 'message')} for {name}" for name, count in clusters.items())
    return f"All is in the database. Each cluster's `fallow run` will copy it to the ledger topic: {counts}."


def _print_list(title: str, items: list[str], *, err: bool) -> None:
    typer.echo(f"\n{title}:" if items else f"\n{title}: none", err=err)
    for item in items[:_MOST_LINES]:
        typer.echo(f"  {printable(item)}", err=err)
    if len(items) > _MOST_LINES:
        typer.echo(
            f"  and {len(items) - _MOST_LINES:,} more, which `fallow ledger verify -o json` lists", err=err
        )
