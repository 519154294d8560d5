"""The ledger's entries as FOCUS 1.2, a charge for each. docs/exports.md explains the choices."""

import polars as pl
import polars.selectors as cs

from common.amounts import MONEY_DIGITS
from common.billing import Calendar
from schemas.events.ledger import CHARGE
from sinks.ledger.exports.batch import Batch
from sinks.ledger.exports.transfers import TRANSFER_KIND

_ISSUER = "Fallow"  # of the charges to teams; what the cloud charges is in the cloud's own export
_NO_CURRENCY = "XXX"  # ISO 4217
_PRICING_CATEGORIES = {"on-demand": "Standard", "spot": "Dynamic", "committed": "Committed"}
_OWN_COLUMNS = {
    "x_AdjustmentBy": "adjustment_by",
    "x_AdjustmentId": "adjustment_id",
    "x_AdjustmentMade": "adjustment_made",
    "x_AdjustmentReason": "adjustment_reason",
    "x_Attempt": "attempt",
    "x_CapacityType": "capacity_type",
    "x_CostCentre": "cost_centre",
    "x_EntryId": "id",
    "x_GpuModel": "gpu_model",
    "x_InstanceType": "instance_type",
    "x_Kind": "kind",
    "x_NodeHourPrice": "node_hour_price",
    "x_NodePool": "node_pool",
    "x_Outcome": "outcome",
    "x_Person": "person",
    "x_PodId": "pod_uid",
    "x_PodName": "pod",
    "x_PriceName": "price_name",
    "x_PriceSource": "price_source",
    "x_Provisional": "provisional",
    "x_State": "state",
    "x_StatementId": "statement_id",
    "x_Team": "team",
    "x_TimeEstimated": "estimated",
    "x_Workload": "workload",
}


def to_focus(lines: Batch, calendar: Calendar) -> Batch:
    # FOCUS has no empty text, and no fractions of a second.
    text = pl.col(pl.String)
    lines = lines.with_columns(
        pl.when(text != "").then(text),
        cs.by_name("period_start", "adjustment_made", require_all=False).dt.truncate("1s"),
        (
            cs.by_name("period_end", require_all=False) + pl.duration(milliseconds=999, time_unit="ms")
        ).dt.truncate("1s"),
    )
    own = {name: pl.col(source) for name, source in _OWN_COLUMNS.items()} | {"x_CostBasis": _basis()}
    months = lines.frame(["billing_month"]).to_series().unique().to_list()
    return lines.select(_standard(calendar, months) | dict(sorted(own.items())))


def _standard(calendar: Calendar, months: list[str]) -> dict[str, pl.Expr]:
    def bound(instants_ms: list[int]) -> pl.Expr:
        by_month = pl.col("billing_month").replace_strict(
            months, instants_ms, default=None, return_dtype=pl.Int64
        )
        return by_month.cast(pl.Int64).cast(pl.Datetime("ms", "UTC"))

    cost, nothing = pl.col("cost").fill_null(0), pl.lit(None, pl.String)
    is_usage = pl.col("state") != CHARGE
    tags = pl.struct(pl.col("team", "cost_centre", "workload").name.prefix("fallow/")).struct.json_encode()
    return {
        "BilledCost": cost,
        "BillingAccountId": pl.col("cluster"),
        "BillingAccountName": pl.col("cluster"),
        "BillingCurrency": pl.col("currency").fill_null(_NO_CURRENCY),
        "BillingPeriodEnd": bound([calendar.month_end_ms(month) for month in months]),
        "BillingPeriodStart": bound([calendar.month_start_ms(month) for month in months]),
        "ChargeCategory": pl.when(is_usage)
        .then(pl.lit("Usage"))
        .when(cost < 0)
        .then(pl.lit("Credit"))
        .otherwise(pl.lit("Adjustment")),
        "ChargeClass": pl.when(pl.col("billing_month") > pl.col("usage_month")).then(pl.lit("Correction")),
        "ChargeDescription": pl.when(is_usage)
        .then(pl.format("GPU time, {} ({})", "state", _basis().str.to_lowercase()))
        .otherwise("workload"),
        "ChargeFrequency": pl.when(is_usage).then(pl.lit("Usage-Based")).otherwise(pl.lit("One-Time")),
        "ChargePeriodEnd": pl.col("period_end"),
        "ChargePeriodStart": pl.col("period_start"),
        "CommitmentDiscountStatus": nothing,  # the rules for ConsumedQuantity refer to it
        "ConsumedQuantity": pl.when(is_usage).then("gpu_seconds"),
        "ConsumedUnit": pl.when(is_usage).then(pl.lit("GPU-Seconds")),
        "ContractedCost": cost,
        "EffectiveCost": cost,
        "InvoiceId": nothing,
        "InvoiceIssuerName": pl.lit(_ISSUER),
        "ListCost": cost,
        "PricingCategory": pl.when(is_usage).then(
            pl.col("purchase").replace_strict(_PRICING_CATEGORIES, default="Other")
        ),
        "PricingQuantity": pl.when(is_usage).then(
            pl.col("gpu_seconds").cast(pl.Decimal(38, MONEY_DIGITS)) / 3600
        ),
        "PricingUnit": pl.when(is_usage).then(pl.lit("GPU-Hours")),
        "ProviderName": pl.lit(_ISSUER),
        "PublisherName": pl.lit(_ISSUER),
        "RegionId": pl.col("region"),
        "RegionName": pl.col("region"),
        "ResourceId": pl.coalesce("provider_id", pl.concat_str("cluster", "node", separator="/")),
        "ResourceName": pl.col("node"),
        "ResourceType": pl.when(pl.col("node").is_not_null()).then(pl.lit("GPU Node")),
        "ServiceCategory": pl.lit("Compute"),
        "ServiceName": pl.lit("Kubernetes GPUs"),
        "ServiceSubcategory": pl.lit("Containers"),
        "SubAccountId": pl.concat_str("cluster", "namespace", separator="/"),
        "SubAccountName": pl.col("namespace"),
        "Tags": pl.when(pl.coalesce("namespace", "team", "cost_centre").is_not_null()).then(tags),
    }


def _basis() -> pl.Expr:
    return (
        pl.when(pl.col("cost").is_null())
        .then(pl.lit("Unpriced"))
        .when("list_price")
        .then(pl.lit("Estimate"))
        .when(pl.col("kind") == TRANSFER_KIND)
        .then(pl.lit("Overhead"))
        .when(pl.col("price_source") == "bill")
        .then(pl.lit("Bill"))
        .otherwise(pl.lit("Rate"))
    )
