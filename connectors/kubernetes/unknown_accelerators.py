"""What looks like an accelerator on a node, and is not accounted for."""

import re
from collections.abc import Iterable
from functools import lru_cache

from connectors.kubernetes.objects import NodeObject
from connectors.kubernetes.sharing.registers import RESOURCES, unreadable_registers
from schemas.records.scheduling import is_gpu

_ACCELERATOR = re.compile(
    r"gpu|(?<![a-z])v?([intx]pu|mlu|dcu|gcu|ppu)|neuron|gaudi|habana|ascend|cuda|fpga|xilinx|accelerator"
    r"|tenstorrent|furiosa|rebellions|qaic|spyre"
    # Whatever else the GPUs' makers offer, but for the ports and functions of their network cards.
    r"|^(nvidia|amd)\.com/(?!.*(mlx|(?<![a-z])(res)?(ib|vf|pf)))",
    re.IGNORECASE,
)
# Some network cards are named after the GPUs that they serve. A domain may have `nic` or `net` by chance.
_NETWORK = re.compile(r"rdma|(?<!p)roce|sriov|hostdev|mlnx|gpudirect|compute-domain|imex|/.*(nic|net)", re.I)


def unknown_accelerators(node: NodeObject, drivers: Iterable[str]) -> tuple[str, ...]:
    """Resources, DRA drivers and annotations. `drivers` are those with devices on the node, but NVIDIA's."""
    resources = (name for name, amount in node.status.capacity.items() if str(amount) != "0")
    return (*sorted(filter(is_unknown_accelerator, {*resources, *drivers})), *unreadable_registers(node))


@lru_cache(maxsize=1024)
def is_unknown_accelerator(name: str) -> bool:
    is_known = is_gpu(name) or name in RESOURCES
    return not is_known and bool(_ACCELERATOR.search(name)) and not _NETWORK.search(name)
