"""Reads which bills are in force, and how each invoice ties out."""

from collections import defaultdict

import msgspec
import sqlalchemy as sql

from common.amounts import MONEY_DIGITS, to_units
from common.billing import Month
from schemas.events.invoices import BillPart, Invoice, TieOut, TieOutItem
from schemas.events.ledger import Reconciled
from sinks.ledger.amounts import money_text
from sinks.ledger.months import Months, closed_months
from sinks.ledger.tables import reconciliations

_MOST_FILES = 20
CUT_SHORT = "a run that was cut short, which `fallow ledger reconcile` finishes"


class Invoices:
    """What the stored reconciliations come to. Their revisions order them, however they were booked."""

    def __init__(self, connection: sql.Connection) -> None:
        self.records: list[Reconciled] = []
        self.parts: dict[str, BillPart] = {}  # those in force, by digest
        self.unfinished: list[BillPart] = []  # those that came or went since the books last followed
        self.tied: dict[Invoice, TieOut] = {}
        self._months = Months(connection)
        query = sql.select(reconciliations.c.record).order_by(*reconciliations.c["revision", "id"])
        for text in connection.scalars(query):
            self.apply(msgspec.json.decode(text, type=Reconciled))

    @property
    def revision(self) -> int:
        return self.records[-1].revision if self.records else 0

    def apply(self, record: Reconciled) -> None:
        self.records.append(record)
        for part in record.removed:
            self.parts.pop(part.digest, None)
        self.parts |= {part.digest: part for part in record.added}
        self.unfinished += [*record.removed, *record.added]
        self.tied |= {each.invoice: each for each in record.tie_outs}
        if record.is_finished:
            self.unfinished = []
            in_force = self.by_invoice()
            self.tied = {invoice: each for invoice, each in self.tied.items() if invoice in in_force}

    def by_invoice(self) -> dict[Invoice, list[BillPart]]:
        found = defaultdict(list)
        for part in sorted(self.parts.values(), key=lambda part: (part.invoice, part.digest)):
            found[part.invoice].append(part)
        return dict(found)

    def blank(self, invoice: Invoice, parts: list[BillPart]) -> TieOut:
        """A tie-out that does not say yet where the money went."""
        return TieOut(
            invoice=invoice,
            month=self._months.open_from(invoice.month),
            files=sorted({part.file for part in parts})[:_MOST_FILES],
            billed=money_text(sum(to_units(part.billed, MONEY_DIGITS) for part in parts)),
        )

    def tie_outs(self) -> list[TieOut]:
        stale, found = {part.invoice for part in self.unfinished}, []
        for invoice, parts in self.by_invoice().items():
            if (tie_out := self.tied.get(invoice)) is None or invoice in stale:
                tie_out = self.blank(invoice, parts)
                tie_out.unexplained = [TieOutItem(CUT_SHORT, tie_out.billed)]
            found.append(tie_out)
        return found


def tie_outs(connection: sql.Connection, month: Month) -> list[TieOut]:
    """Of the month's invoices, and of others that bill its hours. A closed month keeps those that it had."""
    if close := closed_months(connection).get(month):
        return close.tie_outs
    return [each for each in Invoices(connection).tie_outs() if month in months_of(each)]


def months_of(tie_out: TieOut) -> set[Month]:
    return {tie_out.month, *(each.usage_month for each in tie_out.booked)}
