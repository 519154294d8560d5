"""The clouds' list prices, in USD for an hour. docs/prices.md says where each table is from."""

import re
from collections import defaultdict
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from connectors.clouds.instance_types import HYPERPOD_PREFIX, bundled_rows, model_words

LIST_CURRENCY = "USD"


class _List(NamedTuple):
    cloud: str
    file_name: str
    date: str
    usual_region: str  # stands in for a region that is not known, or not listed


_LISTS = (
    _List("AWS", "aws_prices.csv", "2026-07-20", "us-east-1"),
    _List("GCP", "gcp_prices.csv", "2026-07-30", "us-central1"),
    _List("Azure", "azure_prices.csv", "2026-06-18", "eastus"),
)
LIST_NAME = "list prices of " + ", ".join(f"{each.cloud} ({each.date})" for each in _LISTS)

# An n1 machine is priced by its parts, which are items of GCP's table, and its cards are extra.
N1_GB_PER_VCPU = {"standard": Decimal("3.75"), "highmem": Decimal("6.5"), "highcpu": Decimal("0.9")}
N1_CARDS = ("t4", "v100", "p100", "p4")
_N1 = re.compile(rf"n1-({'|'.join(N1_GB_PER_VCPU)})-([0-9]{{1,3}})")
_N1_CUSTOM = re.compile(r"(?:n1-)?custom-([0-9]{1,3})-([0-9]{1,7})")  # vCPUs, and MiB
_CUSTOM_PREMIUM = Decimal("1.05")


class ListPrice(NamedTuple):
    node_hour: Decimal
    name: str


class _Row(NamedTuple):
    of: _List
    region: str
    on_demand: Decimal
    spot: Decimal | None


def list_price(instance_type: str, region: str, model: str, cards: int, *, spot: bool) -> ListPrice | None:
    """On demand, where the list has no spot price. `model` and `cards` count only on an n1 machine."""
    # No table of HyperPod's prices may be shipped. They are above EC2's.
    item = instance_type.lower().removeprefix(HYPERPOD_PREFIX)
    what = f"{instance_type} as {item}" if item != instance_type.lower() else instance_type
    amounts = {item: Decimal(1)}
    if item.startswith(("n1-", "custom-")):
        card = next((each for each in N1_CARDS if each in model_words(model)), None)
        if not (cards and card and (machine := _n1_machine(item))):
            return None
        what, amounts = f"{what} with {cards} {card.upper()}", machine | {f"n1-{card}": Decimal(cards)}
    elif item not in _rows():
        return None
    parts = [(_row(each, region.lower()), amount) for each, amount in amounts.items()]
    first = parts[0][0]
    is_spot = spot and all(row.spot for row, _ in parts)
    total = sum(
        (amount * (row.spot if is_spot and row.spot else row.on_demand) for row, amount in parts), Decimal()
    )
    name = (
        f"{what}, {first.of.cloud} {'spot' if is_spot else 'on-demand'} list, {first.region}, {first.of.date}"
    )
    return ListPrice(total, name)


@cache
def listed_regions() -> frozenset[str]:
    return frozenset(region for by_region in _rows().values() for region in by_region)


def _n1_machine(item: str) -> dict[str, Decimal] | None:
    if named := _N1.fullmatch(item):
        return {"n1-vcpu": Decimal(named[2]), "n1-gb": Decimal(named[2]) * N1_GB_PER_VCPU[named[1]]}
    if custom := _N1_CUSTOM.fullmatch(item):
        vcpus, mib = (Decimal(each) * _CUSTOM_PREMIUM for each in custom.groups())
        return {"n1-vcpu": vcpus, "n1-gb": mib / 1024}
    return None


def _row(item: str, region: str) -> _Row:
    by_region = _rows()[item]
    cheapest = min(by_region.values(), key=lambda row: row.on_demand)
    return by_region.get(region) or by_region.get(cheapest.of.usual_region, cheapest)


@cache
def _rows() -> dict[str, dict[str, _Row]]:
    """By item, and then by region."""
    rows: dict[str, dict[str, _Row]] = defaultdict(dict)
    for each in _LISTS:
        for row in bundled_rows(each.file_name):
            spot = Decimal(row["spot"]) if row["spot"] else None
            rows[row["item"].lower()][row["region"]] = _Row(
                each, row["region"], Decimal(row["on_demand"]), spot
            )
    return dict(rows)
