"""Turns the rows of one sheet of a rate card into price rules, or says why one cannot be told for sure."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import NamedTuple

from connectors.clouds.instance_types import known_instance_type
from connectors.files.sheet import NO_SAVED_VALUE, NOT_UTF_8, TOTALS, Number, Row, Sheet
from connectors.prices.columns import LABEL, PRICE, is_label, is_remark, is_specification
from connectors.prices.currencies import SHARED_SIGNS, unknown_currency
from connectors.prices.notation import Dates, Numbers, split_figure
from connectors.prices.words import PriceTerms, terms_of
from schemas.records.prices import PriceRule, Purchase, check_amount

_NOTHING = ("", "-", "--", "\u2013", "\u2014", "n/a", "na", "n.a.", "null", "nan")
_ANY = ("*", "any", "all", "default")
_NO_END = ("none", "open", "open-ended", "ongoing", "present", "current", "indefinite")
_YES = ("yes", "y", "true", "1", "x", "ja", "wahr")
_NO = ("no", "n", "false", "0", "nein", "falsch", "")
_SCALES = ("cent", "cents", "pence", "thousands")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")
_UNIT_IN_TITLE = re.compile(r"(?i)(?:\bper |/ ?)(?!card)\w+(?:[- /](?:per )?\w+)?|\b(?:hourly|monthly)\b")
_LOCALE_OR_PADDING = re.compile(r"\[\$(?=[^]])|-[\w-]+\]|\[[^$\]]*\]|[_*].|\\")  # in a number format
_MOST_CELL_CHARS = 300


class _Quote(NamedTuple):
    """One cell's price."""

    cell: str  # its heading and text, for messages
    amount: Decimal
    per: str
    period: str
    currency: str
    purchase: Purchase


