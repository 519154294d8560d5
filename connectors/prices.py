"""Finds a node's price: the first matching rule of the config, else the bundled list."""

import csv
from decimal import Decimal
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from schemas.prices import Price
from schemas.settings import Settings

INSTANCE_TYPE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
LIST_CURRENCY = "USD"


class Instance(NamedTuple):
    cards: int
    usd_per_hour: str  # empty where AWS lists none


@cache
def aws_instances() -> dict[str, Instance]:
    """AWS's GPU instance types, with their on-demand prices in us-east-1 on 2026-07-20."""
    rows = csv.DictReader(files("connectors").joinpath("aws_instances.csv").read_text("utf-8").splitlines())
    return {row["instance_type"]: Instance(int(row["cards"]), row["usd_per_hour"]) for row in rows}


def price_of(labels: dict[str, str], instance_type: str, cards: int, settings: Settings) -> Price | None:
    reserved = labels.get("karpenter.sh/capacity-type") == "reserved"
    for rule in settings.prices:
        if rule.matches(labels) and (cards or rule.node_hour is not None):
            node_hour = (rule.gpu_hour or Decimal(0)) * cards if rule.node_hour is None else rule.node_hour
            return Price(
                f"{node_hour.normalize():f}",
                settings.currency,
                "config",
                "committed" if rule.committed or reserved else "on-demand",
            )
    listed = aws_instances().get(instance_type)
    if listed and listed.usd_per_hour and settings.currency == LIST_CURRENCY:
        return Price(
            listed.usd_per_hour, LIST_CURRENCY, "list", "committed" if reserved else "on-demand", True
        )
    return None
