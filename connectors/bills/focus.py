"""FOCUS 1.0 to 1.3, whose EffectiveCost is amortised already.

The rows into which 1.3 splits a charge take its place and keep its ResourceId, so they are simply summed.
"""

import re

from connectors.bills.commitments import (
    Credits,
    block_pool,
    google_credits,
    google_fee,
    is_block_fee,
    require_credits,
    reservation_id,
)
from connectors.bills.instances import (
    aws_instance,
    azure_instance,
    cloud_of_line,
    google_instance,
    gpu_type,
    may_be_of_gpus,
)
from connectors.bills.lines import BillLine, LineKind, is_by_time, running_ms
from connectors.bills.rows import BillFormat, BillRow
from schemas.records.prices import Purchase

_KINDS = {
    "purchase": LineKind.FEE,
    "tax": LineKind.TAX,
    "credit": LineKind.CREDIT,
    "adjustment": LineKind.CREDIT,
}
_PURCHASES: dict[str, Purchase] = {"committed": "committed", "dynamic": "spot"}
_PRICE = re.compile(r"^\$[\d.,]+ ")  # with which AWS begins a description, and which a reissue changes


def _line(row: BillRow) -> BillLine:
    start_ms, end_ms = row.period_ms("ChargePeriodStart", "ChargePeriodEnd")
    resource, details = row.text("ResourceId"), row.text("x_SkuDetails")
    description = " ".join(row.text("ChargeDescription").split())  # also at spaces that do not break
    quantity, unit = row.number("ConsumedQuantity"), row.text("ConsumedUnit")
    if quantity is None:
        quantity, unit = row.number("PricingQuantity"), row.text("PricingUnit")
    instance: str | None
    if google := google_instance(resource, row.text("ResourceName")):
        # Google counts the hours of cores, memory and cards, and not those of the instance.
        (instance, project), used_ms = google, 0
    else:
        instance = aws_instance(resource) or azure_instance(resource, details)
        project, used_ms = "", running_ms(quantity, unit)
    usage_type, region = _usage_type(row), row.text("RegionId")
    fee = block_pool(usage_type) if is_block_fee(usage_type) else google_fee(description, resource, region)
    kind = _kind(row, instance, unit, is_fee=bool(fee))
    credits = google_credits(row, description, region) if google else Credits()
    cost, provider = row.amount("EffectiveCost"), row.text("ProviderName") or row.text("HostProviderName")
    line = BillLine(
        kind=kind,
        cost=cost,
        billed=row.amount("BilledCost", "EffectiveCost"),
        currency=row.currency("BillingCurrency"),
        cloud=cloud_of_line(resource, provider),
        account=row.text("BillingAccountId"),
        billing_start_ms=row.instant_ms("BillingPeriodStart"),
        start_ms=start_ms,
        end_ms=end_ms,
        resource=resource,
        instance=instance or "",
        project=project,
        meter=row.text("SkuId") or _PRICE.sub("", description),
        quantity=quantity,
        unit=unit,
        used_ms=used_ms,
        purchase=_PURCHASES.get(row.text("PricingCategory").lower(), "on-demand"),
        gpu_type=gpu_type(details, description, usage_type) if instance else "",
        # A later version may give an instance other tags.
        share=row.text("AllocatedResourceId") + ("" if instance else row.text("Tags") + details),
        pool=fee or credits.pool or block_pool(usage_type),
        reservation=reservation_id(resource, row.text("CapacityReservationId")),
        covered=credits.covered,
        has_credits=credits.is_any,
    )
    if google and line.gpu_type and line.purchase == "committed" and not cost:
        require_credits(row)
    return line


def _usage_type(row: BillRow) -> str:
    """AWS has a column of its own for it in FOCUS 1.0, and none in 1.2."""
    return row.text("x_UsageType") or row.text("SkuMeter")


def _kind(row: BillRow, instance: str | None, unit: str, *, is_fee: bool) -> LineKind:
    category = row.required("ChargeCategory").lower()
    kind = LineKind.OTHER if category == "usage" else _KINDS.get(category, LineKind.UNKNOWN)
    if is_fee and kind is not LineKind.TAX:
        return LineKind.COMMITMENT
    statuses = row.text("CommitmentDiscountStatus").lower(), row.text("CapacityReservationStatus").lower()
    if kind is LineKind.OTHER and "unused" in statuses:
        kind, instance = LineKind.UNUSED, None
    described = row.text("x_SkuDetails"), row.text("ChargeDescription"), _usage_type(row)
    if instance is None and kind in (LineKind.UNUSED, LineKind.CREDIT):
        return kind if may_be_of_gpus(row.text("ServiceName"), *described) else LineKind.OTHER
    if instance is None or kind not in (LineKind.OTHER, LineKind.CREDIT):
        return kind
    if unit and not is_by_time(unit):
        return LineKind.TRAFFIC
    if not instance:
        return LineKind.UNNAMED_GPU if gpu_type(*described) else LineKind.UNNAMED_VM
    # A correction changes a line of an earlier invoice, and must not be taken for that hour's whole cost.
    is_amendment = kind is LineKind.CREDIT or row.text("ChargeClass").lower() == "correction"
    return LineKind.AMENDMENT if is_amendment else LineKind.RUNNING


FOCUS = BillFormat(
    name="FOCUS",
    required=(
        *("ChargePeriodStart", "ChargePeriodEnd", "ChargeCategory"),
        *("EffectiveCost", "BillingCurrency", "ResourceId"),
    ),
    optional=(
        *("ChargeClass", "ChargeDescription", "CommitmentDiscountStatus", "CapacityReservationStatus"),
        *("ConsumedQuantity", "ConsumedUnit", "PricingQuantity", "PricingUnit", "PricingCategory"),
        *("ResourceName", "SkuId", "AllocatedResourceId", "Tags", "x_SkuDetails"),
        *("BilledCost", "BillingAccountId", "BillingPeriodStart", "ProviderName", "HostProviderName"),
        *("ServiceName", "RegionId", "CapacityReservationId", "x_UsageType", "SkuMeter", "x_Credits"),
    ),
    resource_column="ResourceId",
    to_get_resources="Export by resource. On Google Cloud, base it on the detailed usage cost export.",
    line=_line,
)
