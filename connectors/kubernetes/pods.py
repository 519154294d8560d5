"""A Pod object as a pod record: who pays for it, its attempts, and when it holds its GPUs."""

from connectors.kubernetes.dra.holdings import HeldDevices
from connectors.kubernetes.objects import ContainerStatus, Object, PodObject, instant
from connectors.kubernetes.owners.chain import Owners
from connectors.kubernetes.owners.companions import Companions
from connectors.kubernetes.owners.ownership import OwnershipResolver
from connectors.kubernetes.requests import asks_for_gpus
from connectors.kubernetes.sharing.reservations import asks_for_fraction
from schemas.records.lifecycle import Pod
from schemas.settings.config import Settings
from schemas.settings.ledger import Payer, assigned

# The kubelet's reasons for turning a pod away, and for a container that it could not start or cannot find.
_REJECTIONS = ("OutOf", "UnexpectedAdmissionError", "TopologyAffinityError", "NodeAffinity", "NodeShutdown")
_NOT_STARTED = ("StartError", "ContainerCannotRun")
_NOT_FOUND = "ContainerStatusUnknown"


class Payers:
    def __init__(self, settings: Settings, owners: Owners) -> None:
        self._settings = settings
        self._owners = owners

    def of(self, pod: Object) -> Payer:
        settings, owners = self._settings, self._owners
        labelled = Payer(
            owners.label(pod, settings.workload_labels),
            owners.team(pod),
            owners.label(pod, settings.cost_centre_labels),
        )
        return assigned(settings.attribution, pod.metadata.namespace, owners.top_name(pod), labelled)


def pod_record(
    pod: PodObject,
    bound_ms: int,
    held: HeldDevices,
    payer: Payer,
    owners: Owners,
    resolver: OwnershipResolver,
    companions: Companions,
) -> Pod:
    """The pod as it is now, with no time or attempt set."""
    top = owners.top(pod)
    return Pod(
        time_ms=0,
        node=pod.spec.node_name,
        uid=pod.metadata.uid,
        namespace=pod.metadata.namespace,
        name=pod.metadata.name,
        bound_ms=bound_ms,
        requests=held.requests,
        devices=held.devices,
        privileged=pod.spec.sees_other_cards(is_handed_cards=asks_for_fraction(pod)),
        team=payer.team,
        cost_centre=payer.cost_centre,
        workload=owners.top_name(pod),
        booked_as=payer.workload,
        standby=owners.standby(pod),
        ownership=resolver.ownership(
            pod, companions.marks_under(pod.metadata.namespace, (top.kind, top.name))
        ),
        rule=resolver.rule(pod),
    )


def binding_ms(pod: PodObject, seen_ms: int, unbound_ms: int | None) -> int:
    """When a bound pod was bound. `unbound_ms` is when it was last seen waiting, if it was."""
    scheduled = [
        c.last_transition_time for c in pod.status.conditions if c.type == "PodScheduled" and c.holds
    ]
    for moment in (*scheduled, pod.status.start_time, pod.metadata.creation_timestamp):
        if (time_ms := instant(moment)) and (unbound_ms is None or time_ms > unbound_ms):
            return min(time_ms, seen_ms)
    return seen_ms


def ending_ms(pod: PodObject, seen_ms: int, alive_ms: int | None) -> int | None:
    """When the pod gave up its GPUs, if it has. `alive_ms` is its last observation before this one."""
    if not pod.has_finished:
        return None
    finishes_ms = [instant(run.finished_at) for run in pod.runs()]
    all_ran = all(status.state.terminated for status in pod.status.container_statuses)
    if finishes_ms and all_ran and None not in finishes_ms:
        return min(max(filter(None, finishes_ms)), seen_ms)
    # An evicted or rejected pod gives no time, and lingers for days. It must not be billed at each start.
    newest_ms = max(filter(None, map(instant, pod.moments())), default=seen_ms)
    return min(newest_ms, seen_ms) if alive_ms is None or newest_ms > alive_ms else seen_ms


def attempt_of(pod: PodObject) -> tuple[int, int | None]:
    """The highest restart count, and when that run began if the pod says."""
    status = max(_gpu_statuses(pod), key=lambda each: each.restart_count, default=ContainerStatus())
    run = status.state.running or status.state.terminated or status.last_state.terminated
    return status.restart_count, instant(run.started_at) if run else None


def has_run(pod: PodObject) -> bool:
    """A pod that reports no containers is taken to have run, unless it is pending or was turned away."""
    if statuses := _gpu_statuses(pod):
        return any(map(_has_started, statuses))
    return pod.status.phase != "Pending" and not pod.status.reason.startswith(_REJECTIONS)


def _has_started(status: ContainerStatus) -> bool:
    """A container that is not found is said so in its last state only if it used to run."""
    now, last = status.state.terminated, status.last_state.terminated
    return bool(
        status.state.running
        or (now and now.reason not in (*_NOT_STARTED, _NOT_FOUND))
        or (last and last.reason not in _NOT_STARTED)
    )


def _gpu_statuses(pod: PodObject) -> list[ContainerStatus]:
    """Init containers count only where they alone have GPUs. Where none is known to, all the main ones do."""
    spec, status = pod.spec, pod.status
    for containers, statuses in (
        (spec.containers, status.container_statuses),
        (spec.init_containers, status.init_container_statuses),
    ):
        sidecars = {each.name for each in containers if not asks_for_gpus(each)}
        if len(sidecars) < len(containers):
            return [each for each in statuses if each.name not in sidecars]
    return status.container_statuses
