"""Rate cards as people save them give the same prices as a clean one, or a message."""

import gzip
import json
import re
from datetime import date, datetime
from decimal import Decimal
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from openpyxl import Workbook
from openpyxl.styles import Font

from common.errors import FallowError
from common.times import LATEST_MS, format_time, parse_time
from connectors.prices import card, price_book, price_of
from schemas.records.prices import PriceRule
from schemas.settings.config import Settings
from tests.support.command import fallow, write_config

TYPE = "node.kubernetes.io/instance-type"
CAPACITY = "karpenter.sh/capacity-type"
G5 = {TYPE: "g5.xlarge"}
HEAD = "Instance type,Price per hour"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(*contents, **settings):
    names = [f"card{index or ''}" for index in range(len(contents))]
    for name, content in zip(names, contents, strict=True):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    settings.setdefault("exchange_rates", {"EUR": Decimal(2)})
    return Settings(rate_cards=names, **settings)


def rates(content, **settings):
    return price_book(load(content, **settings)).rows


def cost(settings, labels, at="2026-09-17"):
    found = price_of(labels, 4, parse_time(at), settings)
    return found and found.node_hour


def xlsx(change=None, **tabs):
    book = Workbook()
    book.remove(book.active)
    for name, rows in tabs.items():
        tab = book.create_sheet(name)
        for row in rows:
            tab.append(row)
    if change:
        change(book.worksheets[0])
    book.save(data := BytesIO())
    return data.getvalue()


def edited(data, old, new):
    with ZipFile(BytesIO(data)) as source, ZipFile(out := BytesIO(), "w", ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, re.sub(old, new, source.read(name)))
    return out.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        f"{HEAD}\ng5.xlarge,1.006\np5.48xlarge,1234.5\n",
        "\ufeffINSTANCE TYPE;PRICE PER HOUR\r\nG5.XLARGE;1,006\r\nP5.48XLARGE;1.234,50\r\n",
        "instance_type\tusd_per_hour\ng5.xlarge\t1.006\np5.48xlarge\t1,234.50\n",
        'Rate card\nHourly\n,,\n,InstanceType,Price\n,g5.xlarge,$1.006\n,p5.48xlarge,"$1,234.50"\n',
        "sep=;\nInstanztyp;Preis pro Stunde (€)\ng5.xlarge;0,503\np5.48xlarge;617,25 €\nTotal;617,753\n",
        "SKU|Rate|Unit|Currency\ng5.xlarge|1.006|1 Hour|usd\np5.48xlarge|617.25|node-hour|EUR\n",
        f"{HEAD}\ng5.xlarge,0.503\np5.48xlarge,617.25\nAll prices are in EUR,\n",
        "VM size;Cost\ng5.xlarge;US$ 1,006/hr\np5.48xlarge;1\u202f234,5 USD per hour\n",
        f'{TYPE},"Price\nper hour",Notes,Notes\ng5.xlarge,1.006,"a, b",\np5.48xlarge,1.2345E+3,,\n',
        f"{HEAD},vCPUs,GPUs,GPU,Monthly cost,Price per GPU hour\ng5.xlarge,1.006,4,1,A10G,734,1.01\n"
        "p5.48xlarge,1234.5,192,8,H100,901185,154.31\n",
        f"{HEAD}\ng5.xlarge,1.006\n{HEAD}\np5.48xlarge,1234.5\ng5.xlarge,1.0060\n",
    ],
)
def test_the_same_card_saved_in_many_ways(text):
    settings = load(text)
    assert (cost(settings, G5), cost(settings, {TYPE: "p5.48xlarge"})) == ("1.006", "1234.5")
    assert price_of(G5, 1, 0, settings).source == "card"


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("2026-02-01", "2026-03-31"),
        ("01.02.2026", "31.03.2026"),
        ("01/02/2026", "31/03/2026"),
        ("2/1/26", "3/31/26"),
        ("1-Feb-26", "March 31, 2026"),
        ("2026/02/01 00:00:00", "2026/03/31 23:59:59"),
        ("2026-02-01T01:00+01:00", "3/31/2026 11:59 PM"),
    ],
)
def test_dates(start, end):
    (rate,) = rates(f"Instance type;Price per hour;Valid from;Valid to\ng5.xlarge;1;{start};{end}")
    assert (rate.from_ms, rate.until_ms) == (parse_time("2026-02-01"), parse_time("2026-04-01"))


