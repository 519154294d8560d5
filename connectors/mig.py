"""The geometry of cards that are cut into MIG profiles, such as `3g.20gb`, or into equal partitions."""

import re

_PROFILE = re.compile(r"([1-9])g\.(\d{1,3})gb([+.]me)?", re.IGNORECASE)
_FOUR_SLICE_CARDS = re.compile(r"\bA30\b|RTX.PRO.6000", re.IGNORECASE)
# A card has room for seven of its smallest profile, and for four of the one with twice that memory. The
# same name can be either: 1g.24gb is the smallest of a GB200, and the double of an H100 NVL.
_SMALLEST_PROFILE_GB = {"B300": 36, "B200": 24, "40GB|^nvidia-tesla-a100$": 5, "": 18}

# AMD's modes, by their partitions on an MI300X. Other models differ, and the exporter then corrects it.
_PARTITIONS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_MODE = re.compile(rf"\b({'|'.join(_PARTITIONS)})_nps\d")
PARTITIONED_CARD_SLICES = 24  # which any number of partitions divides


def profile_slices(text: str) -> int:
    """The slices of the profile or partition named in `text`, or 0 if it names none."""
    if mode := _MODE.search(text):
        return PARTITIONED_CARD_SLICES // _PARTITIONS[mode[1]] % PARTITIONED_CARD_SLICES
    match = _PROFILE.search(text)
    return int(match[1]) if match else 0


def compute_instances(text: str) -> int:
    """Into how many parts `1c.3g.20gb` cuts its instance. They are measured together, like replicas."""
    match = re.search(r"([1-9])c\.([1-9])g\.", text)
    return max(1, int(match[2]) // int(match[1])) if match else 1


def card_slices(product: str) -> int:
    return 4 if _FOUR_SLICE_CARDS.search(product) else 7


def instances_per_card(profile: str, product: str) -> int:
    """How many instances of one profile fit on a card."""
    if mode := _MODE.search(profile):
        return _PARTITIONS[mode[1]]
    match = _PROFILE.search(profile)
    if match is None or match[3]:  # a card has one set of media engines
        return 1
    slices, memory_gb = int(match[1]), int(match[2])
    smallest_gb = next(gb for cards, gb in _SMALLEST_PROFILE_GB.items() if re.search(cards, product, re.I))
    return 4 if slices == 1 and memory_gb > smallest_gb else max(1, card_slices(product) // slices)
