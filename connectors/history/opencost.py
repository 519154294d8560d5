"""OpenCost's prices of nodes, as Prometheus has them."""

from collections import defaultdict
from decimal import Decimal
from statistics import median_low

from connectors.clouds.list_prices import LIST_CURRENCY
from connectors.history.changes import Changes, Point
from connectors.prices.labels import INSTANCE_TYPE_LABELS, REGION_LABELS
from schemas.records.prices import PriceRule

COST, IS_SPOT, _GPUS = "node_total_hourly_cost", "kubecost_node_is_spot", "node_gpu_count"
NODE_LABELS = {"instance_type": INSTANCE_TYPE_LABELS[0], "region": REGION_LABELS[0]}  # by the series' own
_MOST_PRICE = 10**6


def price_in(point: Point) -> Decimal | None:
    """OpenCost gives 0 for a node that it cannot price."""
    return Decimal(f"{point.value:.6f}") if 0 < round(point.value, 6) < _MOST_PRICE else None


async def price_rules(changes: Changes) -> list[PriceRule]:
    """One for each instance type with GPUs, region and purchase: the median of its nodes' last prices."""

    async def last_by_node(metric: str) -> dict[str, Point]:
        points = sorted([each async for each in changes.begun(metric)], key=lambda each: each.time_ms)
        return {each.labels.get("node", ""): each for each in points if each.value > 0}

    costs, spot, gpus = [await last_by_node(metric) for metric in (COST, IS_SPOT, _GPUS)]
    alike = defaultdict(list)
    for node, point in costs.items():
        if node in gpus and "instance_type" in point.labels and (price := price_in(point)):
            match = tuple((key, point.labels[own]) for own, key in NODE_LABELS.items() if own in point.labels)
            alike[match, node in spot].append(price)
    return [
        PriceRule(
            dict(match),
            median_low(prices),
            purchase="spot" if is_spot else "on-demand",
            currency=LIST_CURRENCY,
        )
        for (match, is_spot), prices in sorted(alike.items())
    ]