@pytest.mark.parametrize("end", ["", "-", "open", "31.12.9999", "9999-12-31 23:59:59"])
def test_no_end(end):
    assert rates(f"{HEAD},Until\ng5.xlarge,1,{end}")[0].until_ms == LATEST_MS


@pytest.mark.parametrize("order", [1, -1])
def test_the_narrowest_row_wins_in_any_order(order):
    rows = [
        "*,*,*,*,1",
        "*,*,A100,*,2",
        "*,*,NVIDIA A100 80GB,*,3",
        "g5.xlarge,*,*,*,4",
        "g5.xlarge,eu-west-1,*,*,5",
        "*,*,*,On-Prem,6",
    ]
    settings = load(
        "\n".join(["Instance type,Region,GPU model,label:fleet,USD per GPU hour", *rows[::order]])
    )
    product = "nvidia.com/gpu.product"
    nodes = [
        {product: "NVIDIA-A10"},
        {product: "NVIDIA-A100-SXM4-40GB"},
        {product: "NVIDIA-A100-SXM4-80GB"},
        {"beta.kubernetes.io/instance-type": "g5.xlarge", product: "NVIDIA-A100-SXM4-80GB"},
        G5 | {"topology.kubernetes.io/region": "eu-west-1"},
        {"fleet": "on-prem"},
    ]
    assert [cost(settings, labels) for labels in nodes] == ["4", "8", "12", "16", "20", "24"]


@pytest.mark.parametrize(
    "content",
    [
        f"{HEAD},Purchase\ng5.xlarge,2,Reserved 1yr\ng5.xlarge,1,SPOT\ng5.xlarge,3,On Demand",
        f"{HEAD},Spot,Committed\ng5.xlarge,2,no,yes\ng5.xlarge,1,yes,\ng5.xlarge,3,no,no",
        "Instance type,1yr reserved $/h,Spot $/h,On-demand $/h\ng5.xlarge,2,1,3\ng6.xlarge,n/a,-,5",
        xlsx(
            **{
                tab: [HEAD.split(","), ["g5.xlarge", n]]
                for n, tab in enumerate(["Spot", "Reserved", "Rates"], 1)
            }
        ),
    ],
    ids=["column", "flags", "columns", "sheets"],
)
def test_a_node_takes_the_price_for_how_it_is_bought(content):
    settings = load(content)
    assert [cost(settings, G5 | {CAPACITY: each}) for each in ("spot", "reserved", "on-demand")] == [
        "1",
        "2",
        "3",
    ]


def test_owned_hardware_is_committed():
    found = price_of({"pool": "lab"}, 8, 0, load("Pool,Purchase,Price per GPU hour\nlab,owned,1.4"))
    assert (found.node_hour, found.committed, found.name) == ("11.2", True, "node pool=lab, committed")


def test_rules_come_before_cards_and_a_later_card_may_supersede():
    cards = f"{HEAD}\ng5.xlarge,1\ng6.xlarge,1", f"{HEAD},From\ng5.xlarge,2,\ng5.xlarge,3,2027-01-01"
    settings = load(*cards, prices=[PriceRule({TYPE: "g6.xlarge"}, node_hour=Decimal(9))])
    assert (cost(settings, G5), cost(settings, G5, "2027-01-01")) == ("1", "3")
    assert cost(settings, {TYPE: "g6.xlarge"}) == "9"
    assert price_of({TYPE: "g4dn.xlarge"}, 1, 0, settings).source == "list"


