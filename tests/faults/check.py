"""Holds what a pipeline wrote against a replay of its own input topics.

The replay folds each stage from the first message to the last in one go. It never saves or loads a
checkpoint, so it shares no code of recovery with what it judges.
"""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest

import msgspec
import sqlalchemy as sql

from connectors.bus.sqlite import SqliteBus
from schemas.records.batches import Batch
from schemas.topics import Topics
from sinks.ledger import tables
from sinks.ledger.selection import Selection
from sinks.ledger.sink import book_topic
from sinks.ledger.store import Ledger
from sinks.ledger.verify import Verdict, verify
from streams.runtime.stage import STAGES, NodeStage
from tests.faults.probe import watermark_of

# These answer the folds' decisions from the live cluster, so no replay has them.
REAPERS_TYPES = {f"fallow.action.{name}" for name in ("applied", "refused", "reverted", "restored")}
_WITH_OWN_NUMBERING = tables.entries, tables.postings, tables.machines, tables.tenants, tables.prices
# Packs are copies of the entries, by their numbers and batches. `verify` holds them against those.
_NOT_ACCOUNTS = tables.positions, tables.outbox, tables.packs


@dataclass
class Output:
    messages: dict  # their values, by topic and partition
    rows: dict  # a Counter of them, by the ledger's table
    verdict: Verdict


@dataclass
class Evidence:
    topics: Topics
    found: Output
    replayed: Output

    def differences(self):
        found, replayed = self.found, self.replayed
        differences = [f"the ledger does not verify: {fault}" for fault in found.verdict.faults]
        for topic in event_topics(self.topics):
            events, unlike = each_once(found.messages[topic, 0])
            differences += [f"{topic}: a repeat of {event_id} is not like the first" for event_id in unlike]
            decided = [event for event in events if event.get("type") not in REAPERS_TYPES]
            wanted = [json.loads(value) for value in replayed.messages[topic, 0]]
            pairs = enumerate(zip_longest(*(sorted(each, key=_is_sent_late) for each in (decided, wanted))))
            if first := next(((index, pair) for index, pair in pairs if pair[0] != pair[1]), None):
                index, (has, should) = first
                differences.append(f"{topic}: event {index} is {has}, and in the replay {should}")
        for topic in (self.topics.usage, self.topics.census):
            differences += _unequal(topic, *(_records(each.messages[topic, 0]) for each in (found, replayed)))
        for table, rows in replayed.rows.items():
            differences += _unequal(f"the ledger's {table}", found.rows[table], rows)
        return differences

    def sizes(self):
        sent = [self.found.messages[topic, 0] for topic in event_topics(self.topics)]
        events = sum(len(each_once(values)[0]) for values in sent)
        return Counter(
            {
                "input messages": sum(len(self.found.messages[place]) for place in _inputs(self.topics)),
                "events": events,
                "repeats": sum(map(len, sent)) - events,
                "ledger entries": self.found.rows["entries"].total(),
            }
        )


async def gather_evidence(probe, scratch):
    """Call it once the inputs have ended. It waits until the pipeline has booked all that they allow."""
    topics = probe.topics
    sent, reached_ms = await asyncio.to_thread(_replay, topics, await probe.everything())
    for (kind, partition), time_ms in reached_ms.items():
        if kind is NodeStage and probe.settings.kafka.brokers:  # it may never save its last minutes
            for topic in topics.usage, topics.census:
                wanted_ms = watermark_of(partition, (each.value for each in sent if each.topic == topic))
                await probe.until_passed(topic, partition, wanted_ms)
        else:
            await probe.until_saved(kind, partition, time_ms)
    await probe.until_booked()
    found = await asyncio.to_thread(output_of, await probe.everything(), probe.ledger)
    return Evidence(topics, found, await _booked_afresh(topics, sent, scratch))


def _replay(topics, messages):
    """Returns what the stages send, and how far each gets."""
    places = defaultdict(list, {place: messages[place] for place in _inputs(topics)})
    sent, reached_ms = [], {}
    for kind in STAGES:
        for partition in range(kind.wiring(topics).partitions):
            stage, outputs = kind(topics, partition, {}), []
            for topic in stage.inboxes:
                for offset, value in enumerate(places[topic, partition]):
                    outputs += stage.offer(topic, offset, value)
            while stage.can_advance():
                outputs += stage.advance()
            for message in outputs:
                places[message.topic, message.partition].append(message.value)
            sent += outputs
            reached_ms[kind, partition] = stage.folded_until_ms
    return sent, reached_ms


async def _booked_afresh(topics, sent, folder):
    folder.mkdir()
    messages = defaultdict(list)
    for message in sent:
        messages[message.topic, message.partition].append(message.value)
    with (
        closing(SqliteBus(folder / "topics.db", durable=False)) as bus,
        closing(Ledger(folder / "ledger.db")) as ledger,
    ):
        await bus.send([message for message in sent if message.topic == topics.ledger])
        assert await book_topic(bus, topics, ledger) == 0
        return await asyncio.to_thread(output_of, messages, ledger)


def output_of(messages, ledger):
    with ledger.reading() as connection:
        rows = {name: Counter(connection.execute(query)) for name, query in _queries().items()}
        return Output(messages, rows, verify(connection, ledger.calendar, Selection()))


def event_topics(topics):
    return [*topics.events, topics.jobs, topics.ledger, topics.dead_letters]


def each_once(values):
    """The events in the order of their first delivery, and the ids whose repeats differ from that."""
    first, unlike = {}, []
    for value in values:
        event_id = json.loads(value)["id"]
        if first.setdefault(event_id, value) != value:
            unlike.append(event_id)
    return [json.loads(value) for value in first.values()], unlike


def _is_sent_late(event):
    """The ledger topic has two writers, each in its own order. These are the consolidation stage's."""
    kind = event.get("type")
    return kind == "fallow.ledger.saving" or (
        kind == "fallow.ledger.gap" and event["data"]["source"] == "karpenter"
    )


def _inputs(topics):
    by_node = [(topic, n) for topic in (topics.samples, topics.lifecycle) for n in range(topics.partitions)]
    return [*by_node, (topics.objects, 0), (topics.karpenter, 0)]


def _records(values):
    batches = (msgspec.json.decode(value, type=Batch[msgspec.Raw]) for value in values)
    return Counter({bytes(record) for batch in batches for record in batch.records})


def _unequal(what, found, wanted):
    return [
        f"{what} has {rows.total()} {words}, such as {next(iter(rows))}"
        for words, rows in (("too few", wanted - found), ("too many", found - wanted))
        if rows
    ]


def _queries():
    """Each entry comes with all that it refers to, since two databases number their rows differently."""
    entries, *referred = _WITH_OWN_NUMBERING
    references = entries.c["posting", "machine", "tenant", "price"]
    source = entries
    for table, reference in zip(referred, references, strict=True):
        source = source.join(table, table.c.key == reference)
    numbers = {"key", *(reference.name for reference in references)}
    columns = [column for table in _WITH_OWN_NUMBERING for column in table.c if column.name not in numbers]
    others = set(tables.metadata.tables.values()) - {*_WITH_OWN_NUMBERING, *_NOT_ACCOUNTS}
    # How a sum of money is split between units and nanos depends on the batches that it was booked in.
    *names, units, nanos = tables.rollups.c
    return {table.name: table.select() for table in others} | {
        "entries": sql.select(*columns).select_from(source),
        "rollups": sql.select(*names, units * 10**9 + nanos),
    }
