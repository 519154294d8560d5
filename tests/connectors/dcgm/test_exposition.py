import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import parse as benchmark
from connectors.dcgm.exposition import MAX_LABEL_CHARS, parse_labels
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.samples import Samples
from connectors.dcgm.series import identify
from connectors.dcgm.vendors.nvidia import NVIDIA
from schemas.records.samples import Holder
from tests.connectors.dcgm.reading import parse, readings
from tests.support.objects import dcgm_lines
from tests.support.scene import START_MS

FIELDS = fields_by_name()
UTIL = "DCGM_FI_DEV_GPU_UTIL"
CARD = {"gpu": 0, "UUID": "GPU-a"}

TEXT = st.text(st.sampled_from('ab-1 ,={}#"\\\nné'), max_size=8)
GAP = st.sampled_from(["", "", " ", "\t", "  "])
NUMBER = st.builds(
    lambda value, form: form.format(value),
    st.floats(0, 1) | st.floats(-10, 200),
    st.sampled_from(["{:.0f}", "{:f}", "{:e}", "{:E}", "{:+g}"]),
) | st.sampled_from(["NaN", "+Inf", "-Inf", "9.223372036854776e+18"])


@st.composite
def sample_lines(draw):
    labels = {"UUID": draw(st.sampled_from(["GPU-a", "GPU-b"]))}
    labels |= draw(st.dictionaries(st.sampled_from(["pod", "namespace", "Hostname", "modelName"]), TEXT))
    pairs = []
    for key, value in draw(st.permutations(list(labels.items()))):
        escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        pairs.append(f'{draw(GAP)}{key}{draw(GAP)}={draw(GAP)}"{escaped}"{draw(GAP)}')
    name = draw(st.sampled_from([UTIL, "DCGM_FI_PROF_SM_ACTIVE", "DCGM_FI_DEV_GPU_TEMP", "job:up"]))
    stamp = draw(st.just("") | st.integers(START_MS, START_MS + 2).map(" {}".format))
    inside = ",".join(pairs) + draw(st.sampled_from(["", ","]))
    return f"{draw(GAP)}{name}{draw(GAP)}{{{inside}}} {draw(GAP)}{draw(NUMBER)}{stamp}{draw(GAP)}"


@settings(max_examples=300)
@given(st.lists(sample_lines() | st.sampled_from(["", "# a {comment} 1", "go_threads 7"]), max_size=5))
def test_agrees_with_prometheus_client(lines):
    expected = Samples("test", pytest.fail)
    for family in text_string_to_metric_families("\n".join(lines)):
        for name, labels, value, seconds, *_ in family.samples:
            if name in FIELDS:
                expected.add(seconds and round(seconds * 1000), identify(labels), FIELDS[name], value)

    def locate(series, _):
        return f"on {series.hostname}"

    def read(scrapes):
        """Not as bytes, in which 0 and -0 differ."""
        return [(each.time_ms, each.node, each.readings()) for each in scrapes]

    scrapes, letters = parse(lines, locate)
    assert (read(scrapes), letters) == (read(expected.scrapes(locate, START_MS)), [])


@given(st.text(), st.integers(0, 70))
def test_damage_to_a_line_costs_no_other(damage, at):
    line = f'{UTIL}{{gpu="1",UUID="GPU-b",pod="p",namespace="n"}} 5'
    good = dcgm_lines(CARD, {"DEV_FB_USED": 9})
    scrapes, letters = parse([line[:at] + damage, *good])
    assert [r.values.get("memory_mib") for s in scrapes for r in s.readings() if r.uuid == "GPU-a"] == [9]
    assert [letter.line for letter in letters] in ([], [1])


def test_both_parsers_of_the_benchmark_do_the_same_work():
    body = benchmark.simulate_scrape(3, random.Random(1))
    (scrape,) = benchmark.to_scrapes(benchmark.parse_with_fallow, body)
    assert [scrape] == benchmark.to_scrapes(benchmark.parse_with_prometheus_client, body)
    assert [len(reading.values) for reading in scrape.readings()] == [9] * 8


