"""A price in another currency follows the dated exchange rates."""

import pytest

from common.errors import FallowError
from common.times import parse_time
from connectors.prices import price_changes_ms, price_of
from fallow.config import load_settings


def settings_with(tmp_path, rates):
    (path := tmp_path / "fallow.yaml").write_text(
        f"exchange_rates: {{EUR: {rates}}}\nprices: [{{node_hour: 10, currency: EUR, name: ours}}]\n"
        "ledger: {time_zone: Europe/Berlin}"
    )
    return load_settings(path, {})


def test_a_rate_holds_from_its_day_in_the_billing_time_zone(tmp_path):
    settings, change_ms = (
        settings_with(tmp_path, "{2026-10-01: 1.2, 2026-09-01: 1.1}"),
        parse_time("2026-09-30T22:00Z"),
    )
    prices = [price_of({}, 1, time_ms, settings) for time_ms in (0, change_ms - 1, change_ms)]
    assert [(each.node_hour, each.name) for each in prices] == [("11", "ours (EUR at 1.1)")] * 2 + [
        ("12", "ours (EUR at 1.2)")
    ]
    assert price_changes_ms(settings) == [change_ms]


@pytest.mark.parametrize(
    "rates", ["{}", "{2026-09-01: 0}", "{2026-09-01: -1}", "{01/09/2026: 1.1}", "{2026-09-01: x}"]
)
def test_a_rate_that_makes_no_sense_is_refused(tmp_path, rates):
    with pytest.raises(FallowError, match="exchange_rates"):
        settings_with(tmp_path, rates)
