"""`fallow advise` and `dismiss`, on a recording, on Prometheus, and on a running Fallow's checkpoint."""

import asyncio
import json
import os
from contextlib import closing

import msgspec
import pytest
from typer.testing import CliRunner

from common.errors import FallowError
from common.times import HOUR_MS
from connectors.bus.control_reader import ControlReader, relayed
from connectors.bus.sqlite import SqliteBus
from fallow.cli import app
from fallow.config import load_settings
from fallow.offline import advise
from fallow.storage import topic_specs, topics_file
from streams.runtime.checkpoints import read_table
from streams.runtime.stage import ConsolidationStage
from tests.fallow.offline.stores import stored
from tests.fallow.report.advised import DAY, advised_fleet
from tests.streams.advice.running import ITEM, MONDAY_MS, Run
from tests.support.command import write_config
from tests.support.scene import Scene, at


def invoke(*words):
    unset = {name: None for name in os.environ if name.startswith("FALLOW_")}
    variables = unset | {"KUBECONFIG": os.devnull, "COLUMNS": "140"}
    return CliRunner().invoke(app, list(map(str, words)), env=variables, catch_exceptions=False)


def said(*words):
    done = invoke(*words)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    return advised_fleet(Scene(tmp_path_factory.mktemp("fleet")))


@pytest.fixture(scope="module")
def recorded(fleet):
    fleet.write()
    return "advise", fleet.recording, "-c", fleet.folder / "fallow.yaml", "--from", at(0), "--to", at(DAY)


def test_it_gives_a_replays_items_each_with_its_evidence_worth_risk_and_command(fleet, recorded):
    items = json.loads((fleet.replay(DAY).folder / "advice.json").read_text())
    assert json.loads(said(*recorded, "-o", "json"))["items"] == items
    text = said(*recorded)
    assert len(items) == 4
    for item in items:
        assert all(item[key] in text for key in ("id", "summary", "risk_reason"))
        assert set(item["change"].split("\n")) <= {line.strip() for line in text.splitlines()}
    assert "Frees 2 GPUs worth 1,460 USD a month. Medium risk." in text
    assert "It was measured for 100% of its time since 17 Sep 2026, 14:00 UTC. No work showed." in text
    assert f"held |{'▄' * 24}|" in text  # 4 of 8


def test_a_team_gets_its_own_and_a_mistyped_one_is_told_which_there_are(recorded):
    answer = json.loads(said(*recorded, "--team", "vision", "--team", "nobody", "-n", "ml", "-o", "json"))
    assert [item["name"] for item in answer["items"]] == ["warm"]
    assert [pool["name"] for pool in answer["review"]["pools"]] == ["rented"]
    assert "leaves out 4 items. Teams that have one: search, vision." in said(*recorded, "--team", "vison")


def test_a_target_takes_no_more_than_it_needs_or_says_how_far_the_evidence_goes(recorded):
    target = json.loads(said(*recorded, "--target", "20", "-o", "json"))["target"]
    assert (target["is_reached"], target["items"], target["saving_per_month"]) == (True, [], "2920")
    text = said(*recorded, "--target", "50%")
    assert "The evidence stops short of 50%" in text
    assert "The GPU nodes cost 14,600 USD a month, and the target is 7,300 USD." in text
    assert text.index("kubectl -n ml patch") < text.index("Give back 3 nodes of the pool rented")
    assert "Saves 4,380 USD a month off the bill." in text


def test_prometheus_gives_what_a_recording_does(scene, start_prometheus):
    for name in "n1", "n2":
        scene.node(name, 2)
        scene.pod(f"ml/{name}", name)
        scene.gpu(name, 0, f"ml/{name}", 90, every=1)
    scene.write()
    common = "-c", scene.folder / "fallow.yaml", "--from", at(0), "--to", at(60), "-o", "json"
    url = start_prometheus(stored(scene, 60)).url
    sources = [scene.recording], ["--prometheus", url, "--no-kubeconfig"]
    answers = [json.loads(said("advise", *source, *common)) for source in sources]
    for answer in answers:
        assert [(item["nodes"], item["saving_per_month"]) for item in answer["items"]] == [(1, "1460")]
    assert answers[1]["notes"][0].startswith("Read from")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--target lots", "such as 20%"),
        ("--target 0.2", "such as 20%"),
        ("--target 120%", "such as 20%"),
        ("--target nan%", "such as 20%"),
        ("--target 20% --team vision", "whole bill"),
        ("folder --since 1d", "a recording takes"),
        ("--since 1d", "give --prometheus"),
    ],
)
def test_options_that_do_not_fit(words, cause):
    done = invoke("advise", *words.split())
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr


