"""The commands, run as a user runs them."""

import asyncio
import json
import os
import pty
import re
import subprocess
from contextlib import closing, suppress
from typing import get_args

import pytest

from common.bus import Message
from connectors.bus.sqlite import SqliteBus
from fallow.demo.recording import write_demo
from schemas.events.advice import AdviceKind
from schemas.events.ledger import STATES
from tests.support.command import FALLOW, environment, eventually, fallow, running
from tests.support.scene import Result, at

REPLAY = ["replay", "recording", "--config", "fallow.yaml", "--out", "out"]


def test_the_demo_shows_every_kind_of_waste_and_says_that_it_is_simulated(tmp_path):
    done = fallow("demo", cwd=tmp_path)
    result = Result(tmp_path / "fallow-demo")
    assert (done.returncode, done.stderr, result.dead_letters) == (0, "", [])
    assert done.stdout.startswith("SIMULATED")
    assert "notebooks/jupyter-eval" in done.stdout
    assert "Simulated data" in (result.folder / "report.html").read_text()
    assert set(result.minutes()) == set(STATES)
    assert {job["cause"] for job in result.told("stranded.")} == {"topology"}
    assert {node["type"] for node in result.told("consolidation.")} >= {
        "candidate",
        "blocked",
        "started",
        "completed",
        "failed",
    }
    for shown in (done.stdout, (result.folder / "report.html").read_text()):
        assert all(
            words in shown
            for words in (
                "research/ablation",
                "GB/s",
                "Preempted",
                "search/crawler",
                "a10g-4",
                "consolidateAfter",
            )
        )
    assert result.cost(node="h100-1") == 924
    items = json.loads((result.folder / "advice.json").read_text())
    assert {item["kind"] for item in items} == set(get_args(AdviceKind))
    assert "1. Give back 1 node of the pool inference" in done.stdout
    # A job waits for the flavor of one pool alone.
    assert [item["name"] for item in items if "waiting job" in item["risk_reason"]] == ["NVIDIA-L40S"]


def test_the_demo_keeps_an_edited_config_and_its_recording_stays_simulated(tmp_path):
    _, config = write_demo(tmp_path / "fallow-demo")
    config.write_text(edited := "cluster: mine\nprices: [{node_hour: 1}]\n")
    done = fallow("demo", cwd=tmp_path)
    assert config.read_text() == edited
    assert "as you have it" in done.stdout
    assert Result(config.parent).cost(node="h100-1") == 24
    again = fallow(
        "replay", "fallow-demo/recording", "--out", "out", "--to", "2026-09-17T01:00", cwd=tmp_path
    )
    assert again.stdout.startswith("SIMULATED")


def test_every_total_says_what_is_a_list_price_or_unpriced(scene):
    scene.config["prices"] = [{"match": {"kubernetes.io/hostname": "own"}, "node_hour": 10}]
    scene.node("own")
    scene.node("listed", labels={"node.kubernetes.io/instance-type": "g5.xlarge"})
    scene.node("unknown", 2)
    states, teams, *_ = scene.replay().summary.tables(10)
    assert states.rows[-1][2:] == teams.rows[0][2:] == ["4.0", "11.01", "1.01", "2.0"]


def test_a_price_rule_that_matches_no_node_is_pointed_out(scene):
    scene.config["prices"].insert(0, {"match": {"kubernetes.io/hostnme": "n1"}, "node_hour": 10})
    scene.node("n1")
    assert "Price rules that match no node: prices[0]." in scene.replay().summary.notes


def test_other_peoples_text_stays_text(scene):
    team = "=1+1 <script>x</script> [red] \x1b[2J"
    scene.node("n1")
    scene.pod("lab/a", "n1", labels={"team": team})
    scene.gpu("n1", 0, "lab/a", 0)
    scene.write()
    printed = fallow(*REPLAY, cwd=scene.folder).stdout
    result = Result(scene.folder / "out")
    assert r"[red] \x1b[2J" in printed
    assert "&lt;script&gt;" in (result.folder / "report.html").read_text()
    assert result.rows[0]["team"] == f"'{team}"
    assert result.events[0]["data"]["team"] == team


@pytest.mark.parametrize(
    "words",
    [
        "replay recording --out out --to",
        "backtest recording --to",
        "nodes recording --at",
        "fit recording --gpus 1 --at",
        "explain lab/a recording --at",
    ],
)
def test_time_past_the_recordings_end_is_pointed_out(scene, words):
    scene.node("n1")
    scene.pod("lab/a", "n1")
    scene.gpu("n1", 0, "lab/a", 0)
    scene.write()
    within, past = (fallow(*words.split(), at(minute), cwd=scene.folder) for minute in (30, 300))
    assert "has nothing after" in past.stdout
    assert within.returncode == 0 and "has nothing after" not in within.stdout


