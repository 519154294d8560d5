"""The idle events, and the union of all that subscribers receive."""

from typing import Literal

from msgspec import Struct

from common.amounts import Amount
from common.times import Timestamp
from schemas.events.actions import ActionEvent
from schemas.events.advice import AdviceEvent
from schemas.events.cloudevents import CloudEvent
from schemas.events.consolidation import ConsolidationEvent
from schemas.events.jobs import JobEvent
from schemas.events.ledger import LedgerEvent
from schemas.events.stranded import StrandedEvent
from schemas.records.samples import Signal
from schemas.records.scheduling import GPU
from schemas.settings.policies import WindowMinutes

Finding = Literal["idle", "underused", "stalled"]
# Low use goes in the digest, and a shared GPU may do for it. Any other finding is a fault, and an alert.
IS_LOW_USE: dict[Finding, bool] = {"idle": True, "underused": True, "stalled": False}
# Profiling fields cover the time between two readings. Point readings cover a second of it at most.
Basis = Literal["profiling", "point_readings"]
CloseReason = Literal["active", "gone", "unmeasured", "changed"]


class GpuEvidence(Struct):
    """One device over the window. Its activity is its highest signal."""

    device: str
    peak_percent: float
    mean_percent: float
    peak_memory_mib: float | None
    peak_power_watts: float | None
    worked_minutes: int | None = None  # in which a signal was above a resting card's floor
    signals: list[Signal] = []  # those of gpu, graphics, sm and tensor that were read throughout


class Evidence(Struct):
    window_minutes: WindowMinutes
    threshold_percent: float
    devices: list[GpuEvidence]
    basis: Basis | None = None  # `profiling` only if every device had it throughout
    under_threshold: bool = False  # every reading was
    any_card: bool = False  # the pod can work on any card of its node, so the others were looked at too
    card_is_presumed: bool = False  # the pod may be on a card that the exporter has never shown

    def devices_to_check(self) -> list[str]:
        """A resource's name stands for all devices of the node."""
        return [*(each.device for each in self.devices), *[GPU] * self.any_card]


class PodFinding(Struct):
    """What every event of the idle family says."""

    summary: str
    namespace: str
    pod: str
    pod_uid: str
    node: str
    team: str | None
    workload: str | None
    finding: Finding
    since: Timestamp
    standby: bool
    standby_reason: str | None
    gpus: float
    cost_per_hour: Amount | None
    currency: str | None
    list_price: bool  # the cost is an estimate from the bundled list


class OpenFinding(PodFinding):
    evidence: Evidence
    faults: list[str] = []  # of its GPUs, such as the last Xid error, which stays after a card has recovered

    @property
    def is_light(self) -> bool:
        """Whether any work that showed stayed under the threshold."""
        return self.finding == "idle" or self.evidence.under_threshold


class ClosedFinding(PodFinding):
    reason: CloseReason


class IdleOpened(CloudEvent, tag="fallow.idle.opened"):
    """A pod has been idle, underused or stalled for a whole window."""

    data: OpenFinding


class IdleUpdated(CloudEvent, tag="fallow.idle.updated"):
    """It stands, but its basis, its faults, or the pod's team, workload, standby or cost, has changed."""

    data: OpenFinding


class IdleClosed(CloudEvent, tag="fallow.idle.closed"):
    """The finding no longer holds."""

    data: ClosedFinding


IdleEvent = IdleOpened | IdleUpdated | IdleClosed
Event = IdleEvent | StrandedEvent | ConsolidationEvent | ActionEvent | AdviceEvent | JobEvent | LedgerEvent