@pytest.mark.parametrize(
    ("name", "raw", "signal", "value"),
    [
        (name, raw, signal, value)
        for names, raw, signal, value in [
            ("DEV_GPU_UTIL DEV_GPU_UTIL_RATIO dcgm_gpu_utilization", 40, "gpu", 0.4),
            ("PROF_GR_ENGINE_ACTIVE PROF_GR_ENGINE_UTIL_RATIO", 0.5, "graphics", 0.5),
            ("PROF_SM_ACTIVE PROF_SM_UTIL_RATIO", 0.5, "sm", 0.5),
            ("PROF_PIPE_TENSOR_ACTIVE PROF_TENSOR_UTIL_RATIO", 0.5, "tensor", 0.5),
            ("PROF_DRAM_ACTIVE PROF_DRAM_UTIL_RATIO", "5e-06", "dram", 0.000005),
            ("DEV_ENC_UTIL dcgm_enc_utilization", 100, "encoder", 1),
            ("DEV_DEC_UTIL dcgm_dec_utilization", 7, "decoder", 0.07),
            ("DEV_FB_USED dcgm_fb_used", 77581, "memory_mib", 77581),
            ("DEV_POWER_USAGE DEV_BOARD_POWER_WATTS dcgm_power_usage", "66.500000", "power_watts", 66.5),
            ("DEV_TOTAL_ENERGY_CONSUMPTION dcgm_total_energy_consumption", "4.6e+10", "energy_mj", 4.6e10),
            ("DEV_GPU_ENERGY_JOULES_TOTAL", 46, "energy_mj", 46_000),
        ]
        for name in names.split()
    ],
)
def test_each_name_of_a_field(name, raw, signal, value):
    name = name if name.islower() else f"DCGM_FI_{name}"
    for spelling in (name, name.lower()):
        (reading,) = readings([f'{spelling}{{UUID="GPU-a"}} {raw}'])
        assert reading.values == {signal: value}


def test_utilisation_that_a_collector_rescaled():
    (reading,) = readings(dcgm_lines(CARD, {"DEV_GPU_UTIL": 0.4, "DEV_ENC_UTIL": 40}), full_scale=1)
    assert reading.values == {"gpu": 0.4, "encoder": 0.4}


@pytest.mark.parametrize("base", [2147483632, 9223372036854775792, 140737488355328.0])
def test_a_sentinel_is_dropped_alone(base):
    # Energy is a 64-bit counter, for which the 32-bit sentinel is an ordinary value.
    names = [name for name, field in NVIDIA.fields.items() if base > 2**32 or field.signal != "energy_mj"]
    lines = [f'{name}{{UUID="GPU-a"}} {base + offset}' for name in names for offset in range(4)]
    (reading,) = readings([*lines, *dcgm_lines(CARD, {"DEV_GPU_UTIL": 3})])
    assert reading.values == {"gpu": 0.03}


@pytest.mark.parametrize("value", [101, -1, "NaN", "+Inf"])
def test_a_value_out_of_range_is_not_clamped(value):
    (reading,) = readings(dcgm_lines(CARD, {"DEV_GPU_UTIL": value, "DEV_FB_USED": 5}))
    assert reading.values == {"memory_mib": 5}


def test_sm_activity_may_pass_one_only_on_mig():
    assert readings(dcgm_lines(CARD, {"PROF_SM_ACTIVE": 1.4})) == []
    (reading,) = readings(dcgm_lines(CARD | {"GPU_I_ID": 0}, {"PROF_SM_ACTIVE": 1.4}))
    assert (reading.device, reading.values) == ("GPU-a/0", {"sm": 1.4})


WORK = {"pod": "train", "namespace": "ml", "container": "main"}
EXPORTER = {"pod": "nvidia-dcgm-exporter-x", "namespace": "gpu-operator", "container": "nvidia-dcgm-exporter"}
TRAIN = Holder("ml", "train")


@pytest.mark.parametrize(
    ("labels", "holder"),
    [
        ({}, None),
        ({"pod": "", "namespace": "", "container": ""}, None),
        (WORK, TRAIN),
        (WORK | {"pod_uid": ""}, TRAIN),
        (WORK | {"pod_uid": "u", "vgpu": 0}, Holder("ml", "train", "u", "0")),
        (WORK | {"hpc_job": 7, "DCGM_FI_DRIVER_VERSION": "580.1", "pci_bus_id": "00000000:53:00.0"}, TRAIN),
        (WORK | {"pod_label_pod": "other", "app": "x", "dra_claim_name": "c"}, TRAIN),
        (WORK | {"pod_namespace": "a-label-of-the-pod"}, TRAIN),
        (WORK | {"pod_name": "dcgm-exporter-x"}, TRAIN),
        ({"pod_name": "train", "pod_namespace": "ml", "container_name": "main"}, TRAIN),
        (EXPORTER | {"pod_name": "train", "pod_namespace": "ml"}, TRAIN),
        (EXPORTER | {"exported_pod": "train", "exported_namespace": "ml"}, TRAIN),
        (EXPORTER, None),
        (EXPORTER | {"pod": "dcgm-exporter-x", "container": "exporter"}, None),
        ({"pod": "federation-0", "exported_pod": "dcgm-exporter-x", "container": "dcgm-exporter"}, None),
    ],
)
def test_the_holder(labels, holder):
    (reading,) = readings(dcgm_lines(CARD | labels, {"DEV_GPU_UTIL": 0}))
    assert reading.holders == ((holder,) if holder else ())


