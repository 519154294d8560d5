"""How the pods of many entries ended, as OF_ENTRIES has it."""

from functools import lru_cache

import numpy as np
import polars as pl
import sqlalchemy as sql

from common.billing import Month
from schemas.events.ledger import HELD_STATES
from sinks.ledger.bulk.arrays import read_frame
from sinks.ledger.bulk.frames import STATUS_NAMES, looked_up, read_by_key
from sinks.ledger.tables import endings, tenants

ATTEMPT = "pod_uid", "attempt"

# To look a pod up takes as long as to read many endings in a row, and most end in the month of their use.
_LEAST_TO_READ_AHEAD, _MOST_READ_AHEAD = 5000, 500_000
_ENDING = endings.c.outcome, endings.c.month.label("known")
_HASH = pl.col("pod_uid").hash().alias("hash")
_IS_HELD = STATUS_NAMES.select("key", pl.col("state").is_in(HELD_STATES))


class Outcomes:
    """Serves one transaction."""

    def __init__(self, connection: sql.Connection) -> None:
        self._connection = connection
        self._ended_in = lru_cache(maxsize=2)(self._read_ahead)

    def of(
        self, lines: pl.DataFrame, places: pl.Series, heads: pl.DataFrame, pods: pl.DataFrame
    ) -> tuple[pl.DataFrame, pl.Series]:
        """The outcomes by `key`, and each line's key.

        The lines have a `tenant` and a `status`, and those `places` among the `heads`, which have a
        `cluster`, a `month` and a `usage_month`. `pods` has the tenants' keys, with ATTEMPT.
        """
        names, keys = {"": 0, "running": 1}, np.zeros(len(lines), np.int64)
        is_held = looked_up(lines["status"], _IS_HELD, _IS_HELD["state"].to_numpy()) > 0
        alike = heads.with_row_index().select("cluster", "month", "usage_month", "index")
        for (cluster, month, usage_month), own in alike.group_by("cluster", "month", "usage_month"):
            is_own = is_held & np.isin(places.to_numpy(), own["index"].to_numpy(), kind="table")
            wanted = lines["tenant"].filter(is_own)
            own_pods = pods.filter(np.isin(pods["key"].to_numpy(), wanted.to_numpy()))
            ends = self._ends(own_pods, cluster, usage_month).filter(pl.col("known") <= month)
            for name in ends["outcome"].unique():
                names.setdefault(name, len(names))
            found = looked_up(
                wanted, ends, ends["outcome"].replace_strict(names, return_dtype=pl.Int64).to_numpy()
            )
            keys[is_own] = np.where(found < 0, names["running"], found)
        return pl.DataFrame({"key": list(names.values()), "outcome": list(names)}), pl.Series("outcome", keys)

    def _ends(self, pods: pl.DataFrame, cluster: str, usage_month: Month) -> pl.DataFrame:
        """The `outcome` of those that have one, and since which month it is `known`."""
        if len(pods) < _LEAST_TO_READ_AHEAD:
            return self._look_up(pods["key"], cluster)
        # Numbers are quicker to join by than texts, which then only confirm it.
        alike = self._ended_in(usage_month).join(pods.select("key", *ATTEMPT, _HASH), on="hash")
        is_same = (pl.col(name) == pl.col(f"{name}_right") for name in ATTEMPT)
        found = alike.filter(*is_same, cluster=cluster).select("key", "outcome", known=pl.lit(usage_month))
        others = pods["key"].filter(~np.isin(pods["key"].to_numpy(), found["key"].to_numpy()))
        return pl.concat([found, self._look_up(others, cluster)])

    def _read_ahead(self, month: Month) -> pl.DataFrame:
        query = sql.select(*endings.c["cluster", *ATTEMPT, "outcome"]).where(endings.c.month == month)
        return read_frame(self._connection, query.limit(_MOST_READ_AHEAD).subquery().select()).with_columns(
            _HASH
        )

    def _look_up(self, keys: pl.Series, cluster: str) -> pl.DataFrame:
        # As an outer join, so that either database starts from the tenants.
        ended = sql.and_(
            endings.c.cluster == cluster, *(endings.c[name] == tenants.c[name] for name in ATTEMPT)
        )
        query = sql.select(tenants.c.key, *_ENDING).outerjoin_from(tenants, endings, ended)
        return read_by_key(self._connection, query, keys).drop_nulls()
