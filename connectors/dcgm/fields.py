"""The metrics that Fallow reads, of every vendor, by name."""

from connectors.dcgm.vendors import VENDORS
from connectors.dcgm.vendors.nvidia import NVIDIA
from connectors.dcgm.vendors.vendor import Field

# A busy MIG instance can report SM activity above 1, and dropping that would hide work.
MIG_SM_HIGHEST = 7

FAULTS = {name: fault for vendor in VENDORS for name, fault in vendor.faults.items()}


def fields_by_name(gpu_util_full_scale: float = 100) -> dict[str, Field]:
    fields = {name: field for vendor in VENDORS for name, field in vendor.fields.items()}
    rescaled = (name for name, field in NVIDIA.fields.items() if field.signal == "gpu")
    return fields | {name: fields[name]._replace(full_scale=gpu_util_full_scale) for name in rescaled}
