"""Series that look like an accelerator's and are not read. They are named, never passed over."""

import logging
import re
from collections.abc import Iterable
from functools import lru_cache

from common.words import first_few
from connectors.dcgm.fields import FAULTS, fields_by_name

log = logging.getLogger(__name__)

# The first whose pattern is a whole name, in any case, counts. Prometheus is given them too, so they are RE2.
_KINDS = {
    "Intel GPUs": r"(xpum|igpu|intel_gpu)_.+",
    "Intel Gaudi": r"habanalabs_.+",
    "AWS Neuron": r"neuron(core|device|_runtime|_hardware)_.+",
    "Google TPUs": r"(tpu_.+|(.+_)?(tensorcore|memory_bandwidth)_utilization(_node)?)",
    "Huawei Ascend": r"(npu_chip_info|container_npu)_.+",
    "NVIDIA GPUs, from another exporter than dcgm-exporter": r"nvidia_(smi|gpu)_.+",
    "AMD GPUs, under a MetricsFieldPrefix other than amd_": r".+gpu_gfx_(activity|busy_instantaneous)",
    "an accelerator": (
        r"(duty_cycle(_gpu)?(_node)?|(.+_)?(gpu|npu|xpu|hpu|ipu|mlu|dcu|accelerator)(_core)?_"
        r"(util|utili[sz]ation|duty_cycle|busy|use|usage)(_(percent|percentage|ratio|rate))?)"
    ),
}
PATTERN = f"(?i:{'|'.join(_KINDS.values())})"
# Recording rules, Fallow's own metrics and Triton's say nothing of further hardware.
_SECOND_HAND = re.compile(r"(fallow|nv)_|(?!kubernetes_io:).*:")
_READ = frozenset((*fields_by_name(), *FAULTS))
MOST_NAME_CHARS = 200
_FEW = 3


def kind_of(name: str) -> str | None:
    """What hardware the metric seems to be of, unless it is read or is no accelerator's."""
    return _kind_of(name) if len(name) <= MOST_NAME_CHARS else None


@lru_cache(maxsize=4096)
def _kind_of(name: str) -> str | None:
    if name in _READ or _SECOND_HAND.match(name) or not name.replace(":", "_").isidentifier():
        return None
    return next(
        (kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None
    )


def unread_notes(names: Iterable[str]) -> list[str]:
    """A sentence for each kind of hardware among these metrics."""
    by_kind: dict[str, list[str]] = {}
    for name in sorted(set(names)):
        if kind := kind_of(name):
            by_kind.setdefault(kind, []).append(name)
    return [
        f"Series that seem to be of {kind} are not understood, and measure nothing: {first_few(own, _FEW)}."
        for kind, own in by_kind.items()
    ]


class UnreadLog:
    """Logs each kind of hardware once, however many exporters have it."""

    def __init__(self) -> None:
        self._told: set[str | None] = set()

    def tell(self, source: str, names: Iterable[str]) -> None:
        new = [name for name in names if kind_of(name) not in self._told]
        self._told.update(map(kind_of, new))
        for note in unread_notes(new):
            log.warning("%s: %s", source, note)
