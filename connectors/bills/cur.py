"""AWS's Cost and Usage Report, at the amortised cost of AWS's own queries, net of discounts.

The legacy report has the same columns in another spelling, so it reads as CUR 2.0 does.
"""

import re
from decimal import Decimal

from connectors.bills.commitments import block_pool, is_block_fee, reservation_id
from connectors.bills.instances import AWS, aws_instance, gpu_type, may_be_of_gpus
from connectors.bills.lines import BillLine, LineKind, is_by_time, running_ms
from connectors.bills.rows import BillFormat, BillRow
from schemas.records.prices import Purchase

_TYPE = "line_item_line_item_type"
_START, _END = "line_item_usage_start_date", "line_item_usage_end_date"
_RESOURCE, _RESERVATION = "line_item_resource_id", "capacity_reservation_capacity_reservation_arn"

# Each amount has a twin that is filled only while the account has a discount.
_UNBLENDED = "line_item_net_unblended_cost", "line_item_unblended_cost"
_PLAN = "savings_plan_net_savings_plan_effective_cost", "savings_plan_savings_plan_effective_cost"
_RESERVED = "reservation_net_effective_cost", "reservation_effective_cost"
_UNUSED_RECURRING = "reservation_net_unused_recurring_fee", "reservation_unused_recurring_fee"
_UNUSED_UPFRONT = (
    "reservation_net_unused_amortized_upfront_fee_for_billing_period",
    "reservation_unused_amortized_upfront_fee_for_billing_period",
)
_PLAN_RECURRING = (
    "savings_plan_net_recurring_commitment_for_billing_period",
    "savings_plan_recurring_commitment_for_billing_period",
)
_PLAN_UPFRONT = (
    "savings_plan_net_amortized_upfront_commitment_for_billing_period",
    "savings_plan_amortized_upfront_commitment_for_billing_period",
)
_PLAN_TOTAL, _PLAN_USED = "savings_plan_total_commitment_to_date", "savings_plan_used_commitment"

_USAGE = {"usage": _UNBLENDED, "savingsplancoveredusage": _PLAN, "discountedusage": _RESERVED}
_KINDS = {
    "savingsplanrecurringfee": LineKind.UNUSED,
    "rifee": LineKind.UNUSED,
    "fee": LineKind.FEE,
    "savingsplanupfrontfee": LineKind.FEE,
    "savingsplannegation": LineKind.FEE,
    "credit": LineKind.CREDIT,
    "refund": LineKind.CREDIT,
    "tax": LineKind.TAX,
}
_INSTANCE_USAGE = re.compile(r"(box|spot|dedicated)usage|ebsoptimized|^$", re.IGNORECASE)
_UNUSED_CAPACITY = re.compile(r"unused(box|ded)", re.IGNORECASE)


def _line(row: BillRow) -> BillLine | None:
    # Split cost allocation repeats an instance's cost on its pods, and keeps the instance's own lines.
    if row.text("split_line_item_parent_resource_id"):
        return None
    start_ms, end_ms = row.period_ms(_START, _END)
    line_type = row.required(_TYPE).lower()
    usage_type, resource = row.text("line_item_usage_type"), row.text(_RESOURCE)
    instance, quantity = aws_instance(resource), row.number("line_item_usage_amount")
    unit = row.text("pricing_unit") or ("Hrs" if _INSTANCE_USAGE.search(usage_type) else "")
    purchase: Purchase = "spot" if "spotusage" in usage_type.lower() else "on-demand"
    has_net = bool(row.text(_UNBLENDED[0]))
    return BillLine(
        kind=_kind(row, line_type, usage_type, instance, unit),
        cost=_amortised_cost(row, line_type),
        currency=row.currency("line_item_currency_code"),
        billed=row.amount(*_UNBLENDED),
        cloud=AWS,
        account=row.text("bill_payer_account_id"),
        billing_start_ms=row.instant_ms("bill_billing_period_start_date"),
        start_ms=start_ms,
        end_ms=end_ms,
        resource=resource,
        instance=instance,
        meter=usage_type,
        quantity=quantity,
        unit=unit,
        used_ms=running_ms(quantity, unit),
        purchase=purchase if line_type == "usage" else "committed",
        gpu_type=gpu_type(row.text("product_instance_type"), usage_type),
        # A later version may cover the same use by a commitment.
        share=("" if instance else row.text("line_item_operation"))
        + ("" if line_type in _USAGE else line_type),
        pool=block_pool(usage_type),
        reservation=reservation_id(resource, row.text(_RESERVATION)),
        is_net=has_net and line_type in _USAGE,
        is_gross_discount=line_type.endswith("discount") and _UNBLENDED[0] in row.cells and not has_net,
    )


