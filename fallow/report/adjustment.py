"""Shows what an adjustment has booked."""

from collections.abc import Iterator, Mapping
from typing import Any

from common.words import counted
from fallow.options import Format, echo_json
from schemas.events.ledger import Adjustment
from sinks.ledger.adjust import Change, short_id
from sinks.ledger.amounts import gpu_hours, money, money_text, seconds_text

_NOTHING = {
    "charge": "That charge is booked already. For a second one, give another --reason or --day.",
    "undo": "No entry needs to change.",
}


def show_change(
    change: Change, adjustment: Adjustment, left_alone: Mapping[str, int], output: Format, *, dry_run: bool
) -> None:
    if output is Format.JSON:
        return echo_json(change_document(change, adjustment, dry_run=dry_run) | {"left_alone": left_alone})
    lines = [*change_lines(change, adjustment, dry_run=dry_run)]
    return print(*lines, *(f"{count:,} node-hours {why}." for why, count in left_alone.items()), sep="\n")


def change_lines(change: Change, adjustment: Adjustment, *, dry_run: bool) -> Iterator[str]:
    if not (change.corrected or change.charges):
        yield _NOTHING.get(adjustment.kind) or f"Nothing to correct in {change.looked_at:,} node-hours."
        if adjustment.kind == "reattribute" and change.looked_at:
            yield "Names must match in letter case. `fallow ledger report --by team,workload` lists them."
    if change.corrected:
        yield (
            f"{'Would correct' if dry_run else 'Corrected'} {change.corrected:,} of {change.looked_at:,} "
            f"node-hours, for {gpu_hours(change.microseconds):,.2f} GPU-hours."
        )
    if change.charges:
        yield f"{'Would book' if dry_run else 'Booked'} {counted(change.charges, 'charge')} with no GPU time."
    if removed := change.removed_microseconds:
        fate = "go, since their nodes had left" if removed > 0 else "come back"
        yield f"  {gpu_hours(abs(removed)):,.2f} estimated GPU-hours {fate}."
    for currency in _currencies(change):
        old, new = money(change.reversed_nanos[currency]), money(change.booked_nanos[currency])
        if adjustment.kind == "reattribute":
            yield f"  Moved: {new:,.2f} {currency}"
        elif not change.corrected:
            yield f"  {new - old:+,.2f} {currency}"
        elif adjustment.kind != "backfill" or old != new:
            yield f"  Was {old:,.2f}, is {new:,.2f}: {new - old:+,.2f} {currency}"
    for (usage_month, billing_month), count in sorted(change.landed.items()):
        if usage_month != billing_month:
            yield f"{usage_month} is closed, so {count:,} of the corrections land in {billing_month}."
    if change.is_any and not dry_run:
        yield f"`fallow ledger undo {short_id(adjustment.id)}` takes this back."


def change_document(change: Change, adjustment: Adjustment, *, dry_run: bool) -> dict[str, Any]:
    return {
        "adjustment": adjustment if change.is_any and not dry_run else None,
        "dry_run": dry_run,
        "node_hours": change.looked_at,
        "corrected_node_hours": change.corrected,
        "charges": change.charges,
        "removed_gpu_seconds": seconds_text(change.removed_microseconds),
        "gpu_seconds": seconds_text(change.microseconds),
        "costs": [
            {
                "currency": currency,
                "reversed": money_text(change.reversed_nanos[currency]),
                "booked": money_text(change.booked_nanos[currency]),
            }
            for currency in _currencies(change)
        ],
        "months": [
            {"usage_month": usage_month, "billing_month": billing_month, "node_hours": count}
            for (usage_month, billing_month), count in sorted(change.landed.items())
        ],
    }


def _currencies(change: Change) -> list[str]:
    return sorted(change.reversed_nanos.keys() | change.booked_nanos.keys())
