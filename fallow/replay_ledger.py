"""Writes a replay's ledger topic to ledger.csv and adds it up, alike whether it is abridged or not."""

from typing import NamedTuple, TextIO

from schemas.fleet import Repeat
from schemas.ledger import Hour, Statement
from schemas.ledger_events import LedgerEvent, LedgerHour, LedgerStatement
from schemas.times import parse_time
from sinks.ledger.csv_file import LedgerCsv, Row, rows_of
from sinks.ledger.totals import Totals
from streams.folds.statements import entry_id


class _Run(NamedTuple):
    """Hours of one node that are all like `draft`."""

    draft: Statement
    rows: list[Row]
    hours_before: int


class ReplayLedger:
    """Rows are in the order of their hours, and then of their nodes."""

    def __init__(self, file: TextIO, totals: Totals) -> None:
        self._csv = LedgerCsv(file)
        self._totals = totals
        self._statements: dict[str, Statement] = {}  # of the open hour, by node
        self._runs: dict[str, _Run] = {}
        self._hours = 0

    def take(self, message: LedgerEvent | Repeat) -> None:
        match message:
            case LedgerStatement(data=statement):
                self._statements[statement.node] = statement
                self._totals.add(statement)
            case Repeat(draft=None):
                self._end_run(message.node)
            case Repeat(draft=Statement() as draft):
                self._runs[draft.node] = _Run(draft, rows_of(draft), self._hours)
            case LedgerHour():
                self._write(message.data)

    def finish(self) -> None:
        assert not (self._statements or self._runs), "the end of a replay closes its last hour"

    def _end_run(self, node: str) -> None:
        run = self._runs.pop(node)
        self._totals.add_again(run.draft, self._hours - run.hours_before)

    def _write(self, hour: Hour) -> None:
        nodes, start_ms = sorted([*self._statements, *self._runs]), parse_time(hour.period_start)
        assert len(nodes) == hour.statements, f"statements are missing from {hour.period_start}"
        for node in nodes:
            if run := self._runs.get(node):
                for row in run.rows:
                    row_id = entry_id(hour.cluster, node, start_ms, row.id)
                    self._csv.write_row(hour.period_start, hour.period_end, row.middle, row_id)
            else:
                self._csv.write(self._statements.pop(node))
        self._hours += 1
