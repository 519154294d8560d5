"""The policies' part of the fleet fold: which workloads are due for which step, minute by minute."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence

from msgspec import Struct, field

from schemas.actions import Action, ActionEvent, Surge
from schemas.control import Declined, ReclaimNow, Snoozed
from schemas.custody import Snooze, workload_key
from schemas.events import IdleClosed, IdleEvent, IdleOpened
from schemas.fleet import Found, Ruled
from schemas.lifecycle import Change
from schemas.objects import Relayed
from schemas.times import MINUTE_MS, parse_time
from streams.folds.cluster import Cluster
from streams.folds.reclaim import lanes
from streams.folds.reclaim.guards import Obstacle
from streams.folds.reclaim.spells import Case, Spells
from streams.folds.reclaim.workloads import Quiet, Unit, units_of

SURGE_MS = 5 * MINUTE_MS  # spells that began this close together count as one surge


class Reclaim(Struct):
    findings: dict[str, Quiet] = {}  # by pod UID
    rulings: dict[str, Ruled] = {}  # by pod UID
    controls: dict[str, Relayed] = {}  # by id, until they run out
    declined_until_ms: dict[str, int] = {}  # by unit
    not_idle: dict[str, list[str]] = {}  # by unit, while some of its pods are quiet and some not
    stirred_ms: dict[str, int] = {}  # by unit
    spells: Spells = field(default_factory=Spells)

    def is_busy(self) -> bool:
        """Whether time alone may bring a step."""
        has_ruled_finding = any(self.rulings[uid].rule for uid in self.findings if uid in self.rulings)
        return has_ruled_finding or bool(self.spells.open or self.spells.withheld)

    def units(self, cluster: Cluster) -> dict[str, Unit]:
        snoozes = [
            (workload_key(each.namespace, each.owner), Snooze(each.until_ms, each.reason))
            for _, relayed in sorted(self.controls.items())
            if isinstance(each := relayed.control, Snoozed)
        ]
        units = units_of(cluster, self.findings, self.rulings, snoozes)
        for key in units.keys() & self.stirred_ms.keys():
            units[key].stirred_ms = self.stirred_ms[key]
        return units

    def step(
        self, changes: Sequence[Change], cluster: Cluster, launching: Collection[str], end_ms: int
    ) -> list[ActionEvent]:
        """`cluster` has the changes already. `launching` has the UIDs of jobs that a node is coming for."""
        closings, requests = self._take_in(changes, end_ms)
        if cluster.rules is None or not self.is_busy():
            self.not_idle, self.stirred_ms = {}, {}
            return []
        every_unit = self.units(cluster)
        units = [
            (unit, rule)
            for unit in every_unit.values()
            if any(m.quiet for m in unit.members) and (rule := unit.rule)
        ]
        self._note_departures([unit for unit, _ in units], end_ms)
        offered = [(unit, rule) for unit, rule in units if unit.key not in self.declined_until_ms]
        cases = {
            **lanes.timed(units, end_ms),
            **lanes.requested(units, requests, self.spells, end_ms),
            **lanes.demanded(offered, cluster, launching, self.spells, end_ms),
        }
        idle_since_ms = sorted(
            each.since_ms for each in self.findings.values() if each.finding.finding == "idle"
        )

        def surge_of(action: Action) -> Surge:
            since_ms = parse_time(action.since)
            alike = bisect_right(idle_since_ms, since_ms + SURGE_MS) - bisect_left(
                idle_since_ms, since_ms - SURGE_MS
            )
            return Surge(alike, sum(len(unit.members) for unit in every_unit.values()))

        def why_over(action: Action, case: Case | None) -> Obstacle | str:
            key = workload_key(action.namespace, action.owner)
            if reasons := [closings[pod.uid] for pod in action.pods if pod.uid in closings]:
                return reasons[0]
            if case and case.obstacle:
                return case.obstacle
            if key not in every_unit:
                return "gone"
            if action.trigger == "demand":
                return "declined" if key in self.declined_until_ms else "not_needed"
            return "policy"

        return self.spells.advance(cases, why_over, surge_of, cluster.rules.cluster, end_ms)

    def _note_departures(self, units: list[Unit], end_ms: int) -> None:
        """A rank that worked until it left has worked for the whole workload, so the clock starts there."""
        for unit in units:
            present = {*unit.others, *(member.pod.uid for member in unit.members)}
            if not present.issuperset(self.not_idle.get(unit.key, ())):
                unit.stirred_ms = end_ms
        self.not_idle = {unit.key: uids for unit in units if (uids := unit.not_idle())}
        self.stirred_ms = {unit.key: unit.stirred_ms for unit in units if unit.stirred_ms}

    def _take_in(
        self, changes: Sequence[Change], end_ms: int
    ) -> tuple[dict[str, str], dict[str, ReclaimNow]]:
        """Returns why findings have closed, by pod UID, and the new requests for a reclaim, by unit."""
        closed: dict[str, tuple[str, Quiet | None]] = {}
        requests = {}
        for change in changes:
            if isinstance(change, Found):
                self._note(change.event, closed)
            elif isinstance(change, Ruled) and (change.rule or change.newer):
                self.rulings[change.uid] = change
            elif isinstance(change, Ruled):
                self.rulings.pop(change.uid, None)
            elif isinstance(change, Relayed) and (control := change.control).id not in self.controls:
                self.controls[control.id] = change
                if isinstance(control, ReclaimNow):
                    requests[workload_key(control.namespace, control.owner)] = control
                elif isinstance(control, Declined):
                    actions = (
                        each.action
                        for each in self.spells.open.values()
                        if each.action.spell == control.spell
                    )
                    self.declined_until_ms |= {
                        workload_key(each.namespace, each.owner): change.until_ms for each in actions
                    }
        self.controls = {key: each for key, each in self.controls.items() if each.until_ms > end_ms}
        self.declined_until_ms = {key: ms for key, ms in self.declined_until_ms.items() if ms > end_ms}
        return {uid: reason for uid, (reason, _) in closed.items()}, requests

    def _note(self, event: IdleEvent, closed: dict[str, tuple[str, Quiet | None]]) -> None:
        uid = event.data.pod_uid
        if isinstance(event, IdleClosed):
            closed[uid] = event.data.reason, self.findings.pop(uid, None)
            return
        since_ms = low_since_ms = parse_time(event.data.since)
        earlier = closed.get(uid, ("", None))[1] if isinstance(event, IdleOpened) else self.findings.get(uid)
        if earlier and earlier.finding.finding != "stalled":
            low_since_ms = earlier.low_since_ms
        self.findings[uid] = Quiet(event.data, since_ms, low_since_ms)
