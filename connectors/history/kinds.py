"""The metrics of kube-state-metrics that are read, by the kind of object that they describe."""

from typing import NamedTuple


class StateMetric(NamedTuple):
    """`name` follows the kind's prefix. An object has one series for each value of the labels in `by`."""

    name: str
    matcher: str = ""
    by: tuple[str, ...] = ()
    fleeting: bool = False  # a series may go while its object stays, and then counts as 0
    may_change: bool = True  # otherwise it is always 1, and its labels say all


class Kind(NamedTuple):
    name: str
    name_label: str
    metrics: tuple[StateMetric, ...]
    ends: bool = False  # whether it matters when one is deleted. Its `info` series then says.

    def metric_name(self, name: str) -> str:
        return f"kube_{self.name.lower()}_{name}"


_LABELS, _ANNOTATIONS = _METADATA = (
    StateMetric("labels", may_change=False),
    StateMetric("annotations", may_change=False),
)
_OWNER = StateMetric("owner", 'owner_is_controller!="false"', may_change=False)
_RESOURCES = 'resource!~"ephemeral_storage|hugepages_.*|attachable_volumes_.*"'
# Nearly every pod has these, and they let none onto a node that takes new pods.
_USUAL_TOLERATIONS = "node.kubernetes.io/(not-ready|unreachable|.*-pressure)"

INFO, CREATED = StateMetric("info", may_change=False), StateMetric("created")
REQUESTS = StateMetric("container_resource_requests", _RESOURCES, ("container", "resource"))
INIT_REQUESTS = REQUESTS._replace(name="init_container_resource_requests")
TOLERATIONS = StateMetric(
    "tolerations", f'key!~"{_USUAL_TOLERATIONS}"', ("key", "operator", "value", "effect"), may_change=False
)
SCHEDULER = StateMetric("scheduler", 'name!="default-scheduler"')
GATED = StateMetric("status_reason", 'reason="SchedulingGated"', fleeting=True)
CAPACITY = StateMetric("status_capacity", _RESOURCES, ("resource",), fleeting=True)
ALLOCATABLE = CAPACITY._replace(name="status_allocatable")
TAINT = StateMetric("spec_taint", by=("key", "value", "effect"), fleeting=True)

NODE = Kind(
    "Node",
    "node",
    (
        INFO,
        CREATED,
        StateMetric("spec_unschedulable"),
        *_METADATA,
        CAPACITY,
        ALLOCATABLE,
        StateMetric("status_condition", 'condition="Ready",status="true"'),
        TAINT,
    ),
    ends=True,
)
# These say which pods matter, in this order. The others are kept only for those.
OF_ANY_POD = (INFO, REQUESTS, INIT_REQUESTS, _ANNOTATIONS)
POD = Kind(
    "Pod",
    "pod",
    (
        *OF_ANY_POD,
        CREATED,
        *map(StateMetric, ("start_time", "completion_time", "deletion_timestamp")),
        *map(StateMetric, ("status_unschedulable", "status_scheduled_time", "nodeselectors")),
        StateMetric("status_phase", 'phase=~"Succeeded|Failed"', ("phase",)),
        StateMetric("init_container_info", 'restart_policy="Always"', ("container",)),
        SCHEDULER,
        GATED,
        TOLERATIONS,
        _OWNER,
        _LABELS,
    ),
    ends=True,
)
OWNERS = (
    Kind("Namespace", "namespace", _METADATA),
    Kind("ReplicaSet", "replicaset", (_OWNER,)),
    Kind("Deployment", "deployment", (StateMetric("spec_replicas"), _OWNER, *_METADATA)),
    Kind("StatefulSet", "statefulset", (StateMetric("replicas"), *_METADATA)),
    Kind("Job", "job_name", (_OWNER, *_METADATA)),
    Kind("CronJob", "cronjob", (INFO,)),
    Kind(
        "HorizontalPodAutoscaler",
        "horizontalpodautoscaler",
        (INFO, *map(StateMetric, ("spec_min_replicas", "status_current_replicas"))),
        ends=True,
    ),
)
QUERIED_METRICS = sum(len(kind.metrics) for kind in (NODE, POD, *OWNERS))
