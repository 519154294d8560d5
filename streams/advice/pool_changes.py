"""The commands that give nodes back. A line that starts with # is for the reader."""

import re
import shlex
from collections.abc import Sequence

from common import kubectl
from common.words import printable
from schemas.records.objects import NodeInfo, NodePool
from streams.advice.pool_history import KARPENTER, PoolHistory

MOST_NAMED = 50  # nodes. Any part of those that can go can go.
_EC2_INSTANCE = re.compile(r"aws://.*/(i-[0-9a-f]+)")
_CONSOLIDATING = "WhenEmptyOrUnderutilized"


def give_back(pool: PoolHistory, hosts: Sequence[NodeInfo], node_pool: NodePool | None) -> str:
    named, more = hosts[:MOST_NAMED], len(hosts) - MOST_NAMED
    names, left = [host.name for host in named], len(pool.hosts) - len(named)
    drain = shlex.join(["kubectl", "drain", *names, "--ignore-daemonsets"])  # it cordons them all first
    # A drain fails on a bare pod, an emptyDir or a budget, and pasted lines would go on to end those pods.
    drained = f"{drain} &&"
    delete = kubectl.command("delete", "node", "", *names)
    instances = [found[1] for host in named if (found := _EC2_INSTANCE.fullmatch(host.provider_id))]
    if node_pool and node_pool.static:
        lines = [drained, kubectl.patch("NodePool", "", pool.name, {"spec.replicas": left})]
    elif pool.autoscaler == KARPENTER:
        lines = [drained, delete, *_letting_go(node_pool)]
    elif pool.autoscaler:
        lines = [f"# Set the group's minimum size to {left} or less. {pool.autoscaler} then removes these."]
        lines.append(drain)
    elif len(instances) == len(named):
        terminate = (
            "aws autoscaling terminate-instance-in-auto-scaling-group --should-decrement-desired-capacity"
        )
        lines = [f"# The group's minimum size must be {left} or less.", drained]
        lines += " &&\n".join(f"{terminate} --instance-id {each}" for each in instances).splitlines()
    else:
        lines = [drained, delete, f"# Then give those machines back, which leaves the pool with {left}."]
    lines += [f"# and {more:,} more, which the advice names once these have gone"] * (more > 0)
    return "\n".join(printable(line) for line in lines)


def _letting_go(node_pool: NodePool | None) -> list[str]:
    if node_pool is None:
        return []
    fields = (
        {"spec.disruption.consolidationPolicy": _CONSOLIDATING} if node_pool.policy == "WhenEmpty" else {}
    )
    if node_pool.consolidate_after_ms is None:
        fields["spec.disruption.consolidateAfter"] = "1h"
    why = "# So that Karpenter does this by itself from now on, which lets it move running pods:"
    return [why, kubectl.patch("NodePool", "", node_pool.name, fields)] if fields else []