def _kind(row: BillRow, line_type: str, usage_type: str, instance: str, unit: str) -> LineKind:
    if line_type in _USAGE:
        kind = LineKind.UNUSED if _UNUSED_CAPACITY.search(usage_type) else LineKind.OTHER
    else:
        kind = LineKind.CREDIT if line_type.endswith("discount") else _KINDS.get(line_type, LineKind.UNKNOWN)
    if is_block_fee(usage_type) and block_pool(usage_type) and kind is not LineKind.TAX:
        return LineKind.COMMITMENT
    if instance and line_type in _USAGE:
        return LineKind.RUNNING if is_by_time(unit) else LineKind.TRAFFIC
    if instance and kind is LineKind.CREDIT:
        is_traffic = "bytes" in usage_type.lower() or (unit and not is_by_time(unit))
        return LineKind.TRAFFIC if is_traffic else LineKind.AMENDMENT
    if kind in (LineKind.UNUSED, LineKind.CREDIT):
        return kind if may_be_of_gpus(row.text("line_item_product_code"), usage_type) else LineKind.OTHER
    return kind


def _amortised_cost(row: BillRow, line_type: str) -> Decimal:
    match line_type:
        case "savingsplannegation" | "savingsplanupfrontfee":
            return Decimal(0)
        case "fee" if row.text("reservation_reservation_a_r_n"):
            return Decimal(0)
        case "rifee":
            return row.amount(*_UNUSED_UPFRONT) + row.amount(*_UNUSED_RECURRING)
        case "savingsplanrecurringfee":
            return (row.amount(_PLAN_TOTAL) - row.amount(_PLAN_USED)) * _net_share_of_plan(row)
    return row.amount(*_USAGE.get(line_type, _UNBLENDED))


def _net_share_of_plan(row: BillRow) -> Decimal:
    """The unused commitment has no net column, so it gets the discount of the plan's fees."""
    net, gross = (
        sum(filter(None, map(row.number, columns)), Decimal(0))
        for columns in zip(_PLAN_RECURRING, _PLAN_UPFRONT, strict=True)
    )
    return net / gross if net and gross else Decimal(1)


CUR = BillFormat(
    name="AWS CUR",
    required=(_TYPE, _START, _END, _UNBLENDED[1], "line_item_currency_code", _RESOURCE),
    optional=(
        *("line_item_usage_type", "line_item_usage_amount", "pricing_unit", "product_instance_type"),
        *("bill_payer_account_id", "bill_billing_period_start_date", "line_item_product_code"),
        *("line_item_operation", _RESERVATION),
        *("reservation_reservation_a_r_n", "split_line_item_parent_resource_id"),
        *(_UNBLENDED[0], *_RESERVED, *_UNUSED_RECURRING, *_UNUSED_UPFRONT),
        *(*_PLAN, *_PLAN_RECURRING, *_PLAN_UPFRONT, _PLAN_TOTAL, _PLAN_USED),
    ),
    resource_column=_RESOURCE,
    to_get_resources='Switch on "Include resource IDs" in the export.',
    line=_line,
)
