"""Fees that are on lines of their own, discounts, and billed time with no node. All is simulated."""

import pytest

from tests.connectors.bills.simulated import a2, at, block_fee, commitment, covered, focus
from tests.sinks.ledger.reconciling import GOOGLE_NODE, held, line
from tests.sinks.ledger.statements import booked, costs, watched

IN_BLOCK = {"capacity_type": "capacity-block", "instance_type": "g5.xlarge", "price": "30"}
RESERVATION = {
    "capacity_reservation_capacity_reservation_arn": "arn:aws:ec2:us-east-2:1:capacity-reservation/cr-0bb"
}


@pytest.fixture
def desk(sqlite_desk):
    booked(sqlite_desk.ledger, *watched(at(0), at(8)))
    return sqlite_desk


def with_gpu_covered(hour, seconds=3600, kind="COMMITTED_USAGE_DISCOUNT", **more):
    card, *others = a2(hour, seconds, **more)
    return [covered(card, kind), *others]


@pytest.mark.parametrize(
    ("what", "kind"),
    [
        ("v1: Nvidia Tesla A100 GPU running in Americas", "COMMITTED_USAGE_DISCOUNT"),
        ("v1: A2 in Americas", "COMMITTED_USAGE_DISCOUNT"),
        ("- dollar based v1: GCE", "COMMITTED_USAGE_DISCOUNT_DOLLAR_BASE"),
    ],
)
def test_googles_fee_goes_to_what_it_covered_and_the_rest_to_the_platform(desk, what, kind):
    node = {"provider_id": GOOGLE_NODE, "price": "4"}
    booked(desk.ledger, *held(0, **node), *held(1, minutes=30, **node))
    desk.give(with_gpu_covered(0, kind=kind) + with_gpu_covered(1, 1800, kind))
    assert (desk.costs(), desk.tied()) == (["4", "2"], {"unexplained": "1.11"})
    desk.give([commitment("2", hour, what) for hour in range(3)])
    assert (desk.costs(), costs(desk.ledger, "team")) == (
        ["2.74", "1.37"],
        {"red": "4.11", "(platform)": "3.00"},
    )


def test_each_fee_covers_its_own_series_and_region(desk):
    booked(desk.ledger, *held(0, provider_id=GOOGLE_NODE))
    other = covered(a2(0, name="web")[1] | {"ChargeDescription": "N2 Instance Core running in Americas"})
    fees = [
        commitment("4", 0, seconds=7200),
        commitment("8", 0, RegionId="europe-west4"),
        commitment("0.25", 0, "v1: A2 Cpu in Americas", 12 * 3600),
        commitment("16", 0, "v1: N2 Cpu in Americas", 24 * 3600),
    ]
    desk.give([*map(covered, a2(0)[:2]), a2(0)[2], other, *fees])
    assert desk.tied() == {"teams": "2.61", "platform": "10", "outside": "16"}


def test_an_hour_that_a_promotion_pays_for_costs_nothing(desk):
    booked(desk.ledger, *held(0, provider_id=GOOGLE_NODE))
    desk.give([covered(each, "PROMOTION") for each in a2(0)])
    assert desk.costs() == ["0"]


@pytest.mark.parametrize("licence", ["0", "0.25"])
@pytest.mark.parametrize("capacity_type", ["capacity-block", "reserved", ""])
def test_a_blocks_fee_goes_to_the_nodes_in_it(desk, licence, capacity_type):
    node = IN_BLOCK | {"capacity_type": capacity_type}
    on_demand = held(0, node="n2", team="blue", instance_type="g5.xlarge", price="30")
    booked(desk.ledger, *held(0, **node), *held(1, minutes=30, **node), *on_demand)
    desk.give([block_fee("60", 0, 3), line(licence), line("0", 1, used="0.5"), line("29", node="n2")])
    assert costs(desk.ledger, "team") == {
        "red": f"{30 + float(licence):.2f}",
        "(platform)": "30.00",
        "blue": "29.00",
    }


def test_a_block_of_two_holds_two_and_its_hours_to_come_are_not_unused(desk):
    booked(desk.ledger, *held(0, 1, **IN_BLOCK), *held(0, node="n2", **IN_BLOCK))
    desk.now = at(3)
    desk.give([block_fee("80", 0, 4, line_item_usage_amount=1)])
    assert desk.tied() == {"teams": "30", "platform": "30", "outside": "20"}


def test_a_blocks_fee_may_come_by_the_hour(desk):
    booked(desk.ledger, *held(0, 1, **IN_BLOCK))
    desk.give([block_fee("20", hour, 1) for hour in range(3)])
    assert desk.tied() == {"teams": "40", "platform": "20"}


@pytest.mark.parametrize("column", ["x_UsageType", "SkuMeter"])
def test_a_blocks_fee_is_found_in_focus(desk, column):
    booked(desk.ledger, *held(0, 1, **IN_BLOCK))
    fee = {"ChargeCategory": "Purchase", column: "USE2-CapacityBlockFee:g5.xlarge"}
    desk.give([focus("40", 0, 2, "cr-0bb", ProviderName="AWS", **fee)])
    assert desk.costs() == ["20", "20"]


def test_a_licence_alone_is_not_a_blocks_cost(desk):
    booked(desk.ledger, *held(0, 1, **IN_BLOCK))
    desk.give([line("0.25"), line("0.25", 1)])
    assert (desk.costs(), desk.tied()) == (["30", "30"], {"unexplained": "0.5"})


def test_a_fee_that_is_dated_at_its_purchase_finds_its_hours_by_the_reservation(desk):
    booked(desk.ledger, *held(0, 1, **IN_BLOCK))
    desk.give([block_fee("40", -30 * 24, 1)])
    assert desk.tied() == {"unexplained": "40"}
    desk.give([line("0", hour, **RESERVATION) for hour in (0, 1)])
    assert (desk.costs(), desk.tied()) == (["20", "20"], {"teams": "40"})


def test_discounts_count_for_their_hours_and_never_make_one_negative(desk):
    booked(desk.ledger, *held(0, 1, 2))
    month = line("-1", -16 * 24, 720, kind="PrivateRateDiscount", used=0)
    desk.give([line("2"), line("6", 1), line("2", 2), month, line("-5", 2, kind="Credit", used=0)])
    assert (desk.costs(), desk.tied()) == (["1.8", "5.4", "0"], {"teams": "7.2", "platform": "-3.2"})


@pytest.mark.parametrize(
    ("joined", "expected"),
    [(0.5, {"red": "12.00"}), (2.5, {"red": "12.00"}), (4, {"red": "4.00", "(platform)": "8.00"})],
)
def test_billed_time_before_a_node_joined_is_its_own_unless_that_took_hours(desk, joined, expected):
    booked(desk.ledger, *held(joined, minutes=60 - joined % 1 * 60), *held(*range(int(joined) + 1, 6)))
    desk.give([line("2", hour) for hour in range(6)])
    assert costs(desk.ledger, "team") == expected


def test_an_instance_that_ran_on_after_its_node_left_is_the_platforms(desk):
    booked(desk.ledger, *held(0))
    desk.give([line("6", 0, 3)])
    assert costs(desk.ledger, "team") == {"(platform)": "4.00", "red": "2.00"}
