"""A report's rows from a large part of the ledger. rows.py is the definition, and a test holds this to it."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

import polars as pl

from schemas.events.ledger import HELD_STATES
from sinks.ledger.bulk.charges import BulkCharges
from sinks.ledger.bulk.sums import AMOUNTS
from sinks.ledger.conversion import Conversion
from sinks.ledger.dimensions import OVERHEAD_STATES, PLATFORM, UNATTRIBUTED, Dimension
from sinks.ledger.rows import CENT_NANOS, Figures, Layout, Row, Rows, in_cents_by_level

_state = pl.col("state")
# Each of Figures after the first two, with what it counts.
_PARTS = {
    "idle_nanos": _state == "idle",
    "unmeasured_nanos": _state == "unmeasured",
    "overhead_nanos": _state.is_in(OVERHEAD_STATES),
    "list_price_nanos": pl.col("list_price"),
    "adjusted_nanos": pl.col("kind") != "usage",
    "held_microseconds": _state.is_in(HELD_STATES),
    "unmeasured_microseconds": _state == "unmeasured",
    "unpriced_microseconds": pl.col("currency") == "",
    "estimated_microseconds": pl.col("estimated"),
    "provisional_microseconds": pl.col("provisional"),
}
_FIGURES = "microseconds", "nanos", *_PARTS
_NEEDS_ESCAPES = r"[^ -&(-\[\]-~]"  # or may, in repr()


def tabulate(charges: BulkCharges, earlier: BulkCharges | None, layout: Layout, top: int | None) -> Rows:
    """With `top`, only so many rows of each currency."""
    names = [each.field for each in layout.by]
    rows = _rows(charges.sums(), layout)
    totals = rows.lazy().drop(names).group_by("currency").sum().collect()
    has_cost = pl.any_horizontal(pl.col("microseconds", "nanos", "cents") != 0)
    rows = rows.filter(has_cost | (pl.col("adjusted_nanos") != 0) if "adjusted_nanos" in rows else has_cost)
    if earlier:
        before = _rows(earlier.sums(), layout).select(*names, "currency", before="cents")
        totals = _beside(totals, before.group_by("currency").agg(pl.sum("before")), ["currency"])
        rows = _beside(rows, before, [*names, "currency"])
        has_cost |= pl.col("before") != 0
    else:
        totals, rows = (each.with_columns(before=None) for each in (totals, rows))

    emptied = rows.filter(~has_cost).sort(*names, "currency").with_columns(before=None)
    order: list[str | pl.Expr] = [*names[: layout.is_by_date], -pl.col("cents"), *names]
    kept, left_out = [], {}
    for currency in sorted(totals["currency"]):
        own = rows.filter(has_cost, currency=currency)
        if top is not None and len(own) > top:
            left_out[currency], own = len(own) - top, own[_first(own, top, order)]
        kept += _objects(own.sort(order), names)
    return Rows(kept, _objects(emptied, names), _objects(totals.sort("currency"), []), left_out)


def _first(rows: pl.DataFrame, count: int, order: Sequence[str | pl.Expr]) -> pl.Series:
    """Their places."""
    return rows.lazy().with_row_index().bottom_k(count, by=order).select("index").collect().to_series()


def _rows(sums: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """With their `cents`, and without the parts that are nothing in all of them, as most are."""
    payers, by = ([each.field for each in own] for own in (layout.payers, layout.by))
    dimensions = list(dict.fromkeys((*layout.payers, *layout.by)))
    names = [each.field for each in dimensions]
    has = sums.select(**{name: test.any() for name, test in _PARTS.items()}).row(0, named=True)
    parts = {name: part_of(name) for name in _PARTS if has[name]}
    figures = pl.col("microseconds", "nanos", *parts).sum()
    if layout.conversion:
        sums = sums.cast(dict.fromkeys(AMOUNTS, pl.Int128))
    lines = sums.lazy().with_columns((shown(each, sums.schema[each.field]) for each in dimensions), **parts)
    if layout.conversion:
        lines = _converted(lines, names, figures, layout.conversion).lazy()
    usual = pl.lit(layout.usual_currency, lines.collect_schema()["currency"])
    currency = pl.when(pl.col("currency") != "").then("currency").otherwise(usual)
    lines = lines.group_by(*names, currency).agg(figures).cast({pl.Categorical: pl.String})
    rows = _with_cents(lines.collect(), payers, by)
    if layout.team is not None:
        rows = rows.filter(team=layout.team)
    if len(names) > len(by):
        rows = rows.group_by(*by, "currency").agg(figures, pl.sum("cents"))
    return rows


def part_of(figure: str) -> pl.Expr:
    """One of Figures after the first two."""
    return (pl.col(figure.rpartition("_")[2]) * _PARTS[figure]).alias(figure)


def shown(dimension: Dimension, kind: pl.DataType) -> pl.Expr:
    """As Cell.shown."""
    name = pl.col(dimension.field)
    if not dimension.is_of_holder:
        return name
    is_borne = pl.col("is_share") | pl.col("has_payer") | _state.is_in(HELD_STATES)
    nameless = pl.when(is_borne).then(pl.lit(UNATTRIBUTED, kind)).otherwise(pl.lit(PLATFORM, kind))
    return pl.when(name != "").then(name).otherwise(nameless)


def _converted(
    lines: pl.LazyFrame, names: list[str], figures: pl.Expr, conversion: Conversion
) -> pl.DataFrame:
    """What a row has at one rate is rounded once, in Python, since a rate can have any number of digits."""
    days = lines.select("currency", "day").unique().sort("currency", "day").collect()
    rates = [conversion.rate_on(*each) for each in days.rows()]
    days = days.with_columns(rate=pl.Series(map(rates.index, rates), dtype=pl.Int64))
    sums = (
        lines.join(days.lazy(), on=("currency", "day"))
        .group_by(*names, "currency", "rate")
        .agg(figures)
        .collect()
    )
    sums = sums.cast({"currency": pl.String})
    parts = [sums.clear()]
    for (place,), own in sums.partition_by("rate", as_dict=True).items():
        if rate := rates[place]:
            costs = (each for each in own if each.name.endswith("nanos"))
            own = own.with_columns(
                (pl.Series(each.name, [it and round(it * rate) for it in each], pl.Int128) for each in costs),
            ).with_columns(currency=pl.lit(conversion.currency))
        parts.append(own)
    return pl.concat(parts)


def _with_cents(rows: pl.DataFrame, payers: list[str], by: list[str]) -> pl.DataFrame:
    """As in_cents_by_level, which rounds the payers' sums."""
    group = ["currency", *payers]
    rows = rows.with_columns(cents=(pl.col("nanos") // CENT_NANOS).cast(pl.Int64))
    of_payers, spares = rows.lazy().group_by(group).agg(pl.sum("nanos", "cents")).collect(), []
    for (currency,), own in of_payers.group_by("currency"):
        sums = {row[1:-2]: row[-2:] for row in own.rows()}
        wholes = in_cents_by_level({names: nanos for names, (nanos, _) in sums.items()}, len(payers))
        spares += [(currency, *names, int(wholes[names] * 100) - cents) for names, (_, cents) in sums.items()]
    schema = dict.fromkeys(group, pl.String) | {"spare": pl.Int64}
    rests = rows.with_row_index("row").select(
        "row", *group, rest=(pl.col("nanos") % CENT_NANOS).cast(pl.Int64)
    )
    rests = rests.join(pl.DataFrame(spares, schema, orient="row").filter(pl.col("spare") > 0), on=group)
    # The rest that gets the last spare cent. Only the rows that tie with it need their names compared.
    rest = pl.col("rest")
    least = rest.sort(descending=True).get(pl.first("spare") - 1)
    rests = rests.with_columns(least=least.over(group)).filter(rest >= pl.col("least"))
    is_above = rest > pl.col("least")
    tied = rests.with_columns(pl.col("spare") - is_above.sum().over(group)).filter(~is_above)
    tied = tied.sort(_written(rows[name].gather(tied["row"])) for name in by)
    chosen = pl.concat(
        [rests.filter(is_above), tied.filter(pl.int_range(pl.len()).over(group) < pl.col("spare"))]
    )
    return rows.with_columns(
        pl.col("cents") + pl.zeros(len(rows), pl.Int64, eager=True).scatter(chosen["row"], 1)
    )


def _written(names: pl.Series) -> pl.Series:
    """As repr() has them, which settles ties."""
    odd = names.str.contains(_NEEDS_ESCAPES).arg_true()
    return ("'" + names + "'").scatter(odd, pl.Series(map(repr, names.gather(odd)), dtype=pl.String))


def _beside(rows: pl.DataFrame, before: pl.DataFrame, on: Sequence[str]) -> pl.DataFrame:
    """Only the names are joined, which spares a copy of all the figures."""
    own = rows.select(on).with_row_index("row")
    before = before.filter(pl.col("before") != 0)
    kept = own.join(before, on=on)
    gone = before.join(kept, on=on, how="anti")
    costs = pl.zeros(len(rows), pl.Int64, eager=True).scatter(kept["row"], kept["before"])
    both = pl.concat([rows.with_columns(before=costs), gone], how="diagonal")
    return both.with_columns(pl.exclude(on).fill_null(0))


def _objects(rows: pl.DataFrame, names: Iterable[str]) -> list[Row]:
    rows = rows.with_columns(pl.repeat(0, pl.len()).alias(name) for name in _PARTS if name not in rows)
    columns = (rows[name].to_list() for name in ("currency", "cents", "before", *_FIGURES))
    return [
        Row(own, currency, Figures(*figures), _cost(cents), None if before is None else _cost(before))
        for own, currency, cents, before, *figures in zip(
            rows.select(names).rows() or [()] * len(rows), *columns, strict=True
        )
    ]


def _cost(cents: int) -> Decimal:
    return Decimal(cents).scaleb(-2)
