"""The parts that a card can be had in, and the smallest that a workload would fit."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from schemas.records.objects import NodeInfo
from schemas.records.scheduling import GPU

MEMORY_MARGIN = Fraction(6, 5)
MOST_LOAD = Fraction(7, 10)  # of a part's compute
_MOST_REPLICAS = 8

# Usable MiB, which is less than a profile's name says and varies with the driver: these are the lower
# figures that have been published. The smallest comes first, and the first model that matches counts.
_PROFILES = {
    r"A[18]00\b.*\b40GB|tesla-a100 ": "1g.5gb 4864 1g.10gb 9856 2g.10gb 9856 3g.20gb 19968 4g.20gb 19968",
    r"A[18]00\b": "1g.10gb 9728 1g.20gb 19968 2g.20gb 19968 3g.40gb 40192 4g.40gb 40192",
    "H100.NVL": "1g.12gb 11008 1g.24gb 22144 2g.24gb 22144",
    "H100|H800": "1g.10gb 9984 1g.20gb 20096 2g.20gb 20096 3g.40gb 40448 4g.40gb 40448",
    r"\bH200": "1g.18gb 16384 1g.35gb 33024 2g.35gb 33024 3g.71gb 71168 4g.71gb 71168",
    "GB200": "1g.23gb 20992 1g.47gb 45312 2g.47gb 45312 3g.93gb 91648 4g.93gb 91648",
    "B200": "1g.23gb 20992 1g.45gb 45312 2g.45gb 45312 3g.90gb 91648 4g.90gb 91648",
    r"\bA30\b": "1g.6gb 5836 2g.12gb 11672",
    "RTX.PRO.6000": "1g.24gb 23680 2g.48gb 47360",
}
# For a node with no memory label.
_CARD_MIB = {r"\b(A10G?|L4)\b": 22_731, r"\bT4G?\b": 15_360, r"\b(L40S?|A40)\b": 46_068, r"\bV100\b": 16_160}


class Part(NamedTuple):
    name: str  # a MIG profile, or a share such as 1/4
    resource: str  # that a pod asks for to get it
    cards: Fraction  # as the ledger books it
    room: Fraction  # of a card that it keeps from others, which is more where such parts do not fill one
    memory_mib: int

    @property
    def is_mig(self) -> bool:
        return "/" not in self.name


def parts_of(host: NodeInfo, labelled_mib: Mapping[str, int]) -> list[Part]:
    """The smallest first. `labelled_mib` has the profiles' sizes that nodes of this model give."""
    model = f"{host.gpu_model} {round(host.card_memory_mib / 1024)}GB"  # Karpenter's label says only a100
    if listed := next((each for cards, each in _PROFILES.items() if re.search(cards, model, re.I)), ""):
        names, sizes = listed.split()[::2], map(int, listed.split()[1::2])
        return [
            Part(
                name,
                f"nvidia.com/mig-{name}",
                Fraction(int(name[0]), host.card_slices),
                Fraction(1, 4 if place and name[0] == "1" else host.card_slices // int(name[0])),
                labelled_mib.get(name, mib),
            )
            for place, (name, mib) in enumerate(zip(names, sizes, strict=True))
        ]
    known = (mib for cards, mib in _CARD_MIB.items() if re.search(cards, host.gpu_model, re.I))
    memory_mib = host.card_memory_mib or next(known, 0)
    is_nvidia = any(name.startswith("nvidia.com/") for name in host.pools)
    return [
        Part(f"1/{count}", f"{GPU}.shared", Fraction(1, count), Fraction(1, count), memory_mib // count)
        for count in range(_MOST_REPLICAS, 1, -1)
        if memory_mib and is_nvidia
    ]


def labelled_sizes(host: NodeInfo) -> dict[str, int]:
    found = (re.fullmatch(r"nvidia\.com/mig-(\dg\.\d+gb)\.memory", key) for key in host.labels)
    return {
        each[1]: int(text)
        for each in found
        if each and re.fullmatch(r"[0-9]{1,7}", text := host.labels[each[0]])
    }


def smallest_fit(parts: list[Part], cards: Fraction, load: Fraction, peak_mib: float) -> Part | None:
    """`load` is the activity of a device that is `cards` large."""
    for part in parts:
        if (
            part.cards < cards
            and load * cards <= MOST_LOAD * part.cards
            and peak_mib * MEMORY_MARGIN <= part.memory_mib
        ):
            return part
    return None
