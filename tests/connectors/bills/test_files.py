"""Simulated bills in the shapes that clouds and spreadsheets give them."""

import gzip
from datetime import datetime
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from common.errors import FallowError
from connectors.bills import files
from connectors.bills.bill import read_parts
from tests.connectors.bills.simulated import INSTANCE, a2, covered, focus, write

ROWS = [focus("1.006"), focus("0.503", 1, used="0.5"), focus("1.5E-7", resource="a-bucket")]


def read(*paths):
    parts = [part.sums for part in read_parts(paths, {INSTANCE})]
    return sum(each.total_nanos for each in parts), [
        c for each in parts for c in each.instances[INSTANCE].charges
    ]


@pytest.fixture
def clean(tmp_path):
    return write(tmp_path / "clean.csv", ROWS)


def rewritten(path, change):
    changed = path.with_name("changed.csv")
    changed.write_text(change(path.read_text()), encoding="utf-8")
    return changed


def german(text):
    return text.replace(",", ";").replace("g5.xlarge", "g5*").replace(".", ",").replace("*", ".xlarge")


@pytest.mark.parametrize(
    "change",
    [
        german,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "September's bill,,\n\n" + text + ",,,,\n\n",
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: text.replace("EffectiveCost", "effective cost").replace(INSTANCE, INSTANCE.upper()),
        lambda text: text.replace(":00Z", "").replace("17T", "17 "),
        lambda text: text + "\ufeff" + text.splitlines()[0],
    ],
)
def test_a_saved_sheet_reads_as_the_export(clean, change):
    assert read(rewritten(clean, change)) == read(clean)
    assert read(clean)[0] == 1_509_000_150


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("2026-09-17T", "9/17/26 "), ":2: ChargePeriodStart: .* a spreadsheet"),
        (lambda text: text.replace("T00:00:00Z", "").replace("T01:00:00Z", ""), "cut the times off"),
        (lambda text: text.replace("1.006", "$1.01"), r":2: EffectiveCost: '\$1.01' is not a plain number"),
        (lambda text: text.replace("1.006", "NaN"), "is not a plain number"),
        (lambda text: text.replace("1.006", "1e999"), "is not a plain number"),
        (lambda text: text.replace("1.006", '"1,006"'), ":2: EffectiveCost: '1,006' could be thousands"),
        (lambda text: german(text).replace("1,006", "1.006"), "'1.006' could be thousands"),
        (lambda text: german(text).replace("0,503", "0.503"), "does not have this file's decimal mark"),
        (lambda text: text.replace("1.006", "1,006"), ":2: 11 cells, but the header has 10"),
        (
            lambda text: text + "Total,,,,,,,,1.51\n",
            ":5: ChargePeriodStart is empty. Remove any row of totals",
        ),
        (lambda text: text.replace("Simulated", '"Simulated', 1), "not CSV"),
        (lambda text: text.replace("BilledCost", "effective_cost"), "two columns give EffectiveCost"),
        (lambda text: text.splitlines()[0], "has a header, but no lines"),
        (lambda text: "", "no header with the columns of FOCUS"),
    ],
)
def test_a_spoiled_sheet_names_the_cause(clean, change, message):
    with pytest.raises(FallowError, match=message):
        read(rewritten(clean, change))


@pytest.mark.parametrize("number", [float, Decimal])
def test_parquet_reads_as_csv(clean, number):
    def typed(row):
        times = {key: datetime.fromisoformat(row[key]) for key in ("ChargePeriodStart", "ChargePeriodEnd")}
        numbers = {key: number(row[key]) for key in ("EffectiveCost", "ConsumedQuantity")}
        return row | times | numbers | {"ChargeClass": None, "Tags": [{"key": "team", "value": "a"}]}

    path = clean.with_name("bill.snappy.parquet")
    table = pyarrow.Table.from_pylist([typed(row) for row in ROWS])
    pyarrow.parquet.write_table(table, path, use_deprecated_int96_timestamps=number is float)
    assert read(path) == read(clean)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(FallowError, match=r"cannot read .* as Parquet"):
        read(path)


