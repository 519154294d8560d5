"""Reads a bill's files into parts. Memory grows with the hours of GPU instances, and not with the files."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal, localcontext
from functools import lru_cache
from itertools import chain
from pathlib import Path

from common.amounts import MONEY_DIGITS
from common.billing import Month
from common.errors import FallowError
from common.ids import derive_id
from common.times import DAY_MS, HOUR_MS, ceil_to, floor_to, format_time
from connectors.bills.files import find_files, open_table
from connectors.bills.fingerprint import Fingerprint, Fingerprinter
from connectors.bills.lines import BillLine, LineKind
from connectors.bills.rows import BillFormat, BillRow
from connectors.bills.sums import BilledInstance, Charge, Committed, Loose, Sums
from schemas.events.invoices import Invoice

# A billing period starts at midnight in the cloud's own zone, which is at most this far from UTC.
MOST_OFFSET_MS = 14 * HOUR_MS
_EXACT_DIGITS = 100
# Rounding and restarts let a cloud bill somewhat more time than a period has. Lines given twice double it.
_MOST_TIME_BILLED = 1.5
_MOST_PERIOD_MS = 5 * 366 * DAY_MS  # the longest commitments


@dataclass
class Part:
    """One file's lines of one invoice."""

    invoice: Invoice
    path: Path
    format: str
    by_day: bool | None
    digest: str
    lines: int
    billed_nanos: int
    sums: Sums
    fingerprint: Fingerprint


def read_parts(paths: Sequence[Path], known: Container[str], usual_cloud: str = "") -> list[Part]:
    """`known` instances have GPUs, whatever their lines show. A file that shows no cloud has the usual."""
    files = find_files(paths)
    # A file that is no bill is refused before minutes are spent on the others. A pipe can be read only once.
    for path in filter(Path.is_file, files[1:]):
        open_table(path)
    parts, kinds, any_resource = [], set[LineKind](), False
    with localcontext(prec=_EXACT_DIGITS):
        for path in files:
            bill_format, rows = open_table(path)
            summers = defaultdict[tuple[str, str, str, str], _Summer](lambda: _Summer(known))
            for row, line in _discounted_once(_lines(bill_format, rows, usual_cloud)):
                kinds.add(line.kind)
                any_resource = any_resource or bool(line.resource)
                summers[_billing_month(line), line.cloud, line.account, line.currency].add(row, line)
            parts += [summers[key].finish(Invoice(*key), path, bill_format) for key in sorted(summers)]
    if not parts:
        raise FallowError(f"{files[-1]} has a header, but no lines")
    if LineKind.OTHER in kinds and not any_resource:
        raise FallowError(
            f"{files[-1]} has no line with a {bill_format.resource_column}. {bill_format.to_get_resources}"
        )
    if LineKind.RUNNING not in kinds and kinds & {LineKind.UNNAMED_VM, LineKind.UNNAMED_GPU}:
        raise FallowError(
            "none of the bill's lines names its machine. "
            "Azure's scale sets need the column x_SkuDetails, and Google needs ResourceName."
        )
    return parts


def _lines(
    bill_format: BillFormat, rows: Iterator[BillRow], usual_cloud: str
) -> Iterator[tuple[BillRow, BillLine]]:
    """A line that shows no cloud, such as a credit, is of the file's first."""
    cloud, waiting = "", list[tuple[BillRow, BillLine]]()
    for row in rows:
        if line := bill_format.line(row):
            waiting.append((row, line))
            if cloud := cloud or line.cloud:
                yield from _of_cloud(waiting, cloud)
                waiting = []
    yield from _of_cloud(waiting, usual_cloud)


def _discounted_once(lines: Iterator[tuple[BillRow, BillLine]]) -> Iterator[tuple[BillRow, BillLine]]:
    """A discount with no net amount waits until its account shows whether the use has it already."""
    net, waiting = set[str](), defaultdict[str, list[tuple[BillRow, BillLine]]](list)
    for row, line in lines:
        if line.is_net:
            net.add(line.account)
        if line.is_gross_discount:
            waiting[line.account].append((row, line))
        else:
            yield row, line
        for each in waiting.pop(line.account, ()) if line.account in net else ():
            each[1].cost = each[1].billed = Decimal(0)
            yield each
    yield from chain.from_iterable(waiting.values())


def _of_cloud(lines: list[tuple[BillRow, BillLine]], cloud: str) -> list[tuple[BillRow, BillLine]]:
    for _, line in lines:
        line.cloud = line.cloud or cloud
    return lines


def _billing_month(line: BillLine) -> Month:
    return _utc_month(line.billing_start_ms + MOST_OFFSET_MS if line.billing_start_ms else line.start_ms)


