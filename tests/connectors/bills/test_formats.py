"""What the lines of simulated bills mean."""

from collections import Counter

import pytest

from common.amounts import to_amount
from common.errors import FallowError
from common.times import HOUR_MS
from connectors.bills.bill import read_parts
from connectors.bills.instances import instance_of_node
from connectors.bills.lines import LineKind
from tests.connectors.bills.simulated import INSTANCE, START_MS, a2, covered, cur, focus, google, write

SCALE_SET = (
    "/subscriptions/0a1b/resourcegroups/mc_lab_eastus/providers/microsoft.compute/"
    "virtualmachinescalesets/aks-gpu-1234-vmss"
)
AZURE_NODE = (
    "azure:///subscriptions/0a1b/resourceGroups/MC_lab_eastus/providers/Microsoft.Compute/"
    "virtualMachineScaleSets/aks-gpu-1234-vmss/virtualMachines/12"
)
GOOGLE_NODE = "gce://lab-project/us-central1-a/gke-lab-gpu-1a2b"


@pytest.fixture
def read(tmp_path):
    def read(*rows, node=f"aws:///us-east-2a/{INSTANCE}"):
        name = instance_of_node(node)
        (part,) = read_parts([write(tmp_path / "bill.csv", rows)], {name})
        return part.sums, part.sums.instances.get(name)

    return read


def costs(instance):
    return [to_amount(charge.cost_nanos, 9) for charge in instance.charges]


def rest(bill):
    sums = Counter(bill.rest_nanos)
    for each in bill.loose:
        sums[each.kind] += each.nanos
    sums["COMMITMENT"] = sum(each.nanos for each in bill.fees)
    sums["AMENDMENT"] = sum(each.cost_nanos for own in bill.instances.values() for each in own.amendments)
    return {LineKind[kind]: to_amount(nanos, 9) for kind, nanos in sums.items() if nanos}


def test_commitments_are_amortised(read):
    plan, reserved = "savings_plan_savings_plan_effective_cost", "reservation_effective_cost"
    bill, instance = read(
        cur("1.006"),
        cur("1.006", 1, kind="SavingsPlanCoveredUsage", **{plan: "0.7", reserved: "0"}),
        cur("-1.006", 1, kind="SavingsPlanNegation"),
        cur("0", 2, kind="DiscountedUsage", **{plan: "0", reserved: "0.6"}),
        cur("0.31", 3, line_item_usage_type="USE2-SpotUsage:g5.xlarge"),
        cur("5000", instance="", kind="SavingsPlanUpfrontFee"),
        cur(
            "3000",
            instance="",
            kind="Fee",
            reservation_reservation_a_r_n="arn:aws:ec2:::reserved-instances/a",
        ),
        cur("900", instance="", kind="Fee", line_item_usage_type="USE2-CapacityBlockFee:p5.48xlarge"),
        cur(
            "2",
            instance="",
            kind="SavingsPlanRecurringFee",
            savings_plan_total_commitment_to_date="3",
            savings_plan_used_commitment="0.7",
        ),
        cur(
            "200",
            hours=720,
            instance="",
            kind="RIFee",
            reservation_unused_recurring_fee="10",
            reservation_unused_amortized_upfront_fee_for_billing_period="20",
        ),
        cur(
            "4",
            instance="arn:aws:ec2:::capacity-reservation/cr-1",
            line_item_usage_type="UnusedBox:g5.xlarge",
        ),
        cur("7", instance="", kind="Tax"),
        cur("-0.5", kind="Credit"),
        cur("0.25", instance="a-bucket"),
        cur("1", kind="SomethingNew"),
    )
    assert costs(instance) == ["1.006", "0.7", "0.6", "0.31"]
    assert [each.purchase for each in instance.charges] == ["on-demand", "committed", "committed", "spot"]
    assert rest(bill) == {
        LineKind.COMMITMENT: "900",
        LineKind.UNUSED: "36.3",
        LineKind.TAX: "7",
        LineKind.AMENDMENT: "-0.5",
        LineKind.OTHER: "0.25",
        LineKind.UNKNOWN: "1",
    }
    assert (bill.total_nanos, bill.running_end_ms - START_MS) == (946_666_000_000, 4 * HOUR_MS)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("net", ["0.9", ""])
def test_a_discount_with_no_net_amount_counts_only_beside_gross_use(read, net, step):
    lines = [cur("1", line_item_net_unblended_cost=net), cur("-0.1", kind="PrivateRateDiscount", used=0)]
    assert read(*lines[::step])[0].total_nanos == 900_000_000


