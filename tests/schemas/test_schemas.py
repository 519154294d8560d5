"""The published JSON Schemas match the types, and what is really sent matches them."""

import asyncio
import json
import sqlite3
from contextlib import closing
from decimal import Decimal
from typing import get_args

import jsonschema
import msgspec
import pytest
import yaml

from common.bus import Message
from common.errors import FallowError
from connectors.bus.sqlite import SqliteBus
from schemas.events.budgets import BudgetEvent
from schemas.events.idle import Event
from schemas.records.batches import encode_timed, pack
from schemas.records.control import Paused
from schemas.records.epochs import Heartbeat, new_epoch
from schemas.records.usage import Consumption
from schemas.settings.budgets import Budget
from schemas.settings.config import Settings
from schemas.topics import Topics
from sinks.ledger.budgets.alerts import alerts_of
from sinks.ledger.budgets.standings import read_standings
from sinks.ledger.store import Ledger
from tests.sinks.ledger.statements import booked, statement
from tests.sinks.view.lab import folded_scene
from tests.streams.advice.running import Run
from tests.support.objects import GPU
from tests.support.queues import waiting_pod
from tests.support.scene import at, ms
from tools.write_schemas import ASYNCAPI, FOLDER, MESSAGE_TYPES, asyncapi_text, schema_files


def test_the_committed_schemas_are_those_of_the_types():
    committed = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert committed == schema_files(), "run `make schemas`"


def test_the_asyncapi_document_is_current():
    assert ASYNCAPI.read_text() == asyncapi_text(), "run `make schemas`"


def test_the_asyncapi_document_has_each_event_on_its_topic_with_its_schema():
    described = set()
    for channel in yaml.safe_load(ASYNCAPI.read_text())["channels"].values():
        for message in channel["messages"].values():
            file, _, name = message["payload"]["schema"]["$ref"].partition("#/$defs/")
            text = (ASYNCAPI.parent / file).read_text()
            schema = json.loads(text)["$defs"][name]
            assert '"items": false' not in text, "in draft 7 that allows only an empty array"
            if "name" in message:
                assert schema["properties"]["type"]["enum"] == [message["name"]]
                described.add((channel["address"], message["name"]))
    names = [kind.type_name() for kind in get_args(Event | BudgetEvent)]
    assert described == {(Topics("{prefix}").of_event(name), name) for name in names}


def test_every_message_of_a_replay_is_valid(scene, monkeypatch):
    sent, send = [], SqliteBus.send

    async def noting(bus, messages):
        sent.extend(messages)
        await send(bus, messages)

    monkeypatch.setattr(SqliteBus, "send", noting)
    scene.config["policies"] = [{"reclaim_after": "20m", "evict_bare_pods": True}]
    scene.node("n1", 2, labels={"karpenter.sh/nodepool": "gpu", "karpenter.sh/initialized": "true"})
    scene.add(waiting_pod("lab/b", {GPU: 1, "cpu": 1}), end=50)
    scene.pod("lab/a", "n1", end=40, annotations={"fallow/exempt": "x", "fallow/exempt-until": at(20)})
    scene.gpu("n1", 0, "lab/a", 0)
    scene.lines.append("oops")
    line = {"level": "INFO", "time": at(1), "message": "deleted node", "Node": {"name": "n0"}}
    (scene.recording / "karpenter.log").write_text(json.dumps(line))
    letters = scene.replay().dead_letters

    async def with_usage():
        async with folded_scene(scene, 5):
            pass

    # No replay writes the rest.
    asyncio.run(with_usage())
    topics, used = Topics("t"), Consumption(time_ms=ms(0), name="n1", cpu_millicores=1, memory_bytes=1)
    sent.append(Paused(id="1", sent_ms=ms(0), paused=True).message(topics))
    sent += [Message(topics.resources, 0, None, batch) for batch in pack(encode_timed([used]), ms(0))]
    budget = Budget(team="red", amount=Decimal(1))
    with (
        closing(Ledger(scene.folder / "ledger.db")) as ledger,
        booked(ledger, statement(price="3")).reading() as reading,
    ):
        (standing,), _ = read_standings(reading, ledger.calendar, Settings(budgets=[budget]), "2026-09")
    sent += [
        Message(topics.budget_events, 0, None, msgspec.json.encode(it))
        for it in alerts_of(budget, standing, "lab")
    ]
    (advised := Run()).scale(1)
    advised.run(24)
    advised.scale(0)
    advised.run(1)
    sent += [Message(topics.advice_events, 0, None, msgspec.json.encode(it)) for it in advised.events]
    sent.append(Message(topics.reaper, 0, None, msgspec.json.encode(Heartbeat(new_epoch(0)))))
    for topic in MESSAGE_TYPES:
        own = (
            each for each in sent if each.topic.endswith(f".{topic}") and ".checkpoints." not in each.topic
        )
        values = [json.loads(message.value) for message in own]
        values = values or (letters if topic == "dead-letters" else [])
        assert values, topic
        validator = jsonschema.Draft202012Validator(json.loads((FOLDER / f"{topic}.v1.json").read_text()))
        for value in values:
            validator.validate(value)
        assert not validator.is_valid({})


def test_topics_from_a_newer_version_are_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "topics.db")) as db:
        db.execute("PRAGMA user_version = 999")
    with pytest.raises(FallowError, match="newer Fallow"):
        SqliteBus(tmp_path / "topics.db")
