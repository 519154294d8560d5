"""What the reaper must be allowed to do in a namespace, given the config."""

from connectors.kubernetes.api.access import Need, Right
from connectors.kubernetes.api.watcher import CRON_JOBS, HELM_RELEASES, POD_GROUPS, REVISIONS, resource_of
from schemas.settings.config import Settings
from schemas.settings.policies import Policy
from sinks.reaper import live


def policies_that_check_cpu(settings: Settings) -> list[Policy]:
    return [
        policy
        for policy in settings.policies
        if (policy.reclaim_after or policy.share_after or policy.on_demand) and not policy.skip_cpu_check
    ]


def to_check(settings: Settings) -> list[Need]:
    """Also in a dry run."""
    # It learns that one of these is not installed by listing it, and 403 comes before 404.
    always = [
        live.PODS,
        live.BUDGETS,
        live.AUTOSCALERS,
        CRON_JOBS,
        live.SCALED_OBJECTS,
        live.WORKLOADS,
    ]
    always += [live.POD_METRICS] if policies_that_check_cpu(settings) else []
    owners = [*map(resource_of, settings.kinds().values()), REVISIONS, HELM_RELEASES]
    return [
        Need(Right("", "namespaces", "get")),
        *(Need(Right.to("list", resource)) for resource in always),
        *(Need(Right.to("list", resource), resource) for resource in owners + POD_GROUPS),
    ]


def to_act(settings: Settings) -> list[Need]:
    """Only where it is switched on."""
    patches = [live.SCALED_OBJECTS, live.WORKLOADS]
    patches += [resource_of(kind) for kind in settings.kinds().values() if kind.can_stop or kind.pod_specs]
    evicts = any(policy.evict_bare_pods for policy in settings.policies)
    return [
        *(Need(Right.to(verb, live.EVENTS)) for verb in ("create", "get")),
        *([Need(Right.to("create", live.PODS, "eviction"))] if evicts else []),
        *(Need(Right.to("patch", resource), resource) for resource in patches),
    ]