@pytest.mark.parametrize(
    ("column", "kind"),
    [
        ("ChargePeriodStart", pyarrow.timestamp("ns", "UTC")),
        ("ChargePeriodStart", pyarrow.timestamp("ms", "Europe/Berlin")),
        ("ChargePeriodStart", pyarrow.timestamp("us", "+05:30")),
        ("EffectiveCost", pyarrow.decimal128(38, 18)),
        ("EffectiveCost", pyarrow.float32()),
        ("ResourceId", pyarrow.binary()),
        ("ResourceId", pyarrow.dictionary(pyarrow.int32(), pyarrow.string())),
        ("Tags", pyarrow.json_()),
    ],
)
def test_a_parquet_column_may_have_any_fitting_type(clean, monkeypatch, column, kind):
    monkeypatch.setattr(files, "_PARQUET_ROWS_AT_ONCE", 2)
    assert read(with_type(clean.parent / "month=09" / "part[1].parquet", column, kind)) == read(clean)


def test_a_parquet_decimal_may_be_too_wide_only_if_it_is_not_read(clean):
    path, wide = clean.with_name("bill.parquet"), pyarrow.decimal256(76, 38)
    assert read(with_type(path, "ListCost", wide)) == read(clean)
    with pytest.raises(FallowError, match="EffectiveCost has over 38 digits"):
        read(with_type(path, "EffectiveCost", wide))


def test_a_parquet_fault_names_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PARQUET_ROWS_AT_ONCE", 2)
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([*ROWS[:1] * 3, focus("$1")]), tmp_path / "a.parquet"
    )
    with pytest.raises(FallowError, match=r"a\.parquet:4: EffectiveCost"):
        read(tmp_path)


def with_type(path, column, kind):
    texts = {
        key: pyarrow.array(str((row | {"Tags": "{}", "ListCost": 0})[key]) for row in ROWS)
        for key in [*ROWS[0], "Tags", "ListCost"]
    }
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(texts | {column: texts[column].cast(kind)}), path)
    return path


def test_a_folder_of_parts_reads_as_one_file(clean, tmp_path):
    folder = tmp_path / "export"
    first = write(folder / "BILLING_PERIOD=2026-09" / "part-1.csv", ROWS[:1])
    second = write(tmp_path / "part-2.csv", ROWS[1:])
    (first.parent / "part-2.csv.gz").write_bytes(gzip.compress(second.read_bytes()))
    (folder / "Manifest.json").write_text("{}")
    assert read(folder) == read(folder, first, first) == read(clean)
    (folder / "part-3.csv.zip").write_bytes(b"PK")
    with pytest.raises(FallowError, match=r"part-3\.csv\.zip is an archive"):
        read(folder)


def test_missing_and_cut_files(clean, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(clean.read_bytes())[:-10])
    for name, message in [("empty", "holds no"), ("a.csv", "No such file"), ("cut.csv.gz", "cannot read")]:
        with pytest.raises(FallowError, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "header", "advice"),
    [
        (
            "a.csv",
            "Date,MeterCategory,MeterId,ResourceId,CostInBillingCurrency,BillingCurrency",
            "Azure's own.*FOCUS",
        ),
        ("a.csv", "UsageDateTime,MeterCategory,InstanceId,PreTaxCost,Currency", "Azure's own.*FOCUS"),
        ("a.csv", "billing_account_id,sku.description,usage_start_time,cost,currency", "Google's own.*FOCUS"),
        ("a.csv", "Service description,SKU description,Usage start date,Cost ($)", "Google's own.*FOCUS"),
        ("a.parquet", "billing_account_id,sku,usage_start_time,usage_end_time,cost", "Google's own.*FOCUS"),
        ("a.json", '{"billing_account_id": "1"}', "Google's own.*FOCUS"),
    ],
)
def test_a_clouds_own_export_is_told_which_to_make(tmp_path, name, header, advice):
    (path := tmp_path / name).write_text(header + "\n")
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.table({each: ["1"] for each in header.split(",")}), path)
    with pytest.raises(FallowError, match=advice):
        read(path)


def test_googles_credits_are_read_from_nested_parquet(tmp_path):
    credits = [
        {"Name": "it's one", "Amount": Decimal("-2.93"), "Id": None, "Type": "COMMITTED_USAGE_DISCOUNT"}
    ]
    table = pyarrow.Table.from_pylist([covered(a2(0)[0]) | {"x_Credits": credits}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (part,) = read_parts([tmp_path], ())
    assert [(each.pool.family, each.quantity, each.nanos) for each in part.sums.covered] == [
        ("a100", 3600, 2_930_000_000)
    ]
