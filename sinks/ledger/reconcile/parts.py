"""Stores the parts of bills, and decides whether one adds to an invoice, repeats it or reissues it."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import sqlalchemy as sql

from common.billing import Calendar
from common.errors import FallowError
from common.ids import derive_id
from common.times import DAY_MS, HOUR_MS, Timestamp, format_time, parse_time
from common.words import first_few
from connectors.bills.bill import Part
from connectors.bills.fingerprint import Fingerprint
from connectors.bills.sums import Sums
from schemas.events.cloudevents import event_source
from schemas.events.invoices import BillPart, BillPiece
from schemas.events.ledger import LedgerBill
from sinks.ledger.amounts import money_text
from sinks.ledger.gaps import Span
from sinks.ledger.invoices import Invoices
from sinks.ledger.tables import bill_pieces

Meant = Literal["part", "reissue"] | None

UTC = Calendar("UTC")
_PIECE_BYTES = 2**19  # a message must stay under Kafka's limit
_ROUNDING_MS = 1000
_LONGEST_BLOCK_MS = (8 * 7 + 182) * DAY_MS  # from its purchase to its end


class Content(NamedTuple):
    sums: Sums
    fingerprint: Fingerprint


class Contents:
    """Those of the parts that were given, and of stored ones as they are asked for."""

    def __init__(self, connection: sql.Connection) -> None:
        self._connection = connection
        self._read: dict[str, Content] = {}
        self._given: dict[str, bytes] = {}

    def take(self, part: Part) -> BillPart:
        packed = zlib.compress(plain := msgspec.msgpack.encode([part.sums, part.fingerprint.packed()]))
        content_id = sha256(plain).hexdigest()[:32]
        self._read[content_id], self._given[content_id] = Content(part.sums, part.fingerprint), packed
        start_ms, end_ms = _reach(part)
        return BillPart(
            invoice=part.invoice,
            file=str(part.path).encode(errors="replace").decode(),
            format=part.format,
            by_day=part.by_day,
            digest=part.digest,
            content_id=content_id,
            lines=part.lines,
            billed=money_text(part.billed_nanos),
            period_start=format_time(start_ms),
            period_end=format_time(end_ms),
        )

    def __getitem__(self, part: BillPart) -> Content:
        if part.content_id not in self._read:
            query = bill_pieces.select().where(bill_pieces.c.content_id == part.content_id)
            pieces = self._connection.execute(query.order_by(bill_pieces.c.piece)).all()
            if not pieces or len(pieces) != pieces[0].pieces:
                raise FallowError(
                    f"the ledger lacks some lines of {part.file}. "
                    "Finish `fallow ledger rebuild` for every cluster, or let `fallow run` catch up."
                )
            plain = zlib.decompress(b"".join(piece.packed for piece in pieces))
            sums, prints = msgspec.msgpack.decode(plain, type=tuple[Sums, tuple[bytes, bytes, int]])
            self._read[part.content_id] = Content(sums, Fingerprint.unpacked(*prints))
        return self._read[part.content_id]

    def fingerprint(self, parts: Iterable[BillPart]) -> Fingerprint:
        return Fingerprint.of_all([self[part].fingerprint for part in parts])

    def events(self, part: BillPart, cluster: str, time: Timestamp) -> Iterator[LedgerBill]:
        """None for a part that was stored before."""
        packed = self._given.get(part.content_id, b"")
        starts = range(0, len(packed), _PIECE_BYTES)
        for number, start in enumerate(starts):
            piece = packed[start : start + _PIECE_BYTES]
            yield LedgerBill(
                id=derive_id(part.content_id, number),
                source=event_source(cluster),
                subject=str(part.invoice),
                time=time,
                data=BillPiece(
                    f"Lines of {part.invoice}.", cluster, part.content_id, number, len(starts), piece
                ),
            )


def periods_of(sums: Sums) -> Iterator[Span]:
    """Of all that can be booked."""
    for instance in sums.instances.values():
        yield from ((each.start_ms, each.end_ms) for each in (*instance.charges, *instance.amendments))
    for fee in sums.fees:
        is_undated = fee.pool.kind == "block" and fee.end_ms - fee.start_ms <= HOUR_MS
        yield fee.start_ms, fee.end_ms + _LONGEST_BLOCK_MS * is_undated
    yield from ((each.time_ms, each.time_ms + HOUR_MS) for each in sums.loose)


def hull(spans: Iterable[Span]) -> Span:
    distinct = set(spans)
    return min((start for start, _ in distinct), default=0), max((end for _, end in distinct), default=0)


def span_of(part: BillPart) -> Span:
    return parse_time(part.period_start), parse_time(part.period_end)


def _reach(part: Part) -> Span:
    """Its whole month as well, since late lines wait for that month's invoice."""
    month = UTC.month_start_ms(part.invoice.month), UTC.month_end_ms(part.invoice.month)
    return hull([month, *periods_of(part.sums)])


@dataclass
class Filing:
    """How the parts in force are to change. One that is in both lists is stored anew, in more detail."""

    added: list[BillPart] = field(default_factory=list)
    removed: list[BillPart] = field(default_factory=list)