@pytest.mark.parametrize(
    ("labels", "slices"),
    [
        ({"UUID": "GPU-AB", "GPU_I_ID": 9, "GPU_I_PROFILE": "3g.20gb", "Hostname": "n1"}, 3),
        ({"uuid": "gpu-ab", "gpu_i_id": 9, "gpu_i_profile": "1g.5gb+me", "hostname": "n1"}, 1),
        ({"UUID": "GPU-ab", "GPU_I_ID": 9, "GPU_I_PROFILE": "7g.79gb", "exported_Hostname": "N1"}, 7),
        ({"UUID": "GPU-ab", "GPU_I_ID": 9, "GPU_I_PROFILE": "<<<NULL>>>", "hostname": "n1"}, 0),
        ({"UUID": "GPU-ab", "GPU_I_ID": 9, "dra_mig_profile": "2g.10gb", "hostname": "n1"}, 2),
    ],
)
def test_the_device(labels, slices):
    (scrape,), _ = parse(dcgm_lines(labels, {"PROF_GR_ENGINE_ACTIVE": 0}), lambda series, _: series.hostname)
    assert [(scrape.node, r.device, r.slices) for r in scrape.readings()] == [("n1", "GPU-ab/9", slices)]


@pytest.mark.parametrize(
    "labels", [{"nvlink": 0, "gpu_uuid": "GPU-a"}, {"nvswitch": 0}, {"cpu": 0, "cpucore": 1}]
)
def test_other_hardware_is_skipped(labels):
    assert parse(dcgm_lines(labels, {"DEV_POWER_USAGE": 50})) == ([], [])


def test_a_false_zero_for_one_sharer_hides_no_work():
    rows = [({"pod": "a", "vgpu": 0}, 0), ({}, 80), ({"pod": "b", "vgpu": 1}, 0)]
    (reading,) = readings([dcgm_lines(CARD | more, {"DEV_GPU_UTIL": value})[0] for more, value in rows])
    assert (reading.values, [holder.pod for holder in reading.holders]) == ({"gpu": 0.8}, ["a", "b"])


@pytest.mark.parametrize("value", ['a "b" c', "C:\\", 'ends in "', "x} 5 {y"])
def test_a_value_that_an_old_exporter_did_not_escape(value):
    assert parse_labels(f'a="1",note="{value}",pod="p"') == {"a": "1", "note": value, "pod": "p"}


def test_a_pods_label_cannot_replace_the_exporters():
    (reading,) = readings([f'{UTIL}{{UUID="GPU-a",pod="p",namespace="n",pod="q",uuid="z"}} 1'])
    assert (reading.uuid, reading.holders) == ("GPU-a", (Holder("n", "p"),))


def test_timestamps_in_milliseconds_or_seconds_or_none():
    stamps = [START_MS + 1500, START_MS / 1000 + 2.5, ""]
    scrapes, _ = parse([dcgm_lines(CARD, {"DEV_GPU_UTIL": 1}, stamp)[0] + "\r\n" for stamp in stamps])
    assert [scrape.time_ms - START_MS for scrape in scrapes] == [1500, 2500, 0]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f'{UTIL}{{UUID="GPU-b",pod="tra', "no closing brace"),
        (f'{UTIL}{{UUID="GPU-b"}}', "expected a value"),
        (f'{UTIL}{{UUID="GPU-b"}} 1 2 3', "expected a value"),
        (f'{UTIL}{{UUID="GPU-b"}} high', "'high'"),
        (f'{UTIL}{{UUID="GPU-b"}} 1 17896', "not a time"),
        (f"{UTIL}{{UUID=GPU-b}} 1", "cannot read the labels"),
        (f'{UTIL}{{gpu="0"}} 1', "no UUID"),
        (f"{UTIL} 1", "no labels"),
        (f'{UTIL}{{UUID="GPU-b",model="NVDCGM_FI_DEV_XID_ERRORS{{gpu="1",pod="p"}} 0', "cannot read"),
        (f'{UTIL}{{UUID="GPU-b",pod="p",x="y"}} 95{UTIL}{{UUID="GPU-c"}} 0', "cannot read"),
        pytest.param(f'{UTIL}{{UUID="{"a" * MAX_LABEL_CHARS}"}} 1', "longer than", id="long"),
        ("<html>502 Bad Gateway</html>", "not a line"),
    ],
)
def test_a_malformed_line_is_a_dead_letter(line, reason):
    before, after = dcgm_lines(CARD, {"DEV_GPU_UTIL": 50, "DEV_FB_USED": 9})
    (scrape,), (letter,) = parse(["# HELP x", before, line, after])
    assert [(r.uuid, r.values) for r in scrape.readings()] == [("GPU-a", {"gpu": 0.5, "memory_mib": 9})]
    assert (letter.source, letter.line, letter.excerpt[:50]) == ("test", 3, line[:50])
    assert reason in letter.reason
