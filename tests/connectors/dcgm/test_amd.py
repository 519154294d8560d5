"""AMD's exporter, simulated. No AMD card was run."""

import gzip
from contextlib import closing

import numpy as np
import pytest

from connectors.dcgm import layout
from connectors.dcgm.exposition import parse_exposition
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.samples import Counts, Samples
from connectors.dcgm.series import identify
from connectors.recording import columns
from connectors.recording.recorder import Recorder
from schemas.records.columns import scrapes_of
from schemas.records.samples import SIGNALS, Holder
from streams.rules.work import filled, has_only_point_readings, marks_of
from tests.connectors.dcgm.reading import parse, readings
from tests.support.amd import MODES, device_labels, device_lines
from tests.support.scene import START_MS

CARD = "AMD-692251000000"


def partitioned(mode, percents, card=0, **options):
    return [
        line
        for number in range(MODES[mode])
        for line in device_lines(
            device_labels("n1", card, f"ml/p{number}", mode, number),
            percents.get(number, 0),
            card_percent=sum(percents.values()) // MODES[mode],
            **options,
        )
    ]


@pytest.mark.parametrize("prefix", ["", "amd_"])
def test_a_whole_card(prefix):
    labels = device_labels("n1", 0, "ml/train", pod_uuid="u1")
    # The setting is for collectors of DCGM's utilisation.
    (card,) = readings(device_lines(labels, 90, card_percent=12, watts=612, prefix=prefix), full_scale=1)
    assert (card.device, card.partitions, card.limit_watts, card.faults) == (CARD, 0, 750, ())
    assert card.holders == (Holder("ml", "train", "u1"),)
    assert card.values == {
        "gpu": 0.9,
        "decoder": 0,
        "dram": 0.06,
        "memory_mib": 20_000,
        "power_watts": 612,
        "energy_mj": 9e10,
    }
    assert has_only_point_readings(marks_of(filled(card.values)))


@pytest.mark.parametrize("mode", ["dpx", "qpx", "cpx"])
def test_a_partition_has_its_own_activity_and_its_cards_power(mode):
    found = readings(partitioned(mode, {1: 96}, watts=400) + partitioned(mode, {}, card=1))
    count = MODES[mode]
    assert [each.device for each in found[:count]] == [f"{CARD}/{number}" for number in range(count)]
    assert max(each.partitions for each in found) == count == len(found) / 2
    assert [each.values["gpu"] for each in found] == [0, 0.96] + [0] * (2 * count - 2)
    assert [each.values["power_watts"] for each in found] == [400] * count + [140] * count
    assert {(each.values["energy_mj"], each.values.get("dram"), each.is_mig) for each in found} == {
        (9e10, None, False)
    }


@pytest.mark.parametrize("serial", ["", "N/A", "0"])
@pytest.mark.parametrize("mode", ["spx", "cpx"])
def test_cards_with_no_serial_number_are_told_apart(serial, mode):
    each = [
        identify(device_labels(node, card, None, mode, number, serial_number=serial))
        for node in ("n1", "n2")
        for card in range(2)
        for number in range(MODES[mode])
    ]
    assert len({series.uuid for series in each}) == 4
    assert len({(series.uuid, series.instance) for series in each}) == len(each)


def test_the_two_dies_of_an_mi250_share_a_serial_number_and_not_their_work():
    more = {"serial_number": "PCB052715-0071", "gpu_partition_id": "NA", "card_series": "AMD Instinct MI250X"}
    dies = [device_labels("n1", die, f"ml/p{die}", "none", **more) for die in range(2)]
    found = readings(device_lines(dies[0], 0) + device_lines(dies[1], 70))
    assert [(each.values["gpu"], each.instance, each.limit_watts) for each in found] == [
        (0, "", 560),
        (0.7, "", 560),
    ]


@pytest.mark.parametrize("partition", ["NA", "", "-1", "4294967295"])
def test_a_partition_with_no_number_is_refused(partition):
    scrapes, letters = parse(device_lines(device_labels("n1", 0, None, "cpx", gpu_partition_id=partition), 0))
    assert scrapes == [] and "gpu_partition_id of a card in cpx mode" in letters[0].reason


@pytest.mark.parametrize(
    ("labels", "holder"),
    [
        ({"pod": "default-metrics-exporter-x7k2p", "container": "metrics-exporter-container"}, None),
        ({"pod": "e-amdgpu-metrics-exporter-x7k2p", "exported_pod": "a", "exported_namespace": "ml"}, "a"),
    ],
)
def test_the_exporters_own_pod_holds_nothing(labels, holder):
    series = identify(device_labels("n1", 0, namespace="kube-amd-gpu") | labels)
    assert series.holder == (holder and Holder("ml", holder))


def test_a_pod_on_an_nvidia_card_may_have_the_name_of_amds_exporter():
    assert identify({"UUID": "a", "namespace": "ml", "pod": "metrics-exporter-0"}).holder


def test_eight_cards_in_64_partitions_are_within_the_limits_and_taken_apart_once():
    def body(percent):
        lines = [line for card in range(8) for line in partitioned("cpx", {3: percent}, card)]
        video = [line.replace("_vcn_", "_jpeg_") for line in lines if "_vcn_" in line]
        lines += [line.replace('xcc_index="0"', f'xcc_index="{n}"') for line in video for n in range(40)]
        return lines, "".join(f"{line}\n" for line in lines).encode()

    parser = layout.ExporterParser(fields_by_name())
    parser.parse(body(0)[1], Samples("test", pytest.fail))
    lines, second = body(55)
    assert parser.scrape(second, "n1", 1).readings() == readings(lines)


def test_a_recording_keeps_what_was_scraped(tmp_path):
    lines = partitioned("dpx", {1: 30}, healthy=0)
    with closing(Recorder(tmp_path)) as recorder:
        recorder.scrape([*lines, 'go_info{version="1"} 1', 'xpum_engine_ratio{dev="0"} 1'], START_MS, "n1")
    *recorded, other = gzip.decompress((tmp_path / "dcgm.prom.gz").read_bytes()).decode().splitlines()
    assert (len(recorded), readings(recorded)) == (len(lines), readings(lines))
    assert other.startswith("xpum_")


def test_columns_give_what_scrapes_do(tmp_path):
    samples = Samples("test", pytest.fail)
    for step in range(3):
        lines = partitioned("qpx", {2: step}, microjoules=1e12 + step * 1e9, healthy=step % 2)
        parse_exposition([f"{line} {START_MS + step * 1000}" for line in lines], fields_by_name(), samples)
    pieces = [
        columns.Piece(series, np.array([time_ms]), np.array([[values.get(each, np.nan)] for each in SIGNALS]))
        for (time_ms, series), values in samples.rows.items()
    ]
    columns.append(path := tmp_path / "columns.db", pieces)
    shelf = columns.shelve(path, lambda *_: "n1", pytest.fail, Counts())["n1"]

    def by_instant(scrapes):
        return {(scrape.time_ms, each.device): each for scrape in scrapes for each in scrape.readings()}

    expected = by_instant(samples.scrapes(lambda *_: "n1"))
    scrapes = scrapes_of(shelf.node, shelf.columns(START_MS, START_MS + 3000), START_MS, START_MS + 3000)
    assert by_instant(scrapes) == expected and len(expected) == 12
