"""Everything that Fallow keeps: how to write a simulated one, read it back, and make it seem newer.

`read` gives plain data. What it gave when a fixture was written is kept beside the fixture.
"""

import asyncio
import json
import sqlite3
import tempfile
from ast import literal_eval
from collections.abc import Callable
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import msgspec
from rich.progress import Progress

from common.times import LATEST_MS, parse_time
from connectors.bus import sqlite as sqlite_bus
from connectors.bus.sqlite import SqliteBus
from connectors.fabric import store as fabric_store
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from connectors.recording import files as recording_files
from connectors.recording.recorder import Recorder
from fallow.config import load_settings
from fallow.frames import read_ledger
from fallow.offline.pipeline import Source, folded
from fallow.storage import topic_specs
from schemas.records.batches import VERSION as BATCH_VERSION
from schemas.records.batches import Batch
from schemas.records.control import Delivered, Paused, Snoozed
from schemas.records.ownership import Owner
from schemas.records.scheduling import FabricTest
from schemas.topics import Topics
from sinks.chat import store as chat_store
from sinks.ledger import store as ledger_store
from sinks.ledger.adjust import Change
from sinks.ledger.selection import Selection
from sinks.ledger.verify import verify
from sinks.reaper import receipts
from sinks.reaper.live import LiveObject
from sinks.reaper.state import ReaperState
from streams.runtime import checkpoints
from streams.runtime.local_runner import run_local
from streams.runtime.stage import STAGES
from tests.connectors.bills.simulated import a2, block_fee, covered, cur
from tests.sinks.chat.world import SetClock, World
from tests.sinks.ledger.reconciling import Desk, line
from tests.sinks.ledger.statements import booked, statement, tenant
from tests.sinks.ledger.two_months import two_months
from tests.sinks.view.lab import stored
from tests.streams.folds.fleet.reclaim.cast import deployment
from tests.support.objects import GPU, card_labels, dcgm_lines
from tests.support.queues import waiting_pod
from tests.support.scene import Scene, ms
from tests.support.slack import run_slack
from tools.write_schemas import MESSAGE_TYPES

FIXTURES = Path(__file__).with_name("fixtures")
TOPICS = Topics("fallow.lab")
CONFIG = {
    "cluster": "lab",
    "prices": [{"gpu_hour": 1}],
    "policies": [{"reclaim_after": "30m"}],
}
# When the checkpoints are taken, a finding is open, a warning is out, a job is stranded, a pod is half
# way through its window, and an hour is half booked. All of those are settled by the end.
BEGIN, SAVED, END = 30, 50, 65


class Store(NamedTuple):
    version: int | str  # that is written today
    write: Callable
    read: Callable
    make_newer: Callable


@contextmanager
def _scene():
    with tempfile.TemporaryDirectory() as folder:
        scene = Scene(Path(folder))
        scene.config = CONFIG
        for name in "n1", "n4":
            scene.node(name, 3, labels={"karpenter.sh/nodepool": "gpu", "karpenter.sh/initialized": "true"})
        scene.pod("lab/web-1-a", "n1", owner=deployment(scene), start=BEGIN)
        scene.pod("lab/train", "n4", end=62)
        scene.pod("lab/late", "n4", start=BEGIN)
        scene.add(waiting_pod("lab/big", {GPU: 3}), start=40, end=55)
        yield scene


def _percents(minute):
    """By node, card and pod."""
    return {
        ("n1", 0, "lab/web-1-a"): 0,
        ("n4", 0, "lab/train"): 80,
        ("n4", 1, "lab/late"): 50 * (minute < 45),
    }


async def _inputs(end):
    """The messages that the connectors would have written by then."""
    with _scene() as scene:
        for card in _percents(0):
            scene.gpu(*card, lambda minute, card=card: _percents(minute)[card], start=BEGIN, end=end, every=1)
        scene.write()
        settings = load_settings(scene.folder / "fallow.yaml", {})
        source = Source(scene.recording, ms(BEGIN), ms(end), usage=True)
        async with folded(source, settings, Progress(disable=True)) as done:
            prefix = done.settings.topics().prefix
            messages = done.recording.messages(done.period, done.settings)
            return [each._replace(topic=each.topic.replace(prefix, TOPICS.prefix)) for each in messages]


