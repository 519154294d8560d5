"""The ledger as a data frame, on both databases."""

import re
import sys
from datetime import date
from decimal import Decimal

import polars as pl
import pytest

from common.errors import FallowError
from fallow.frames import read_ledger
from tests.sinks.ledger.statements import booked, statement
from tests.sinks.ledger.two_months import OCTOBER, two_months
from tests.support.command import write_config
from tests.support.paths import ROOT


def test_a_frame_is_the_parquet_export(ledger, exported):
    frame = read_ledger(two_months(ledger).location, month="2026-10")

    assert frame.height == 8
    assert frame.equals(pl.read_parquet(exported(ledger, "a.parquet", OCTOBER)))


def test_a_frames_range_is_in_the_billing_time_zone(new_ledger):
    hours = (statement(start=f"2026-09-30T{hour}:00:00Z") for hour in (21, 22, 23))
    location = booked(new_ledger("Europe/Berlin"), *hours).location

    frame = read_ledger(
        location, start=date(2026, 10, 1), end="2026-09-30T23:00Z", clusters="lab", columns="period_start"
    )

    assert frame.columns == ["period_start"]
    assert frame["period_start"].dt.hour().to_list() == [22, 22]


def test_the_example_in_the_docs(ledger, out, monkeypatch):
    page = (ROOT / "docs" / "exports.md").read_text()
    key = "file" if two_months(ledger).is_sqlite else "url"
    write_config(out, ledger={key: ledger.location})
    monkeypatch.chdir(out)

    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})

    assert ("red", "USD", Decimal("1.168666666")) in names["by_team"].rows()
    assert names["idle"].to_dict() == {("lab", "USD"): Decimal("1.503999999")}


def test_a_pandas_frames_amounts_take_arithmetic_and_stay_exact(ledger):
    booked(ledger, statement(price="1"), statement(node="n2", price=None, team="blue"))

    frame = read_ledger(ledger.location, frame="pandas")

    assert list(frame.gpu_seconds / 3600) == [1, 2, 1, 2]
    red = frame.groupby("team")[["cost", "gpu_seconds"]].sum().loc[["red"]]
    assert list(red.cost / (red.gpu_seconds / 60 / 60) * 730) == [Decimal("243.33333309")]
    assert (frame.cost.sum(), list((frame.cost * 2).isna())) == (1, [False, False, True, True])


def test_a_frame_that_cannot_be_had_gets_a_message(ledger, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(FallowError, match="Run `pip install pyarrow`"):
        read_ledger(ledger.location, frame="pandas")
    monkeypatch.setitem(sys.modules, "pandas", None)
    for options, message in (
        ({"frame": "pandas"}, "pandas is not installed"),
        ({"frame": "excel"}, "must be 'polars' or 'pandas'"),
        ({"month": "September"}, "not a month such as 2026-09"),
        ({"month": "2026-09", "start": "2026-09-01"}, "but not both"),
        ({"columns": ["price"]}, "no column price"),
        ({"clusters": ["nowhere"]}, "no cluster nowhere"),
    ):
        with pytest.raises(FallowError, match=message):
            read_ledger(ledger.location, **options)
