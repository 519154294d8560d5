"""Events of the action family: what the policies decide, and what the reaper makes of it."""

from typing import Literal

from msgspec import Struct

from common.amounts import Amount
from common.times import Timestamp
from schemas.events.cloudevents import CloudEvent
from schemas.records.ownership import Owner, Patched
from schemas.records.protections import Protections
from schemas.settings.policies import Rule

Step = Literal["notify", "share", "reclaim"]
Trigger = Literal["time", "demand", "request"]
# Why a job has not started, though a workload was reclaimed for it.
Miss = Literal["not_retried", "no_room", "quota", "not_released", "held", "unschedulable", "gone"]
# Reasons of refusals that come after the reaper has written to the cluster.
NO_EFFECT, STILL_TERMINATING = "no_effect", "still_terminating"


class ActionPod(Struct):
    name: str
    uid: str
    node: str
    finding: str  # idle or underused
    since: Timestamp
    devices: list[str]  # as in its finding's evidence


class WaitingJob(Struct):
    kind: str
    namespace: str
    name: str
    priority: int  # its PriorityClass, or its rule's if that is higher
    uid: str = ""


class Surge(Struct):
    """How much of the fleet turned idle within a few minutes of this workload, and still is."""

    pods: int
    of_pods: int  # all that hold GPUs


class Action(Struct, kw_only=True):
    """One step for one workload. Each event repeats what the one before it said, with a new reason."""

    summary: str
    namespace: str
    pod: str  # the first of `pods`
    action: Step
    reason: str
    spell: str  # shared by a warning, its decision, and all that follows from them
    trigger: Trigger
    owner: Owner
    pods: list[ActionPod]
    team: str | None
    person: str | None
    framework: str | None
    rule: Rule
    since: Timestamp
    due: Timestamp | None  # when the step is planned if nothing changes
    lead_seconds: int  # for which the warning must have been out before the reaper acts
    gpus: float
    cost_per_hour: Amount | None
    currency: str | None
    list_price: bool
    losses: list[str]  # what the step would destroy, in words
    advice: str | None = None
    for_job: WaitingJob | None = None  # on demand
    surge: Surge | None = None  # once planned
    by: str | None = None  # who asked for it, or undid it
    will_retry: bool = False  # a refusal that may clear while the spell lasts
    selected: bool = False  # the reaper is switched on for its namespace by labels, and not by name
    protections: Protections = Protections()  # its snoozes, and the caps on those and on an exemption
    spawner: str | None = None  # JupyterHub, if that has started its pod
    patched: Patched | None = None  # once a reclaim is applied, unless by an eviction


class ActionWarned(CloudEvent, tag="fallow.action.warned"):
    """The owner should hear what will happen, and when."""

    data: Action


class ActionPlanned(CloudEvent, tag="fallow.action.planned"):
    """The decision to act. The reaper answers it."""

    data: Action


class ActionWithheld(CloudEvent, tag="fallow.action.withheld"):
    """A warning is due by the clock, but something forbids the step."""

    data: Action


class ActionClosed(CloudEvent, tag="fallow.action.closed"):
    """A warning or decision no longer holds, and must not be acted on."""

    data: Action


class ActionApplied(CloudEvent, tag="fallow.action.applied"):
    """The reaper has acted."""

    data: Action


class ActionRefused(CloudEvent, tag="fallow.action.refused"):
    """The reaper has not acted, or not yet."""

    data: Action


class ActionReverted(CloudEvent, tag="fallow.action.reverted"):
    """Somebody else has undone an action."""

    data: Action


class ActionRestored(CloudEvent, tag="fallow.action.restored"):
    """Fallow has undone an action, because somebody asked."""

    data: Action


class ActionServed(CloudEvent, tag="fallow.action.served"):
    """The job that the workload was reclaimed for has started."""

    data: Action


class ActionMissed(CloudEvent, tag="fallow.action.missed"):
    """The job that the workload was reclaimed for has not started, five minutes after its pods have gone."""

    data: Action


ActionEvent = (
    ActionWarned
    | ActionPlanned
    | ActionWithheld
    | ActionClosed
    | ActionApplied
    | ActionRefused
    | ActionReverted
    | ActionRestored
    | ActionServed
    | ActionMissed
)