class _Summer:
    def __init__(self, known: Container[str]) -> None:
        self._known = known
        self._sums, self._prints = Sums(), Fingerprinter()
        self._lines, self._cost, self._billed, self._rounded_nanos = 0, Decimal(0), Decimal(0), 0
        self._by_day: bool | None = None
        self._charges: defaultdict[tuple[str, LineKind], dict[object, Charge]] = defaultdict(dict)
        self._fees: dict[object, Committed] = {}
        self._covered: dict[object, Committed] = {}
        self._loose, self._rest = Counter[tuple[str, int]](), Counter[str]()

    def add(self, row: BillRow, line: BillLine) -> None:
        nanos = _nanos(line.cost)
        if line.end_ms - line.start_ms > _MOST_PERIOD_MS and line.kind is not LineKind.FEE:
            raise row.error("the line's period is longer than five years")
        self._lines += 1
        self._cost += line.cost
        self._billed += line.billed
        self._rounded_nanos += nanos
        self._sums.billing_start_ms = max(self._sums.billing_start_ms, line.billing_start_ms)
        is_of_gpus = line.kind is LineKind.COMMITMENT
        if line.kind in (LineKind.RUNNING, LineKind.AMENDMENT):
            is_of_gpus = bool(line.gpu_type) or line.instance in self._known
            self._add_to_instance(row, line, nanos, is_of_gpus=is_of_gpus)
        elif line.kind is LineKind.COMMITMENT:
            _add_committed(self._fees, line, line.reservation, line.quantity, nanos)
        elif line.kind in (LineKind.UNUSED, LineKind.CREDIT):
            # Its middle, which is in the same month in every time zone.
            self._loose[line.kind.name, floor_to((line.start_ms + line.end_ms) // 2, HOUR_MS)] += nanos
        else:
            self._rest[line.kind.name] += nanos
        self._prints.add(line, nanos, _nanos(line.billed), is_of_gpus=is_of_gpus)

    def _add_to_instance(self, row: BillRow, line: BillLine, nanos: int, *, is_of_gpus: bool) -> None:
        sums, is_running = self._sums, line.kind is LineKind.RUNNING
        if is_running and line.end_ms <= line.start_ms:
            raise row.error(
                "the line's period does not end after it starts. Has a spreadsheet cut the times off?"
            )
        period = _whole_hours(line.start_ms, line.end_ms)
        instance = sums.instances.get(line.instance) or sums.instances.setdefault(
            line.instance, BilledInstance(line.project)
        )
        if line.project != instance.project and line.instance in self._known:
            raise row.error(
                f"the projects {instance.project} and {line.project} both have an instance {line.instance}. "
                "Export only the lines of the cluster's project."
            )
        instance.gpu_type = max(instance.gpu_type, line.gpu_type)
        charge = Charge(*period, nanos)
        if is_running:
            sums.running_end_ms = max(sums.running_end_ms, period[1])
            self._by_day = self._by_day is not False and period[1] - period[0] >= DAY_MS - HOUR_MS
            charge.is_priced = bool(line.cost) or line.has_credits
            charge.purchase = line.purchase if charge.is_priced else charge.purchase
            charge.meters = ((line.meter, line.used_ms),) if line.used_ms > 0 and nanos else ()
            if line.covered:
                share = line.covered / (line.covered + max(line.cost, Decimal(0)))
                whose = line.instance if is_of_gpus else ""
                _add_committed(self._covered, line, whose, (line.quantity or 0) * share, _nanos(line.covered))
            elif line.pool and is_of_gpus:
                instance.pool = line.pool
                instance.reservation = max(instance.reservation, line.reservation)
        charges, key = self._charges[line.instance, line.kind], period if is_of_gpus else None
        charges.setdefault(key, Charge(*period)).add(charge)

    def finish(self, invoice: Invoice, path: Path, bill_format: BillFormat) -> Part:
        sums = self._sums
        while self._charges:
            (name, kind), by_period = self._charges.popitem()
            charges = sorted(by_period.values(), key=lambda each: (each.start_ms, each.end_ms))
            if kind is LineKind.AMENDMENT:
                sums.instances[name].amendments = charges
            else:
                sums.instances[name].charges = charges
                _check_time(name, [each for key, each in by_period.items() if key], path)
        sums.instances = dict(sorted(sums.instances.items()))
        sums.fees, sums.covered = (
            [each[key] for key in sorted(each, key=repr)] for each in (self._fees, self._covered)
        )
        sums.loose = [Loose(*key, nanos) for key, nanos in sorted(self._loose.items()) if nanos]
        sums.rest_nanos = {kind: nanos for kind, nanos in sorted(self._rest.items()) if nanos}
        sums.total_nanos = _nanos(self._cost)
        sums.rounding_nanos = sums.total_nanos - self._rounded_nanos
        digest = derive_id(invoice, str(self._prints.digest))
        billed_nanos, prints = _nanos(self._billed), self._prints.finish()
        return Part(
            invoice, path, bill_format.name, self._by_day, digest, self._lines, billed_nanos, sums, prints
        )


def _add_committed(
    sums: dict[object, Committed], line: BillLine, whose: str, quantity: Decimal | None, nanos: int
) -> None:
    assert line.pool
    key = line.pool, *_whole_hours(line.start_ms, line.end_ms), whose, line.unit.lower()
    own = sums.get(key) or sums.setdefault(key, Committed(*key))
    own.quantity += round(quantity or Decimal(0), MONEY_DIGITS)
    own.nanos += nanos


def _check_time(name: str, charges: list[Charge], path: Path) -> None:
    for charge in charges:
        if (used_ms := charge.used_ms or 0) > _MOST_TIME_BILLED * (charge.end_ms - charge.start_ms):
            raise FallowError(
                f"{path} has {name} running for {used_ms / HOUR_MS:g} hours between "
                f"{format_time(charge.start_ms)} and {format_time(charge.end_ms)}, so some lines are there "
                "twice. Give one export, and only its newest version."
            )


def _nanos(amount: Decimal) -> int:
    return round(amount.scaleb(MONEY_DIGITS))


@lru_cache(4096)
def _utc_month(time_ms: int) -> Month:
    return format_time(time_ms)[:7]


@lru_cache(4096)  # so that a million charges share their equal parts
def _whole_hours(start_ms: int, end_ms: int) -> tuple[int, int]:
    return floor_to(start_ms, HOUR_MS), ceil_to(max(end_ms, start_ms + 1), HOUR_MS)