class RowReader:
    """A cell, its heading and its row must agree. Titles and footnotes fill in what they leave out."""

    def __init__(self, sheet: Sheet, rows: Sequence[Row], currency: str) -> None:
        if "\ufffd" in " ".join([sheet.title, *sheet.headings]):
            raise sheet.error(NOT_UTF_8.replace("this line", "the header or title"))
        self._sheet, self._currency = sheet, currency
        self._headings = dict(zip(sheet.columns, sheet.headings, strict=True))
        self._labels = [column for column in sheet.columns if is_label(column)]
        self._prices = {
            each: terms_of(self._headings[each]) for each in sheet.columns if each.startswith(PRICE)
        }
        self._others = [
            (index, heading)
            for index, (column, heading) in enumerate(zip(sheet.columns, sheet.headings, strict=True))
            if (not column or column == "gpus") and not is_remark(heading)
        ]
        alone = (cells[0] for row in rows if len(cells := list(filter(None, row.record))) == 1)
        footnotes = [text for text in alone if not any(map(str.isdigit, text)) or text.count(" ") > 2]
        captions = ". ".join([sheet.title, sheet.tab, *footnotes])
        self._title = terms_of(captions)
        self._title_unit = terms_of(" ".join(_UNIT_IN_TITLE.findall(captions)))
        if scale := next((word for word in self._title.rest if word in _SCALES), None):
            raise sheet.error(
                f"a title or footnote says {scale!r}. Give prices in whole units of the currency"
            )
        if unknown := unknown_currency(captions):
            raise sheet.error(f"a title or footnote says {unknown!r}. Give the currency's code in its place")
        self._numbers = Numbers((row.text(each) for row in rows for each in self._prices), sheet.delimiter)
        self._dates = Dates(row.text(each) for row in rows for each in ("from", "until"))
        self._filled_above: set[str] = set()

    def rules(self, row: Row) -> list[PriceRule]:
        """One for each way to buy that the row has a price for."""
        priced = [column for column in self._prices if _filled(row, column)]
        if not priced or any(row.text(column).lower().rstrip(":") in TOTALS for column in self._labels):
            return []
        if not any(any(map(str.isdigit, row.text(each))) or row.text(each)[0] == "#" for each in priced):
            raise row.error(f"{self._headings[priced[0]]}: {row.text(priced[0])[:80]!r} is not a price")
        match = self._match(row)
        names_machine = "instance type" in match or "node" in match
        self._check_others(row, names_machine=names_machine)
        quotes = defaultdict(list)
        for column in priced:
            quote = self._quote(row, column, names_machine=names_machine)
            quotes[quote.purchase].append(quote)
        start, end = self._date(row, "from"), self._date(row, "until")
        return [
            PriceRule(
                match=match,
                node_hour=quote.amount if quote.per == "node" else None,
                gpu_hour=quote.amount if quote.per == "gpu" else None,
                purchase=quote.purchase,
                currency=quote.currency,
                start=start,
                until=end,
                name=_filled(row, "price name")[:200],
            )
            for quote in (_the_one(row, each) for each in quotes.values())
        ]

    @contextmanager
    def _cell(self, row: Row, column: str) -> Iterator[str]:
        """Gives a cell's text, and puts its place before any complaint."""
        text = _filled(row, column)
        try:
            if text == NO_SAVED_VALUE or (isinstance(text, Number) and text.is_formula and not Decimal(text)):
                raise ValueError(
                    "is a formula with no saved result, or 0. Save it from a spreadsheet, or type it"
                )
            if len(text) > _MOST_CELL_CHARS:
                raise ValueError(f"is longer than {_MOST_CELL_CHARS} characters")
            yield text
        except ValueError as error:
            raise row.error(f"{self._headings[column]}: {text[:80]!r} {error}") from None

    def _match(self, row: Row) -> dict[str, str]:
        match, filled = {}, [column for column in self._labels if row.text(column)]
        for column in filled:
            with self._cell(row, column) as text:
                if not text or text.lower() in _ANY:
                    continue
                if text.startswith("#") or not (column == "gpu model" or _LABEL_VALUE.fullmatch(text)):
                    raise ValueError("is no label's value. Write one as kubectl shows it, or *")
                match[column.removeprefix(LABEL)] = str(text)
        # Merged cells and dittos are saved as empty cells.
        left = self._labels[: self._labels.index(filled[0])] if filled else self._labels
        if left and (not filled or (self._filled_above > set(filled) and self._filled_above & set(left))):
            raise row.error(
                f"{self._headings[left[0]]} is empty, which could mean any, or the same as above. "
                "Write * or the value"
            )
        self._filled_above = set(filled)
        if "instance type" in match or "node" in match:
            match.pop("gpu model", None)  # it only describes them, and the node may not have the label
        elif re.fullmatch("[0-9]{1,2}", model := match.get("gpu model", "")):
            raise row.error(f"{self._headings['gpu model']}: {model!r} is a count, and not a model")
        if not self._labels and _filled(row, "price name"):
            raise row.error(
                f"{self._headings['price name']}: {row.text('price name')!r} does not say "
                "which nodes are meant. Head it Instance type, Node, Node pool, GPU model or label:KEY"
            )
        return match

    def _check_others(self, row: Row, *, names_machine: bool) -> None:
        for index, heading in self._others:
            text = row.record[index] if index < len(row.record) else ""
            is_row_number = index == 0 and not heading and text.isdigit()
            describes = names_machine and (self._sheet.columns[index] == "gpus" or is_specification(heading))
            if text.lower() not in _NOTHING and not is_row_number and not describes:
                key = re.sub(r"[^\w./-]+", "-", heading.lower()).strip("-") or "KEY"
                raise row.error(
                    f"{heading or f'column {index + 1}'}: {text[:80]!r} could narrow the row, "
                    f"but the column is not known. Head it `label:{key}` if it is a node label, "
                    f"or `# {heading or 'note'}` to pass it over"
                )

    def _quote(self, row: Row, column: str, *, names_machine: bool) -> _Quote:
        said = [self._prices[column], self._unit(row), self._currency_cell(row)]
        purchases = self._purchases(row) | said[0].purchases
        with self._cell(row, column) as text:
            figure, around = split_figure(text)
            said.append(terms_of(around))
            if said[-1].rest or said[-1].purchases:
                raise ValueError("is not a price such as 1.006, 1,50 € or USD 2/hour")
            if isinstance(text, Number):
                said.append(terms_of(_LOCALE_OR_PADDING.sub(" ", text.number_format.partition(";")[0])))
            self._check_not_split(row, column)
            amount = Decimal(text) if isinstance(text, Number) else self._numbers.read(figure)
            check_amount("is out of range: it", amount)
            periods = frozenset().union(*(each.periods for each in said)) or self._title_unit.periods
            pers = frozenset().union(*(each.per for each in said)) or self._title_unit.per
            pers = pers or frozenset(["node"] * names_machine)
            if len(periods) != 1 or (len(pers) != 1 and "hour" in periods):
                unclear = "for how long it is" if len(periods) != 1 else "whether it is for a node or a GPU"
                raise ValueError(
                    f"leaves it unclear {unclear}. Head it `Price per node hour` or `Price per GPU hour`"
                )
            if len(purchases) > 1:
                raise ValueError(f"is said to be both {' and '.join(sorted(purchases))}. Give each a row")
            return _Quote(
                f"{self._headings[column]}: {text!r}",
                amount,
                min(pers, default="node"),
                min(periods),
                self._currency_of(frozenset().union(*(each.currencies for each in said))),
                min(purchases) if purchases else self._unstated_purchase(),
            )

    def _check_not_split(self, row: Row, column: str) -> None:
        """A decimal comma that is not in quotes moves the fraction into the next cell."""
        index = self._sheet.columns.index(column) + 1
        if row.delimiter == "," and row.text(column).isdigit() and index < len(row.record):
            heading, text = self._sheet.headings[index : index + 1], row.record[index]
            if text.isdigit() and any(map(is_remark, heading)):
                raise ValueError(
                    f"is followed by {text!r}, which could be its fraction. Write a decimal point"
                )

    def _unit(self, row: Row) -> PriceTerms:
        with self._cell(row, "unit") as text:
            terms = terms_of(text)
            if set(terms.rest) - {"1"}:
                raise ValueError("is not a unit such as node-hour or GPU-hour")
            return terms

    def _currency_cell(self, row: Row) -> PriceTerms:
        with self._cell(row, "currency") as text:
            terms = terms_of(text)
            if terms.rest and not re.fullmatch("[A-Za-z]{3}", text):
                raise ValueError("is not a currency's code, such as USD")
            return terms._replace(currencies=frozenset([text.upper()])) if terms.rest else terms

    def _currency_of(self, said: frozenset[str]) -> str:
        signs = {each for each in said or self._title.currencies if each in SHARED_SIGNS}
        fitting = {
            code
            for code in self._title.currencies - set(SHARED_SIGNS)
            if not said or all(code in SHARED_SIGNS[sign] for sign in signs)
        }
        codes = said - signs or fitting
        code = min(codes, default=self._currency)
        if len(codes) > 1 or (codes and any(code not in SHARED_SIGNS[sign] for sign in signs)):
            raise ValueError(
                f"is said to be in {' and in '.join(sorted({*codes, *signs}))}. Name one currency"
            )
        for sign in () if codes else sorted(signs):
            # Outside the United States, cloud prices are as often in its dollars as in the country's own.
            if code not in (("USD",) if sign == "$" else SHARED_SIGNS[sign]):
                raise ValueError(
                    f"is in {sign}, which several currencies use, and this cluster books in {code}. "
                    f"Put the code, such as {SHARED_SIGNS[sign][0]}, in the heading or in a Currency column"
                )
        return code

    def _purchases(self, row: Row) -> set[Purchase]:
        with self._cell(row, "purchase") as text:
            found = set(terms_of("on-demand" if text.lower() in ("regular", "standard") else text).purchases)
            if text and (not found or re.match(r"(?i)no[nt]?\b", text)):
                raise ValueError("is not one of on-demand, spot and committed")
        flags: tuple[Purchase, ...] = "spot", "committed"
        for flag in flags:
            with self._cell(row, flag) as text:
                if text.lower() not in _YES + _NO:
                    raise ValueError(
                        f"is not yes or no. If it is a price, head the column `{flag} price per hour`"
                    )
                found |= {flag} if text.lower() in _YES else set()
        return found

    def _unstated_purchase(self) -> Purchase:
        """A sheet that is named for a way to buy gives it. A title's words may be "without spot"."""
        in_columns = any(terms.purchases for terms in self._prices.values())
        if in_columns or not {"purchase", "spot", "committed"}.isdisjoint(self._sheet.columns):
            return "on-demand"
        tab = terms_of(self._sheet.tab)
        if len(tab.purchases) == 1 and all(map(str.isdigit, tab.rest)):
            return min(tab.purchases)
        if others := self._title.purchases - {"on-demand"}:
            raise ValueError(f"may be a {min(others)} price, by a title or footnote. Add a Purchase column")
        return "on-demand"

    def _date(self, row: Row, column: str) -> str | None:
        with self._cell(row, column) as text:
            is_open = not text or (column == "until" and text.lower() in _NO_END)
            return None if is_open else self._dates.read(text, is_end=column == "until")


def _filled(row: Row, column: str) -> str:
    text = row.text(column)
    return "" if text.lower() in _NOTHING else text


def _the_one(row: Row, quotes: list[_Quote]) -> _Quote:
    """A row may also show its price by the month, or by the GPU where that comes to the same."""
    hourly = sorted((each for each in quotes if each.period == "hour"), key=lambda each: each.per != "node")
    if not hourly:
        raise row.error(
            f"{quotes[0].cell} is for a {quotes[0].period}. Give the price for an hour"
            + (", as months differ in length: clouds divide by 730" if quotes[0].period == "month" else "")
        )
    first, listed = hourly[0], known_instance_type(row.text("instance type"))
    cards = (
        int(row.text("gpus"))
        if re.fullmatch("[0-9]{1,4}", row.text("gpus"))
        else listed.cards
        if listed
        else 0
    )
    for other in hourly[1:]:
        share = first.amount / cards if cards and other.per != first.per else first.amount
        rounding = (
            Decimal(1).scaleb(int(other.amount.as_tuple().exponent)) / 2 if other.per != first.per else 0
        )
        if other.currency != first.currency or abs(other.amount - share) > rounding:
            raise row.error(f"{first.cell} and {other.cell} are two prices for one thing. Keep one")
    return first
