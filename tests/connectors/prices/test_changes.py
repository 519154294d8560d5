"""A price changes at its instant, whenever the connector gets to see the machine."""

import asyncio
import json
from contextlib import closing, suppress
from decimal import Decimal
from types import SimpleNamespace

import pytest

from connectors.bus.sqlite import SqliteBus
from connectors.bus.writer import Writer
from connectors.kubernetes import connector
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.records import Records
from fallow.storage import topic_specs
from schemas.records.objects import NodeClaim, NodeInfo
from schemas.records.prices import PriceRule
from schemas.settings.config import Settings
from tests.support import objects
from tests.support.scene import Scene, at, ms

RISE = [{"node_hour": 6}, {"node_hour": 12, "from": at(20.5)}]
RULES = [PriceRule(node_hour=Decimal(6)), PriceRule(node_hour=Decimal(12), start=at(20.5))]


def made(obj, minute=0):
    obj["metadata"] |= {"uid": f"uid-{obj['metadata']['name']}", "creationTimestamp": at(minute)}
    return obj


@pytest.mark.parametrize("first_seen", [0, 20.5, 45])
def test_a_replay_splits_the_hour_at_the_instant(tmp_path, first_seen):
    scene = Scene(tmp_path)
    scene.config["prices"] = RISE
    scene.see(first_seen, "ADDED", made(objects.node("n1", 2)))
    result = scene.replay()
    assert (result.cost(node_hour_price="6"), result.cost(node_hour_price="12")) == (
        Decimal("2.05"),
        Decimal("7.9"),
    )


def test_new_labels_count_from_when_they_are_seen(tmp_path):
    scene = Scene(tmp_path)
    scene.config["prices"] = [
        {"match": {"pool": "b"}, "node_hour": 60, "from": at(10), "until": at(50)},
        {"match": {"pool": "a"}, "node_hour": 6, "until": at(20)},
    ]
    node = scene.node("n1", 1, labels={"pool": "a"})
    node["metadata"]["labels"]["pool"] = "b"
    scene.see(30, "MODIFIED", node)
    result = scene.replay()
    assert [result.minutes(node_hour_price=price) for price in ("6", "60", "")] == [{"free": 20}] * 3


def test_a_card_that_matches_no_node_is_noted(tmp_path):
    scene = Scene(tmp_path)
    for name, pool in (("used", "a"), ("unused", "c")):
        (tmp_path / name).write_text(f"Pool,Price per node hour\n{pool},3\nb,4")
    scene.config = {"rate_cards": [str(tmp_path / "used"), str(tmp_path / "unused")]}
    scene.node("n1", 1, labels={"pool": "a"})
    result = scene.replay()
    assert result.cost(price_source="card") == 3
    assert f"Price rules that match no node: {tmp_path / 'unused'}." in result.summary.notes


@pytest.mark.parametrize("first_seen", [5, 45])
def test_hosts_and_node_claims_are_sent_again(first_seen):
    claim = {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {"name": "claim", "labels": {"node.kubernetes.io/instance-type": "g5.xlarge"}},
    }
    records = Records(Settings(prices=RULES))
    for obj in (objects.node("gpu", 1), objects.node("cpu", 0), claim):
        records.see(Observation(parse_object(made(obj)), ms(first_seen)))
    records.pass_to(ms(50))
    records.pass_to(ms(55))
    sent = [each for each in records.drain()[1] if isinstance(each, NodeInfo | NodeClaim)]
    for name in ("gpu", "cpu", "claim"):
        prices = [(each.time_ms, each.price.node_hour) for each in sent if each.name == name]
        assert prices == [(ms(0), "6"), (ms(20.5), "12")]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([[10, 20, 21, 22]], [(ms(10), "6"), (ms(20.5), "12")]),
        ([[10, 15], [40, 41]], [(ms(10), "6"), (ms(15) + 1, "6"), (ms(20.5), "12")]),
    ],
    ids=["running", "down"],
)
async def test_the_live_connector_dates_the_change(tmp_path, monkeypatch, runs, expected):
    """Each run is the minutes at which the connector wakes."""
    settings = Settings(prices=RULES, state_dir=str(tmp_path))
    topics, minutes = settings.topics(), []

    async def sleep_until(_time_ms):
        minutes.pop(0)
        if not minutes:
            raise asyncio.CancelledError

    monkeypatch.setattr(connector, "now_ms", lambda: ms(minutes[0]))
    monkeypatch.setattr(connector, "sleep_until", sleep_until)
    with closing(SqliteBus(tmp_path / "topics.db", topic_specs(settings), durable=False)) as bus:
        for run in runs:
            minutes += run
            watcher = SimpleNamespace(
                listeners=[],
                is_healthy=lambda: True,
                until_listed=lambda: asyncio.sleep(0),
                lists_of_places=lambda: 1,
                take_silence_ms=lambda: 0,
            )
            live = connector.KubernetesConnector(
                settings, bus, watcher, Writer(bus, topics, topics.lifecycle, [0])
            )
            watcher.listeners[0](Observation(parse_object(made(objects.node("n1", 1))), ms(run[0])), None)
            with suppress(asyncio.CancelledError):
                await live.run()
        messages = await bus.fetch(topics.lifecycle, 0, 0)
    sent = [record for message in messages for record in json.loads(message.value)["records"]]
    assert [(each["time_ms"], each["price"]["node_hour"]) for each in sent if "price" in each] == expected
