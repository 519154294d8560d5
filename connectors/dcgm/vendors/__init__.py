"""The GPU vendors whose exporters Fallow reads. A new one is a module here, and an entry in `VENDORS`."""

from connectors.dcgm.vendors.amd import AMD
from connectors.dcgm.vendors.nvidia import NVIDIA

VENDORS = (NVIDIA, AMD)
