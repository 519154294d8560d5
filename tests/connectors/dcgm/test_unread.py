"""Series of other accelerators are named, and nothing else is."""

import json

import pytest

from common.errors import FallowError
from connectors.dcgm.exposition import parse_exposition
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.samples import Samples
from connectors.dcgm.unread import unread_notes
from tests.connectors.dcgm.reading import directory_of
from tests.connectors.dcgm.scraping import card, scraping, url
from tests.support.amd import device_labels, device_lines
from tests.support.objects import node
from tests.support.scene import Scene


def unread(lines):
    parse_exposition(lines, fields_by_name(), samples := Samples("test", pytest.fail))
    return samples.counts.unread


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("xpum_engine_ratio", "Intel GPUs"),
        ("habanalabs_utilization", "Intel Gaudi"),
        ("neuroncore_utilization_ratio", "AWS Neuron"),
        ("tensorcore_utilization", "Google TPUs"),
        ("kubernetes_io:node_accelerator_duty_cycle", "an accelerator"),
        ("npu_chip_info_utilization", "Huawei Ascend"),
        ("nvidia_smi_utilization_gpu_ratio", "another exporter"),
        ("lab_gpu_gfx_activity", "MetricsFieldPrefix"),
        ("acme_DCGM_FI_DEV_GPU_UTIL", "an accelerator"),
        ("acme_npu_core_utilization", "an accelerator"),
    ],
)
@pytest.mark.parametrize("labels", ['{id="0"}', ""])
def test_each_is_named(name, kind, labels):
    (note,) = unread_notes(unread([f"{name}{labels} 3"]))
    assert name in note and kind in note


def test_what_says_nothing_of_further_hardware_is_not_named():
    names = """DCGM_FI_DEV_MEM_COPY_UTIL amd_gpu_prof_gui_util_percent gpu_vcn_activity job:gpu_util
        vllm:gpu_cache_usage_perc nv_gpu_utilization fallow_gpu_utilization gpu_operator_gpu_nodes_total"""
    lines = [f'{name}{{a="b"}} 1' for name in names.split()]
    assert unread(lines + device_lines(device_labels("n1", 0), 5) + card("n1")) == set()


def test_real_captures_hold_none(test_data):
    for path in (test_data / "dcgm").glob("*.prom"):
        assert unread(path.read_text().splitlines()) == set()


def test_a_model_servers_scrape_is_no_gpu_sample_and_no_error(test_data):
    lines = (test_data / "stacks" / "cncf-kops-vllm-idle.prom").read_text().splitlines()
    parse_exposition(lines, fields_by_name(), samples := Samples("test", pytest.fail))
    assert sum(line.startswith("vllm:") for line in lines) > 300
    assert (samples.rows, samples.counts.unread) == ({}, set())


def test_a_replay_names_them(tmp_path):
    scene = Scene(tmp_path)
    scene.lines.append('neuroncore_utilization_ratio{neuroncore="0"} 0.5')
    with pytest.raises(FallowError, match="AWS Neuron"):
        scene.replay(1)
    scene.node("n1")
    answer = {
        "resultType": "vector",
        "result": [{"metric": {"__name__": "xpum_power_watts"}, "value": [1, "9"]}],
    }
    (scene.recording / "intel.json").write_text(json.dumps({"status": "success", "data": answer}))
    result = scene.replay(1)
    for name in ("neuroncore_utilization_ratio", "xpum_power_watts"):
        assert name in (result.folder / "report.html").read_text()
    assert result.dead_letters == []


async def test_the_scraper_logs_a_kind_once(tmp_path, serve, caplog, failures):
    urls = [url(serve(lambda: ['habanalabs_utilization{UUID="01P0"} 7'])) for _ in range(2)]
    async with scraping(tmp_path, directory_of(node("n1")), urls=urls) as output:
        await output.until(lambda: failures.get(("exporter", "malformed"), 0) >= 3)
    assert caplog.text.count("Intel Gaudi are not understood") == 1
