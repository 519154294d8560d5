"""What a pod's status says of its GPU containers: whether they ran, and how often they started over."""

from connectors.kubernetes.objects import Container, ContainerStatus, PodObject, instant
from schemas.scheduling import is_gpu

# The kubelet's reasons for turning a pod away, and for a container that it could not start or cannot find.
_REJECTIONS = ("OutOf", "UnexpectedAdmissionError", "TopologyAffinityError", "NodeAffinity", "NodeShutdown")
_NOT_STARTED = ("StartError", "ContainerCannotRun")
_NOT_FOUND = "ContainerStatusUnknown"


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
        sidecars = {each.name for each in containers if not _has_gpus(each)}
        if len(sidecars) < len(containers):
            return [each for each in statuses if each.name not in sidecars]
    return status.container_statuses


def _has_gpus(container: Container) -> bool:
    asked = container.resources
    if asked is None:
        return False
    amounts = asked.limits | asked.requests
    return bool(asked.claims) or any(is_gpu(name) and str(amounts[name]) != "0" for name in amounts)