def _cut(message, at_ms):
    """A batch as two: what was known by then, and the rest."""
    batch = msgspec.json.decode(message.value, type=Batch[dict])
    early = [each for each in batch.records if each["time_ms"] < at_ms]
    late = batch.records[len(early) :]
    halves = (
        msgspec.structs.replace(batch, records=early, watermark_ms=at_ms),
        msgspec.structs.replace(batch, records=late),
    )
    return [message._replace(value=msgspec.json.encode(half)) for half in halves]


def _bus(folder):
    specs = topic_specs(load_settings(None, {"FALLOW_CLUSTER": "lab"}))
    return closing(SqliteBus(folder / "topics.db", specs, durable=False))


async def _fold(bus, minute):
    """The limit only keeps a failure from hanging."""
    async with asyncio.timeout(90):
        await run_local(bus, TOPICS, until_ms=ms(minute))


def _execute(path, statement, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement, values).fetchall()


async def write_checkpoints(folder):
    """A worker that stopped at `SAVED`, while its connectors went on until `END`."""
    halves = [_cut(message, ms(SAVED)) for message in await _inputs(END)]
    with _bus(folder) as bus:
        await bus.send([early for early, _ in halves])
        await _fold(bus, SAVED)
        await bus.send([late for _, late in halves])
        for topic in *TOPICS.events, TOPICS.jobs, TOPICS.ledger, TOPICS.usage, TOPICS.census:
            bus.discard(topic, 0, await bus.end_offset(topic, 0))


async def read_checkpoints(folder):
    """The state as loaded, and what a worker goes on to decide and book. Its wording may change."""
    with _bus(folder) as bus:
        state = {kind.__name__: _plain(await kind.saved(bus, TOPICS, 0)) for kind in STAGES}
        await _fold(bus, END)
        assert await stored(bus, TOPICS.dead_letters) == []
        # What a fixture must give was written down before there was advice.
        topics = [
            each for each in (*TOPICS.events, TOPICS.jobs, TOPICS.ledger) if each != TOPICS.advice_events
        ]
        events = [json.loads(message.value) for topic in topics for message in await stored(bus, topic)]
    decided = "since", "finding", "reason", "due", "entries"
    told = [
        {key: event[key] for key in ("type", "id", "subject", "time")}
        | {key: event["data"][key] for key in decided if key in event["data"]}
        for event in events
        if not event["data"].get("provisional")
    ]
    return {"state": state, "told": told}


def _plain(value):
    """As JSON has it, but with every field named and sets in order."""
    if isinstance(value, msgspec.Struct):
        value = dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(each) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return json.loads(msgspec.json.encode(value))


def newer_checkpoints(folder):
    path = folder / "topics.db"
    for key, value in _execute(path, "SELECT key, value FROM messages WHERE topic LIKE '%.checkpoints.%'"):
        if checkpoints.is_seal(key):
            seal = json.dumps(json.loads(value) | {"version": checkpoints.FORMAT_VERSION + 1}).encode()
            _execute(path, "UPDATE messages SET value = ? WHERE key = ?", seal, key)


async def write_topics(folder):
    """What stays in the topics for days, which is also all that the reaper remembers."""
    inputs = await _inputs(END)
    with _bus(folder) as bus:
        await bus.send(inputs)
        with patch.object(bus, "discard"):
            await _fold(bus, END)
        spell = json.loads((await stored(bus, TOPICS.action_events))[0].value)["data"]["spell"]
        owner, sent_ms = Owner("Job", "train", "batch/v1", "uid-train"), ms(SAVED)
        controls = (
            Delivered(id="1", sent_ms=sent_ms, spell=spell),
            Snoozed(id="2", sent_ms=sent_ms, namespace="lab", owner=owner, until_ms=ms(600), reason="a demo"),
            Paused(id="3", sent_ms=sent_ms, paused=True, by="sre"),
        )
        await bus.send([each.message(TOPICS) for each in controls])
        with patch.object(sqlite_bus, "_BLOCK_BYTES", 4000):
            await bus.archive(TOPICS.ledger, LATEST_MS)
    _execute(folder / "topics.db", "DELETE FROM messages WHERE topic LIKE '%.checkpoints.%'")


