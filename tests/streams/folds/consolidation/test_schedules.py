"""Each answer is that of robfig/cron v3.0.1, with which Karpenter reads a budget's schedule."""

import pytest

from common.times import format_time, parse_time
from streams.folds.consolidation.schedules import next_hit_ms, parse_schedule

THURSDAY_MS = parse_time("2026-09-17T14:00:00Z")


@pytest.mark.parametrize(
    "text",
    [
        *(f"0 0 * * {weekday}" for weekday in ("sat-sun", "7", "5-7", "fri-mon", "1#2", "monday", "jan")),
        *("0 22-6 * * *", "0 0 L * *", "0 0 0 * *", "0 0 * nov-feb *", "*/0 * * * *", "R * * * *"),
        *("0 0 * *", "0 0 0 * * *", "@DAILY", "1-2-3 * * * *", "*/2/2 * * * *"),
    ],
)
def test_what_karpenter_rejects(text):
    assert parse_schedule(text) is None


@pytest.mark.parametrize(
    ("text", "hit"),
    [
        ("0 14 * * *", "2026-09-18T14:00"),
        ("@weekly", "2026-09-20T00:00"),
        ("0 0 ? * SAT,Sun", "2026-09-19T00:00"),
        ("50/5 * * * *", "2026-09-17T14:50"),
        ("0 9 * * mon-mon", "2026-09-21T09:00"),
        ("0 0 1-31 * mon", "2026-09-18T00:00"),  # two restrictions are alternatives
        ("0 0 */10 * sat", "2026-09-19T00:00"),
        ("0 0 29 feb *", "2028-02-29T00:00"),
    ],
)
def test_the_next_hit(text, hit):
    assert format_time(next_hit_ms(text, THURSDAY_MS)).startswith(hit)