def test_a_name_does_not_depend_on_the_line_or_the_file():
    first = price_of(G5, 1, 0, load(f"{HEAD}\ng5.xlarge,1"))
    assert first == price_of(G5, 1, 0, load(f"{HEAD}\nx,1", f"Title\n{HEAD}\ny,2\ng5.xlarge,1"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f'{HEAD}\ng5.xlarge,"1,234"',
            "card:2: Price per hour: '1,234' could be thousands .* 1234, or 1,2340",
        ),
        ("SKU;Price per hour\na;1,234", "could be thousands"),
        ("SKU;Price per hour\na;1.234", "could be thousands"),
        ("SKU\tPrice per hour\na\t1.234\nb\t0,5", "card:2: .*could be thousands"),
        (f"{HEAD}\ng5.xlarge,1,006", "card:2: 3 cells, but the header has 2"),
        (f"{HEAD},Notes\ng5.xlarge,1,006", "'1' is followed by '006'"),
        (f"{HEAD}\ng5.xlarge,1.2.3", "is not a number"),
        (f"{HEAD}\ng5.xlarge,-1", "is not a price of 0 or more"),
        (f"{HEAD}\ng5.xlarge,\u22121", "is not a price of 0 or more"),
        (f"{HEAD}\ng5.xlarge,($1.00)", "is not a price of 0 or more"),
        (f"{HEAD}\ng5.xlarge,40%", "is not a price"),
        (f"{HEAD}\ng5.xlarge,1-2", "is not a price"),
        (f"{HEAD}\ng5.xlarge,1e12", "out of range"),
        (f"{HEAD}\n,USD/h\ng5.xlarge,1", "card:2: Price per hour: 'USD/h' is not a price"),
        (f"In cents\n{HEAD}\ng5.xlarge,100", "says 'cents'"),
        (f"{HEAD},From\ng5.xlarge,1,01/02/2026", "card:2: From: '01/02/2026' .* 2026-02-01, or 2026-01-02"),
        (f"{HEAD},From\ng5.xlarge,1,46023", "format the cell as a date"),
        (f"{HEAD},From\ng5.xlarge,1,2026-02-30", "is not a date"),
        (f"{HEAD},To\ng5.xlarge,1,2026-09-30 00:00", "the start or the end of that day"),
        (f"{HEAD},From,To\ng5.xlarge,1,2026-09-30,2026-01-01", "card:2: it ends"),
        (f"{HEAD}\ng5.xlarge,£1", r"card:2: the price is in GBP.*exchange_rates: \{GBP: RATE\}"),
        (f"{HEAD},Currency\ng5.xlarge,€1,USD", "in EUR and in USD"),
        (f"{HEAD}\ng5.xlarge,1\nG5.XLARGE,2", "card:3: .* 2 USD per node here, and 1 USD per node at card:2"),
        (f"{HEAD},Price per GPU hour\ng5.12xlarge,4,2", "two prices for one thing"),
        ("Instance type,Price\ng5.xlarge,1", "card:2: Price: '1' leaves it unclear for how long"),
        ("GPU model,Price per hour\nA100,1", "unclear whether it is for a node or a GPU"),
        (f"{HEAD}\ng5.xlarge,730/month", "unclear for how long"),
        ("Instance type,Price per month\ng5.xlarge,730", "card:2: Price per month: '730' is for a month"),
        (f"{HEAD},OS\ng5.xlarge,1,Linux", "card:2: OS: 'Linux' could narrow the row.*`label:os`.*`# OS`"),
        ("GPU model,GPUs,Price per node hour\nA100,8,30", "GPUs: '8' could narrow the row"),
        ("Name,Price per node hour\ng5.xlarge,1", "does not say which nodes"),
        (f"{HEAD},Region\ng5.xlarge,1,US East (Ohio)", "is no label's value"),
        (f"{HEAD},Region\ng5.xlarge,1,a\n,2,b", "card:3: Instance type is empty.*same as above"),
        (f"{HEAD}\ng5.xlarge,1\n,1", "card:3: Instance type is empty"),
        (f"{HEAD},Purchase\ng5.xlarge,1,non-spot", "is not one of on-demand, spot and committed"),
        (f"{HEAD}\ng5.xlarge,1\nSpot,\ng6.xlarge,1", "may be a spot price"),
        (f"{HEAD}\ng5.xlarge,1 €".encode("cp1252"), "card:2: this line is not UTF-8"),
        (f"In €\n{HEAD}\ng5.xlarge,1".encode("cp1252"), "the header or title is not UTF-8"),
        ("a,b\n1,2", "has no header with a price"),
        (HEAD, "has no row with a price"),
        ("", "card is empty"),
        (b"PK\x03\x04 cut off", "not a workbook that can be read"),
    ],
)
def test_what_is_unclear_is_refused(text, message):
    with pytest.raises(FallowError, match=message):
        rates(text)


def test_a_dollar_sign_needs_its_code_where_the_books_are_in_another_currency():
    euros = {"currency": "EUR", "exchange_rates": {"USD": Decimal("0.5")}}
    with pytest.raises(
        FallowError, match=r"card:2: Price per hour: '\$4' is in \$.*books in EUR.*such as USD"
    ):
        rates(f"{HEAD}\ng5.xlarge,$4", **euros)
    assert cost(load(f"{HEAD} (USD)\ng5.xlarge,$4", **euros), G5) == "2"
    assert cost(load(f"Prices in USD\n{HEAD}\ng5.xlarge,$4", **euros), G5) == "2"
    assert cost(load(f"{HEAD}\ng5.xlarge,4", **euros), G5) == "4"


