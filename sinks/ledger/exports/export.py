"""Writes a part of the ledger to a file."""

from contextlib import closing
from functools import partial
from pathlib import Path

from common.errors import FallowError
from common.words import first_few
from connectors.files.atomic_write import replacing
from schemas.events.ledger import Overhead
from sinks.ledger.charges import remembering
from sinks.ledger.dimensions import Dimension
from sinks.ledger.exports.formats import FileFormat, ending_of, format_for
from sinks.ledger.report import Report, build_report
from sinks.ledger.selection import Selection
from sinks.ledger.store import Ledger


def export(
    ledger: Ledger,
    selection: Selection,
    path: Path,
    wanted: FileFormat | None = None,
    overhead: Overhead = "platform",
    *,
    team: str | None = None,
    person: str | None = None,
) -> int:
    """Returns the count of entries, or of teams. `overhead` is the rule for open months."""
    chosen = format_for(path, wanted)
    if ledger.is_sqlite and path.resolve() == Path(ledger.name).resolve():
        raise FallowError(f"{path} is the ledger itself. Give the export another name.")
    if person is not None and chosen is FileFormat.XLSX:
        raise FallowError("a workbook is for teams. Export a person's entries as .csv or .parquet.")
    with replacing(path) as file, ledger.reading() as connection:
        report_by = partial(
            build_report, connection, ledger.calendar, selection, overhead=overhead, read=remembering()
        )
        whose = {
            dimension: name
            for dimension, name in ((Dimension.TEAM, team), (Dimension.PERSON, person))
            if name is not None
        }
        for dimension, name in whose.items():
            _check_name(report_by([dimension], compare=False), name)
        if chosen is FileFormat.XLSX:
            from sinks.ledger.exports.statement import write_statement

            return write_statement(connection, report_by, team, file)

        from sinks.ledger.exports.focus import to_focus
        from sinks.ledger.exports.lines import only, read_lines
        from sinks.ledger.exports.tabular import write_csv, write_parquet

        is_csv = chosen is FileFormat.CSV
        with closing(
            read_lines(connection, ledger.calendar, selection, overhead, price_as_text=is_csv)
        ) as read:
            lines = (only(each, whose) for each in read)
            batches = (
                (to_focus(each, ledger.calendar) for each in lines) if chosen is FileFormat.FOCUS else lines
            )
            if FileFormat.PARQUET in (chosen, ending_of(path)):
                return write_parquet(batches, file)
            # FOCUS tools guess a column's type from its first rows, so there 0 must look like a decimal.
            return write_csv(batches, file, trim_zeros=is_csv)


def _check_name(report: Report, name: str) -> None:
    (what,), names = report.by, sorted({row.names[0] for row in (*report.rows, *report.emptied)})
    if name not in names:
        several = "teams" if what is Dimension.TEAM else "people"
        known = f" These {several} have: {first_few(names, 20)}." if names else ""
        raise FallowError(f"the {what} {name!r} has no costs for {report.selection}.{known}")
