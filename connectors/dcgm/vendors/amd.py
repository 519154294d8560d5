"""AMD's device-metrics-exporter: its names, their units, and what its labels say.

Every reading is of one instant, so none is given as a profiling signal. Its profiler's fields are not read.
"""

import re

from connectors.dcgm.vendors.vendor import (
    MOST_MIB,
    MOST_MILLIJOULES,
    MOST_WATTS,
    Advice,
    CardField,
    Device,
    Fault,
    Field,
    Labels,
    PodNames,
    Vendor,
)

_PREFIXES = ("", "amd_")  # with no config, and with any of AMD's examples
_POD_WORD = "metrics-exporter"
_NIC_CONTAINER = "amd-device-metrics-exporter-container"  # its chart's, when it watches only network cards
_FIELDS = {
    "gpu_gfx_activity": CardField("gpu", 100, 1),
    # These three have a series for each engine, of which the highest counts.
    "gpu_gfx_busy_instantaneous": Field("gpu", 100, 1),
    "gpu_vcn_busy_instantaneous": Field("decoder", 100, 1),
    "gpu_jpeg_busy_instantaneous": Field("decoder", 100, 1),
    "gpu_umc_activity": CardField("dram", 100, 1),
    "gpu_used_vram": Field("memory_mib", 1, MOST_MIB),
    "gpu_power_usage": Field("power_watts", 1, MOST_WATTS),
    "gpu_package_power": Field("power_watts", 1, MOST_WATTS),
    "gpu_average_package_power": Field("power_watts", 1, MOST_WATTS),
    "gpu_energy_consumed": Field("energy_mj", 1000, MOST_MILLIJOULES),  # microjoules
}
_HEALTH = Fault(lambda healthy: healthy == 0, lambda *_: "failed health check")

# The least number of partitions in each mode. CPX has one for each compute die, and models differ in those.
_PARTITIONS = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 2}
_MOST_PARTITIONS = 64
# Unless `card_series` is switched on, a model is known only by its part number.
_MODELS_BY_PART = {"102-G30211": "AMD Instinct MI300X OAM"}
# An MI300A is left out, because its power includes its CPU's.
_LIMITS_WATTS = {
    "MI100": 300,
    "MI210": 300,
    "MI250": 560,
    "MI250X": 560,
    "MI300X": 750,
    "MI325X": 1000,
    "MI350X": 1000,
    "MI355X": 1400,
}


def _device_of(labels: Labels) -> Device | None:
    get = labels.get
    if "gpu_id" not in labels or labels.keys().isdisjoint(
        ("serial_number", "card_model", "gpu_partition_id")
    ):
        return None
    part = get("card_model", "").upper()
    model = get("card_series") or _MODELS_BY_PART.get(part.rpartition("-")[0]) or get("card_model", "")
    mode = get("gpu_compute_partition_type", "").lower()
    if mode not in _PARTITIONS:
        return Device(_card(labels, mode, labels["gpu_id"]), model)
    numbers = (labels["gpu_id"], get("gpu_partition_id", ""))
    if not all(map(str.isdecimal, numbers)) or int(numbers[1]) >= _MOST_PARTITIONS:
        raise ValueError(f"the gpu_id and gpu_partition_id of a card in {mode} mode are {numbers}")
    number, partition = map(int, numbers)
    card = _card(labels, mode, str(number - partition))
    return Device(card, model, str(partition), 1, max(_PARTITIONS[mode], partition + 1))


def _card(labels: Labels, mode: str, first_gpu_id: str) -> str:
    """Partitions inherit their card's serial number. `gpu_uuid` is optional, and differs among them."""
    serial = labels.get("serial_number", "")
    if not re.search("[1-9]", serial):  # a virtual machine may be told none
        words = [labels.get("exported_hostname") or labels.get("hostname", ""), first_gpu_id]
    elif (mode == "spx" or mode in _PARTITIONS) and labels.get("deployment_mode") != "vm_vf":
        words = [serial]
    else:  # the two dies of an MI250 are two GPUs to Kubernetes, and so are virtual functions
        words = [serial, first_gpu_id]
    return "AMD-" + "-".join(words).lower().replace("/", "-")


def _runs_in(pod: PodNames) -> bool:
    """Much else is called a metrics exporter. AMD's operator marks its own with a label."""
    if not any(_POD_WORD in name for name in pod.names) or _NIC_CONTAINER in pod.containers:
        return False
    words = " ".join((pod.namespace, *pod.names, *pod.containers))
    return "daemonset-name" in pod.labels or bool(re.search(r"\bamd(gpu)?\b|device-metrics-exporter", words))


AMD = Vendor(
    name="AMD",
    domain="amd.com",
    exporter="device-metrics-exporter",
    port=5000,
    metric_prefixes=tuple(f"{prefix}gpu_" for prefix in _PREFIXES),
    fields={prefix + name: field for prefix in _PREFIXES for name, field in _FIELDS.items()},
    faults={f"{prefix}gpu_health": _HEALTH for prefix in _PREFIXES},
    device_of=_device_of,
    card_labels=("hostname", "serial_number", "gpu_id"),
    pod_uid_label="pod_uuid",
    pod_word=_POD_WORD,
    runs_in=_runs_in,
    limits_watts=_LIMITS_WATTS,
    advice=Advice(
        to_run="spec.metricsExporter.enable: true in the AMD GPU Operator's DeviceConfig",
        to_tolerate="spec.metricsExporter.tolerations in the DeviceConfig, or to its chart's tolerations",
        to_add_fields=(
            "Fields named BUSY_INSTANTANEOUS need an MI300 or later, and the exporter's version 1.3.1. "
            "If its config.json has a list of GPUConfig.Fields, add to that:"
        ),
        field_row=lambda name, _: f'"{name.upper()}",',
    ),
)
