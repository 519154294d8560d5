"""Events of the consolidation family: GPU nodes that could go, cannot go, are going or have gone."""

from typing import Literal

from msgspec import Struct

from common.amounts import Amount, SignedAmount
from common.times import Timestamp
from schemas.events.cloudevents import CloudEvent
from schemas.records.karpenter import Decision

KARPENTER = "Karpenter"

BlockerKind = Literal["Pod", "PodDisruptionBudget", "NodePool", "Node", "NodeClaim"]
# In the order in which blockers are listed: what would hold even an empty node comes first.
Why = Literal[
    "unrequested_work",
    "uninitialized",
    "static",
    "never",
    "do_not_disrupt",
    "zero_budget",
    "invalid_budget",
    "budget_used",
    "no_disruptions_allowed",
    "overlapping",
    "on_completion",
    "no_controller",
    "local_storage",
    "system_pod",
    "cpu_only",
    "standby",
    "idle",
]
Recommendation = Literal["shorten", "lengthen", "keep", "too_little_evidence"]


class Blocker(Struct, frozen=True, omit_defaults=True):
    kind: BlockerKind
    name: str
    why: Why
    namespace: str = ""
    until: Timestamp | None = None  # when it lapses by itself


class Consolidation(Struct):
    """What every event of the family says."""

    summary: str
    node: str
    reason: str
    saving_per_hour: SignedAmount | None
    blockers: list[Blocker]
    node_pool: str | None
    currency: str | None
    list_price: bool  # a figure is an estimate from the bundled list
    since: Timestamp


class AboutNode(Consolidation):
    node_uid: str | None  # null if only the log or a NodeClaim told of the node
    node_claim: str | None
    instance_type: str | None
    capacity_type: str | None
    gpus: int | None  # cards
    cost_per_hour: Amount | None
    committed: bool


class Outlook(AboutNode):
    """The saving is what removing the node would bring."""

    policy: str | None  # null, like the next two, if the NodePool was not seen
    consolidate_after: str | None
    expected_at: Timestamp | None  # the earliest that the autoscaler acts if nothing changes
    destinations: list[str]  # the nodes that have room for an underutilized node's pods
    karpenter_says: str | None  # its latest DisruptionBlocked or Unconsolidatable Event
    autoscaler: str | None = None  # null for a node that none is known to look after


class Successor(Struct):
    """A node that was launched in place of those of a command."""

    node: str | None
    node_claim: str | None
    instance_type: str | None
    cost_per_hour: Amount | None
    inferred: bool  # it was matched by its time and type, and by no id


class Disruption(AboutNode):
    attempt: str  # the same in an attempt's start and outcome
    decision: Decision | None
    replacements: list[Successor]  # of the whole command
    error: str | None
    autoscaler: str | None = None


class Advice(Consolidation):
    """About a NodePool, so `node` is empty. The saving is that of following the advice."""

    reason: Recommendation
    consolidate_after: str | None
    suggested_consolidate_after: str | None
    empty_node_hours: float
    empty_cost: Amount | None  # of the waits that have a price; null if none has
    unpriced_node_hours: float
    reused: int  # empty nodes that got a pod before they were removed
    removed: int
    needed_again: int  # removals after which the pool launched a GPU node within `soon_minutes`
    soon_minutes: int


class ConsolidationCandidate(CloudEvent, tag="fallow.consolidation.candidate"):
    """The node is empty, only idle pods keep it, or its pods would fit elsewhere."""

    data: Outlook


class ConsolidationBlocked(CloudEvent, tag="fallow.consolidation.blocked"):
    """The node does no GPU work that a pod has asked for, and stays."""

    data: Outlook


class ConsolidationCleared(CloudEvent, tag="fallow.consolidation.cleared"):
    """The node is no longer a candidate, nor blocked."""

    data: AboutNode


class ConsolidationStarted(CloudEvent, tag="fallow.consolidation.started"):
    """An autoscaler has set out to remove the node."""

    data: Disruption


class ConsolidationCompleted(CloudEvent, tag="fallow.consolidation.completed"):
    """The node is gone."""

    data: Disruption


class ConsolidationFailed(CloudEvent, tag="fallow.consolidation.failed"):
    """The attempt is over, and the node is still there."""

    data: Disruption


class ConsolidationAdvice(CloudEvent, tag="fallow.consolidation.advice"):
    """What a NodePool's empty nodes cost while they waited, and how often a removed one was missed."""

    data: Advice


ConsolidationEvent = (
    ConsolidationCandidate
    | ConsolidationBlocked
    | ConsolidationCleared
    | ConsolidationStarted
    | ConsolidationCompleted
    | ConsolidationFailed
    | ConsolidationAdvice
)
