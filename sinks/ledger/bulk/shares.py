"""Splits cost centres' shares of overhead further, exactly as overhead.py does."""

from collections.abc import Sequence

import polars as pl

from sinks.ledger.bulk.sums import AMOUNTS

_CLUSTER = "usage_month", "cluster"
_POOL = *_CLUSTER, "node_pool"


def split_shares(shares: pl.DataFrame, usage: pl.LazyFrame, levels: Sequence[str]) -> pl.DataFrame:
    """By each of the `levels` in turn, in proportion to the GPU time of the `usage` in the same pool."""
    above = [*_POOL, "team", "cost_centre"]
    held = usage.group_by(*above, *levels).agg(weight=pl.sum("microseconds")).collect()
    used = held.group_by(*_POOL, "team").agg(pl.sum("weight")).filter(pl.col("weight") > 0)
    # For a pool that nobody used, all of the cluster's time counts.
    unused = shares.select(_POOL).unique().join(used, on=_POOL, how="anti")
    if len(unused):
        borrowed = held.drop("node_pool").join(unused, on=_CLUSTER).select(held.columns)
        held = pl.concat([held.join(used, on=_POOL, how="semi"), borrowed])
    for level in levels:
        users = held.group_by(*above, level).agg(pl.sum("weight")).filter(pl.col("weight") > 0)
        users = users.with_columns(total=pl.sum("weight").over(above))
        parts = shares.drop(level).with_row_index("whole").join(users, on=above)
        parts = parts.sort("whole", pl.col(level).cast(pl.String))
        shares = parts.lazy().with_columns(map(_split, AMOUNTS)).select(shares.columns).collect()
        above.append(level)
    return shares.filter(pl.any_horizontal(pl.col(AMOUNTS) != 0))


def _split(name: str) -> pl.Expr:
    """By largest remainder. Ties go to the earlier."""
    exact = pl.col(name) * pl.col("weight")
    floor, rest = exact // pl.col("total"), exact % pl.col("total")
    place = rest.rank("ordinal", descending=True).over("whole")
    return (floor + (place <= pl.col(name) - floor.sum().over("whole"))).alias(name)
