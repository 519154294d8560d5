"""Each model's default power limit. No exporter sends a card's limit by default."""

import re
from functools import lru_cache

from connectors.dcgm.vendors import VENDORS


@lru_cache(maxsize=256)
def power_limit_watts(model: str) -> int:
    """Of a name such as `NVIDIA A100-SXM4-40GB`, or 0 if the model is not known."""
    words = set(re.findall(r"[A-Z0-9]+", model.upper()))
    rows = (row for vendor in VENDORS for row in vendor.limits_watts.items())
    return next((watts for row, watts in rows if words.issuperset(row.split())), 0)
