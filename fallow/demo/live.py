"""What only a live cluster has, simulated for the dashboard: the reaper's actions, and CPU and memory use."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from common.bus import Bus, Message
from common.ids import derive_id
from common.times import MINUTE_MS, format_time, parse_time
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
from schemas.events.actions import ActionApplied, ActionEvent, ActionPlanned, ActionRefused, ActionWarned
from schemas.records.batches import encode_timed, pack
from schemas.records.control import Acted, Delivered
from schemas.records.objects import Reported
from schemas.records.ownership import Owner, workload_title
from schemas.records.usage import Consumption
from schemas.topics import Topics

SERVED_FLEET = [*FLEET, *NEW_RACK]
_GIB = 2**30
_END_MS = START_MS + DAY_MINUTES * MINUTE_MS


def relayed_acted() -> list[Reported]:
    """As the Kubernetes connector would relay them, for the savings."""
    return [Reported(time_ms=acted.sent_ms, control=acted) for acted in _acted()]


async def write_live_topics(bus: Bus, topics: Topics) -> None:
    """Once the day has been folded."""
    messages = consumption_messages(topics, SERVED_FLEET, DAY_MINUTES - 1, _END_MS)
    events = [
        msgspec.json.decode(each.value, type=ActionEvent)
        async for stored in read_topic(bus, topics.action_events)
        for each in stored
    ]
    planned = {event.subject: event for event in events if isinstance(event, ActionPlanned)}
    for acted in _acted():
        plan = planned.pop(f"{acted.namespace}/{acted.owner.name}")
        reason = "evicted" if acted.owner.kind == "Pod" else "stopped"
        applied = ActionApplied(
            id=derive_id("applied", plan.id),
            source=plan.source,
            subject=plan.subject,
            time=format_time(acted.sent_ms),
            data=replace(plan.data, reason=reason, summary=f"Fallow {acted.did} in {acted.namespace}."),
        )
        messages.append(replace(acted, spell=plan.data.spell).message(topics))
        messages.append(Message(topics.action_events, 0, plan.subject.encode(), msgspec.json.encode(applied)))
    for plan in planned.values():  # their pods run on, so the reaper must have held back
        name = workload_title(plan.data.namespace, plan.data.owner)
        summary = f"{name} is not being reclaimed yet: no warning has been delivered."
        data = replace(plan.data, reason="not_warned", summary=summary, will_retry=True)
        refused = ActionRefused(
            id=derive_id("refused", plan.id),
            source=plan.source,
            subject=plan.subject,
            time=plan.time,
            data=data,
        )
        messages.append(Message(topics.action_events, 0, plan.subject.encode(), msgspec.json.encode(refused)))
    unwarned = {plan.data.spell for plan in planned.values()}
    for event in events:
        if isinstance(event, ActionWarned) and (spell := event.data.spell) not in unwarned:
            receipt = Delivered(id=derive_id("delivered", spell), sent_ms=parse_time(event.time), spell=spell)
            messages.append(receipt.message(topics))
    await bus.send(messages)


def consumption_messages(
    topics: Topics, fleet: Sequence[SimulatedNode], minute: int, time_ms: int
) -> list[Message]:
    """For the resources topic, in that minute of the day."""
    batches = pack(encode_timed(_consumptions(fleet, minute, time_ms)), time_ms)
    return [Message(topics.resources, 0, None, batch) for batch in batches]


def _acted() -> Iterator[Acted]:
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
