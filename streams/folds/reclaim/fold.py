"""The policies' part of the fleet fold: which workloads are due for which step, minute by minute."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from schemas.actions import Action, ActionEvent, Step, Surge, WaitingJob
from schemas.control import Declined, ReclaimNow, Snoozed
from schemas.custody import Snooze
from schemas.events import IdleClosed, IdleEvent, IdleOpened
from schemas.fleet import Found, Ruled
from schemas.lifecycle import Change
from schemas.objects import Relayed
from schemas.policies import Rule
from schemas.times import MINUTE_MS, parse_time
from streams.folds.cluster import Cluster
from streams.folds.reclaim import on_demand
from streams.folds.reclaim.guards import LOWER_PRIORITY, Obstacle, obstacles
from streams.folds.reclaim.spells import Case, Spells
from streams.folds.reclaim.wording import describe
from streams.folds.reclaim.workloads import Quiet, Unit, unit_key, units_of
from streams.placement.demand import waiting_jobs

SURGE_MS = 5 * MINUTE_MS  # spells that began this close together count as one surge


class Reclaim(Struct):
    findings: dict[str, Quiet] = {}  # by pod UID
    rulings: dict[str, Ruled] = {}  # by pod UID
    controls: dict[str, Relayed] = {}  # by id, until they run out
    declined_until_ms: dict[str, int] = {}  # by unit
    spells: Spells = field(default_factory=Spells)

    def is_busy(self) -> bool:
        """Whether time alone may bring a step."""
        has_ruled_finding = any(self.rulings[uid].rule for uid in self.findings if uid in self.rulings)
        return has_ruled_finding or bool(self.spells.open or self.spells.withheld)

    def units(self, cluster: Cluster) -> dict[str, Unit]:
        snoozes = [
            (unit_key(each.namespace, each.owner), Snooze(each.until_ms, each.reason))
            for _, relayed in sorted(self.controls.items())
            if isinstance(each := relayed.control, Snoozed)
        ]
        return units_of(cluster, self.findings, self.rulings, snoozes)

    def step(
        self, changes: Sequence[Change], cluster: Cluster, launching: Collection[str], end_ms: int
    ) -> list[ActionEvent]:
        """`cluster` has the changes already. `launching` has the UIDs of jobs that a node is coming for."""
        closings, requests = self._take_in(changes, end_ms)
        if cluster.rules is None or not self.is_busy():
            return []
        every_unit = self.units(cluster)
        units = [
            (unit, rule)
            for unit in every_unit.values()
            if any(m.quiet for m in unit.members) and (rule := unit.rule)
        ]
        cases = dict(_timed(units, end_ms))
        cases |= self._requested(units, requests, end_ms)
        cases |= self._demanded(units, cluster, launching, end_ms)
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
            key = unit_key(action.namespace, action.owner)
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

    def _take_in(self, changes: Sequence[Change], end_ms: int) -> tuple[dict[str, str], dict[str, str]]:
        """Returns why findings have closed, by pod UID, and who has just asked for a reclaim, by unit."""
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
                    requests[unit_key(control.namespace, control.owner)] = control.by
                elif isinstance(control, Declined):
                    actions = (
                        each.action
                        for each in self.spells.open.values()
                        if each.action.spell == control.spell
                    )
                    self.declined_until_ms |= {
                        unit_key(each.namespace, each.owner): change.until_ms for each in actions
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

    def _requested(
        self, units: list[tuple[Unit, Rule]], requests: dict[str, str], end_ms: int
    ) -> dict[str, Case]:
        """A request is answered once. If it is granted, it stands for as long as the same pods stay idle."""
        cases = {}
        for unit, rule in units:
            lane = f"{unit.key}/reclaim/request"
            spell = self.spells.open.get(lane)
            if (unit.key in requests or spell) and unit.quiet_members("reclaim"):
                action = replace(
                    describe(unit, "reclaim", "request", rule, 0),
                    by=spell.action.by if spell else requests[unit.key],
                )
                case = Case(action, end_ms, next(obstacles(unit, "reclaim", rule, end_ms), None))
                if unit.key in requests or (spell and (spell.covers(case) or case.obstacle)):
                    cases[lane] = case
        return cases

    def _demanded(
        self, units: list[tuple[Unit, Rule]], cluster: Cluster, launching: Collection[str], end_ms: int
    ) -> dict[str, Case]:
        offered = [
            (unit, rule)
            for unit, rule in units
            if rule.on_demand
            and unit.key not in self.declined_until_ms
            and (unit.clock_ms("reclaim", rule) or end_ms) + rule.window_minutes * MINUTE_MS <= end_ms
        ]
        jobs = [job for job in waiting_jobs(cluster) if job.uid not in launching] if offered else []
        top = max((job.standing for job in jobs), default=0)
        offered = [(unit, rule) for unit, rule in offered if top >= rule.priority + (not rule.equal_priority)]
        if not offered:
            return {}

        def lane(unit: Unit) -> str:
            return f"{unit.key}/reclaim/demand"

        def case(unit: Unit, rule: Rule, obstacle: Obstacle | None, job: WaitingJob | None = None) -> Case:
            action = describe(unit, "reclaim", "demand", rule, max(MINUTE_MS, rule.lead_ms or 0))
            return Case(replace(action, for_job=job), end_ms, obstacle)

        cases, candidates = {}, []
        for unit, rule in offered:
            obstacle = next(obstacles(unit, "reclaim", rule, end_ms), None)
            if obstacle is None and unit.standing > top:
                obstacle = Obstacle(
                    "priority", "its PriorityClass outranks every job that waits", LOWER_PRIORITY
                )
            if obstacle:
                cases[lane(unit)] = case(unit, rule, obstacle)
            else:
                candidates.append(unit)
        spells = {unit.key: spell for unit in candidates if (spell := self.spells.open.get(lane(unit)))}
        chosen_for = {key: spell.action.for_job.uid for key, spell in spells.items() if spell.action.for_job}
        victims = on_demand.choose(cluster, jobs, candidates, chosen_for, end_ms) if candidates else {}
        for unit, rule in offered:
            if job := victims.get(unit.key):
                cases[lane(unit)] = case(
                    unit, rule, None, WaitingJob(job.kind, job.namespace, job.name, job.standing, job.uid)
                )
        return cases


def timed_steps(rule: Rule) -> dict[Step, int]:
    """Each step, and how far into a spell it comes."""
    steps: dict[Step, int | None] = {"share": rule.share_after_ms, "reclaim": rule.reclaim_after_ms}
    if not any(steps.values()):
        steps["notify"] = rule.warn_after_ms
    return {step: after_ms for step, after_ms in steps.items() if after_ms is not None}


def _timed(units: list[tuple[Unit, Rule]], end_ms: int) -> Iterator[tuple[str, Case]]:
    for unit, rule in units:
        for step, after_ms in timed_steps(rule).items():
            clock_ms = unit.clock_ms(step, rule)
            if clock_ms is None or end_ms < clock_ms + rule.warning_ms(after_ms):
                continue
            if step != "share" or unit.can_be_shared():
                action = describe(
                    unit, step, "time", rule, 0 if step == "notify" else rule.lead_time_ms(after_ms)
                )
                yield (
                    f"{unit.key}/{step}/time",
                    Case(action, clock_ms + after_ms, next(obstacles(unit, step, rule, end_ms), None)),
                )