class Running(Run):
    """A running Fallow's last fold, with its checkpoint in the topics that the commands read."""

    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.config = write_config(folder, cluster="lab", state_dir=folder)
        self.settings, self.late_hours = load_settings(self.config, {}), 0
        monkeypatch.setattr(advise, "now_ms", self._now_ms)
        self._ticks = 0

    def _now_ms(self):
        self._ticks += 1
        return MONDAY_MS + round((self.hour + 0.5 + self.late_hours) * HOUR_MS) + self._ticks

    def bus(self):
        return closing(SqliteBus(topics_file(self.settings), topic_specs(self.settings)))

    def save(self):
        async def write():
            table = await read_table(bus, stage.checkpoint_topic, [0])
            await bus.send(stage.checkpoint(table))

        stage = ConsolidationStage(self.settings.topics(), 0, {})
        stage.fold = msgspec.msgpack.decode(msgspec.msgpack.encode(self.fold), type=type(self.fold))
        stage.folded_until_ms = self._now_ms()
        with self.bus() as bus:
            asyncio.run(write())

    def relay(self):
        async def records():
            return [
                each async for each in ControlReader(bus, self.settings.topics(), pytest.fail).new_records()
            ]

        with self.bus() as bus:
            self.send(*(relayed(each, 0) for each in asyncio.run(records())), minute=31)

    def ask(self, *words):
        return said(*words, "-c", self.config)

    def ids(self):
        return [each["id"] for each in json.loads(self.ask("advise", "-n", "ml", "-o", "json"))["items"]]


@pytest.fixture
def running(tmp_path, monkeypatch):
    return Running(tmp_path, monkeypatch)


def test_a_running_fallow_says_how_little_and_how_old_its_evidence_is(running):
    with pytest.raises(FallowError, match=r"found no Fallow for cluster lab .* or give a recording"):
        running.ask("advise")
    with running.bus(), pytest.raises(FallowError, match="saved nothing to advise on yet"):
        running.ask("advise")
    running.scale(2)
    running.run(3)
    running.save()
    text = running.ask("advise")
    assert "needs a day of history, except for a hung job, and there is only 3 hours." in text
    assert text.endswith("The evidence ends 30 minutes ago, and is added to each hour.\n")
    running.late_hours = 5
    assert "ends 5.5 hours ago, and is added to each hour. Fallow has stopped" in running.ask("advise")


def test_an_item_is_dismissed_at_once_and_can_be_brought_back(running):
    running.scale(2)
    running.run(25)
    running.save()
    refusals = {
        (ITEM,): "give a --reason",
        (ITEM, "--reason", " "): "give a --reason",
        (ITEM, "--reason", "x" * 501): "may have 500",
        (ITEM, "--lift"): "no dismissed item has the id",
        (ITEM[:-1], "--reason", "x"): f"no open item has the id {ITEM[:-1]}. Did you mean {ITEM}",
    }
    for words, cause in refusals.items():
        with pytest.raises(FallowError, match=cause):
            running.ask("dismiss", *words)
    assert running.ids() == [ITEM]
    running.ask("dismiss", ITEM, "--reason", "for the [bold]launch")
    assert running.ids() == []
    assert ": for the [bold]launch)" in running.ask("advise")
    with pytest.raises(FallowError, match="dismissed already"):
        running.ask("dismiss", ITEM, "--reason", "again")
    running.relay()
    running.save()
    assert running.told[-1][1] == "dismissed"
    running.ask("dismiss", ITEM, "--lift")
    assert running.ids() == [ITEM]


def test_what_a_taken_item_freed_stands_beside_what_was_promised(running):
    running.scale(2)
    running.run(25)
    running.scale(0)
    running.run(6)
    running.scale(1)
    running.run(6, works=True)
    running.save()
    assert "Stop ml/api 2026-09-15 2 1.5 2,920 2,190" in " ".join(running.ask("advise").split())
