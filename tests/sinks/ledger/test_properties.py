"""What must hold across month ends, clock changes, price changes in mid-hour and repeated delivery."""

import csv
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import openpyxl
import polars as pl
from hypothesis import HealthCheck, given, settings

from common.times import format_time
from fallow.frames import read_ledger
from sinks.ledger.dimensions import Dimension
from sinks.ledger.exports.export import export
from sinks.ledger.exports.formats import FileFormat
from sinks.ledger.selection import Selection
from sinks.ledger.store import Ledger
from tests.sinks.ledger.histories import CLUSTERS, World, histories, ranges
from tests.sinks.ledger.statements import lines_of, report_of, verdict_of
from tests.sinks.ledger.workbooks import SUMMARIES

NODE_HOUR_MICROSECONDS = 3 * 3600 * 10**6


def played(world, uses, steps):
    """Returns the closed month as it was just after its close, or None."""
    frozen = None
    for name, argument in [*(("use", each) for each in uses), *steps]:
        getattr(world, name)(argument)
        if world.is_closed and frozen is None:
            frozen = month_of(world.ledger, world.month)
    world.book(world.ledger)
    return frozen


def month_of(ledger, month):
    entries = [line for line in lines_of(ledger, "billing_month", "*") if line[0] == month]
    return entries, report_of(ledger, "team", "outcome", month=month).rows


def check_groupings(ledger, nanos, microseconds=None, **period):
    cents = (Decimal(nanos) / 10**9).quantize(Decimal("0.01"))
    groupings = [
        *(([each], "platform") for each in Dimension),
        (["workload", "day"], "gpu-hours"),
        (["team"], "even"),
    ]
    for by, overhead in groupings:
        report = report_of(ledger, *by, overhead=overhead, compare=False, **period)
        for rows in (report.rows, report.totals):
            assert (sum(row.figures.nanos for row in rows), sum(row.cost for row in rows)) == (
                nanos,
                cents,
            ), by
            assert microseconds in (None, sum(row.figures.microseconds for row in rows)), by


def check_exports(ledger, folder, month, nanos):
    def written(name, wanted=None):
        export(ledger, Selection(month), folder / name, wanted)
        return folder / name

    def column(path, name):
        with path.open(newline="", encoding="utf-8-sig") as file:
            return [Decimal(row[name] or 0) for row in csv.DictReader(file)]

    cost = Decimal(nanos) / 10**9
    assert sum(column(written("a.csv"), "cost")) == cost
    assert sum(column(written("focus.csv", FileFormat.FOCUS), "EffectiveCost")) == cost
    assert pl.read_parquet(written("a.parquet"))["cost"].sum() == cost
    assert read_ledger(ledger.location, month=month)["cost"].sum() == cost
    assert (
        sum(each or 0 for billed, each in lines_of(ledger, "billing_month", "cost_nanos") if billed == month)
        == nanos
    )

    lines = []
    for sheet in openpyxl.load_workbook(written("a.xlsx")).worksheets[len(SUMMARIES) :]:
        rows = list(sheet.values)
        head = next(index for index, row in enumerate(rows) if "Cost" in row)
        lines += [row[rows[head].index("Cost")] for row in rows[head + 1 :] if row[0] != "Total"]
    assert sum(Decimal(str(each)) for each in lines if each not in (None, "unpriced")) == cost.quantize(
        Decimal("0.01")
    )


# The same examples in each run. `--hypothesis-seed` draws others.
@settings(max_examples=12, derandomize=True, suppress_health_check=list(HealthCheck))
@given(history=histories, hours=ranges)
def test_everything_adds_up_a_close_holds_and_the_topics_rebuild_it_all(new_location, history, hours):
    zone, uses, steps = history
    with TemporaryDirectory() as name, closing(Ledger(new_location(), zone)) as ledger:
        world = World(ledger, Path(name), zone)
        with closing(world.bus):
            frozen = played(world, uses, steps)
            assert verdict_of(ledger).faults == []
            assert frozen in (None, month_of(ledger, world.month))

            check_groupings(ledger, sum(world.nanos.values()), len(world.nanos) * NODE_HOUR_MICROSECONDS)
            start, end = hours[0], sum(hours)
            within = [nanos for key, nanos in world.nanos.items() if start <= key[2] < end]
            period = {"start": format_time(world.ms(start)), "end": format_time(world.ms(end))}
            check_groupings(ledger, sum(within), len(within) * NODE_HOUR_MICROSECONDS, **period)
            for month in (world.month, world.month_of(40)):
                check_groupings(ledger, world.billed[month], month=month)
                check_exports(ledger, Path(name), month, world.billed[month])

            with closing(Ledger(new_location(), zone)) as rebuilt:
                world.book(rebuilt, CLUSTERS[::-1])
                assert lines_of(rebuilt) == lines_of(ledger)
                assert verdict_of(rebuilt) == verdict_of(ledger)
                assert frozen in (None, month_of(rebuilt, world.month))