@pytest.mark.parametrize(("selector", "node"), [("pool=a", "n1"), ("pool!=a", "n2"), ("pool in (b,c)", "n2")])
def test_fit_and_nodes_take_the_same_selectors(scene, selector, node):
    scene.node("n1", labels={"pool": "a"})
    scene.node("n2", labels={"pool": "b"})
    scene.write()
    for words in ["nodes"], ["fit", "--gpus", "1"]:
        printed = fallow(*words, "recording", "-l", selector, cwd=scene.folder).stdout
        assert set(re.findall(r"\bn[12]\b", printed)) == {node}


def test_a_terminal_gets_a_progress_bar(scene):
    scene.node("n1")
    scene.write()
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [FALLOW, *REPLAY], cwd=scene.folder, env=environment(TERM="xterm"), stdout=theirs, stderr=theirs
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how a terminal says that the other end has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"Reading" in shown
    assert b"Folding" in shown


def test_output_and_config_inside_the_recording_are_not_read_as_input(scene):
    scene.node("n1")
    scene.write()
    for _ in range(2):
        assert fallow("replay", ".", "-c", "fallow.yaml", "--out", "out", cwd=scene.folder).returncode == 0
    assert Result(scene.folder / "out").dead_letters == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "nowhere", "--out", "out"], "nowhere is not a folder"),
        (["replay", ".", "--out", "out", "--from", "yesterday"], "'yesterday' is not a time"),
        (["replay", ".", "--out", "out", "-c", "missing.yaml"], "cannot read the config missing.yaml"),
        (["demo", "--out", os.devnull], "error: /dev/null/recording: Not a directory"),
        (["run"], "cannot load Kubernetes credentials"),
        (["run", "--role", "worker"], "--role needs Kafka"),
        (["run", "--kafka", "localhost"], "Write HOST:PORT"),
        (
            ["run", "--kafka", "127.0.0.1:1", "--role", "dcgm", "--shard", "2/2"],
            "--shard must be INDEX/COUNT",
        ),
        (["tail", "--type", "idel"], "there is no event type idel"),
        (["tail"], "Start `fallow run` first"),
        (["ledger", "report"], "there is no ledger"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(tmp_path, arguments, message):
    done = fallow(*arguments, cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.fixture
def publish(scene, tmp_path):
    """Puts four events where `fallow tail` looks for them, each time that it is called."""
    scene.node("n1", 2)
    for index, (pod, team) in enumerate([("lab/a", "red"), ("shop/b", "blue")]):
        scene.pod(pod, "n1", end=30, labels={"team": team})
        scene.gpu("n1", index, pod, 0)
    events = [each for each in scene.replay().events if each["type"].startswith("fallow.idle.")]
    (tmp_path / "fallow-state").mkdir()

    def send(id_suffix=""):
        values = [json.dumps(event | {"id": event["id"] + id_suffix}).encode() for event in events]
        with closing(SqliteBus(tmp_path / "fallow-state" / "topics.db")) as bus:
            asyncio.run(bus.send([Message("fallow.default.events.idle", 0, None, value) for value in values]))

    send()
    return send


@pytest.mark.parametrize(
    ("filters", "shown"),
    [
        ([], ["opened a", "opened b", "closed a", "closed b"]),
        (["--type", "fallow.idle.closed"], ["closed a", "closed b"]),
        (["--type", "idle", "--team", "red"], ["opened a", "closed a"]),
        (["--type", "idle.opened", "-n", "shop", "-n", "other"], ["opened b"]),
    ],
)
def test_tail_filters_and_shows_a_repeat_once(publish, tmp_path, filters, shown):
    publish()
    events = map(
        json.loads, fallow("tail", "--no-follow", "--json", *filters, cwd=tmp_path).stdout.splitlines()
    )
    assert [f"{event['type'].rpartition('.')[2]} {event['data']['pod']}" for event in events] == shown


def test_tail_follows_with_lines_for_people(publish, tmp_path):
    log = tmp_path / "tail.log"
    with running(log, "tail", "--from-start") as tail:
        eventually(lambda: log.read_text().count("\n") == 4, "the events so far")
        publish("-new")
        eventually(lambda: log.read_text().count("\n") == 8, "the new events")
        tail.terminate()
        assert tail.wait() == 0
    assert log.read_text().startswith(
        "2026-09-17T14:10:00Z  idle.opened              lab/a has been idle on 1 GPU"
    )
