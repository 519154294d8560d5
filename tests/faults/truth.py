"""Holds a live run against what really happened in the lab. A replay cannot show what a connector missed."""

import json
from collections import Counter

from common.times import parse_time
from tests.faults.check import each_once

SCRAPE_EVERY_MS = 2000
MAX_SAMPLE_GAP_MS = 30_000
# Kubernetes dates a binding to the second, and a busy machine is slow to pass on a change.
TOLERANCE_MS = 4000


def check_connectors(run, lab, evidence, kubernetes_outages, dcgm_outages):
    """Whatever is not booked as it happened lies in a gap that the ledger declares."""
    topics, messages = evidence.topics, evidence.found.messages
    events, _ = each_once(messages[topics.ledger, 0])
    gaps = [event["data"] for event in events if event["type"] == "fallow.ledger.gap"]
    run.compared["declared gaps"] += len(gaps)

    def declared_ms(source, start_ms, end_ms):
        """How much of that time lies in gaps."""
        spans = sorted(
            (parse_time(gap["period_start"]), parse_time(gap["period_end"]))
            for gap in gaps
            if gap["source"] == source
        )
        total_ms = 0
        for since_ms, until_ms in spans:
            total_ms += max(0, min(until_ms, end_ms) - max(since_ms, start_ms))
            start_ms = max(start_ms, until_ms)
        return total_ms

    for start_ms, end_ms in kubernetes_outages:
        is_declared = declared_ms("kubernetes", start_ms, end_ms) == end_ms - start_ms
        run.expect(is_declared, f"no gap covers the Kubernetes connector's outage at {start_ms}")

    booked_ms = (
        Counter()
    )  # by pod, also with its state, and with whether it is an estimate. Each pod has one card.
    for row, times in evidence.found.rows["entries"].items():
        for key in (row.pod, (row.pod, row.state), (row.pod, row.estimated)):
            booked_ms[key] += times * row.gpu_microseconds // 1000
    for life in (life for life in lab.lives if life.ended_ms):
        error_ms = abs(booked_ms[life.name] - (life.ended_ms - life.born_ms))
        # A gap in the middle of its life is no excuse.
        edges_ms = life.born_ms, life.ended_ms
        is_declared = booked_ms[life.name, True] or any(
            declared_ms("kubernetes", ms - TOLERANCE_MS, ms + TOLERANCE_MS) for ms in edges_ms
        )
        run.expect(
            error_ms <= TOLERANCE_MS or is_declared, f"{life} is booked {error_ms} ms wrong, with no gap"
        )
        how = "booked as they lived" if error_ms <= TOLERANCE_MS else "missed or misdated, and declared so"
        run.compared[f"pods {how}"] += 1
    for life in (life for life in lab.lives if life.percent):
        run.expect(not booked_ms[life.name, "idle"], f"{life.name} was at work, and is booked as idle")

    run.expect(booked_ms[lab.named("steady")[0].name, "busy"], "no work was measured")

    # A round is dated at its start, so the last sample before an outage can be no newer than that.
    blind = [
        (start + MAX_SAMPLE_GAP_MS, end) for start, end in dcgm_outages if end - start > MAX_SAMPLE_GAP_MS
    ]
    blind_ms = sum(end_ms - start_ms for start_ms, end_ms in blind)
    unmeasured_ms = booked_ms[lab.named("steady")[0].name, "unmeasured"]
    run.expect(unmeasured_ms >= blind_ms, f"{blind_ms} ms had no sample, but {unmeasured_ms} are unmeasured")
    for start_ms, end_ms in blind:
        run.expect(declared_ms("dcgm", start_ms, end_ms), f"no gap covers the scraper's outage at {start_ms}")

    batches = map(json.loads, messages[topics.karpenter, 0])
    nodes = [record["nodes"][0] for batch in batches for record in batch["records"]]
    wrong = (Counter(nodes) - Counter(lab.logged)) + (Counter(lab.logged) - Counter(nodes))
    run.expect(not wrong, f"lines of Karpenter's are lost or doubled: {list(wrong)}")
    run.compared["lines of Karpenter's, each sent once"] += len(nodes)


def check_reclaims(run, lab, evidence, present, slack):
    """Exactly the idle pods are gone, each after one warning, and each with one event."""
    gone = {life.name for life in lab.lives if not life.ended_ms} - present
    idle = Counter(life.name for life in lab.named("idle"))
    run.expect(gone == set(idle), f"the reaper has removed {gone}, and the idle pods were {set(idle)}")
    sent = [json.loads(value) for value in evidence.found.messages[evidence.topics.action_events, 0]]
    applied = pods_of(sent, "applied")
    run.expect(applied == idle, f"the evictions that were told are {applied}")
    events, _ = each_once(evidence.found.messages[evidence.topics.action_events, 0])
    warned = pods_of(events, "warned")
    for name in idle:
        posts = sum(f"/{name} " in message.body["text"] + message.text for message in slack.messages)
        most = warned[name] + 1  # the stop is a message of its own
        run.expect(1 <= posts <= most, f"{name} had {warned[name]} warnings, and {posts} posts")
    for life in lab.named("hooked"):  # whose namespace the reaper does not act in
        is_told = any(life.name.encode() in post.body for post in slack.hooked["hook"])
        run.expect(is_told, f"the webhook was not told of {life.name}")
    run.compared["idle pods, each warned and evicted once"] = len(idle)


def pods_of(events, kind):
    return Counter(event["data"]["pod"] for event in events if event["type"] == f"fallow.action.{kind}")
