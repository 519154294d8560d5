"""The ledger as a data frame, for notebooks. This is the one module that is meant to be imported."""

import os
from collections.abc import Sequence
from contextlib import closing
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import polars as pl

from common.billing import parse_month
from common.errors import FallowError
from fallow.commands.ledger.options import opened, selection_of
from sinks.ledger.exports.lines import COLUMNS, read_lines

__all__ = ["FallowError", "read_ledger"]


def read_ledger(
    ledger: str | Path | None = None,
    *,
    month: str | None = None,
    start: str | date | None = None,
    end: str | date | None = None,
    clusters: str | Sequence[str] = (),
    columns: str | Sequence[str] = COLUMNS,
    config: str | Path | None = None,
    frame: Literal["polars", "pandas"] = "polars",
) -> Any:
    """A row for each entry, as in a Parquet export: amounts are exact decimals, and instants are in UTC.

    `ledger` is a SQLite file or a PostgreSQL URL, and by default the config's. The period is a billing
    `month`, or the hours from `start` up to `end`, which are in the billing time zone unless they name one.
    """
    if frame not in ("polars", "pandas"):
        raise FallowError(f"frame must be 'polars' or 'pandas', not {frame!r}.")
    if frame == "pandas" and (lacking := [name for name in ("pandas", "pyarrow") if not find_spec(name)]):
        remedy = f"Run `pip install {' '.join(lacking)}`, or ask for frame='polars'."
        raise FallowError(f"{lacking[0]} is not installed. {remedy}")
    if unknown := [name for name in _listed(columns) if name not in COLUMNS]:
        raise FallowError(f"the ledger has no column {unknown[0]}. It has: {', '.join(COLUMNS)}.")
    try:
        month = None if month is None else parse_month(str(month))
    except ValueError as error:
        raise FallowError(f"{error}.") from None

    config = config or os.environ.get("FALLOW_CONFIG")
    with opened(Path(config) if config else None, _text(ledger)) as (settings, store):
        selection = selection_of(store, month, _text(start), _text(end), _listed(clusters))
        with (
            store.reading() as connection,
            closing(read_lines(connection, store.calendar, selection, settings.ledger.overhead)) as batches,
        ):
            lines = pl.concat(batch.frame(_listed(columns)) for batch in batches)
    return _for_pandas(lines) if frame == "pandas" else lines


def _for_pandas(lines: pl.DataFrame) -> Any:
    """Amounts are Python's decimals. Arrow's gain digits with each operation, and then refuse to go on."""
    frame = lines.to_pandas(use_pyarrow_extension_array=True)
    return frame.assign(**{each.name: each.to_pandas() for each in lines if each.dtype.is_decimal()})


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _text(value: object) -> str | None:
    return None if value is None else str(value)
