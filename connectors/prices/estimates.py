"""The price of a node that no rule or rate card matches: OpenCost's if it was asked for, else the list's."""

import re
from collections.abc import Mapping
from decimal import Decimal

from connectors.clouds.list_prices import ListPrice, list_price
from connectors.prices.labels import REGION_LABELS, TRAITS, instance_type, purchase_of

# Labels that an audit gives a node. The second is no valid key, so no kubelet can set its own price.
EXPORTER_MODEL = "modelName"
OPENCOST_PRICE = "OpenCost price"
_AMOUNT = re.compile(r"[0-9]{1,8}(\.[0-9]{1,9})?")


def product_label(model: str) -> str:
    """The exporter's name for a model, as NVIDIA's feature discovery writes it."""
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", model).split())


def estimate(labels: Mapping[str, str], cards: int) -> ListPrice | None:
    """In the list's currency."""
    if _AMOUNT.fullmatch(labels.get(OPENCOST_PRICE, "")):
        return ListPrice(Decimal(labels[OPENCOST_PRICE]), "OpenCost's node_total_hourly_cost")
    regions = [labels.get(key) for key in REGION_LABELS]
    regions += [labels.get(key, "").rpartition("-")[0] for key in TRAITS["zone"]]
    model = " ".join(labels.get(key, "") for key in (*TRAITS["gpu model"], EXPORTER_MODEL))
    region, is_spot = next(filter(None, regions), ""), purchase_of(labels) == "spot"
    return list_price(instance_type(labels), region, model, cards, spot=is_spot)
