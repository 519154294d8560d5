"""Faults in which connections go silent. Each role reaches each peer through a proxy of its own."""

import asyncio
import signal
import time

from fallow.process import STOP_SECONDS
from tests.faults import recovery
from tests.faults.run import until

_LONGEST_CUT_SECONDS = 25
_TRAP_SECONDS = 30  # for the request to come
_KEYS = {"Produce": 0, "Fetch": 1, "ListOffsets": 2, "Metadata": 3, "Heartbeat": 12}
_KEYS |= {"JoinGroup": 11, "SyncGroup": 14, "ApiVersions": 18, "InitProducerId": 22}
_AT_START = "Metadata", "ApiVersions", "InitProducerId"


def kafka_request(name):
    """A request begins with its length, and then its key."""
    return lambda data: data[4:6] == _KEYS[name].to_bytes(2) and int.from_bytes(data[:4]) >= len(data) - 4


async def until_given_up(links, what):
    """Those that lose nothing may lie idle, and be met by a later request. If all do, it was no fault."""
    due = time.monotonic() + _TRAP_SECONDS
    while not any(each.swallowed_bytes for each in links):
        if not links or time.monotonic() > due:
            raise recovery.Missed
        await asyncio.sleep(0.1)
    await until(lambda: not any(each.is_open and each.swallowed_bytes for each in links), f"{what} to close")


async def trap(run, proxy, request=b"", *, has_ended=None):
    """Returns the connection that next carries the request. Half the time only the answer is lost."""
    caught = proxy.silence_next(request, only_answers=run.chance.random() < 0.5)
    due = time.monotonic() + _TRAP_SECONDS
    while not (caught or (has_ended() if has_ended else time.monotonic() > due)):
        await asyncio.sleep(0.05)
    proxy.disarm(caught)
    if not caught:
        raise recovery.Missed
    recovery.strike()
    return caught


async def cut(run, proxy, meanwhile=None):
    """Silences the open connections, and for a while the new ones. Returns them all."""
    earlier = {link for link in proxy.links if link.is_deaf}
    with recovery.held(), proxy.all_silent():
        await (meanwhile or run.pause(_LONGEST_CUT_SECONDS))
    return [link for link in proxy.links if link.is_deaf and link not in earlier]


async def end_by_sigterm(run, role):
    began = time.monotonic()
    await role.stop(signal.SIGTERM)
    run.stop_seconds.append(seconds := time.monotonic() - began)
    run.expect(seconds < STOP_SECONDS + 5, f"{role.name} took {seconds:.0f} s to end on SIGTERM")


async def _count(rig, kind, links, in_flight):
    await rig.until_folded("the workers to go on")
    await rig.probe.until_booked()
    await until_given_up(links, "the silent connections")
    rig.run.count(kind, in_flight=in_flight)


async def _meet_work(rig, proxy, request):
    """The trap is set just before new input comes."""
    trapping = asyncio.create_task(trap(rig.run, proxy, request))
    await rig.feed_ahead()
    return await trapping, not await rig.is_at_rest()


async def one_kafka_connection(rig):
    chance = rig.run.chance
    role = chance.choice([*rig.workers, rig.ledger])
    name = chance.choice(
        ["Fetch", "ListOffsets"] if role is rig.ledger else ["Produce", "Fetch", "Heartbeat"]
    )
    request = b"" if rig.is_encrypted else kafka_request(name)
    links, in_flight = await _meet_work(rig, chance.choice(role.kafka), request)
    await _count(rig, "one Kafka connection silent", links, in_flight)


async def kafka_connection_at_start(rig):
    chance = rig.run.chance
    role = chance.choice([*rig.workers, rig.ledger])
    name = chance.choice(_AT_START if role is rig.ledger else [*_AT_START, "JoinGroup", "SyncGroup"])
    in_flight = await rig.midway(booking=role is rig.ledger)
    await role.stop()
    await role.start()
    # Each of a role's clients begins with these two, and any of those may be struck.
    is_it, earlier = kafka_request(name), iter(range(chance.randrange(9) if name in _AT_START[:2] else 0))
    links = await trap(rig.run, role.kafka[0], lambda data: is_it(data) and next(earlier, None) is None)
    await _count(rig, "one Kafka connection silent as a role starts", links, in_flight)


async def open_kafka_connections(rig):
    """Of one role, or of all."""
    roles = [*rig.workers, rig.ledger]
    roles = rig.run.chance.choice([roles, *([role] for role in roles)])
    in_flight = await rig.midway()
    links = [link for role in roles for proxy in role.kafka for link in proxy.silence_open()]
    await _count(rig, "the open Kafka connections silent", links, in_flight)


async def all_kafka_connections(rig):
    """Of one role to one broker."""
    role = rig.run.chance.choice([*rig.workers, rig.ledger])
    in_flight = await rig.midway()
    links = await cut(rig.run, rig.run.chance.choice(role.kafka))
    await _count(rig, "a broker silent for a while", links, in_flight)


async def start_before_broker(rig):
    role = rig.run.chance.choice([*rig.workers, rig.ledger])
    in_flight = await rig.midway(booking=role is rig.ledger)

    async def start_again():
        await end_by_sigterm(rig.run, role)
        is_waiting = role.listener("waiting for Kafka at")
        await role.start()
        process = role.process
        await until(is_waiting, f"{role.name} to wait for Kafka")
        answers = await role.status("/healthz"), await role.status("/readyz"), process.returncode
        rig.run.expect(answers == (200, 503, None), f"{role.name} waits for Kafka with {answers}")

    links = await cut(rig.run, role.kafka[0], start_again())
    await _count(rig, "SIGTERM and a start while Kafka is silent", links, in_flight)


async def one_postgresql_connection(rig):
    request = rig.run.chance.choice([b"advisory", b"COPY", b"INSERT INTO positions", b"COMMIT"])
    links, in_flight = await _meet_work(rig, rig.database, request)
    await _count(rig, "one PostgreSQL connection silent", links, in_flight)


async def open_postgresql_connections(rig):
    in_flight = await rig.midway(booking=True)
    await _count(rig, "the open PostgreSQL connections silent", rig.database.silence_open(), in_flight)


async def all_postgresql_connections(rig):
    """From the middle of a booking, whose backend then keeps the ledger's lock. Some end in SIGTERM."""
    is_stopped = rig.run.chance.random() < 0.4
    links, in_flight = await _meet_work(rig, rig.database, b"INSERT INTO positions")
    links += await cut(rig.run, rig.database, end_by_sigterm(rig.run, rig.ledger) if is_stopped else None)
    if is_stopped:
        await rig.ledger.start()
    kind = "SIGTERM while PostgreSQL is silent" if is_stopped else "PostgreSQL silent for a while"
    await _count(rig, kind, links, in_flight)
