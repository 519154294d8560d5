"""Says what a history does not hold, and what follows from that."""

from collections.abc import Collection
from itertools import pairwise

from connectors.history.keys import sanitised
from connectors.history.objects import merged
from connectors.history.state import State
from connectors.recording.period import Period
from schemas.times import MINUTE_MS, Duration, format_time

_GAP_MS = 5 * MINUTE_MS
_NEVER = (
    "kube-state-metrics does not give emptyDir volumes, priorities, affinities, KEDA's and Kueue's objects, "
    "DRA claims, or the owners of StatefulSets and custom resources. So nothing is withheld for an emptyDir, "
    "no job is known to wait, on-demand rules never fire, and pods that get GPUs through DRA are left out."
)
_WITHOUT = {
    "kube_pod_owner": "every pod counts as a bare pod",
    "kube_pod_status_phase": "a pod that has finished holds its GPUs until it is deleted",
    "kube_replicaset_owner": "a Deployment's pods may be put down to its ReplicaSet",
    "kube_horizontalpodautoscaler_info": "no pod is on standby at an autoscaler's minimum",
}
_WITHOUT_KEYS = {
    ("Node", "label"): "only a price rule with no match applies, and a time-sliced replica counts as a card",
    ("Pod", "label"): "notebooks are not recognised, and no rule matches on a pod's own labels",
    ("Pod", "annotation"): "a pod's snooze, exemption and do-not-disrupt are not known",
    ("Deployment", "annotation"): "a Deployment's snooze, exemption and Argo CD mark are not known",
}


def lacks(state: State, period: Period, wanted_labels: Collection[str]) -> list[str]:
    notes = [
        f"No {name} was found, so {result}." for name, result in _WITHOUT.items() if name not in state.found
    ]
    kinds = {identity.kind for identity in state.lives}
    keys = {
        (identity.kind, *key.split("_", 1))
        for identity, life in state.lives.items()
        for fact in life.facts
        for key in fact.labels
        if key.startswith(("label_", "annotation_"))
    }
    for (kind, what), result in _WITHOUT_KEYS.items():
        if kind in kinds and not any(key[:2] == (kind, what) for key in keys):
            notes.append(
                f"No {kind} has {what}s, so {result}. kube-state-metrics gives those that are in its "
                f"--metric-{what}s-allowlist."
            )
    labels = {key for _, what, key in keys if what == "label"}
    if missing := sorted(key for key in set(wanted_labels) if sanitised(key) not in labels):
        notes.append(f"Nothing has these labels, which rules or prices match on: {', '.join(missing)}.")
    return [*notes, *_silence(state, period), _NEVER]


def _silence(state: State, period: Period) -> list[str]:
    """A cluster always has nodes, so while it has none, kube-state-metrics was not being scraped."""
    spans = merged(span for each, life in state.lives.items() if each.kind == "Node" for span in life.spans)
    gaps = [
        (start_ms, end_ms)
        for (_, start_ms), (end_ms, _) in pairwise([(0, period.start_ms), *spans, (period.end_ms, 0)])
        if end_ms - start_ms > _GAP_MS
    ]
    if not gaps:
        return []
    length = Duration(sum(end_ms - start_ms for start_ms, end_ms in gaps) // MINUTE_MS * MINUTE_MS)
    return [
        f"kube-state-metrics was silent for {length} in all, first at {format_time(gaps[0][0])}. "
        "A pod that was not seen again is taken to have ended when it was last seen."
    ]
