"""What only a live cluster has, simulated for the dashboard: the reaper's deeds, and CPU and memory use."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from connectors.bus.reader import read_topic
from fallow.demo.fleet import (
    DAY_MINUTES,
    FLEET,
    NEW_RACK,
    POD_CORES,
    POD_MEMORY_GIB,
    RECLAIMED,
    TEAMS,
    SimulatedNode,
    SimulatedPod,
)
from fallow.demo.objects import START_MS
from schemas.actions import ActionApplied, ActionEvent, ActionPlanned
from schemas.batches import encode_timed, pack
from schemas.bus import Bus, Message
from schemas.control import Acted
from schemas.custody import Owner
from schemas.ids import derive_id
from schemas.objects import Reported
from schemas.times import MINUTE_MS, format_time
from schemas.topics import Topics
from schemas.usage import Consumption

SERVED_FLEET = [*FLEET, *NEW_RACK]
_GIB = 2**30
_END_MS = START_MS + DAY_MINUTES * MINUTE_MS


def relayed_deeds() -> list[Reported]:
    """As the Kubernetes connector would relay them, for the savings."""
    return [Reported(time_ms=deed.sent_ms, control=deed) for deed in _deeds()]


async def write_live_topics(bus: Bus, topics: Topics) -> None:
    """Once the day has been folded."""
    messages = consumption_messages(topics, SERVED_FLEET, DAY_MINUTES - 1, _END_MS)
    planned = {
        event.subject: event
        async for stored in read_topic(bus, topics.action_events)
        for event in (msgspec.json.decode(each.value, type=ActionEvent) for each in stored)
        if isinstance(event, ActionPlanned)
    }
    for deed in _deeds():
        plan = planned[f"{deed.namespace}/{deed.owner.name}"]
        reason = "evicted" if deed.owner.kind == "Pod" else "stopped"
        applied = ActionApplied(
            id=derive_id("applied", plan.id),
            source=plan.source,
            subject=plan.subject,
            time=format_time(deed.sent_ms),
            data=replace(plan.data, reason=reason, summary=f"Fallow {deed.did} in {deed.namespace}."),
        )
        messages.append(replace(deed, spell=plan.data.spell).message(topics))
        messages.append(Message(topics.action_events, 0, plan.subject.encode(), msgspec.json.encode(applied)))
    await bus.send(messages)


def consumption_messages(
    topics: Topics, fleet: Sequence[SimulatedNode], minute: int, time_ms: int
) -> list[Message]:
    """For the resources topic, in that minute of the day."""
    batches = pack(encode_timed(_consumptions(fleet, minute, time_ms)), time_ms)
    return [Message(topics.resources, 0, None, batch) for batch in batches]


def _deeds() -> Iterator[Acted]:
    for pod in (pod for node in SERVED_FLEET for pod in node.pods if pod.name in RECLAIMED):
        namespace, _, name = pod.name.partition("/")
        owner = Owner(*pod.owner.split("/")) if pod.owner else Owner("Pod", name)
        yield Acted(
            id=derive_id("acted", pod.name),
            sent_ms=START_MS + (pod.end or DAY_MINUTES) * MINUTE_MS,
            by="the reaper",
            namespace=namespace,
            owner=owner,
            spell=derive_id("spell", pod.name),
            action="reclaim",
            did=f"stopped {owner.kind} {owner.name}" if pod.owner else f"evicted pod {name}",
            pod_uids=[derive_id("Pod", pod.name)],
            team=TEAMS[namespace],
        )


def _consumptions(fleet: Sequence[SimulatedNode], minute: int, time_ms: int) -> Iterator[Consumption]:
    for node in (node for node in fleet if node.runs_in(minute)):
        pods = [_of_pod(pod, minute, time_ms) for pod in node.pods if pod.runs_in(minute)]
        yield from pods
        yield Consumption(
            time_ms=time_ms,
            name=node.name,
            cpu_millicores=400 + sum(pod.cpu_millicores for pod in pods),
            memory_bytes=3 * _GIB + sum(pod.memory_bytes for pod in pods),
        )


def _of_pod(pod: SimulatedPod, minute: int, time_ms: int) -> Consumption:
    namespace, _, name = pod.name.partition("/")
    work = pod.behaviour(minute).percent / 100
    return Consumption(
        time_ms=time_ms,
        name=name,
        namespace=namespace,
        cpu_millicores=5 + round(950 * POD_CORES * work),
        memory_bytes=round((0.25 + 0.6 * work) * POD_MEMORY_GIB * _GIB),
    )
