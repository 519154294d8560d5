"""The worker is down for a day, while the connectors, chat and the reaper go on."""

from common.times import HOUR_MS, MINUTE_MS, ceil_to
from fallow.run import run_worker
from streams.runtime import local_runner


async def test_nothing_stale_follows_from_a_day_without_the_worker(bench, pipeline, chat, monkeypatch):
    for name in ("forgotten", "woke"):
        bench.pod(name, spec={"nodeName": pipeline.node}, annotations={"fallow/owner": "owner"})
    pipeline.load = {"forgotten": 0, "woke": 0}
    pipeline.now_ms = began_ms = ceil_to(pipeline.now_ms, 10 * MINUTE_MS)
    policy = {"reclaim_after": "20m", "evict_bare_pods": True, "apply_to_running": True}
    pipeline.start(policy, chat, interval="10m", max_sample_gap="20m")  # few rounds, so that a day is quick
    assert await pipeline.run(2) == []
    await pipeline.stop_worker()
    await pipeline.scrape_until(began_ms + 6 * HOUR_MS)
    pipeline.load["woke"] = 90
    await pipeline.scrape_until(began_ms + 24 * HOUR_MS)

    # It catches up slowly: between its steps, minutes pass with no event.
    monkeypatch.setattr(local_runner, "TURN_SECONDS", 0)
    answers = []
    for hours in (1, 3, 12):
        await run_worker(bench.settings, bench.bus, until_ms=began_ms + hours * HOUR_MS)
        answers += await pipeline.run(2)
    assert answers == ["refused: pipeline_behind"] * 2
    assert (chat.slack.messages, bench.kube_events()) == ([], [])

    pipeline.start_worker()
    await pipeline.run(4)  # the first brings the last old events, after which chat waits
    (message,) = chat.slack.messages
    assert "forgotten" in message.text and "It will be reclaimed" in message.text
    assert len(bench.pods()) == 2  # the owner's time to answer starts only now
    answers = await pipeline.run(15)
    assert (answers[0], answers[-1]) == ("refused: lead_time", "applied: evicted")
    assert [pod["metadata"]["name"] for pod in bench.pods()] == ["woke"]
    assert len(chat.slack.messages) == 2 and "was reclaimed" in chat.slack.messages[1].text
    story = [each for each in await pipeline.story() if each[2] == "woke" and each[1] != "refused"]
    minutes, steps, _ = zip(*story, strict=True)
    assert steps == ("warned", "planned", "closed")
    assert minutes[:2] == (10, 20) and 6 * 60 < minutes[2] < 7 * 60  # each at its own time
