"""The reaper and chat together, on one bus, with the test in the fold's place."""

import json
import shlex

from schemas.events.actions import Surge
from tests.sinks.reaper.bench import pod_spec


async def test_a_dry_runs_notice_is_no_warning(bench, chat):
    """The namespace is switched on before the dry run's answer, and while Slack is down."""
    await chat.switch([])
    pod = bench.pod()
    await bench.plan(pod, delivered=False)
    await chat.run()
    assert "nothing happens" in chat.slack.messages[-1].text
    assert await bench.turn(9) == []

    await chat.switch(["*"])
    assert await bench.turn(2) == []
    assert await bench.turn(2) == ["refused: not_warned"]
    await chat.run()
    assert "It will be reclaimed" in chat.slack.messages[-1].text
    assert await bench.turn(9) == ["refused: lead_time"]
    assert await bench.turn(1.1) == ["applied: evicted"]


async def test_after_a_dry_runs_answer_it_waits_for_a_real_warning(bench, chat):
    await chat.switch([])
    await bench.plan(bench.pod(), delivered=False)
    await chat.run()
    assert await bench.turn(11) == ["refused: dry_run"]
    assert "would have evicted" in bench.last["summary"]
    await chat.run()

    await chat.switch(["*"])
    assert await bench.turn() == ["refused: switched_on"]
    assert await bench.turn(11) == []
    assert await bench.turn(2) == ["refused: not_warned"]
    await chat.run(40)
    assert await bench.turn(10.1) == ["applied: evicted"]


async def test_a_warning_that_a_dry_run_took_back_is_given_again(bench, chat):
    await bench.plan(bench.pod(), delivered=False)
    await chat.run()
    await chat.switch([])
    await chat.run()
    bench.ahead_ms += 600_000

    await chat.switch(["*"])
    assert await bench.turn() == []
    await chat.run()
    assert len(chat.slack.messages) == 3 and "It will be reclaimed" in chat.slack.messages[-1].text
    assert await bench.turn(10.1) == ["applied: evicted"]
    assert [each["type"] for each in await bench.read(bench.topics.control)].count("delivered") == 3


async def test_a_breaker_that_trips_in_a_dry_run_is_announced(bench, chat):
    await chat.switch([])
    await bench.plan(bench.pod(), surge=Surge(50, 100))
    assert await bench.turn() == ["refused: dry_run"]
    await chat.run()
    (alert,) = chat.slack.in_channel("CSRE")
    assert "has tripped" in alert.text


async def test_the_button_restores_a_reclaim_and_then_the_move_before_it(bench, chat):
    spec = {"template": {"spec": pod_spec(nodeSelector={"gpu-tier": "whole"})}}
    notebook = bench.create("kubeflow.org/v1", "Notebook", "nb", spec=spec)
    bench.pod(owner=notebook)
    for step in ("share", "reclaim"):
        await bench.plan(notebook, action=step)
        assert len(await bench.turn(1)) == 1
        await chat.run()
    for _ in range(2):
        await chat.press(chat.slack.messages[-1], "Restore", "UADMIN")
        assert await bench.turn(0.1) == ["restored: requested"]
        await chat.run()
    assert bench.plane.get(notebook)["spec"] == spec
    assert not chat.slack.messages[-1].buttons


async def test_the_command_in_the_message_about_a_stop_starts_the_workload_again(bench, chat):
    web = bench.scaled(replicas=2)
    await chat.run()
    await bench.plan(web, framework="serving")
    assert await bench.turn() == ["applied: stopped"]
    await chat.run()
    lines = chat.slack.messages[-1].text.splitlines()
    (command,) = (line.partition(": ")[2] for line in lines if line.startswith("To start it again"))
    *words, body = shlex.split(command)
    assert words == ["kubectl", "-n", bench.namespace, "patch", "deployment", "web", "--type=merge", "-p"]
    bench.plane.patch(web, json.loads(body))
    assert bench.plane.get(web)["spec"]["replicas"] == 2


async def test_what_went_to_the_dry_runs_channel_is_no_warning(bench, chat):
    await chat.switch([], dry_run_channel="CSRE")
    await bench.plan(bench.pod(), delivered=False, person="owner")
    await chat.run()
    assert [each.channel for each in chat.slack.messages] == ["CSRE"]
    await chat.switch(["*"], dry_run_channel="CSRE")
    assert await bench.turn(20) + await bench.turn(2) == ["refused: not_warned"]
    await chat.run()
    assert chat.slack.messages[-1].channel == "DUOWNER"
    assert await bench.turn(5) == ["refused: lead_time"]
