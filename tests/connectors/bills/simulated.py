"""Simulated bills. Their columns are spelled and filled as the clouds document them; no amount is real."""

import csv
import json
from decimal import Decimal

from common.times import HOUR_MS, format_time, parse_time

START_MS = parse_time("2026-09-17T00:00:00Z")
INSTANCE = "i-0aa11bb22cc33dd44"


def at(hour):
    return format_time(START_MS + round(hour * HOUR_MS))


def cur(cost, hour=0, hours=1, instance=INSTANCE, kind="Usage", used=None, **columns):
    return {
        "identity_line_item_id": "simulated",
        "line_item_line_item_type": kind,
        "line_item_usage_start_date": at(hour),
        "line_item_usage_end_date": at(hour + hours),
        "line_item_resource_id": instance,
        "line_item_usage_type": "USE2-BoxUsage:g5.xlarge" if instance.startswith("i-") else "Requests",
        "line_item_usage_amount": hours if used is None else used,
        "pricing_unit": "Hrs",
        "line_item_currency_code": "USD",
        "line_item_unblended_cost": cost,
    } | columns


def focus(cost, hour=0, hours=1, resource=INSTANCE, used=None, **columns):
    return {
        "BilledCost": "",
        "BillingCurrency": "USD",
        "ChargeCategory": "Usage",
        "ChargeDescription": "Simulated On Demand Linux g5.xlarge Instance Hour",
        "ChargePeriodStart": at(hour),
        "ChargePeriodEnd": at(hour + hours),
        "ConsumedQuantity": hours if used is None else used,
        "ConsumedUnit": "Hours",
        "EffectiveCost": cost,
        "ResourceId": resource,
    } | columns


def google(cost, hour=0, name="gke-lab-gpu-1a2b", project="123456", **columns):
    resource = f"//compute.googleapis.com/projects/{project}/zones/us-central1-a/instances/8817265"
    usual = {
        "ResourceName": f"projects/{project}/instances/{name}",
        "ChargeDescription": "G2 Instance Core running in Americas",
        "ConsumedUnit": "seconds",
    }
    return focus(cost, hour, resource=resource, used=4 * 3600, **(usual | columns))


def write(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({column: 0 for row in rows for column in row}), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def a2(hour, seconds=3600, **more):
    """Google bills a machine's card, cores and memory apart: 3.67 for a whole hour."""
    parts = [
        ("2.93", "Nvidia Tesla A100 GPU", 1, "seconds"),
        ("0.38", "A2 Instance Core", 12, "seconds"),
        ("0.36", "A2 Instance Ram", 85 * 2**30, "byte-seconds"),
    ]
    return [
        google(Decimal(cost) * seconds / 3600, hour, RegionId="us-central1", x_Credits="[]", **more)
        | {"ChargeDescription": f"{what} running in Americas"}
        | {"ConsumedQuantity": size * seconds, "ConsumedUnit": unit}
        for cost, what, size, unit in parts
    ]


def covered(line, kind="COMMITTED_USAGE_DISCOUNT"):
    credits = [{"Name": "Simulated", "Amount": -float(line["EffectiveCost"]), "Type": kind}]
    return line | {"PricingCategory": "Committed", "EffectiveCost": "0", "x_Credits": json.dumps(credits)}


def commitment(cost, hour, what="v1: Nvidia Tesla A100 GPU running in Americas", seconds=3600, **more):
    resource = "//compute.googleapis.com/projects/123456/regions/us-central1/project_commitments/9"
    usual = {
        "ChargeDescription": f"Commitment {what} for 1 Year",
        "ConsumedUnit": "seconds",
        "RegionId": "us-central1",
    }
    return focus(cost, hour, resource=resource, used=seconds, **usual | more)


def block_fee(cost, hour, hours, **more):
    usage = {"line_item_usage_type": "USE2-CapacityBlockFee:g5.xlarge"}
    return cur(cost, hour, hours, instance="cr-0bb", kind="Fee", **usage | more)