def distinct_parts(parts: Sequence[BillPart], named: Sequence[Path], contents: Contents) -> list[BillPart]:
    """Of one run. A copy counts once, and of two versions the one that is named last."""
    places = {str(path): place for place, path in enumerate(named)}
    latest = {part.digest: part for part in parts}
    kept: list[BillPart] = []
    for group in _by_month(latest.values()):
        exports = {(part.invoice.account, part.format, part.by_day): part for part in group}
        for first, second in combinations(exports.values(), 2):
            if _is_other_export(first, second):
                raise FallowError(
                    f"{first.file} and {second.file} are different exports of {first.invoice}. "
                    "Give only one. If they bill different things, give the second alone, with --part."
                )
        prints = {part: contents[part].fingerprint for part in group}
        for part in Fingerprint.repeated(prints):
            others = [each for each in prints if each is not part] if part in prints else []
            if not (twins := [each for each in others if prints[part].overlaps(prints[each])]):
                continue
            twin = max(twins, key=lambda each: prints[part].is_within(prints[each]))
            is_same = prints[part].is_within(prints[twin]) and prints[twin].is_within(prints[part])
            is_same = is_same and not _could_add(twin, [part], contents)
            if not (is_same and part.file in places and twin.file in places):
                raise FallowError(
                    f"{part.file} and {twin.file} have the same lines, which would count twice. "
                    "If they are versions of one export, give only the newest. "
                    "If they are parts, give the second in a run of its own, with --part."
                )
            del prints[min(part, twin, key=lambda each: places[each.file])]
        kept += prints
    return kept


def file_parts(given: Sequence[BillPart], invoices: Invoices, contents: Contents, meant: Meant) -> Filing:
    filing, digests = Filing(), {part.digest for part in given}
    for part in given:
        if (same := invoices.parts.get(part.digest)) and same.content_id != part.content_id:
            filing.removed.append(same)
            filing.added.append(part)
    others = [part for part in invoices.parts.values() if part.digest not in digests]
    reissues = (each for each in invoices.records if each.adjustment.kind == "reconcile")
    outdated = {part.digest for record in reissues for part in record.removed}
    for group in _by_month(given):
        if not (new := [part for part in group if part.digest not in invoices.parts]):
            continue
        prints = contents.fingerprint(new)
        rivals = [] if meant == "part" else rivals_of(new, others, contents)
        if meant == "reissue":
            rivals = rivals or [old for old in others if old.invoice in {each.invoice for each in new}]
        elif any(
            not contents[old].fingerprint.is_within(prints) or _could_add(old, new, contents)
            for old in rivals
        ):
            if outdated.issuperset(part.digest for part in new):
                continue  # a repeat of what a fuller version has replaced
            raise _unclear(new, rivals)
        filing.added += new
        filing.removed += rivals
    return filing


def rivals_of(new: Sequence[BillPart], stored: Iterable[BillPart], contents: Contents) -> list[BillPart]:
    """The stored parts that may bill some of the same."""
    prints = contents.fingerprint(new)
    return [
        old
        for old in stored
        if _month_of(old) == _month_of(new[0])
        and (any(_is_other_export(old, each) for each in new) or prints.overlaps(contents[old].fingerprint))
    ]


def _could_add(old: BillPart, new: Iterable[BillPart], contents: Contents) -> bool:
    """Whether the new lines could be the rest of the same hours, where a commitment covered some of each."""
    charges = {
        (name, each.start_ms): each
        for name, instance in contents[old].sums.instances.items()
        for each in instance.charges
    }
    pairs = [
        (first, second)
        for part in new
        for name, instance in contents[part].sums.instances.items()
        for second in instance.charges
        if (first := charges.get((name, second.start_ms)))
    ]
    return bool(pairs) and all(
        first.purchase != second.purchase
        and first.used_ms
        and second.used_ms
        and first.used_ms + second.used_ms <= first.end_ms - first.start_ms + _ROUNDING_MS
        for first, second in pairs
    )


def _unclear(new: list[BillPart], rivals: list[BillPart]) -> FallowError:
    given, had = (first_few(sorted({part.file for part in each}), 3) for each in (new, rivals))
    return FallowError(
        f"{given} could be a further part of {new[0].invoice}, or a reissue of {had}, which the ledger has. "
        "Add --part to add its lines, or --reissue to put it in that one's place."
    )


def _is_other_export(first: BillPart, second: BillPart) -> bool:
    """Its lines cannot be compared, though they may be of the same use."""
    accounts = {first.invoice.account, second.invoice.account} - {""}
    return len(accounts) < 2 and (
        first.format != second.format or {first.by_day, second.by_day} == {True, False}
    )


def _month_of(part: BillPart) -> tuple[str, str]:
    """Whatever the account, since an export at another scope has the same lines."""
    return part.invoice.month, part.invoice.cloud


def _by_month(parts: Iterable[BillPart]) -> list[list[BillPart]]:
    groups = defaultdict(list)
    for part in parts:
        groups[_month_of(part)].append(part)
    return list(groups.values())
