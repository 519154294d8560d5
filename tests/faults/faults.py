"""The faults that are injected while the simulated day goes through a pipeline."""

import asyncio
import os
import signal
import sqlite3
from contextlib import closing

from fallow.storage import topics_file
from tests.faults.recovery import Missed, held
from tests.faults.run import until

SESSION_SECONDS = 4


async def kill_worker(rig):
    await _kill(rig, rig.run.chance.choice(rig.workers), "worker")


async def kill_ledger(rig):
    await _kill(rig, rig.ledger, "ledger", booking=True)


async def kill_single_process(rig):
    await _kill(rig, rig.ledger, "the single process", booking=rig.run.chance.random() < 0.3)


async def _kill(rig, role, name, *, booking=False):
    """Every third time or so, it is killed again soon after it has said that it is running."""
    again = rig.run.chance.random() < 1 / 3
    in_flight = await rig.midway(booking=booking)
    await role.kill_and_restart()
    rig.run.count(f"kill -9 of {name}", in_flight=in_flight)
    if again:
        await until(role.listener("running .* for cluster"), f"{role.name} to start", 0.02)
        await rig.run.pause(1)
        in_flight = not await rig.is_at_rest()
        await role.kill_and_restart()
        rig.run.count(f"kill -9 of {name} as it recovers", in_flight=in_flight)


async def freeze_worker(rig):
    """It wakes with old state, and perhaps halfway through a send, when another has gone on from there."""
    worker = rig.run.chance.choice(rig.workers)
    in_flight = await rig.midway()
    worker.send(signal.SIGSTOP)
    try:
        await asyncio.sleep(SESSION_SECONDS + 1)
        await rig.until_folded("another worker to take over")
    finally:
        worker.send(signal.SIGCONT)
    rig.run.count("a worker frozen past its session, and resumed", in_flight=in_flight)


async def join_and_leave(rig):
    """The newcomer is stopped once it has loaded its libraries, so that it joins while there is work."""
    worker = await rig.add_worker()
    await until(worker.listener("running worker"), "the new worker", 0.01)
    worker.send(signal.SIGSTOP)
    in_flight = await rig.midway()
    worker.send(signal.SIGCONT)
    rig.run.count("a worker joins", in_flight=in_flight)
    rig.then(_leave)


async def _leave(rig):
    worker = rig.workers.pop(rig.run.chance.randrange(len(rig.workers)))
    in_flight = await rig.midway()
    assert await worker.stop(signal.SIGTERM) == 0, f"{worker.name} did not end cleanly"
    rig.run.count("a worker leaves", in_flight=in_flight)


async def restart_broker(rig):
    (broker,) = rig.brokers
    in_flight = await rig.midway()
    with held():
        broker.server.stop()
        await asyncio.to_thread(broker.server.start)
    rig.run.count("kill -9 of the only broker", in_flight=in_flight)


async def lose_leader(rig):
    """The work must go on with the two brokers that are left."""
    topics = rig.probe.topics
    topic = rig.run.chance.choice([topics.fleet, topics.ledger, topics.fleet_checkpoints, topics.samples])
    leader = rig.brokers[await rig.probe.leader_once_in_sync(topic) - 1]
    in_flight = await rig.midway()
    leader.server.stop()
    await rig.until_folded("the other brokers to take over")
    await rig.probe.until_booked()
    with held():
        await asyncio.to_thread(leader.server.start)
    rig.run.count("kill -9 of a leader among three brokers", in_flight=in_flight)


async def stop_postgresql(rig):
    has_noticed = rig.ledger.listener("cannot .* the ledger")
    in_flight = await rig.midway(booking=True)
    await asyncio.to_thread(rig.postgresql.server.stop)
    await until(has_noticed, "the ledger role to miss its database")
    with held():
        await asyncio.to_thread(rig.postgresql.server.start)
    rig.run.count("a crash of PostgreSQL", in_flight=in_flight)


async def fill_ledgers_disk(rig):
    await rig.midway(booking=True)
    await _fill_disk(rig, "the ledger")


async def fill_single_process_disk(rig):
    """No input can be added to a full disk, so the process is held still until it has some to fold."""
    with closing(sqlite3.connect(topics_file(rig.probe.settings), timeout=60)) as topics:
        topics.execute("BEGIN IMMEDIATE")  # so that it is not stopped with the lock in its hand
        rig.ledger.send(signal.SIGSTOP)
        os.waitid(os.P_PID, rig.ledger.process.pid, os.WSTOPPED)
    await rig.feed_ahead()
    await _fill_disk(rig, "the single process")


async def _fill_disk(rig, name):
    """It counts only once a write has failed."""
    has_failed = rig.ledger.listener("disk is full|disk I/O error|No space left|File too large")
    with rig.disk.full(rig.ledger):
        rig.ledger.send(signal.SIGCONT)

        async def is_decided():
            return has_failed() or await rig.is_at_rest()

        await asyncio.sleep(2.5)  # for more input, in case the last was done with
        await until(is_decided, "a write to fail")
        if not has_failed():
            raise Missed
        await rig.run.pause(2)
    rig.run.count(f"a full disk under {name}", in_flight=True)


async def give_wrong_password(rig):
    role = rig.run.chance.choice([*rig.workers, rig.ledger])
    is_refused, has_told = role.listener("refused password"), role.listener("hunter2|Traceback")
    in_flight = await rig.midway(booking=role is rig.ledger)
    role.variables["FALLOW_KAFKA__SASL__PASSWORD"] = "hunter2"
    await role.kill_and_restart()
    role.variables.clear()
    await until(is_refused, f"{role.name} to be refused")
    assert not has_told(), "a wrong password must give one line, without the password"
    rig.run.count("a role restarted with a wrong SCRAM password", in_flight=in_flight)


async def expire_token(rig):
    """Nobody renews it until every role has been refused."""
    refusals = [role.listener("token was refused") for role in (*rig.workers, rig.ledger)]
    in_flight = await rig.midway()
    rig.issue_token(lifetime_seconds=0.5)
    await until(lambda: all(is_refused() for is_refused in refusals), "the token to be refused")
    await rig.run.pause(3)
    rig.issue_token(lifetime_seconds=86_400)
    rig.run.count("an OAuth token that expires", in_flight=in_flight)
