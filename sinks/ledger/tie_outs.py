"""Checks the stored tie-outs against the entries, and lays one out in cents that add up."""

from collections import Counter
from decimal import Decimal
from pathlib import PurePath
from typing import NamedTuple

import sqlalchemy as sql

from common.amounts import MONEY_DIGITS, to_units
from common.billing import Calendar, Month
from schemas.events.invoices import TieOut, TieOutItem
from sinks.ledger.amounts import NANOS, money
from sinks.ledger.invoices import Invoices, months_of, tie_outs
from sinks.ledger.rows import in_cents
from sinks.ledger.selection import Selection
from sinks.ledger.tables import entries, postings, prices

_HALF_CENT = NANOS // 200


class TieOutRow(NamedTuple):
    part: str
    what: str
    cost: Decimal


def tie_out_rows(tie_out: TieOut) -> list[TieOutRow]:
    """What was billed, and then its parts."""
    sides = {
        "Teams": [TieOutItem("GPUs that pods held", tie_out.teams)],
        "Platform": tie_out.platform,
        "Outside Fallow's scope": tie_out.outside,
        "Unexplained": tie_out.unexplained,
    }
    items = [(side, item) for side, own in sides.items() for item in own]
    cents = in_cents({(str(at),): to_units(item.cost, MONEY_DIGITS) for at, (_, item) in enumerate(items)})
    rows = [
        TieOutRow(side, _in_words(item), cost)
        for (side, item), cost in zip(items, cents.values(), strict=True)
        if cost or side == "Teams"
    ]
    if rows[-1].part != "Unexplained":
        rows.append(TieOutRow("Unexplained", "", Decimal("0.00")))
    files = ", ".join(PurePath(each).name for each in tie_out.files[:3]) + " and more" * (
        len(tie_out.files) > 3
    )
    return [TieOutRow("Billed", files, sum(cents.values(), Decimal("0.00"))), *rows]


def checked_tie_outs(
    connection: sql.Connection, calendar: Calendar, selection: Selection
) -> tuple[list[TieOut], list[str]]:
    """The selection's tie-outs, and what is unexplained in them or beside them."""
    invoices = Invoices(connection)
    first_ms, last_ms = selection.hours_ms(calendar)

    def is_chosen(month: Month) -> bool:
        is_early = calendar.month_end_ms(month) <= (first_ms or 0)
        return not is_early and (last_ms is None or calendar.month_start_ms(month) < last_ms)

    def is_of_clusters(tie_out: TieOut) -> bool:
        clusters = {each.cluster for each in tie_out.booked}
        return not (selection.clusters and clusters) or not clusters.isdisjoint(selection.clusters)

    latest = invoices.tie_outs()
    own = [each for each in latest if any(map(is_chosen, months_of(each)))]
    shown = list(filter(is_of_clusters, tie_outs(connection, selection.month) if selection.month else own))
    unexplained = [
        f"{each.invoice}: {Decimal(item.cost):,.2f} {each.invoice.currency} is {_in_words(item)}"
        for each in shown
        if is_chosen(each.month)
        for item in each.unexplained
        if abs(to_units(item.cost, MONEY_DIGITS)) >= _HALF_CENT
    ]
    tied = Counter[tuple[Month, str, str]]()
    for cost in (cost for each in latest for cost in each.booked):
        tied[cost.usage_month, cost.cluster, cost.currency] += to_units(cost.cost, MONEY_DIGITS)
    # Months that only an older Fallow reconciled have no stored bill to compare with.
    stored = {part.invoice.month for record in invoices.records for part in record.added}
    for month in sorted(filter(is_chosen, stored | {month for month, *_ in tied})):
        booked = _at_bills_prices(connection, selection.used_in(month, calendar))
        for place in sorted(booked.keys() | {key[1:] for key in tied if key[0] == month}):
            cluster, currency = place
            difference = booked[place] - tied[month, *place]
            if abs(difference) >= _HALF_CENT and cluster in (selection.clusters or [cluster]):
                unexplained.append(
                    f"{cluster}: the hours of {month} have {money(difference):+,.2f} {currency} from bills "
                    "that no tie-out has. Run `fallow ledger reconcile`, with any bill that it lacks"
                )
    return shown, unexplained


def _at_bills_prices(connection: sql.Connection, selection: Selection) -> Counter[tuple[str, str]]:
    cost = entries.c.cost_nanos
    query = (
        sql.select(
            postings.c.cluster, prices.c.currency, sql.func.sum(cost // NANOS), sql.func.sum(cost % NANOS)
        )
        .select_from(postings.join(entries, entries.c.posting == postings.c.key))
        .join(prices, prices.c.key == entries.c.price)
        .where(*selection.where(), postings.c.kind != "usage", prices.c.price_source == "bill")
        .group_by(postings.c.cluster, prices.c.currency)
    )
    rows = connection.execute(query)
    return Counter(
        {(cluster, currency): int(units) * NANOS + int(nanos) for cluster, currency, units, nanos in rows}
    )


def _in_words(item: TieOutItem) -> str:
    return item.what + (f" (most on {', '.join(item.instances[:3])})" if item.instances else "")
