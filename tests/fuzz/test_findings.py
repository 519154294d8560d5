"""What fuzzing has found, each as the one change that shows it."""

import asyncio
import json
from base64 import b64encode
from functools import reduce
from io import BytesIO
from operator import getitem
from zipfile import ZipFile

import pyarrow.parquet
import pytest

from common.errors import FallowError
from connectors.bills.bill import read_parts
from connectors.kubernetes.parsing import parse_object
from fallow.config import load_settings
from schemas.records.samples import pack_values
from tests.connectors.bills import simulated
from tests.fuzz import slack_target
from tests.fuzz.cluster import cluster, json_lines
from tests.fuzz.file_targets import price_with, workbook_parts
from tests.fuzz.pipeline import fold, read, write
from tests.fuzz.record_targets import fold_with, records_of
from tests.support.objects import GPU

HUGE = 2**64


def set_in(document, path, value):
    reduce(getitem, path[:-1], document)[path[-1]] = value


def fold_changed(short_name, kind, path, value):
    """Changes each record of that type that has the path. Returns the reasons of the dead letters."""
    topic = getattr(cluster().settings.topics(), short_name)
    records = records_of(topic)
    for record in records:
        if record.get("type") == kind and record.get(path[0], True):
            set_in(record, path, value)
    return {letter.reason for letter in fold_with(topic, records)}


@pytest.mark.parametrize(
    ("topic", "kind", "path", "value", "words"),
    [
        ("samples", None, ("devices", 0, "slices"), HUGE, "slices"),
        ("lifecycle", "node", ("card_slices",), HUGE, "card_slices"),
        ("lifecycle", "node", ("cards",), 10**15, "more than 25,000,000 parts"),
        ("lifecycle", "node", ("price", "node_hour"), "9" * 5000, "node_hour"),
        ("objects", "host", ("sequence",), HUGE, "sequence"),
        ("objects", "resident", ("priority",), -HUGE, "priority"),
        ("objects", "pendingpod", ("needs", "requests", "cpu"), 0, "requests"),
        ("objects", "nodepool", ("budgets", 1, "nodes"), "0.5", "nodes"),
        ("fleet", "tally", ("terms", 0, 2, 1), 5, "do not add up"),
        ("fleet", "tally", ("terms", 0, 0), 2**31, "outside its hour"),
        ("fleet", "tally", ("part_ms", 0, 1), -1, "do not add up"),
        ("fleet", "tally", ("repeats",), True, "not of one whole hour"),
        ("fleet", "found", ("event", "data", "since"), "soon", "'soon' is not a time"),
        ("relay", "found", ("event", "data", "since"), "0001-01-01T00:00:00Z", "between the years"),
    ],
    ids=lambda each: f"{each!s:.20}",
)
def test_a_record_that_a_fold_could_not_take_is_a_dead_letter(topic, kind, path, value, words):
    reasons = fold_changed(topic, kind, path, value)
    assert reasons and all(words in reason for reason in reasons)


def test_a_tally_that_repeats_an_account_is_a_dead_letter():
    topic = cluster().settings.topics().fleet
    records = records_of(topic)
    for record in (each for each in records if each["type"] == "tally"):
        record["part_ms"].append(record["part_ms"][0])
    assert {letter.reason for letter in fold_with(topic, records)} == {"the tally has an account twice"}


def test_activity_far_past_full_still_fits_in_a_checkpoint():
    topic = cluster().settings.topics().samples
    records = records_of(topic)
    for record in records:
        record["values"] = b64encode(pack_values([{"graphics": 1e15}] * len(record["devices"]))).decode()
    assert not fold_with(topic, records)


def test_a_node_that_is_cut_too_finely_costs_no_other(tmp_path):
    events = json.loads(json.dumps(cluster().events))
    node = next(each["object"] for each in events if each["object"]["metadata"]["name"] == "ivy")
    for resource, prime in {GPU: 999_983, "nvidia.com/mig-1g.5gb": 999_979}.items():
        node["metadata"]["labels"][f"{resource}.replicas"] = node["status"]["allocatable"][resource] = str(
            prime
        )
    log, _, _ = read(tmp_path, cluster().files() | {"cluster.jsonl": json_lines(events)})
    (reason,) = {letter.reason for letter in fold(log)}
    assert "more than 25,000,000 parts" in reason
    booked = {json.loads(each)["data"].get("node") for each in log[cluster().settings.topics().ledger]}
    assert {"ash", "oak", "fir"} <= booked


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("Pod", ("spec", "priority")),
        ("Workload", ("spec", "priority")),
    ],
)
def test_a_number_past_32_bits_is_a_fault_of_its_object(kind, path):
    obj = json.loads(json.dumps(next(e["object"] for e in cluster().events if e["object"]["kind"] == kind)))
    set_in(obj, path, HUGE)
    with pytest.raises(ValueError, match=path[-1]):
        parse_object(obj)


def test_a_workbook_with_a_row_far_down_is_refused(tmp_path):
    with ZipFile(data := BytesIO(), "w") as archive:
        for name, content in workbook_parts().items():
            archive.writestr(name, content.replace(b'<row r="2"', b'<row r="2147483647"'))
    with pytest.raises(FallowError, match="past line 1,048,576"):
        price_with(tmp_path, data.getvalue())


@pytest.mark.parametrize("text", [b"pricing_unit", b"BoxUsage"])
def test_parquet_that_is_not_utf_8_is_refused(tmp_path, text):
    table = pyarrow.Table.from_pylist([simulated.cur(1.5)])
    pyarrow.parquet.write_table(table, data := BytesIO(), compression="none")
    paths = write(tmp_path, {"bill.parquet": data.getvalue().replace(text, b"\xc2" + text[1:])})
    with pytest.raises(FallowError, match=r"cannot read .* as Parquet"):
        read_parts(paths, ())


@pytest.mark.parametrize("value", ["!!bool x", "!!timestamp x", '!!int ""'])
def test_a_yaml_value_that_belies_its_tag(tmp_path, value):
    with pytest.raises(FallowError, match="!! tag"):
        load_settings(*write(tmp_path, {"fallow.yaml": f"cluster: {value}"}), {})
    (letter,) = read(tmp_path, {"objects.yaml": f"kind: {value}"})[2]
    assert "!! tag" in letter.reason


@pytest.mark.parametrize(
    "text",
    [
        "&a {items: [*a]}",
        "a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{items: [{f'*a{n}, ' * 9}]}}\n" for n in range(11)),
    ],
    ids=["itself", "billions"],
)
def test_yaml_aliases_without_end_cost_only_their_document(tmp_path, text):
    _, recording, (letter,) = read(
        tmp_path, {"a.yaml": f"{text}\n---\n{{kind: Node, metadata: {{name: a}}}}"}
    )
    assert "aliases" in letter.reason and len(recording.observations.found) == 1


def test_a_press_with_half_of_a_surrogate_pair_is_passed_over(caplog):
    payload = slack_target.PRESS | {"container": {"\ud83d": ""}}
    around = asyncio.run(slack_target.press(payload))
    assert not around.records and "not a press" in caplog.text
