"""Simulated nodes and pods of each GPU stack, in the shapes that its source writes."""

import copy
import json

from tests.support import objects
from tests.support.objects import GPU
from tests.support.scene import ms

COUNT, PRODUCT, REPLICAS = f"{GPU}.count", f"{GPU}.product", f"{GPU}.replicas"
TYPE = "node.kubernetes.io/instance-type"
UNDISCOVERED = {COUNT: None, PRODUCT: None}
VGPU = "volcano.sh/vgpu-number"
MEMORY_MIB = 40_000


def uuid(node, card):
    return objects.card_labels(node, card)["UUID"]


def layered_node(name, cards, form="json", *, scaling=1, labels=None):
    """Under HAMi, whose register has had three forms, or with the form `volcano` under Volcano vGPU."""
    uuids, memory, cores = [uuid(name, card) for card in range(cards)], MEMORY_MIB * scaling, 100 * scaling
    listed = {"count": 10, "devmem": memory, "devcore": cores, "type": "NVIDIA A10G", "health": True}
    register = {
        "json": json.dumps([{"id": each} | listed for each in reversed(uuids)]),
        "seven": "".join(f"{each},10,{memory},{cores},NVIDIA-NVIDIA A10G,0,true:" for each in uuids),
        "nine": "".join(
            f"{each},10,{memory},{cores},NVIDIA-NVIDIA A10G,0,true,0,hami-core:" for each in uuids
        ),
        "volcano": "".join(f"{each},10,{memory},NVIDIA-NVIDIA A10G,true,hami-core:" for each in uuids),
    }[form]
    resources = (
        {VGPU: 10 * cards, "volcano.sh/vgpu-memory": memory * cards}
        if form == "volcano"
        else {GPU: 10 * cards}
    )
    node = objects.node(name, cards, labels=labels, resources=resources)
    key = "volcano.sh/node-vgpu-register" if form == "volcano" else "hami.io/node-nvidia-register"
    node["metadata"]["annotations"][key] = register
    return node


def layered_pod(name, node, cards, memory_mib, cores=0, *, volcano=False, **metadata):
    given = "".join(f"{uuid(node, card)},NVIDIA,{memory_mib},{cores}:" for card in cards)
    if volcano:
        asked, said = (
            {VGPU: len(cards), "volcano.sh/vgpu-memory": memory_mib},
            {"volcano.sh/vgpu-ids-new": given},
        )
    else:
        asked = {GPU: len(cards), "nvidia.com/gpumem": memory_mib}
        said = {"hami.io/vgpu-devices-allocated": f"{given};"}
    return objects.pod(name, node, asked, annotations=said, **metadata)


def reservation(node, card):
    """Returns its name too, since that is what the exporter shows."""
    name, labels = (
        f"kai-resource-reservation/gpu-reservation-{node}-{card}",
        {"runai-gpu-group": f"{node}-{card}"},
    )
    return name, objects.pod(
        name, node, labels=labels, annotations={"run.ai/reserve_for_gpu_index": uuid(node, card)}
    )


def sharer(name, node, cards, asked, **metadata):
    groups = [f"{node}-{card}" for card in cards]
    labels = (
        {f"runai-gpu-group/{each}": each for each in groups} if groups[1:] else {"runai-gpu-group": groups[0]}
    )
    pod = objects.pod(name, node, {"cpu": 1}, labels=labels, annotations=asked, **metadata)
    variable = {
        "name": "NVIDIA_VISIBLE_DEVICES",
        "valueFrom": {"configMapKeyRef": {"name": "shared", "key": "cards"}},
    }
    pod["spec"]["containers"][0]["env"] = [variable]
    pod["spec"]["schedulerName"] = "kai-scheduler"
    return pod


def instance(scene, node, card, number, profile, holder, percent, **options):
    labels = {"GPU_I_ID": number, "GPU_I_PROFILE": profile}
    scene.gpu(node, card, holder, percent, labels=labels, fields={"DEV_GPU_UTIL": None}, **options)


def amd_device(scene, node, card, mode, partition, holder, percent, *, end, every=1):
    namespace, _, pod = (holder or "/").partition("/")
    labels = {
        "hostname": node,
        "gpu_id": 8 * card + partition,
        "serial_number": f"{node}-{card}",
        "xcc_index": 0,
    }
    labels |= {
        "gpu_partition_id": partition,
        "gpu_compute_partition_type": mode,
        "namespace": namespace,
        "pod": pod,
    }
    text = ",".join(f'{key}="{value}"' for key, value in labels.items())
    for minute in range(0, end, every):
        scene.lines.append(f"amd_gpu_gfx_busy_instantaneous{{{text}}} {percent} {ms(minute)}")


def advertise(scene, minute, node, capacity, allocatable=None, labels=None):
    """Sends the node again."""
    node = copy.deepcopy(node)
    for key, amounts in (
        ("capacity", capacity),
        ("allocatable", capacity if allocatable is None else allocatable),
    ):
        node["status"][key] = {name: str(amount) for name, amount in amounts.items()}
    node["metadata"]["labels"] |= labels or {}
    scene.see(minute, "MODIFIED", node)
