"""NVIDIA's dcgm-exporter: its names across versions, their units, and what its labels say."""

from connectors.dcgm.vendors.vendor import (
    MOST_MIB,
    MOST_MILLIJOULES,
    MOST_WATTS,
    Advice,
    Device,
    Fault,
    Field,
    Labels,
    Vendor,
)
from connectors.mig import profile_slices

_EXPORTER = "dcgm-exporter"
# Each row lists the classic name, the DCGM 4.6 name if it has one, and the 1.x name.
_FIELDS = {
    # 0 to 100, even under the name that says "ratio"
    "DCGM_FI_DEV_GPU_UTIL DCGM_FI_DEV_GPU_UTIL_RATIO dcgm_gpu_utilization": Field("gpu", 100, 1),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": Field("graphics", 1, 1),
    "DCGM_FI_PROF_SM_ACTIVE DCGM_FI_PROF_SM_UTIL_RATIO": Field("sm", 1, 1),
    "DCGM_FI_DEV_ENC_UTIL dcgm_enc_utilization": Field("encoder", 100, 1),
    "DCGM_FI_DEV_DEC_UTIL dcgm_dec_utilization": Field("decoder", 100, 1),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE DCGM_FI_PROF_TENSOR_UTIL_RATIO": Field("tensor", 1, 1),
    "DCGM_FI_PROF_DRAM_ACTIVE DCGM_FI_PROF_DRAM_UTIL_RATIO": Field("dram", 1, 1),
    "DCGM_FI_DEV_FB_USED dcgm_fb_used": Field("memory_mib", 1, MOST_MIB),
    "DCGM_FI_DEV_POWER_USAGE DCGM_FI_DEV_BOARD_POWER_WATTS dcgm_power_usage": Field(
        "power_watts", 1, MOST_WATTS
    ),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION dcgm_total_energy_consumption": Field(
        "energy_mj", 1, MOST_MILLIJOULES
    ),
    "DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL": Field("energy_mj", 0.001, MOST_MILLIJOULES),
}
_HIGHEST_XID = 9999  # DCGM's "blank" lies above it
_HEALTH_FAILED = 20  # 0 is a pass, and 10 a warning


def _xid(code: float, labels: Labels) -> str:
    """It is the card's last, and stays after the card has recovered."""
    return f"Xid {code:.0f}" + (f" ({labels['err_msg']})" if "err_msg" in labels else "")


def _health(_: float, labels: Labels) -> str:
    details = ", ".join(labels[key] for key in ("health_watch", "health_error_code") if key in labels)
    return "failed health check" + (f" ({details})" if details else "")


_FAULTS = {
    "DCGM_FI_DEV_XID_ERRORS DCGM_FI_DEV_XID_ERROR dcgm_xid_errors": Fault(
        lambda code: 1 <= code <= _HIGHEST_XID, _xid
    ),
    "DCGM_EXP_GPU_HEALTH_STATUS": Fault(lambda result: result == _HEALTH_FAILED, _health),
}

_LIMITS_WATTS = {
    "P4": 75,
    "P40": 250,
    "P100 PCIE": 250,
    "P100": 300,
    "V100 PCIE": 250,
    "V100S": 250,
    "V100": 300,
    "T4": 70,
    "T4G": 70,
    "A2": 60,
    "A10": 150,
    "A10G": 300,
    "A30": 165,
    "A40": 300,
    "A100 PCIE 40GB": 250,
    "A100 PCIE": 300,
    "A100": 400,
    "A800 PCIE": 300,
    "A800": 400,
    "L4": 72,
    "L40": 300,
    "L40S": 350,
    "H100 PCIE": 350,
    "H100 NVL": 400,
    "H100": 700,
    "H800 PCIE": 350,
    "H800": 700,
    "H200 NVL": 600,
    "H200": 700,
    "GH200": 900,
    "B200": 1000,
    "GB200": 1200,
    "B300": 1100,
    "GB300": 1400,
    "RTX A5000": 230,
    "RTX A6000": 300,
    "RTX 6000 ADA": 300,
    "RTX PRO 6000 MAX": 300,
    "RTX PRO 6000": 600,
}


def card_uuid(text: str) -> str:
    """One spelling, whichever case it came in."""
    return "GPU-" + text.lower().removeprefix("gpu-")


def _device_of(labels: Labels) -> Device | None:
    if "uuid" not in labels:
        return None
    get = labels.get
    slices = profile_slices(get("gpu_i_profile") or get("dra_mig_profile", ""))
    return Device(card_uuid(labels["uuid"]), get("modelname", ""), get("gpu_i_id", ""), slices)


def _spellings(names: str) -> list[str]:
    """Some pipelines impose lower case."""
    return [spelling for name in names.split() for spelling in (name, name.lower())]


NVIDIA = Vendor(
    name="NVIDIA",
    domain="nvidia.com",
    exporter=_EXPORTER,
    port=9400,
    metric_prefixes=("dcgm_",),
    fields={name: field for names, field in _FIELDS.items() for name in _spellings(names)},
    faults={name: fault for names, fault in _FAULTS.items() for name in _spellings(names)},
    device_of=_device_of,
    card_labels=("UUID", "uuid"),
    pod_uid_label="pod_uid",
    pod_word=_EXPORTER,
    runs_in=lambda pod: any(_EXPORTER in name for name in pod.names),
    limits_watts=_LIMITS_WATTS,
    advice=Advice(
        to_run="dcgmExporter.enabled=true in the GPU Operator's Helm values",
        to_tolerate=(
            "daemonsets.tolerations in the GPU Operator's Helm values, or to tolerations in dcgm-exporter's"
        ),
        to_add_fields=(
            "Add to the exporter's list of counters: dcgmExporter.config.data in the GPU Operator's Helm "
            "values, beside a name and create: true, or customMetrics in dcgm-exporter's. Either replaces "
            "the default list:"
        ),
        field_row=lambda name, signal: (
            f"{name}, {'counter' if signal == 'energy_mj' else 'gauge'}, Read by Fallow."
        ),
    ),
)
