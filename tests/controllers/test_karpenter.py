"""Replays recordings of real Karpenter: that of play_karpenter.py, and those of FALLOW_TEST_DATA."""

import msgspec

from common.times import HOUR_MS, MINUTE_MS, ceil_to
from schemas.records.control import Acted
from schemas.records.objects import Reported
from tests.controllers.karpenter_scenes import check_savings, check_stories
from tests.controllers.recorded import RECORDINGS, told_of

_LAB = RECORDINGS / "karpenter-lab"


async def test_from_the_idle_notebook_to_the_saving():
    acted = msgspec.json.decode((_LAB / "acted.json").read_bytes(), type=Acted)
    booked_ms = ceil_to(acted.sent_ms + 10 * MINUTE_MS, HOUR_MS) + 17 * MINUTE_MS
    told = await told_of(_LAB, end_ms=booked_ms, relayed=[Reported(time_ms=acted.sent_ms, control=acted)])
    assert [each["pod"] for each in told["action"] if each["type"] == "planned"] == ["forgotten-notebook"]
    check_savings([each for each in told["ledger"] if each["type"] == "saving"], told["consolidation"])
    check_stories(told["consolidation"])


async def test_a_budget_on_a_daemon_keeps_its_node(test_data):
    told = (await told_of(test_data / "controllers" / "karpenter-daemonset-pdb"))["consolidation"]
    verdicts = [each for each in told if each["type"] != "advice"]
    assert [(each["type"], each["blockers"][0]["name"]) for each in verdicts] == [("blocked", "agent")]


async def test_the_last_time_that_is_announced_is_when_the_destination_has_rested(test_data):
    told = (await told_of(test_data / "controllers" / "karpenter-busy-destination"))["consolidation"]
    assert [each["expected_at"] for each in told if each["type"] == "candidate"][-1][11:19] == "10:03:44"