def test_what_is_passed_over_is_noted():
    assert price_book(load(f"Valid from 1 May\n{HEAD}\ng5.xlarge,1\ng6.xlarge,n/a")).notes == [
        "card: lines that give no price: 4.",
        "card: the date in the title is not used. Add a Valid from column for that.",
    ]


def test_a_workbook_with_formats_merged_cells_and_other_sheets():
    def dress(tab):
        tab.merge_cells("A3:A4")
        tab["C3"].number_format = "#,##0.00\\ [$€-407]"
        tab["C4"].number_format = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)'
        tab.parent["Old"].sheet_state = "hidden"

    rows = [
        ["GPU rates"],
        ["Instance type", "Valid from", "Price per hour"],
        ["g5.xlarge", date(2026, 1, 2), 1.006],
        [None, datetime.fromisoformat("2026-03-04T14:30"), 0.1 + 0.2],
    ]
    book = price_book(load(xlsx(dress, Rates=rows, About=[["Ask finance"]], Old=[HEAD.split(","), ["a", 1]])))
    assert [(rate.place, rate.match, format_time(rate.from_ms), rate.node_hour(1)) for rate in book.rows] == [
        ("card[Rates]:3", {"instance type": "g5.xlarge"}, "2026-01-02T00:00:00Z", "2.012"),
        ("card[Rates]:4", {"instance type": "g5.xlarge"}, "2026-03-04T14:30:00Z", "0.3"),
    ]
    assert [note.partition(",")[0] for note in book.notes] == [
        "card[About] is not read",
        "card[Old] is not read",
    ]


def test_a_formula_counts_by_its_saved_result():
    data = xlsx(Rates=[HEAD.split(","), ["g5.xlarge", "=730/365"]])
    assert rates(edited(data, rb"<v ?/>|<v></v>", b"<v>2</v>"))[0].amount == 2
    for uncalculated in (data, edited(data, rb"<v ?/>|<v></v>", b"<v>0</v>")):
        with pytest.raises(FallowError, match=r"card\[Rates\]:2: .* formula with no saved result"):
            rates(uncalculated)


def test_limits(monkeypatch):
    small = xlsx(Rates=[HEAD.split(","), *([f"t{n}", 1] for n in range(30))])
    monkeypatch.setattr(card, "MAX_ROWS", 3)
    for content, message in [
        (b" " * (card.MAX_BYTES + 1), "larger than 8 MiB"),
        (gzip.compress(HEAD.encode() + (b"\n" + b" " * 1023) * 9000), "larger than 8 MiB"),
        (edited(small, b"<sheetData>", b"<sheetData>" + b" " * 2**25), "32 MiB when unpacked"),
        (HEAD + "\na,1" * 4, "card:5: a rate card may have 3 rows"),
        (small, "a workbook may have"),
    ]:
        with pytest.raises(FallowError, match=message):
            rates(content)


def test_the_command_lists_prices_as_understood(tmp_path):
    (tmp_path / "rates.csv").write_text("GPU model;€ per GPU hour;Until\nH100;2,50;31.12.2026\n", "utf-8")
    config = write_config(
        tmp_path, prices=[{"node_hour": 1}], rate_cards=["rates.csv"], exchange_rates={"EUR": "1.08"}
    )
    assert json.loads(fallow("prices", "-c", config, "-o", "json").stdout)["prices"][1] == {
        "name": "gpu model=H100 (EUR at 1.08)",
        "source": "card",
        "where": "rates.csv:2",
        "match": {"gpu model": "H100"},
        "purchase": "on-demand",
        "per": "gpu",
        "per_hour": "2.7",
        "as_written": {"amount": "2.5", "currency": "EUR"},
        "from": None,
        "until": "2027-01-01T00:00:00Z",
    }
    assert re.search(r"prices\[0\] +any node +always +node +1\n", fallow("prices", "-c", config).stdout)


def test_a_broken_card_stops_only_what_needs_prices(tmp_path):
    config = write_config(tmp_path, rate_cards=["missing.csv"])
    assert fallow("topics", "-c", config).returncode == 0
    for command in (["prices"], ["replay", tmp_path, "--out", "out"]):
        failed = fallow(*command, "-c", config)
        assert failed.returncode == 1
        assert "cannot read the rate card missing.csv" in failed.stderr


