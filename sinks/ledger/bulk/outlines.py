"""Adds up the holders of many hours, so that Python sees a few entries of each and no correction."""

from collections.abc import Sequence

import polars as pl
import sqlalchemy as sql

from schemas.events.ledger import HELD_STATES, Entry
from sinks.ledger.bulk.arrays import read_frame
from sinks.ledger.bulk.frames import STATUS_NAMES, places, read_packed
from sinks.ledger.bulk.sums import AMOUNTS, narrowed
from sinks.ledger.postings import described_by
from sinks.ledger.selection import Selection
from sinks.ledger.stated import Final, Outline, described, read_shared, with_amounts
from sinks.ledger.store import Damaged
from sinks.ledger.tables import adjustments, machines, postings, prices, tenants

_STEPS = sql.select(
    postings.c.key,
    postings.c.statement_id,
    sql.func.coalesce(adjustments.c.follows_bills, False).label("is_bill"),
).outerjoin_from(postings, adjustments, adjustments.c.id == postings.c.adjustment_id)
_STATUSES = STATUS_NAMES.select("estimated", is_held=pl.col("state").is_in(HELD_STATES))
_KIND = "machine", "price", "is_held", "estimated"
_NOBODY = tuple(tenants.c[name].type.python_type() for name in described_by(tenants))


def read_outlines(connection: sql.Connection, page: Selection, finals: Sequence[Final]) -> list[Outline]:
    """Of those statements of the page, in their order."""
    hours = pl.DataFrame({"statement_id": [each.id for each in finals]}, {"statement_id": pl.String})
    steps = read_frame(connection, _STEPS.where(*page.where())).join(
        hours.with_row_index("hour"), "statement_id"
    )
    sums = _sums(read_packed(connection, page, ("posting", "machine", "price", "status", *AMOUNTS)), steps)
    kinds, blanks = _kinds(connection, sums)
    sums = sums.join(kinds, on=_KIND).sort("hour", "kind")

    def entries(own: pl.DataFrame) -> list[list[Entry]]:
        found: list[list[Entry]] = [[] for _ in finals]
        for hour, kind, microseconds, nanos in zip(*(each.to_list() for each in own), strict=True):
            if microseconds or nanos:
                found[hour].append(with_amounts(blanks[kind], microseconds, nanos))
        return found

    key, is_bill = pl.col("key"), pl.col("is_bill")
    are_bills_last = key.filter(~is_bill).max() < key.filter(is_bill).min()
    billed = steps.group_by("hour").agg(are_bills_last=are_bills_last).drop_nulls()
    now = entries(sums.select("hour", "kind", *AMOUNTS))
    before = entries(
        sums.join(billed, "hour", "semi", maintain_order="left").select("hour", "kind", "^unbilled_.*$")
    )
    outlines = [
        Outline(*final.fields(), own, [], unbilled=own) for final, own in zip(finals, now, strict=True)
    ]
    for hour, is_plain in billed.iter_rows():
        outlines[hour].unbilled = before[hour] if is_plain else None
    return outlines


def _sums(lines: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """By hour and _KIND: the AMOUNTS, and the same without the steps that follow bills."""
    if (at := places(lines["posting"], steps)).drop_nulls().n_unique() < len(steps):
        raise Damaged("a statement or a correction is in no pack")
    own = steps.select(pl.col("hour", "is_bill").gather(at))
    lines = narrowed(lines).hstack(own).hstack(_STATUSES[lines["status"]])
    unbilled = (pl.col(AMOUNTS) * ~pl.col("is_bill")).name.prefix("unbilled_")
    return (
        lines.lazy()
        .drop_nulls("hour")
        .group_by("hour", *_KIND)
        .agg(pl.col(AMOUNTS).sum(), unbilled.sum())
        .collect()
    )


def _kinds(connection: sql.Connection, sums: pl.DataFrame) -> tuple[pl.DataFrame, list[Entry]]:
    """Each _KIND's place in the order of entries, and by those places an entry with no amounts."""
    kinds = sums.select(_KIND).unique()
    machine_of = read_shared(connection, machines, set(kinds["machine"]))
    price_of = read_shared(connection, prices, set(kinds["price"]))
    found = [
        described(
            (*machine_of[machine], *_NOBODY, *price_of[price], "busy" if is_held else "free", estimated)
        )
        for machine, price, is_held, estimated in kinds.iter_rows()
    ]
    order = sorted(range(len(found)), key=lambda place: found[place][0])
    return kinds[order].with_row_index("kind"), [found[place][1] for place in order]
