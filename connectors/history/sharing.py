"""Makes up for the annotations in which sharing layers keep their books, as far as a history allows."""

import json
from collections import defaultdict
from collections.abc import Iterable
from math import ceil

from common.times import MINUTE_MS, ceil_to
from common.words import counted
from connectors.dcgm.vendors.vendor import MOST_MIB
from connectors.history.client import Client
from connectors.history.keys import Keys, sanitised
from connectors.history.kinds import ALLOCATABLE, CAPACITY, INFO, POD, REQUESTS, SCHEDULER
from connectors.history.machines import Machine, Machines
from connectors.history.state import Fact, KubeState, ObjectLife
from connectors.kubernetes.objects import Metadata, PodObject
from connectors.kubernetes.sharing import reservations
from connectors.kubernetes.sharing.registers import Layer, layer_of
from connectors.recording.period import Period
from schemas.records.scheduling import is_gpu

# Together they are a card's whole memory.
_MEMORY_FIELDS = ["DCGM_FI_DEV_FB_FREE", "DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_FB_RESERVED"]


async def add_registers(state: KubeState, machines: Machines, keys: Keys, client: Client) -> list[str]:
    """Gives a layer's nodes the register that it must have written. Returns notes on what stays unknown."""
    unrecorded: dict[Layer, int] = defaultdict(int)
    layers: dict[str, Layer] = {}  # by node
    for pod in state.gpu_pods:
        life = state.lives[pod]
        nodes = {fact.labels["node"] for fact in life.of(INFO) if "node" in fact.labels}
        if nodes and (layer := _layer_of(life, keys)):
            layers |= dict.fromkeys(nodes, layer)
            unrecorded[layer] += not _has_annotation(life, layer.allocation)
    memory_mib: dict[str, int] = {}  # by model
    for machine in machines.all:
        layer = layers.get(machine.name) or _layer_of(machine.life, keys)
        if not (layer and machine.cards) or _has_annotation(machine.life, layer.register):
            continue
        amounts = _most(machine.life.of(CAPACITY, ALLOCATABLE), keys)
        memory = amounts.get(layer.memory, 0) // len(machine.cards) or memory_mib.get(machine.model)
        if not memory:
            memory = memory_mib[machine.model] = await _card_memory_mib(machine, client)
        units = sum(amount for resource, amount in amounts.items() if is_gpu(resource))
        card = {"count": ceil(units / len(machine.cards)), "devmem": memory, "type": machine.model}
        if memory:
            machine.annotations[layer.register] = json.dumps(
                [card | {"id": each} for each in sorted(machine.cards)]
            )
    return [_unrecorded(layer, pods) for layer, pods in sorted(unrecorded.items()) if pods] + _unshared(state)


def _layer_of(life: ObjectLife, keys: Keys) -> Layer | None:
    scheduler = next((fact.labels.get("name", "") for fact in life.of(SCHEDULER)), "")
    return layer_of(_most(life.of(REQUESTS, CAPACITY), keys).__contains__, scheduler)


def _most(facts: Iterable[Fact], keys: Keys) -> dict[str, int]:
    """The highest amount of each resource."""
    in_order = sorted(facts, key=lambda fact: fact.value)
    return {keys.resource(fact.slot[-1]): round(fact.value) for fact in in_order if fact.value}


def _has_annotation(life: ObjectLife, key: str) -> bool:
    label = f"annotation_{sanitised(key)}"
    return any(label in fact.labels for fact in life.facts)


async def _card_memory_mib(machine: Machine, client: Client) -> int:
    """0 if the exporter does not say."""
    uuid, (_, time_ms) = min(machine.cards.items())
    end_ms = ceil_to(time_ms, MINUTE_MS)

    async def read(*_: int) -> list[float]:
        queries = [f"max(last_over_time({_of_card(client, name, uuid)}[2m]))" for name in _MEMORY_FIELDS]
        return [sum(each.number() for each in found) for found in await client.each(queries, end_ms)]

    pages = client.pages(read, Period(end_ms - MINUTE_MS, end_ms), MINUTE_MS, MINUTE_MS)
    ((free, *others),) = [page async for page in pages]
    return round(total) if 0 < free <= (total := free + sum(others)) < MOST_MIB else 0


def _of_card(client: Client, name: str, uuid: str) -> str:
    return f"{client.api.selector(name).removesuffix('}')},UUID={json.dumps(uuid)}}}"


def _unrecorded(layer: Layer, pods: int) -> str:
    return (
        f"The history does not say which cards {layer.name} gave to {counted(pods, 'pod')}, so they are "
        "booked the shares that they asked for, and may be unmeasured. Give kube-state-metrics "
        f"--metric-annotations-allowlist=nodes=[{layer.register}],pods=[{layer.allocation}]."
    )


def _unshared(state: KubeState) -> list[str]:
    pods = (Metadata(name=pod.name, namespace=pod.namespace) for pod in state.gpu_pods)
    held = sum(reservations.is_placeholder(PodObject(kind=POD.name, metadata=each)) for each in pods)
    if not held or any(map(state.asks_for_fraction, state.gpu_pods)):
        return []
    return [
        f"{reservations.LAYER} shared cards through {counted(held, 'reservation pod')}. The history does not "
        "say with which pods, so those that are gone are left out. Give kube-state-metrics "
        f"--metric-annotations-allowlist=pods=[{','.join(reservations.ANNOTATIONS)}] and "
        "--metric-labels-allowlist=pods=[*]."
    ]
