"""What a connector missed is declared, booked, and put to whoever closes the month."""

from contextlib import closing

import pytest

from common.bus import Message
from connectors.bus.sqlite import SqliteBus
from connectors.bus.writer import Writer
from schemas.events.ledger import Gap, LedgerGap
from sinks.ledger.booking import book
from sinks.ledger.close import NotAccepted
from sinks.ledger.sink import book_topic
from sinks.ledger.store import Ledger
from tests.connectors.bus.guards.rig import Dcgm, Kubernetes, booked_minutes, fold, gaps, messages
from tests.sinks.ledger.statements import booked, closed, statement, verdict_of, watched
from tests.support.scene import at, ms

DAY = 24 * 60


def gap(start, end, source="dcgm"):
    data = Gap("", "lab", source, start, end)
    return LedgerGap(id=f"{start}{end}{source}", source="/fallow/lab", subject=source, time=start, data=data)


@pytest.fixture
def ledger(tmp_path):
    with closing(Ledger(tmp_path / "ledger.db")) as opened:
        yield opened


async def outages(bus, settings, between=None):
    """DCGM is out from minute 10 to 30. Kubernetes is out from 40 to 100, and n4 goes meanwhile."""

    async def pause():
        if between:
            await between()

    kubernetes, dcgm = await Kubernetes(bus, settings).start(0), await Dcgm(bus, settings).start(0)
    await dcgm.scrape(0, 10)
    await kubernetes.tell(5)
    await pause()
    dcgm = await Dcgm(bus, settings).start(30)
    await pause()
    await dcgm.scrape(30, 120)
    await kubernetes.tell(40)
    await pause()
    kubernetes = await Kubernetes(bus, settings).start(100, ["n1"])
    await pause()
    await kubernetes.tell(120)


async def test_each_outage_is_declared_once_before_its_hour_closes(bus, settings, topics):
    await outages(bus, settings)
    await fold(bus, topics)
    assert [event["type"].rpartition(".")[2] for event in await messages(bus, topics.ledger)][:3] == [
        "gap",
        "gap",
        "statement",
    ]
    assert await gaps(bus, topics) == [("dcgm", at(10), at(30)), ("kubernetes", at(40), at(100))]
    booked = await booked_minutes(bus, topics)
    assert (booked["n1", "busy"], booked["n1", "unmeasured"], booked["n4", "busy?"]) == (101, 19, 60)


async def test_workers_that_restart_midway_declare_the_same(bus, settings, topics, tmp_path):
    saved = {}
    await outages(bus, settings, lambda: fold(bus, topics, saved))
    await fold(bus, topics, saved)
    with closing(SqliteBus(tmp_path / "replay.db", durable=False)) as replay:
        for topic in (topics.samples, topics.lifecycle, topics.objects, topics.karpenter):
            for partition in range(topics.partitions):
                stored = await bus.fetch(topic, partition, 0)
                await replay.send([Message(topic, partition, None, each.value) for each in stored])
        await fold(replay, topics)
        assert await messages(replay, topics.ledger) == await messages(bus, topics.ledger)
    assert len(await gaps(bus, topics)) == 2


async def test_a_rebuilt_ledger_lists_them_however_often_they_came(bus, settings, topics, ledger):
    await outages(bus, settings)
    for _ in range(2):
        await fold(bus, topics)
    assert await book_topic(bus, topics, ledger, from_start=True) == 0
    verdict = verdict_of(ledger)
    assert (verdict.faults, verdict.gaps) == (
        [],
        [
            f"lab was without its dcgm connector from {at(10)} to {at(30)}",
            f"lab was without its kubernetes connector from {at(40)} to {at(100)}",
        ],
    )


async def test_one_shard_down_for_a_day_and_its_last_message_lost_to_retention(bus, settings, topics):
    kubernetes, saved = await Kubernetes(bus, settings).start(0), {}
    steady, failing = [await Dcgm(bus, settings, [topics.partition_of(n)]).start(0) for n in ("n1", "n4")]
    await failing.scrape(0, 60)
    await steady.scrape(0, DAY + 120)
    await kubernetes.tell(DAY + 120)
    await fold(bus, topics, saved)
    bus.discard(topics.samples, topics.partition_of("n4"), 99)

    back = await Dcgm(bus, settings, [topics.partition_of("n4")]).start(DAY + 60)
    await back.scrape(DAY + 60, DAY + 120)
    await fold(bus, topics, saved)
    assert await gaps(bus, topics) == [("dcgm", at(60), at(DAY + 60))]
    assert await booked_minutes(bus, topics) == {
        ("n1", "busy"): DAY + 120,
        ("n4", "busy"): 121,  # the last value stands for two minutes
        ("n4", "unmeasured"): DAY - 1,
    }


async def test_a_silence_that_was_noticed_late_is_declared_from_its_start(bus, settings, topics):
    kubernetes, dcgm = await Kubernetes(bus, settings).start(0), await Dcgm(bus, settings).start(0)
    await dcgm.scrape(0, 20)
    await kubernetes.tell(10)
    kubernetes.lifecycle.declare_gap(ms(11), from_ms=ms(9))
    await kubernetes.tell(20)
    await fold(bus, topics)
    assert await gaps(bus, topics) == [("kubernetes", at(9), at(11))]


async def test_an_outage_of_karpenters_connector(bus, settings, topics):
    await outages(bus, settings)
    follower = Writer(bus, topics, topics.karpenter, [0])
    await follower.resume(ms(125))
    follower.declare_gap(ms(125))
    await follower.write([], ms(130))
    await (await Dcgm(bus, settings).start(120)).scrape(120, 130)
    kubernetes = await Kubernetes(bus, settings).start(120, ["n1"])
    await kubernetes.tell(130)
    await fold(bus, topics)
    assert (await gaps(bus, topics))[2:] == [("karpenter", at(120), at(125))]


def test_a_month_closes_only_once_its_part_of_them_is_accepted(ledger):
    booked(ledger, statement(price="3"), *watched("2026-09-01", "2026-10-02"))
    booked(ledger, gap("2026-09-30T22:00:00Z", "2026-09-30T23:30:00Z"))
    booked(ledger, gap("2026-09-30T23:00:00Z", "2026-10-01T02:00:00Z"))
    booked(ledger, gap("2026-10-01T05:00:00Z", "2026-10-01T06:00:00Z", "kubernetes"))
    with pytest.raises(NotAccepted, match="--accept gaps"):
        closed(ledger, accept=())
    assert closed(ledger, accept=["gaps"]).accepted == [
        "gaps: lab was without its dcgm connector from 2026-09-30T22:00:00Z to 2026-10-01T00:00:00Z"
    ]


def test_a_gap_that_ends_before_it_starts_is_refused(ledger):
    with ledger.writing() as connection:
        assert book(connection, ledger.calendar, [gap(at(5), at(1))]) == {
            0: "the gap must end after it starts"
        }
