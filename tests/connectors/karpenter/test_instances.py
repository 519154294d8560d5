"""What a line's nodes are taken to be, and to cost."""

import json
from decimal import Decimal

import pytest

from connectors.karpenter.instances import add_instances
from connectors.karpenter.parse import parse_line
from schemas.records.prices import PriceRule
from schemas.settings.config import Settings


def launched(instance_type, pricing=None, **fields):
    line = {"time": "2026-09-17T09:30:00Z", "message": "launched nodeclaim", "instance-type": instance_type}
    (instance,) = add_instances(parse_line(json.dumps(line | fields)), pricing).instances
    return instance


@pytest.mark.parametrize(
    ("instance_type", "cards"),
    [("g5.12xlarge", 4), ("m7i-flex.large", 0), ("g99.xlarge", None), ("own-make", None)],
)
def test_an_unknown_type_is_not_taken_to_have_no_gpus(instance_type, cards):
    assert launched(instance_type).cards == cards


def test_price_rules_see_the_labels_that_the_line_implies():
    pricing = Settings(prices=[PriceRule({"karpenter.sh/capacity-type": "spot"}, gpu_hour=Decimal("0.5"))])
    more = {"capacity-type": "spot", "allocatable": {"nvidia.com/gpu": "8"}}
    assert launched("g99.xlarge", pricing, **more).price.node_hour == "4"
    assert launched("g5.xlarge", pricing).price.source == "list"
    assert launched("g5.xlarge").price is None
