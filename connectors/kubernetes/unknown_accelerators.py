"""What looks like an accelerator on a node, and is not accounted for."""

import re
from collections.abc import Iterable
from functools import lru_cache

from connectors.kubernetes.objects import NodeObject
from connectors.kubernetes.sharing.registers import LAYERS, unreadable_registers
from schemas.records.scheduling import is_gpu

_ACCELERATOR = re.compile(
    r"gpu|(?<![a-z])v?([intx]pu|mlu|dcu|gcu|ppu)|neuron|gaudi|habana|ascend|cuda|fpga|xilinx|accelerator|tenstorrent"
    r"|^(nvidia|amd)\.com/",
    re.IGNORECASE,
)
# Network cards share their makers' domains, and some are named after the GPUs that they serve.
_NETWORK = re.compile(
    r"rdma|roce|sriov|hostdev|mlnx|mlx|nic|net|gpudirect|compute-domain|imex|(?<![a-z])(res)?(ib|vf|pf)", re.I
)
_OF_LAYERS = {resource for layer in LAYERS for resource in layer.resources}


def unknown_accelerators(node: NodeObject, drivers: Iterable[str]) -> tuple[str, ...]:
    """Resources, DRA drivers and annotations. `drivers` are those with devices on the node, but NVIDIA's."""
    resources = (name for name, amount in node.status.capacity.items() if str(amount) != "0")
    return (*sorted(filter(is_unknown_accelerator, {*resources, *drivers})), *unreadable_registers(node))


@lru_cache(maxsize=1024)
def is_unknown_accelerator(name: str) -> bool:
    is_known = is_gpu(name) or name in _OF_LAYERS
    return not is_known and bool(_ACCELERATOR.search(name)) and not _NETWORK.search(name)
