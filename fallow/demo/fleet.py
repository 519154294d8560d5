"""The demo's simulated fleet: who runs where, and how hard they work. Times are minutes into the day."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from schemas.records.scheduling import FabricTest

DAY_MINUTES = 24 * 60

CONFIG = """\
cluster: demo
prices:  # the other nodes get bundled list prices
  - match: {node.kubernetes.io/instance-type: p5.48xlarge}
    node_hour: 38.50
  - match: {fleet: on-prem}
    gpu_hour: 1.40
    committed: true
policies:
  - name: notebooks
    match: {framework: notebook}
    reclaim_after: 8h
    on_demand: {idle_threshold: 10m}
    evict_bare_pods: true
  - name: research
    match: {namespace: research}
    priority: 9000
  - name: serving
    match: {namespace: serving}
    reclaim_after: 8h
"""


class Load(NamedTuple):
    percent: float
    hung: bool = False  # spinning in a collective, and computing nothing


Behaviour = Callable[[int], Load]


@dataclass
class SimulatedPod:
    name: str  # namespace/name
    devices: list[int]
    behaviour: Behaviour
    start: int = -DAY_MINUTES
    end: int | None = None
    deployment: str | None = None
    queued: int | None = None  # since when it waited for this kind of node
    phase: str | None = None  # that it ends in, if it is not deleted
    gang: str = ""
    owner: str = ""  # as Kind/name
    unused: tuple[int, ...] = ()  # those of its devices that its code never touches
    memory_mib: int | None = None  # its peak, if it takes only what it needs

    def runs_in(self, minute: int) -> bool:
        return self.start <= minute < (self.end or DAY_MINUTES)


@dataclass
class SimulatedGang:
    """A Kueue Workload of one-GPU pods that must share a rack."""

    name: str  # namespace/name
    pods: int
    queued: int
    start: int | None = None
    end: int | None = None
    preempted: bool = False


class Disruption(NamedTuple):
    """Karpenter decides to remove a node. It succeeds if the node ends soon after."""

    node: str
    minute: int
    reason: str


@dataclass
class SimulatedNode:
    name: str
    product: str
    cards: int
    labels: dict[str, str]
    pods: list[SimulatedPod]
    mig_profiles: list[str] = field(default_factory=list)  # the instances of its one card
    replicas: int = 1
    start: int = -DAY_MINUTES
    end: int | None = None
    exporter_down: range = range(0)
    cordoned: bool = False

    def runs_in(self, minute: int) -> bool:
        return self.start <= minute < (self.end or DAY_MINUTES)


def _working(*hours: tuple[float, float], percent: float = 70) -> Behaviour:
    def load(minute: int) -> Load:
        on = any(start * 60 <= minute < end * 60 for start, end in hours)
        return Load(round(percent * (1 + 0.06 * math.sin(minute))) if on else 0)

    return load


def _trains_then_hangs(minute: int) -> Load:
    return Load(100, hung=True) if minute >= 21 * 60 else _working((9, 24), percent=92)(minute)


def _rare_requests(minute: int) -> Load:
    return Load(35 if minute % 10 == 0 else 0)


def _in_turns(card: int) -> Behaviour:
    """With the default window, one of eight such pods opens or closes a finding in every minute."""
    return lambda minute: Load(65 if (minute - 2 * card) % 16 < 4 else 0)


def _instance(kind: str) -> dict[str, str]:
    return {"node.kubernetes.io/instance-type": kind, "karpenter.sh/capacity-type": "on-demand"}


def _karpenter(kind: str) -> dict[str, str]:
    return _instance(kind) | {"karpenter.sh/nodepool": "a10g", "karpenter.sh/initialized": "true"}


def _grouped(name: str, pod: SimulatedPod) -> SimulatedNode:
    """Of a node group that nothing scales."""
    labels = _instance("g5.12xlarge") | {"eks.amazonaws.com/nodegroup": "inference"}
    return SimulatedNode(name, "NVIDIA-A10G", 4, labels, [pod])


def _served(deployment: str, devices: list[int], behaviour: Behaviour, **more: Any) -> SimulatedPod:
    return SimulatedPod(f"{deployment}-6d8f-b5n", devices, behaviour, deployment=deployment, **more)


def _racked(name: str, rack: str, pods: list[SimulatedPod]) -> SimulatedNode:
    return SimulatedNode(name, RACKED_PRODUCT, 4, {"fleet": "on-prem", RACK: rack}, pods)


def _new_racked(name: str, pods: list[SimulatedPod], *, cordoned: bool = False) -> SimulatedNode:
    labels = {"fleet": "on-prem", RACK: "r3"}
    return SimulatedNode(name, "NVIDIA-L4", 4, labels, pods, start=12 * 60, cordoned=cordoned)


def _ranks(gang: SimulatedGang, first: int = 0) -> list[SimulatedPod]:
    """Four of its pods."""
    work = _working((0, 24), percent=88)
    return [
        SimulatedPod(f"{gang.name}-{first + card}", [card], work, gang.start or 0, gang.end, gang=gang.name)
        for card in range(4)
    ]


RACK, RACKED_PRODUCT, RACKED_QUOTA = "example.com/rack", "NVIDIA-L40S", 10
# The first waits three hours for an idle notebook's two cards. The last waits for quota and for a rack.
GANGS = _ABLATION, _PROBE, _DISTIL, _ = [
    SimulatedGang("research/ablation", 8, queued=12 * 60, start=15 * 60 + 1, end=19 * 60),
    SimulatedGang("search/probe", 4, queued=17 * 60, start=19 * 60 + 1, end=20 * 60, preempted=True),
    SimulatedGang("research/distil", 4, queued=20 * 60, start=20 * 60 + 1),
    SimulatedGang("research/scaling", 8, queued=22 * 60),
]
DISRUPTIONS = [Disruption("a10g-1", 3 * 60, "drifted"), Disruption("a10g-2", 16 * 60 + 10, "empty")]
CONSOLIDATE_AFTER = "10m"
FABRIC = FabricTest(("l40s-1", "l40s-2"), "all_reduce", 8, 21.4, 2**30, "simulated")

CARD_MEMORY_MIB = {
    "NVIDIA-H100-80GB-HBM3": 81559,
    "NVIDIA-A100-SXM4-40GB": 40960,
    "NVIDIA-A10G": 23028,
    RACKED_PRODUCT: 46068,
    "NVIDIA-L4": 23034,
    "Tesla-T4-SHARED": 15360,
}
NODE_CORES, NODE_MEMORY_GIB = 32, 256
POD_CORES, POD_MEMORY_GIB = 2, 16
# The pods that end because the simulated reaper carries out what was planned for them.
RECLAIMED = ("notebooks/jupyter-vision", "notebooks/jupyter-scratch", "notebooks/drafts-0")

TEAMS = {"research": "research", "notebooks": "data-science", "serving": "inference", "search": "search"}
# Each Deployment is at the minimum of the autoscaler named here, or has none.
DEPLOYMENTS = {
    "serving/chat": "ScaledObject",
    "serving/embed": "HorizontalPodAutoscaler",
    "serving/translate": "ScaledObject",
    "search/ranker": None,
    "search/ranker-v1": None,
    "search/ocr": None,
    "research/evals": None,
}

FLEET = [
    SimulatedNode(
        "h100-1",
        "NVIDIA-H100-80GB-HBM3",
        8,
        _instance("p5.48xlarge"),
        [SimulatedPod("research/pretrain-0", list(range(8)), _working((0.2, 24), percent=93))],
        exporter_down=range(3 * 60, 5 * 60 + 20),
    ),
    SimulatedNode(
        "a100-1",
        "NVIDIA-A100-SXM4-40GB",
        8,
        _instance("p4d.24xlarge"),
        [
            SimulatedPod(
                "research/sweep-17",
                list(range(6)),
                _working((0, 7), percent=85),
                end=7 * 60 + 5,
                phase="Succeeded",
            ),
            SimulatedPod(
                "research/sweep-18",
                list(range(6)),
                _working((7, 9), percent=85),
                7 * 60 + 6,
                8 * 60 + 30,
                queued=6 * 60,
                phase="Failed",
            ),
            SimulatedPod("research/finetune-0", list(range(4)), _trains_then_hangs, start=9 * 60 - 6),
            SimulatedPod(
                "notebooks/jupyter-eval",
                [6, 7],
                _working((0, 1.5), percent=55),
                owner="Notebook/jupyter-eval",
            ),
        ],
    ),
    # Nothing on it works all day, so it could go once its two workloads have.
    SimulatedNode(
        "a100-2",
        "NVIDIA-A100-SXM4-40GB",
        8,
        _instance("p4d.24xlarge"),
        [
            _served("serving/translate", [0, 1, 2, 3], _working()),
            _served("search/ranker-v1", [4, 5], _working()),
        ],
    ),
    # Their pods would fit on one of them, and each asks for more than it uses.
    _grouped("inference-1", _served("search/ocr", [0], _working((0, 24), percent=9), memory_mib=1800)),
    _grouped("inference-2", _served("research/evals", [0, 1], _working((0, 24)), unused=(1,))),
    SimulatedNode(
        "a10g-1",
        "NVIDIA-A10G",
        4,
        _karpenter("g5.12xlarge"),
        [
            SimulatedPod(
                "serving/chat-6d8f-x2k", [0], _working((6, 20), percent=60), deployment="serving/chat"
            ),
            SimulatedPod(
                "serving/embed-6d8f-q7m", [1], _working((8, 18), percent=40), deployment="serving/embed"
            ),
            SimulatedPod("search/ranker-6d8f-h4t", [2], _rare_requests, deployment="search/ranker"),
            SimulatedPod("notebooks/jupyter-churn", [3], _working((9, 11), (14, 15)), start=8 * 60 + 50),
        ],
    ),
    SimulatedNode(
        "a10g-2",
        "NVIDIA-A10G",
        1,
        _karpenter("g5.xlarge"),
        [SimulatedPod("notebooks/jupyter-scratch", [0], _working(), end=16 * 60)],
        end=16 * 60 + 12,
    ),
    # Needed again soon after the last one went, and then kept by a pod that has no use for a GPU.
    SimulatedNode(
        "a10g-3",
        "NVIDIA-A10G",
        1,
        _karpenter("g5.xlarge"),
        [
            SimulatedPod(
                "search/rerank-job", [0], _working((16, 18)), 16 * 60 + 26, 18 * 60, phase="Succeeded"
            ),
            SimulatedPod("search/crawler", [], _working(), start=17 * 60),
        ],
        start=16 * 60 + 25,
    ),
    SimulatedNode(
        "a10g-4",
        "NVIDIA-A10G",
        1,
        _karpenter("g5.xlarge"),
        [SimulatedPod("notebooks/jupyter-late", [0], _working((20, 21)), start=20 * 60 + 1)],
        start=20 * 60,
    ),
    _racked(
        "l40s-1",
        "r1",
        [
            SimulatedPod("notebooks/jupyter-vision", [0, 1], _working((8, 10)), 8 * 60, 15 * 60),
            *_ranks(_ABLATION),
            *_ranks(_PROBE),
            *_ranks(_DISTIL),
        ],
    ),
    _racked("l40s-2", "r1", _ranks(_ABLATION, first=4)),
    _racked("l40s-3", "r2", []),
    SimulatedNode(
        "mig-1",
        "NVIDIA-A100-SXM4-40GB",
        1,
        {"fleet": "on-prem"},
        [
            SimulatedPod("notebooks/jupyter-class", [0], _working((10, 12))),
            SimulatedPod("search/indexer", [1], _working((0, 24), percent=75)),
        ],
        mig_profiles=["1g.5gb", "2g.10gb", "3g.20gb"],
    ),
    SimulatedNode(
        "t4-shared-1",
        "Tesla-T4-SHARED",
        1,
        _instance("g4dn.xlarge"),
        [SimulatedPod(f"search/dev-{index}", [0], _working((9, 24), percent=30)) for index in range(3)],
        replicas=4,
    ),
]

# The dashboard shows the day's last minute. So that it has a job with a plan, a workload to restore and a
# cordoned node to show, it gets one more rack.
NEW_RACK = [
    _new_racked(
        "l4-1",
        [
            *(
                SimulatedPod(
                    f"research/speech-worker-{card}",
                    [card],
                    _working((13, 24), percent=81),
                    start=13 * 60,
                    owner="PyTorchJob/speech",
                )
                for card in range(2)
            ),
            SimulatedPod(
                "notebooks/drafts-0", [2], _working((12, 13)), 12 * 60, 21 * 60, owner="Notebook/drafts"
            ),
        ],
    ),
    _new_racked(
        "l4-2",
        [
            SimulatedPod(
                "notebooks/forecast-0", [0, 1], _working((15, 19)), 15 * 60, owner="Notebook/forecast"
            ),
            SimulatedPod("search/reindex", [0, 1, 2, 3], _working(), DAY_MINUTES, queued=23 * 60 + 20),
        ],
    ),
    _new_racked("l4-3", [], cordoned=True),
]

# The day's story has an event every quarter of an hour or so. Whoever follows it live gets one each minute.
CLASSROOM = SimulatedNode(
    "l4-class",
    "NVIDIA-L4",
    8,
    {"fleet": "on-prem"},
    [SimulatedPod(f"notebooks/jupyter-student-{card}", [card], _in_turns(card)) for card in range(8)],
)