@pytest.mark.parametrize(
    ("product", "node_hour"),
    [
        ("NVIDIA-A100-SXM4-80GB-MIG-3g.40gb", "8"),
        ("NVIDIA-A100-80GB-PCIe-MIG-1c.3g.40gb-SHARED", "8"),
        ("NVIDIA-A100-SXM4-40GB-MIG-3g.20gb", "4"),
        ("NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", "20"),
        ("NVIDIA-H100-80GB-HBM3-MIG-1g.10gb", "12"),
    ],
)
def test_a_mig_profiles_memory_is_not_the_cards(product, node_hour):
    rows = "A100 40GB,1\nA100 80 GB,2\nH100,3\nH100 40GB,4\nH100 MIG 3g.40gb,5\n"
    settings = load(f"GPU model,Price per GPU hour\n{rows}")
    assert cost(settings, {"nvidia.com/gpu.product": product}) == node_hour


@pytest.mark.parametrize(
    ("content", "currency"),
    [
        (f"All prices in Canadian dollars\n{HEAD}\ng5.xlarge,$1.50\n", "CAD"),
        (f"{HEAD}\ng5.xlarge,1.50\nPrix en dollars canadiens\n", "CAD"),
        (f"{HEAD} (New Zealand dollars)\ng5.xlarge,1.50\n", "NZD"),
        (f"{HEAD},Currency\ng5.xlarge,1.50,Swiss francs\n", "CHF"),
        (f"Prices in pounds sterling\n{HEAD}\ng5.xlarge,1.50\n", "GBP"),
        (f"Rates in Japanese yen\n{HEAD}\ng5.xlarge,1.50\n", "JPY"),
        (f"Rates in TRY\n{HEAD}\ng5.xlarge,1.50\n", "TRY"),
        (f"In U.S. dollars\n{HEAD}\ng5.xlarge,1.50\n", "USD"),
        (f"Try our Canadian region, at a real discount\n{HEAD}\ng5.xlarge,1.50\n", "EUR"),
    ],
)
def test_a_currency_may_be_named_in_words(content, currency):
    (rate,) = rates(content, currency="EUR", exchange_rates={currency: Decimal(1)})
    assert (rate.amount, rate.currency) == (Decimal("1.5"), currency)


@pytest.mark.parametrize("words", ["Jamaican dollars", "pesos", "kroner", "Egyptian pounds"])
def test_a_currency_that_the_words_leave_open_is_refused(words):
    with pytest.raises(FallowError, match="code"):
        rates(f"All prices in {words}\n{HEAD}\ng5.xlarge,1.50\n")


def test_what_is_hidden_or_struck_through_is_passed_over_with_a_note():
    def dress(tab):
        tab.row_dimensions[3].hidden = True
        tab.row_dimensions[7].hidden, tab.row_dimensions[7].outlineLevel = True, 1
        for place in "A4", "C5", "D6":
            tab[place].font = Font(strike=True)

    rows = [[f"t{line}", line, 1, "old"] for line in range(2, 8)]
    book = price_book(load(xlsx(dress, Rates=[[*HEAD.split(","), "Spot price per hour", "Notes"], *rows])))

    kinds = [(rate.match["instance type"], rate.kind) for rate in book.rows]
    assert [name for name, kind in kinds if kind == "on-demand"] == ["t2", "t5", "t6", "t7"]
    assert [name for name, kind in kinds if kind == "spot"] == ["t2", "t6", "t7"]
    assert book.notes == [
        "card[Rates]: lines that are not read, as they are hidden: 3.",
        "card[Rates]: lines that are read, though a filter or a closed group hides them: 7.",
        "card[Rates]: lines in which what is struck through is not read: 4, 5.",
    ]


def test_a_filter_that_was_left_on_loses_no_price():
    def dress(tab):
        tab.auto_filter.ref = "A1:B3"
        tab.auto_filter.add_filter_column(0, ["a"])
        tab.row_dimensions[3].hidden = tab.row_dimensions[4].hidden = True
        tab.column_dimensions["B"].hidden = True

    book = price_book(load(xlsx(dress, Rates=[HEAD.split(","), ["a", 1], ["b", 2], ["c", 3]])))

    assert [rate.amount for rate in book.rows] == [1, 2]
    assert "card[Rates]: columns that are read, though hidden: Price per hour." in book.notes
