"""Advice on consolidateAfter, and the report."""

import msgspec
import pytest
from rich.console import Console

from fallow.report.terminal import print_table
from schemas.events.idle import Event


def cycle(lab, nodes, *, every, waits):
    """Each node works for 5 minutes, is empty for `waits`, and takes one more minute to go."""
    for index in range(nodes):
        name, start = f"n{index}", index * every
        lab.node(name, start=start, end=start + 6 + waits)
        lab.pod(f"job{index}", name, start=start, end=start + 5)
        lab.decide(start + 5 + waits, "empty", name)


def figures(advice, *names):
    return tuple(advice[name] for name in names)


def test_nodes_that_are_missed_at_once_call_for_a_longer_wait(lab):
    lab.pool(after="1m")
    cycle(lab, 7, every=14, waits=1)
    advice = lab.replay(95).told("advice")[-1]
    assert figures(advice, "reason", "suggested_consolidate_after", "removed", "needed_again") == (
        "lengthen",
        "10m",
        7,
        6,
    )
    assert advice["empty_cost"] == "0.233333333"  # 7 nodes for 2 minutes at 1 an hour
    assert "0 cold starts instead of 6 and cost 0.80 USD more" in advice["summary"]  # 6 times 8 minutes


def test_nodes_that_nobody_misses_call_for_a_shorter_wait(lab):
    lab.pool(after="20m")
    cycle(lab, 5, every=60, waits=20)
    told = lab.replay(300).told("advice")
    assert [each["reason"] for each in told[-2:]] == ["too_little_evidence", "shorten"]
    assert figures(told[-1], "minute", "suggested_consolidate_after", "empty_cost") == (296, "5m", "1.75")
    assert "saved 1.25 USD" in told[-1]["summary"]  # 5 times 15 minutes


def test_a_wait_that_pods_come_back_within_is_kept(lab):
    lab.pool(after="20m")
    cycle(lab, 5, every=60, waits=20)
    lab.node("busy")
    for index in range(15):
        lab.pod(f"burst{index}", "busy", start=index * 20, end=index * 20 + 2)
    advice = lab.replay(299).told("advice")[-1]
    assert figures(advice, "reason", "reused", "saving_per_hour") == ("keep", 14, None)


def test_evidence_from_another_setting_recommends_nothing(lab):
    pool = lab.pool(after="1m")
    cycle(lab, 7, every=14, waits=1)
    pool["spec"]["disruption"]["consolidateAfter"] = "48h"
    lab.change(93, pool)
    advice = lab.replay(95).told("advice")[-1]
    assert figures(advice, "reason", "consolidate_after", "removed") == ("too_little_evidence", "48h", 7)


def test_a_replacement_is_not_a_node_needed_again(lab):
    lab.pool(after="1m")
    cycle(lab, 1, every=0, waits=1)
    lab.node("old", end=15)
    lab.decide(10, "drifted", "old", "g5.xlarge")
    lab.node("new", start=12)
    assert figures(lab.replay(40).told("advice")[-1], "removed", "needed_again") == (1, 0)


def test_the_report(lab):
    lab.pool(after="1m")
    cycle(lab, 7, every=14, waits=1)
    spare, held = "ip-100-100-100-101.eu-central-1.compute.internal", "ip-10-0-0-2.ec2.internal"
    lab.node(spare, "g4dn.xlarge")
    lab.node(held)
    lab.pod("web", held, {"cpu": 1})
    report = lab.replay(95).result.summary.consolidations
    for event in lab.result.events:  # delivery is at least once
        if event["type"].startswith("fallow.consolidation."):
            report.add(msgspec.convert(event, Event))
    assert [table.rows for table in report.tables()] == [
        [["empty", "7", "0", "6", "1.00"]],
        [[spare, "empty", "from 09-17 14:01", "list 0.53"]],
        [[held, "cpu only", "Pod lab/web", "1.00"]],
        [["gpu", "1m", "10m", "1.8", "list 1.04", "6 of 7"]],
    ]
    assert "lengthen consolidateAfter from 1m to 10m" in report.notes()[0]
    for table in report.tables():
        console = Console(width=100, record=True, quiet=False)
        print_table(table, console)
        text = console.export_text()
        assert all(cell in text for cell in table.rows[0])


@pytest.mark.parametrize(
    ("then", "came_back", "saving"),
    [
        ("same name", "1", "0.00"),
        ("smaller", "1", "4.50"),
        ("other pool", "0", "6.00"),
        ("drift", "0", "6.00"),
        ("expiry", "0", "6.00"),
    ],
)
def test_the_report_counts_a_removal_only_while_its_capacity_stays_away(lab, then, came_back, saving):
    lab.pool()
    lab.node("a", "g5.12xlarge", end=3)
    lab.decide(2, "empty", {"a": "g5.12xlarge"})
    if then in ("drift", "expiry"):
        lab.node("old", end=9 if then == "drift" else 6)
        if then == "drift":
            lab.decide(6, "drifted", "old", "g5.xlarge")
        else:
            lab.line(5, "deleting expired nodeclaim", "old")
    name, kind = ("a", "g5.12xlarge") if then == "same name" else ("b", "g5.xlarge")
    lab.node(name, kind, start=7, labels={"karpenter.sh/nodepool": "cpu"} if then == "other pool" else {})
    assert ["empty", "1", "0", came_back, saving] in lab.replay(12).result.summary.consolidations.tables()[
        0
    ].rows


def test_a_pod_that_takes_long_to_end_does_not_reuse_its_node(lab):
    lab.pool(after="1h")
    lab.node("a")
    lab.delete(3, 8, lab.pod("job", "a"))
    assert figures(lab.replay(15).told("advice")[-1], "reused", "empty_node_hours") == (0, 0.2)
