"""Tells advice which exemptions are used up, since only this fold counts their time."""

from collections.abc import Sequence

from msgspec.structs import replace

from schemas.records.activity import NodeActivity
from streams.cluster.state import Cluster
from streams.folds.fleet.reclaim.fold import Reclaim


def with_past_cap(
    activities: Sequence[NodeActivity], reclaim: Reclaim, cluster: Cluster, now_ms: int
) -> Sequence[NodeActivity]:
    if not (activities and reclaim.cap_clocks.running):
        return activities
    uids = {
        member.pod.uid
        for workload in reclaim.workloads(cluster, reclaim.cap_clocks.running).values()
        if workload.protections.is_used_up("exemption", now_ms)
        for member in workload.members
    }
    return [replace(each, past_cap=[pod.uid for pod in each.pods if pod.uid in uids]) for each in activities]
