"""Rows of an export. What many of them share is kept once, and so is worked on once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl


@dataclass(eq=False)
class Shared:
    rows: pl.DataFrame
    places: pl.Series  # among those, of each row of the batch


@dataclass
class Batch:
    own: pl.DataFrame
    shared: list[Shared]
    names: Sequence[str]  # of the columns, in order

    def source_of(self, name: str) -> Shared | None:
        return next((each for each in self.shared if name in each.rows.columns), None)

    def frame(self, names: Sequence[str] | None = None) -> pl.DataFrame:
        return pl.DataFrame(map(self._column, self.names if names is None else names))

    def filter(self, test: pl.Expr) -> "Batch":
        kept = self.frame(sorted(set(test.meta.root_names()))).select(test).to_series()
        shared = [Shared(each.rows, each.places.filter(kept)) for each in self.shared]
        return Batch(self.own.filter(kept), shared, self.names)

    def with_columns(self, *changes: pl.Expr) -> "Batch":
        """Each must choose its columns by a selector."""
        shared = [Shared(each.rows.with_columns(changes), each.places) for each in self.shared]
        return Batch(self.own.with_columns(changes), shared, self.names)

    def select(self, columns: Mapping[str, pl.Expr]) -> "Batch":
        """A column made only of one source's is shared like those, and a constant like its neighbour."""
        wanted: dict[Shared | None, dict[str, pl.Expr]] = {each: {} for each in (None, *self.shared)}
        source = None
        for name, column in columns.items():
            if sources := set(map(self.source_of, column.meta.root_names())):
                source = sources.pop() if len(sources) == 1 else None
            wanted[source][name] = column
        own = wanted.pop(None)
        needed = sorted({name for column in own.values() for name in column.meta.root_names()})
        shared = [
            Shared(each.rows.with_columns(**made)[list(made)], each.places)
            for each, made in wanted.items()
            if each and made
        ]
        return Batch(self.frame(needed).lazy().select(**own).collect(), shared, list(columns))

    def _column(self, name: str) -> pl.Series:
        shared = self.source_of(name)
        return shared.rows[name].gather(shared.places) if shared else self.own[name]
