"""The policies' part of the fleet fold: which workloads are due for which step, minute by minute."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from msgspec import Struct, field
from msgspec.structs import replace

from common.times import HOUR_MS, MINUTE_MS, parse_time
from schemas.events.actions import Action, ActionEvent, ActionPlanned, ActionWithheld, Surge
from schemas.events.idle import IdleClosed, IdleEvent, IdleOpened
from schemas.records.control import Declined, ReclaimNow, Snoozed
from schemas.records.fleet import FindingRecord, RuleAssigned
from schemas.records.lifecycle import Change
from schemas.records.objects import Relayed
from schemas.records.ownership import workload_key
from schemas.settings.policies import Rule
from streams.cluster.pod_index import PodIndex
from streams.cluster.registers import Register
from streams.cluster.state import Cluster
from streams.folds.fleet.reclaim import triggers, wording
from streams.folds.fleet.reclaim.cap_clocks import CapClocks
from streams.folds.fleet.reclaim.outcomes import Outcomes
from streams.folds.fleet.reclaim.spells import DueStep, Spell, Spells, event_of
from streams.folds.fleet.reclaim.timers import Timers
from streams.folds.fleet.reclaim.workloads import OwnedPods, QuietPod, workloads_of
from streams.rules.obstacles import Obstacle

SURGE_MS = 5 * MINUTE_MS  # spells that began this close together count as one surge
_OTHER_PODS = Obstacle("policy", "its pods have changed")


class Reclaim(Struct):
    findings: Register[QuietPod] = {}  # by pod UID
    assigned: Register[RuleAssigned] = field(name="rulings", default_factory=dict)  # by pod UID
    controls: dict[str, Relayed] = {}  # by id, until they run out
    declined_until_ms: dict[str, int] = {}  # by workload
    not_idle: Register[list[str]] = {}  # by workload, while some of its pods are quiet and some not
    worker_left_ms: dict[str, int] = field(name="stirred_ms", default_factory=dict)  # by workload
    spells: Spells = field(default_factory=Spells)
    outcomes: Outcomes = field(default_factory=Outcomes)
    snoozes: Register[Snoozed] = {}  # as their `keep_in` has them
    cap_clocks: CapClocks = field(default_factory=CapClocks)

    def is_busy(self) -> bool:
        """Whether time alone may bring a step."""
        if self.spells.open or self.spells.withheld or self.outcomes.awaited or self.cap_clocks.running:
            return True
        return bool(self.assigned) and any(
            self.assigned[uid].rule for uid in self.findings if uid in self.assigned
        )

    def workloads(self, cluster: Cluster, keys: Iterable[str] | None = None) -> dict[str, OwnedPods]:
        """By default, all."""
        keys = cluster.view(PodIndex).of_owner if keys is None else keys
        workloads = workloads_of(cluster, keys, self.findings, self.assigned, self.snoozes)
        for key, workload in workloads.items():
            workload.worker_left_ms = self.worker_left_ms.get(key, 0)
            if cluster.rules and (lengths_ms := cluster.rules.caps.of(workload.namespace)):
                workload.protections = self.cap_clocks.capped(workload, lengths_ms)
        return workloads

    def step(
        self, changes: Sequence[Change], cluster: Cluster, launching: Collection[str], end_ms: int
    ) -> list[ActionEvent]:
        """`cluster` has the changes already. `launching` has the UIDs of jobs that a node is coming for."""
        snoozed = self._take_snoozes(changes, end_ms)
        closings, requests, lapsed = self._take_in(changes, end_ms)
        if cluster.rules is None or not self.is_busy():
            self.not_idle, self.worker_left_ms = {}, {}
            cluster.drop_view(Timers)
            return self._turn_down(requests, cluster, end_ms)
        outcomes = self.outcomes.follow(changes, cluster, self.spells, cluster.rules.cluster, end_ms)
        not_for = {*launching, *self.outcomes.passed_over(end_ms)}
        timers = cluster.view(Timers)
        timers.add([*requests, *lapsed.values(), *snoozed])
        keys = self._worth_a_look(timers, changes, cluster, end_ms)
        looked_at = {step_key for key in keys for step_key in triggers.step_keys_of(key)}
        selected = cluster.rules.selected

        def why_void(action: Action) -> str | None:
            if action.action != "notify" and action.selected != (action.namespace in selected):
                return "switched"  # a dry run's notice is no warning, and a warning must be taken back
            key = workload_key(action.namespace, action.owner)
            if (
                action.trigger == "request"
                and key in requests
                and parse_time(action.due or action.since) < end_ms
            ):
                return "renewed"  # the reaper answers a decision only once
            return "lapsed" if action.spell in lapsed else None

        events = self.spells.void(looked_at, why_void, cluster.rules.cluster, end_ms)
        every_workload = self.workloads(cluster, keys)
        workloads = [
            (workload, rule)
            for workload in every_workload.values()
            if any(m.quiet for m in workload.members) and (rule := workload.rule)
        ]
        self._note_departures(keys, [workload for workload, _ in workloads], end_ms)
        self._count_for_caps(keys, every_workload, closings, end_ms)
        offered = [(each, rule) for each, rule in workloads if each.key not in self.declined_until_ms]
        due_steps = {
            **triggers.timed(workloads, end_ms),
            **triggers.requested(workloads, requests, self.spells, end_ms),
            **triggers.demanded(offered, cluster, not_for, self.spells, end_ms),
        }
        for step_key, due in due_steps.items():
            if due.action.namespace in selected:
                due_steps[step_key] = due._replace(action=replace(due.action, selected=True))

        @cache
        def idle_starts_ms(rule: Rule) -> list[int]:
            return sorted(filter(None, (each.start_ms("reclaim", rule) for each in self.findings.values())))

        def surge_of(action: Action) -> Surge:
            since_ms, idle_since_ms = parse_time(action.since), idle_starts_ms(action.rule)
            alike = bisect_right(idle_since_ms, since_ms + SURGE_MS) - bisect_left(
                idle_since_ms, since_ms - SURGE_MS
            )
            return Surge(alike, cluster.view(PodIndex).owned)

        def why_over(spell: Spell, due: DueStep | None) -> Obstacle | str:
            action = spell.action
            key = workload_key(action.namespace, action.owner)
            rule = every_workload[key].rule if key in every_workload else None
            if reasons := [closings[pod.uid] for pod in action.pods if pod.uid in closings]:
                is_retuned = (
                    rule
                    and reasons[0] != "gone"
                    and (
                        rule.window_minutes > action.rule.window_minutes
                        or rule.threshold < action.rule.threshold
                    )
                )
                return "policy" if is_retuned else reasons[0]
            if due and due.obstacle:
                return due.obstacle
            if key not in every_workload:
                return "gone"
            if spell.is_voided_by(every_workload[key].protections):
                return "snoozed"
            if due is None and every_workload[key].active_ms > parse_time(action.since):
                return "active"
            if action.trigger == "demand":
                return "declined" if key in self.declined_until_ms else "not_needed"
            return _OTHER_PODS if rule and rule.is_like(action.rule) else "policy"

        events += self.spells.advance(looked_at, due_steps, why_over, surge_of, cluster.rules.cluster, end_ms)
        for workload, rule in workloads:
            due_ms = end_ms if self._has_spell(triggers.step_keys_of(workload.key)[-2:]) else None
            later_ms = (time_ms for time_ms in triggers.times_ms(workload, self.spells) if time_ms > end_ms)
            timers.keep(
                workload.key, due_ms or min(later_ms, default=None), rule.priority if rule.on_demand else None
            )
        for event in events:
            if isinstance(event, ActionPlanned):
                self.outcomes.expect(event.data, end_ms)
        unanswered = {
            key: each for key, each in requests.items() if f"{key}{triggers.REQUEST}" not in due_steps
        }
        return events + self._turn_down(unanswered, cluster, end_ms) + outcomes

    def _turn_down(self, requests: dict[str, ReclaimNow], cluster: Cluster, end_ms: int) -> list[ActionEvent]:
        """An event needs a rule, so a workload that has none, or has gone, gets no answer here."""
        if not (requests and cluster.rules):
            return []
        name = cluster.rules.cluster
        return [
            event_of(ActionWithheld, wording.turning_down(workload, rule, requests[key]), name, end_ms)
            for key, workload in self.workloads(cluster, requests).items()
            if (rule := workload.rule)
        ]

    def _take_snoozes(self, changes: Sequence[Change], end_ms: int) -> list[str]:
        """Returns the workloads that they are about."""
        # A stored checkpoint may have some among the other controls.
        controls = (each.control for each in (*self.controls.values(), *changes) if isinstance(each, Relayed))
        if new := [each for each in controls if isinstance(each, Snoozed)]:
            for key in [key for key, each in self.snoozes.items() if each.kept_until_ms < end_ms - HOUR_MS]:
                del self.snoozes[key]
        for each in new:
            each.keep_in(self.snoozes)
            self.controls.pop(each.id, None)
        return [workload_key(each.namespace, each.owner) for each in new]

    def _count_for_caps(
        self, keys: list[str], workloads: dict[str, OwnedPods], closings: dict[str, str], end_ms: int
    ) -> None:
        woken = {uid for uid, reason in closings.items() if reason in ("active", "changed")}
        for key in keys:
            if (workload := workloads.get(key)) is None:
                self.cap_clocks.pause(key, end_ms)
            elif workload.protections.caps or key in self.cap_clocks:
                spells = filter(None, map(self.spells.open.get, triggers.step_keys_of(key)))
                warned_ms = min([end_ms, *(spell.warned_ms for spell in spells)])
                self.cap_clocks.follow(workload, woken, warned_ms, end_ms)
                lengths_ms = {kind: cap.length_ms for kind, cap in workload.protections.caps.items()}
                workload.protections = self.cap_clocks.capped(workload, lengths_ms)

    def _has_spell(self, step_keys: Iterable[str]) -> bool:
        return any(step_key in self.spells.open or step_key in self.spells.withheld for step_key in step_keys)

    def _worth_a_look(
        self, timers: Timers, changes: Sequence[Change], cluster: Cluster, end_ms: int
    ) -> list[str]:
        if timers.is_new:
            actions = [*(spell.action for spell in self.spells.open.values()), *self.spells.withheld.values()]
            timers.add(
                [*self.not_idle, *self.worker_left_ms, *(workload_key(a.namespace, a.owner) for a in actions)]
            )
            timers.add(self.cap_clocks.running)
            timers.add_pods(self.findings)
        timers.add_pods(each.uid for each in changes if isinstance(each, RuleAssigned))
        timers.add_pods(each.event.data.pod_uid for each in changes if isinstance(each, FindingRecord))
        of_owner = cluster.view(PodIndex).of_owner
        # Most news is of workloads that are at work.
        return [
            key
            for key in sorted(timers.take(end_ms))
            if any(pod.uid in self.findings for pod in of_owner.get(key, {}).values())
            or key in self.not_idle
            or key in self.worker_left_ms
            or key in self.cap_clocks
            or self._has_spell(triggers.step_keys_of(key))
        ]

    def _note_departures(self, keys: list[str], workloads: list[OwnedPods], end_ms: int) -> None:
        """A rank that worked until it left has worked for the whole workload, so the clock starts there."""
        for workload in workloads:
            present = {*workload.others, *(member.pod.uid for member in workload.members)}
            if not present.issuperset(self.not_idle.get(workload.key, ())):
                workload.worker_left_ms = end_ms
        for key in keys:
            self.not_idle.pop(key, None)
            self.worker_left_ms.pop(key, None)
        self.not_idle |= {workload.key: uids for workload in workloads if (uids := workload.not_idle())}
        self.worker_left_ms |= {each.key: each.worker_left_ms for each in workloads if each.worker_left_ms}

    def _take_in(
        self, changes: Sequence[Change], end_ms: int
    ) -> tuple[dict[str, str], dict[str, ReclaimNow], dict[str, str]]:
        """Returns why findings have closed, by pod UID; the new requests for a reclaim, by workload; and the
        workload of each spell that has lapsed."""
        closed: dict[str, tuple[str, QuietPod | None]] = {}
        requests, lapsed = {}, {}
        for change in changes:
            if isinstance(change, FindingRecord):
                self._note(change.event, closed)
            elif isinstance(change, RuleAssigned) and (change.rule or change.newer):
                self.assigned[change.uid] = change
            elif isinstance(change, RuleAssigned):
                self.assigned.pop(change.uid, None)
            elif isinstance(change, Relayed) and (control := change.control).id not in self.controls:
                if isinstance(control, Snoozed):
                    continue
                self.controls[control.id] = change
                if isinstance(control, ReclaimNow):
                    requests[workload_key(control.namespace, control.owner)] = control
                elif isinstance(control, Declined):
                    actions = (each.action for each in self.spells.open.values())
                    for action in (each for each in actions if each.spell == control.spell):
                        key = workload_key(action.namespace, action.owner)
                        if control.lapsed:
                            lapsed[action.spell] = key
                        else:
                            self.declined_until_ms[key] = change.until_ms
        self.controls = {key: each for key, each in self.controls.items() if each.until_ms > end_ms}
        self.declined_until_ms = {key: ms for key, ms in self.declined_until_ms.items() if ms > end_ms}
        return {uid: reason for uid, (reason, _) in closed.items()}, requests, lapsed

    def _note(self, event: IdleEvent, closed: dict[str, tuple[str, QuietPod | None]]) -> None:
        uid = event.data.pod_uid
        if isinstance(event, IdleClosed):
            closed[uid] = event.data.reason, self.findings.pop(uid, None)
            return
        earlier = closed.get(uid, ("", None))[1] if isinstance(event, IdleOpened) else self.findings.get(uid)
        self.findings[uid] = QuietPod.of(event.data, parse_time(event.time), earlier)
        if earlier and earlier.finding.is_light and not event.data.is_light:
            closed.setdefault(uid, ("active", earlier))
