"""Says what a history does not hold, and what follows from that."""

from collections.abc import Collection
from itertools import pairwise

from common.times import MINUTE_MS, Duration, format_time, merged
from common.words import first_few
from connectors.dcgm.vendors.nvidia import NVIDIA
from connectors.history.keys import sanitised
from connectors.history.kinds import GATED, INFO, POD, TOLERATIONS
from connectors.history.objects import Context
from connectors.history.samples import SampleReader
from connectors.history.state import KubeState
from connectors.recording.period import Period

_GAP_MS = 5 * MINUTE_MS
_NEVER = (
    "This history has no emptyDir volumes, affinities, pods of nodes without GPUs, KEDA's and Kueue's "
    "objects or DRA claims. So more GPUs may seem stranded and more nodes removable than were, a policy may "
    "reclaim what it would spare in a live cluster, and pods that get GPUs through DRA are left out. A "
    "recording from `fallow record` has all of these."
)
WITHOUT = {
    "kube_pod_owner": "every pod counts as a bare pod",
    "kube_pod_status_phase": "a pod that has finished holds its GPUs until it is deleted",
    "kube_replicaset_owner": "a Deployment's pods may be put down to its ReplicaSet",
    "kube_horizontalpodautoscaler_info": "no pod is on standby at an autoscaler's minimum",
}
_WITHOUT_KEYS = {
    ("Node", "label"): "a price matches only on the instance type, region, name or GPU model",
    ("Pod", "label"): "notebooks are not recognised, and no rule matches on a pod's own labels",
    ("Pod", "annotation"): "a pod's snooze, exemption and do-not-disrupt are not known",
    ("Deployment", "annotation"): "a Deployment's snooze, exemption and Argo CD mark are not known",
}
_OF_WAITING = {
    GATED.name: "No pod was reported as gated. Before kube-state-metrics 2.19, one looks unschedulable.",
    TOLERATIONS.name: "No kube_pod_tolerations was found, so a waiting pod is taken to tolerate every taint.",
    "nodeselectors": "No kube_pod_nodeselectors was found, so a waiting pod is taken to accept any model of "
    "GPU. kube-state-metrics gives it if it is in its --metric-opt-in-list.",
}
_WITHOUT_SIGNALS = (
    (
        {"energy_mj"},
        "Without DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION, an exporter that repeats an old reading is noticed "
        "only by a power reading with decimals. Add it to dcgm-exporter's counters.",
    ),
    (
        {"tensor", "dram", "power_watts"},
        "Hung jobs are found only with DCGM_FI_PROF_PIPE_TENSOR_ACTIVE, DCGM_FI_PROF_DRAM_ACTIVE and "
        "DCGM_FI_DEV_POWER_USAGE. Add them to dcgm-exporter's counters, if the cards have them.",
    ),
)


def samples_lack(samples: SampleReader, period: Period) -> list[str]:
    notes, vendors = [], samples.vendors
    if not samples.names_pods:
        notes.append(
            "No GPU series names a pod, so the time that pods held is unmeasured. Keep the exporter's pod "
            "and namespace labels"
            + ", and run it with DCGM_EXPORTER_KUBERNETES=true" * (NVIDIA.name in vendors)
            + "."
        )
    if NVIDIA.name in vendors:
        notes += [note for signals, note in _WITHOUT_SIGNALS if not samples.signals.issuperset(signals)]
        if samples.signals.isdisjoint({"graphics", "sm"}):
            notes.append(
                "GPU utilisation alone is a point reading, and misses most short requests, so a server that "
                "seems idle may not be. Add DCGM_FI_PROF_GR_ENGINE_ACTIVE to dcgm-exporter's counters."
            )
    notes += [
        f"{vendor}'s exporter gives only point readings. They miss most short requests, so a server that "
        "seems idle may not be, and hung jobs are not found."
        for vendor in sorted(vendors - {NVIDIA.name})
    ]
    if samples.last_ms < period.end_ms - _GAP_MS:
        notes.append(
            f"There are no GPU samples after {format_time(samples.last_ms)}. Check that it is scraped."
        )
    if samples.nameless:
        notes.append(f"Series that name no card were left out, of {', '.join(sorted(samples.nameless))}.")
    if samples.dropped_values:
        notes.append(f"Values dropped as out of range: {samples.dropped_values:,}.")
    return notes


def pods_lack(state: KubeState, context: Context) -> list[str]:
    notes, facts = [], [fact for pod in state.gpu_pods for fact in state.lives[pod].facts]
    classes = {fact.labels.get("priority_class") for fact in facts if fact.slot[0] == INFO.name}
    if unknown := sorted(filter(None, classes - context.priorities.keys())):
        notes.append(
            f"The values of these PriorityClasses are not known, and count as 0: {first_few(unknown)}. "
            "A kubeconfig that may list priorityclasses gives them."
        )
    if any(fact.slot[0] == "status_unschedulable" for fact in facts):
        notes += [note for name, note in _OF_WAITING.items() if POD.metric_name(name) not in state.found]
    return notes


class StateLacks:
    """It keeps nothing of the state."""

    def __init__(self, state: KubeState, period: Period) -> None:
        self._found, self._silence = state.found, _silence(state, period)
        self._kinds = {identity.kind for identity in state.lives}
        self._keys = {
            (identity.kind, *key.split("_", 1))
            for identity, life in state.lives.items()
            for fact in life.facts
            for key in fact.labels
            if key.startswith(("label_", "annotation_"))
        }

    def notes(self, wanted_labels: Collection[str], *, is_completed: bool) -> list[str]:
        """`is_completed` if the cluster has been asked about the objects that it still has."""
        notes = [
            f"No {name} was found, so {result}."
            for name, result in WITHOUT.items()
            if name not in self._found
        ]
        for (kind, what), result in _WITHOUT_KEYS.items():
            if kind in self._kinds and not any(key[:2] == (kind, what) for key in self._keys):
                notes.append(
                    f"No {kind}{' that is gone' * is_completed} has {what}s, so {result}. "
                    f"kube-state-metrics gives those that are in its --metric-{what}s-allowlist."
                )
        labels = {key for _, what, key in self._keys if what == "label"}
        if missing := sorted(key for key in set(wanted_labels) if sanitised(key) not in labels):
            notes.append(f"Nothing has these labels, which rules or prices match on: {', '.join(missing)}.")
        return [*notes, *self._silence, _NEVER]


def silences(state: KubeState, period: Period) -> list[Period]:
    """A cluster always has nodes, so while it has none, kube-state-metrics was not being scraped."""
    spans = merged(span for each, life in state.lives.items() if each.kind == "Node" for span in life.spans)
    return [
        Period(start_ms, end_ms)
        for (_, start_ms), (end_ms, _) in pairwise([(0, period.start_ms), *spans, (period.end_ms, 0)])
        if end_ms - start_ms > _GAP_MS
    ]


def _silence(state: KubeState, period: Period) -> list[str]:
    if not (gaps := silences(state, period)):
        return []
    length = Duration(sum(end_ms - start_ms for start_ms, end_ms in gaps) // MINUTE_MS * MINUTE_MS)
    return [
        f"kube-state-metrics was silent for {length} in all, first at {format_time(gaps[0][0])}. "
        "A pod that was not seen again is taken to have ended when it was last seen."
    ]