def test_a_discount_counts_once(read):
    bill, instance = read(
        cur("1", line_item_net_unblended_cost="0.9"),
        cur("-0.1", kind="EdpDiscount", line_item_net_unblended_cost="0"),
        cur(
            "1",
            1,
            kind="SavingsPlanCoveredUsage",
            savings_plan_savings_plan_effective_cost="0.7",
            savings_plan_net_savings_plan_effective_cost="0.63",
        ),
        cur(
            "0",
            2,
            kind="DiscountedUsage",
            reservation_effective_cost="1",
            reservation_net_effective_cost=".54",
        ),
        cur("1", 3),
        cur(
            "2",
            instance="",
            kind="SavingsPlanRecurringFee",
            savings_plan_total_commitment_to_date="2",
            savings_plan_used_commitment="1",
            savings_plan_recurring_commitment_for_billing_period="2",
            savings_plan_net_recurring_commitment_for_billing_period="1.8",
        ),
    )
    assert (costs(instance), rest(bill)) == (["0.9", "0.63", "0.54", "1"], {LineKind.UNUSED: "0.9"})


def test_an_instance_costs_what_is_billed_by_its_time(read):
    bill, instance = read(
        cur("1", used="0.5"),
        cur("0.02", used="0.5", line_item_usage_type="USE2-EBSOptimized:g5.xlarge"),
        cur("3", used="300", line_item_usage_type="USE2-DataTransfer-Regional-Bytes", pricing_unit="GB"),
        cur("2", used="200", line_item_usage_type="USE2-DataTransfer-Out-Bytes", pricing_unit=""),
        cur(
            "0.4", instance="arn:aws:eks:us-east-2:1:pod/lab/a/b", split_line_item_parent_resource_id=INSTANCE
        ),
    )
    assert (costs(instance), instance.charges[0].used_ms) == (["1.02"], HOUR_MS // 2)
    assert rest(bill) == {LineKind.TRAFFIC: "5"}


def test_the_legacy_report_reads_the_same(read):
    _, instance = read(
        {
            "lineItem/LineItemType": "DiscountedUsage",
            "lineItem/UsageStartDate": "2026-09-17T00:00:00Z",
            "lineItem/UsageEndDate": "2026-09-17T01:00:00Z",
            "lineItem/ResourceId": INSTANCE,
            "lineItem/CurrencyCode": "USD",
            "lineItem/UnblendedCost": "0",
            "reservation/EffectiveCost": "0.6",
        }
    )
    assert (costs(instance), instance.charges[0].used_ms) == (["0.6"], None)


def test_a_file_is_cut_into_invoices(tmp_path):
    october = {"BillingPeriodStart": "2026-09-30T15:00:00Z"}
    rows = [focus("-1", resource="", ChargeCategory="Credit"), focus("2"), focus("3", 1, **october)]
    rows += [google("4", BillingCurrency="EUR", BillingAccountId="0A-1B", BilledCost="5")]
    parts = read_parts([write(tmp_path / "bill.csv", rows)], ())
    assert [(str(each.invoice), each.invoice.currency, each.billed_nanos // 10**9) for each in parts] == [
        ("AWS 2026-09", "USD", 1),
        ("Google Cloud 0A-1B 2026-09", "EUR", 5),
        ("AWS 2026-10", "USD", 3),
    ]


@pytest.mark.parametrize(
    ("columns", "kind"),
    [
        ({"line_item_product_code": "AmazonEC2"}, LineKind.CREDIT),
        ({"line_item_product_code": "AmazonS3"}, LineKind.OTHER),
        ({"line_item_usage_type": "BoxUsage:m7g.large"}, LineKind.OTHER),
        ({"line_item_usage_type": "BoxUsage:p5.48xlarge"}, LineKind.CREDIT),
        ({"line_item_usage_type": "EBS:VolumeUsage.gp3"}, LineKind.OTHER),
    ],
)
def test_a_credit_for_something_else_is_not_the_platforms(read, columns, kind):
    assert rest(read(cur("1"), cur("-2", instance="", kind="Credit", **columns))[0]) == {kind: "-2"}


def test_amounts_are_exact_and_their_rounding_is_kept(read):
    rows = [cur("4.0E-10", hour, instance="a-bucket") for hour in range(10)]
    bill, instance = read(cur("123456789012345678.123456789"), *rows)
    assert (costs(instance), bill.rounding_nanos) == (["123456789012345678.123456789"], 4)


def test_focus(read):
    bill, instance = read(
        focus("0.7", PricingCategory="Committed", resource=f"arn:aws:ec2:us-east-2:1:instance/{INSTANCE}"),
        focus("0.25", 1, used="0.25", AllocatedResourceId="pod-a"),
        focus("0.75", 1, used="0.75", AllocatedResourceId="NULL"),
        focus("0.3", 1, ConsumedUnit="GB"),
        focus("0.1", 2, ChargeClass="Correction"),
        focus("0", resource="a-plan", ChargeCategory="Purchase", BilledCost="5000"),
        focus("2", resource="a-plan", CommitmentDiscountStatus="Unused"),
        focus("7", resource="NULL", ChargeCategory="Tax", ConsumedQuantity="NULL"),
    )
    assert (costs(instance), instance.gpu_type) == (["0.7", "1"], "g5.xlarge")
    assert [(each.purchase, each.used_ms) for each in instance.charges] == [
        ("committed", HOUR_MS),
        ("on-demand", HOUR_MS),
    ]
    assert rest(bill) == {
        LineKind.TRAFFIC: "0.3",
        LineKind.AMENDMENT: "0.1",
        LineKind.UNUSED: "2",
        LineKind.TAX: "7",
    }


def test_azure_names_a_scale_sets_machine_in_the_details(read):
    def day(cost, number):
        details = f'{{"ServiceType": "Standard_NC24ads_A100_v4", "VMName": "aks-gpu-1234-vmss_{number}"}}'
        return focus(cost, hours=24, resource=SCALE_SET, x_SkuDetails=details)

    bill, instance = read(day("88", 12), day("77", 1), focus("5", resource=SCALE_SET), node=AZURE_NODE)
    assert (costs(instance), instance.gpu_type) == (["88"], "Standard_NC24ads_A100_v4")
    assert (len(bill.instances), rest(bill)) == (2, {LineKind.UNNAMED_GPU: "5"})


def test_google_bills_an_instance_in_parts(read):
    bill, instance = read(
        google("0.1", ChargePeriodStart="2026-09-17 00:00:00 UTC", ChargeCategory="usage"),
        google("0.05", ChargeDescription="G2 Instance Ram running in Americas", ConsumedUnit="byte-seconds"),
        google(
            "0.56", ChargeDescription="Nvidia\xa0L4 GPU running in Americas", ResourceName="gke-lab-gpu-1a2b"
        ),
        google("0.2", ChargeDescription="Network Inter Zone Data Transfer Out", ConsumedUnit="bytes"),
        google("0.4", ResourceName=""),
        node=GOOGLE_NODE,
    )
    assert (costs(instance), instance.charges[0].used_ms) == (["0.71"], None)
    assert (instance.gpu_type, rest(bill)) == (
        "Nvidia L4 GPU",
        {LineKind.TRAFFIC: "0.2", LineKind.UNNAMED_GPU: "0.4"},
    )


def test_one_name_in_two_google_projects_is_not_summed(read):
    with pytest.raises(FallowError, match="projects 123456 and 777 both have an instance"):
        read(google("1"), google("1", project="777"), node=GOOGLE_NODE)


@pytest.mark.parametrize(
    ("name", "has_gpus"),
    [("p6-b200.48xlarge", True), ("g4dn.metal", True), ("gr6.4xlarge", True), ("m7g.large", False)],
)
def test_gpu_types(read, name, has_gpus):
    _, instance = read(cur("1", line_item_usage_type=f"USW2-BoxUsage:{name}"))
    assert instance.gpu_type == (name if has_gpus else "")


def without(row, column):
    return {key: value for key, value in row.items() if key != column}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([without(cur("1"), "line_item_resource_id")], 'Switch on "Include resource IDs"'),
        ([cur("1", instance="")], 'Switch on "Include resource IDs"'),
        ([without(focus("1"), "EffectiveCost")], "is FOCUS, but has no column EffectiveCost"),
        ([focus("1", resource=SCALE_SET)], "scale sets need the column x_SkuDetails"),
        (
            [cur("1", kind="SavingsPlanCoveredUsage")],
            "needs the column savings_plan_savings_plan_effective_cost",
        ),
        ([focus("")], ":2: EffectiveCost is empty"),
        ([google("1", x_Credits="-1")], ":2: x_Credits: '-1' is not a list of credits"),
        ([without(covered(a2(0)[0]), "x_Credits")], "so the column x_Credits is needed"),
        ([focus("1", ChargePeriodEnd="2036-01-01")], "longer than five years"),
        ([focus("1", BillingCurrency="$")], "is not a currency code"),
        ([focus("1"), focus("1")], "running for 2 hours between 2026-09-17T00:00:00Z and"),
        ([{"Date": "2026-09-17", "Cost": "1"}], "no header with the columns of FOCUS"),
    ],
)
def test_what_cannot_be_reconciled_is_refused(read, rows, message):
    with pytest.raises(FallowError, match=message):
        read(*rows)