async def read_topics(folder):
    with _bus(folder) as bus:
        memory = ReaperState(bus, TOPICS)
        await memory.catch_up()
        lost, counts = [], {}
        for name, kind in MESSAGE_TYPES.items():
            for message in await stored(bus, f"{TOPICS.prefix}.{name}"):
                counts[name] = counts.get(name, 0) + 1
                lost += _lost_in_decoding(message.value, msgspec.json.decode(message.value, type=kind))
    spells = {key: [each.warned_ms, each.planned] for key, each in memory.open.items()}
    reaper = {"spells": spells, "delivered_ms": memory.delivered_ms, "snoozed": list(memory.snoozes)}
    return {"messages": counts, "lost": lost, "reaper": reaper}


def _lost_in_decoding(text, decoded):
    """A decoder skips a field that it does not know, so that no error shows one that was renamed."""
    return list(differences(json.loads(text), json.loads(msgspec.json.encode(decoded)), may_grow=True))


def differences(old, new, path="", may_grow=False):
    """Where `new` lacks or changes something of `old`. It may have more keys.

    With `may_grow` its lists may have more items, as those of a record that is sent as an array do.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from differences(value, _under(key, new), f"{path}.{key}", may_grow)
    elif (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new[: len(old)] if may_grow else new)
    ):
        for index, pair in enumerate(zip(old, new, strict=False)):
            yield from differences(*pair, f"{path}[{index}]", may_grow)
    elif old != new:
        yield f"{path} was {old!r:.200}, and is {new!r:.200}"


def _under(key, new):
    """A key may be a record, which can have gained fields too."""
    if key in new or not key.startswith("{'"):
        return new.get(key, "nothing")
    alike = (each for each in new if not any(differences(literal_eval(key), literal_eval(each))))
    return new.get(next(alike, None), "nothing")


async def write_ledger(folder):
    with closing(ledger_store.Ledger(folder / "ledger.db")) as ledger:
        booked(two_months(ledger), statement(node="hub", held=[(tenant(person="user-1"), "idle", 1)]))
        with tempfile.TemporaryDirectory() as name, chdir(name):  # so that no path of this machine is kept
            desk = Desk(ledger, Path())
            desk.give([line("9", 14)])
            aws = [line("2", 14), cur("-1", instance="", kind="Credit"), block_fee("5", 14, 2)]
            desk.give(aws, [covered(each) for each in a2(14)])
            desk.undo()
            desk.undo()


async def read_ledger_file(folder):
    with closing(ledger_store.Ledger(folder / "ledger.db")) as ledger, ledger.reading() as connection:
        verdict = verify(connection, ledger.calendar, Selection())
        # The stored lines must still be read, and come to the same books.
        change = Desk(ledger, folder).give(dry_run=True)[0] if verdict.tie_outs else Change()
    assert not change.is_any
    entries = json.loads(json.dumps(read_ledger(folder / "ledger.db").to_dicts(), default=str))
    found = {"faults": verdict.faults, "corrections": verdict.corrections, "entries": entries}
    return found | {"tie_outs": _plain(verdict.tie_outs)}


async def _with_chat(folder, work):
    clock = SetClock()
    with (
        closing(SqliteBus(folder / "topics.db", durable=False)) as bus,
        patch.dict("os.environ", no_proxy="*"),
    ):
        async with run_slack(clock.now_ms) as slack:
            world = World(folder, clock, bus, slack)
            world.configure(buttons=False)
            try:
                return await work(world)
            finally:
                await world.stop()
                (folder / "fallow.yaml").unlink()


async def write_chat(folder):
    async def work(world):
        await world.run()
        await world.emit("idle.opened", world.finding())
        await world.warn()
        owner = Owner("Job", "train", "batch/v1", "uid-train")
        now_ms = world.clock.now_ms()
        snooze = Snoozed(id="1", sent_ms=now_ms, namespace="lab", owner=owner, until_ms=now_ms + 10**7)
        await world.bus.send([snooze.message(world.topics)])
        await world.run()

    await _with_chat(folder, work)


async def read_chat(folder):
    """Each shelf, as the role itself loads it."""
    shelves, load = {}, chat_store.Store.shelf

    def noting(store, name, kind):
        shelf = load(store, name, kind)
        shelves[name] = json.loads(msgspec.json.encode(dict(shelf)))
        return shelf

    with patch.object(chat_store.Store, "shelf", noting):
        await _with_chat(folder, World.start)
    return {name: values for name, values in shelves.items() if values}


async def write_fabric(folder):
    test = FabricTest(("n1", "n4"), "all_reduce", 16, 180.5, 2**30, "simulated.txt")
    fabric_store.add_tests(folder / "fabric.json", [test])


async def read_fabric(folder):
    return json.loads(msgspec.json.encode(fabric_store.read_tests(folder / "fabric.json")))


async def write_receipt(folder):
    edits = [receipts.Edit(["spec", "replicas"], 3, 0)]
    additions = [receipts.Addition(["spec", "tolerations"], [{"key": "shared"}])]
    receipt = receipts.Receipt(
        "reclaim", "spell", "uid-web", ms(0), "scaled it to 0", edits, additions, ["a/b"]
    )
    patched = receipt.doing(LiveObject("", {"metadata": {"uid": "uid-web"}, "spec": {"replicas": 3}}))
    (folder / "object.json").write_text(json.dumps(patched))


async def read_receipt(folder):
    obj = LiveObject("", json.loads((folder / "object.json").read_text()))
    (receipt,) = receipts.receipts_on(obj)
    undoing = receipt.undoing(obj, "sre", ms(1))
    undoing["metadata"]["annotations"].pop("fallow/reclaimed")
    return {"receipt": msgspec.to_builtins(receipt), "in_force": receipt.is_in_force(obj), "undoing": undoing}


async def write_recording(folder):
    (folder / "recording").mkdir()
    with _scene() as scene, closing(Recorder(folder / "recording")) as recorder:
        for event in sorted(scene.events, key=lambda event: event["time"]):
            document, deleted = event["object"], event["type"] == "DELETED"
            recorder.observation(
                Observation(parse_object(document), parse_time(event["time"]), deleted), document
            )
        for minute in range(BEGIN, END):
            for card, percent in _percents(minute).items():
                recorder.scrape(
                    dcgm_lines(card_labels(*card), {"DEV_GPU_UTIL": percent}), ms(minute), card[0]
                )


async def read_recording(folder):
    scene = Scene(folder / "scene")
    scene.recording, scene.config = folder / "recording", CONFIG
    result = await asyncio.to_thread(scene.replay, END, BEGIN)
    return {
        "story": list(map(list, result.story())),
        "minutes": result.minutes(),
        "skipped": result.dead_letters,
    }


def _replacing(name, old, new):
    def replace(folder):
        (folder / name).write_text((folder / name).read_text().replace(old, new))

    return replace


def _executing(name, statement):
    return lambda folder: _execute(folder / name, statement)


STORES = {
    "checkpoints": Store(checkpoints.FORMAT_VERSION, write_checkpoints, read_checkpoints, newer_checkpoints),
    "topics": Store(
        f"{sqlite_bus.FORMAT_VERSION}.{BATCH_VERSION}",
        write_topics,
        read_topics,
        _executing("topics.db", "PRAGMA user_version = 999"),
    ),
    "ledger": Store(
        ledger_store.REVISION,
        write_ledger,
        read_ledger_file,
        _executing("ledger.db", "UPDATE alembic_version SET version_num = '999'"),
    ),
    "chat": Store(
        chat_store.FORMAT_VERSION,
        write_chat,
        read_chat,
        _executing("state/chat.db", "PRAGMA user_version = 999"),
    ),
    "fabric": Store(
        fabric_store.FORMAT_VERSION,
        write_fabric,
        read_fabric,
        _replacing("fabric.json", 'sion": ', 'sion": 9'),
    ),
    "receipt": Store(
        receipts.FORMAT_VERSION,
        write_receipt,
        read_receipt,
        _replacing("object.json", 'version\\":', 'version\\":9'),
    ),
    "recording": Store(
        recording_files.FORMAT_VERSION,
        write_recording,
        read_recording,
        lambda folder: (folder / "recording" / recording_files.FORMAT_FILE).write_text("999\n"),
    ),
}
