"""A pod's story, in sentences."""

from collections.abc import Iterator

from msgspec import Struct

from common.errors import FallowError
from common.times import MINUTE_MS, Duration, ceil_to, format_time
from fallow.explain.evidence import evidence_of
from fallow.explain.sources import Known
from schemas.events.actions import ActionMissed, Step
from schemas.events.idle import OpenFinding
from schemas.records.objects import key_of
from schemas.records.ownership import workload_key
from schemas.settings.config import Settings
from schemas.settings.policies import Rule
from streams.folds.fleet.reclaim.guards import obstacles
from streams.folds.fleet.reclaim.spells import Spell
from streams.folds.fleet.reclaim.triggers import step_key_of, timed_steps
from streams.folds.fleet.reclaim.workloads import OwnedPods

_MOST_EVENTS = 20
_LIGHT_USE = (
    "it does light work, such as rare requests or a health probe that runs a kernel, and so is never idle. "
    "reclaim_light_use in the rule would take it."
)


class Story(Struct, kw_only=True):
    summary: str
    time: str
    finding: OpenFinding | None = None
    rule: Rule | None = None
    evidence: list[str] = []
    policy: list[str] = []
    next: list[str] = []
    history: list[str]
    notes: list[str] = []

    def sections(self) -> dict[str, list[str]]:
        return {
            "Evidence": self.evidence,
            "Policy": self.policy,
            f"Next, as of {self.time}": self.next,
            "So far": self.history,
            "Notes": self.notes,
        }


def story_of(known: Known, settings: Settings) -> Story:
    key, cluster, reclaim = key_of(known.namespace, known.name), known.fleet.cluster, known.fleet.reclaim
    history = [
        f"{each.time}  {each.type_name().rpartition('.')[2]:<8}  {each.data.summary}"
        + f" {each.data.advice}" * bool(isinstance(each, ActionMissed) and each.data.advice)
        for each in known.history
    ]
    story = Story(
        summary="", time=format_time(known.until_ms), history=history[-_MOST_EVENTS:], notes=list(known.notes)
    )
    pod = cluster.bound_pods.get(key)
    if pod is None or pod.ownership is None or pod.terminating:
        story.summary = _why_no_story(known, key)
        story.next = [
            f"{spell.action.namespace}/{spell.action.owner.name} is to make room for it: {_progress(spell)}"
            for spell in reclaim.spells.open.values()
            if (job := spell.action.for_job) and key_of(job.namespace, job.name) == key
        ]
        return story

    unit = reclaim.workloads(cluster)[workload_key(pod.namespace, pod.ownership.owner)]
    quiet, ruled = reclaim.findings.get(pod.uid), reclaim.assigned.get(pod.uid)
    story.finding, story.rule = quiet.finding if quiet else None, ruled.rule if ruled else None
    story.summary = quiet.finding.summary if quiet else f"{key} has no finding."
    story.evidence = [*evidence_of(known.node, pod.uid, known.until_ms, settings)]
    owner = (
        "It has no owner" if unit.owner.kind == "Pod" else f"Its owner is {unit.owner.kind} {unit.owner.name}"
    )
    story.policy = [
        f"{owner}. Team: {pod.team or 'none'}. Framework: {pod.ownership.framework or 'not known'}."
    ]
    if story.rule:
        story.policy.append(_rule_in_words(story.rule))
    edits = [*_edits(known, (ruled and ruled.newer) or (story.rule.name if story.rule else ""))]
    if ruled and ruled.newer:
        spared = "keeps what was more lenient before" if story.rule else "is spared"
        advice = "" if edits else " apply_to_running would reach it."
        story.policy.append(f"It is older than rule {ruled.newer}, and {spared}.{advice}")
    elif not story.rule:
        story.policy.append("No rule matches it.")
    story.policy += edits

    rule = unit.rule if story.rule else None
    story.next = [*_next(unit, rule, known)] if rule else []
    is_selected = bool(cluster.rules and pod.namespace in cluster.rules.selected)
    if not story.next:
        story.next = ["Nothing. Its findings are only reported."]
    elif known.is_live and not settings.reaper.acts_in(pod.namespace, is_selected=is_selected):
        story.next.append(f"The reaper is not switched on for {pod.namespace}, so it will change nothing.")
    return story


def _why_no_story(known: Known, key: str) -> str:
    cluster = known.fleet.cluster
    if pod := cluster.bound_pods.get(key):
        return f"{key} is terminating." if pod.ownership else f"{key} holds no GPU."
    if pending := cluster.pending_pods.get(key):
        every = known.fleet.stranded.open
        stranded = every.get(pending.uid) or every.get((cluster.group_of(pending) or pending).uid)
        return stranded.summary if stranded else f"{key} is waiting for a node, and is not stranded."
    if workload := cluster.workloads.get(key):
        stranded = known.fleet.stranded.open.get(workload.uid)
        return stranded.summary if stranded else f"{key} is a Kueue Workload, and is {workload.state}."
    if known.history:
        return f"{key} has ended."
    raise FallowError(f"no pod {key} is running or waiting for GPUs as of {format_time(known.until_ms)}.")


def _rule_in_words(rule: Rule) -> str:
    steps = [f"{step} after {Duration(after_ms)}" for step, after_ms in timed_steps(rule).items()]
    steps += [f"reclaim on demand, at priority {rule.priority}"] * rule.on_demand
    grace = f" and {Duration(rule.grace_ms)} after its start" * bool(rule.grace_ms)
    consents = f" It allows {', '.join(rule.consents)}." * bool(rule.consents)
    quiet = f"under {rule.threshold * 100:g}%" if rule.takes_light_use else "no work"
    idle = f"{quiet} for {rule.window_minutes} min{grace}"
    return f"Rule {rule.name}: idle is {idle}; {', '.join(steps) or 'no steps'}.{consents}"


def _edits(known: Known, name: str) -> Iterator[str]:
    for rule in known.edits.configured:
        if rule.name == name and (edit := known.edits.on(rule)):
            yield f"At {format_time(edit.sent_ms)}, {edit.summary()} The config has {rule.tuning()}."


def _next(unit: OwnedPods, rule: Rule, known: Known) -> Iterator[str]:
    spells = known.fleet.reclaim.spells.open
    if spell := spells.get(step_key_of(unit, "reclaim", "request")):
        yield f"reclaim: asked for by {spell.action.by}, and planned at {spell.action.due}."
    for step, after_ms in timed_steps(rule).items():
        if reasons := [*_why_not(unit, step, rule, known.until_ms)]:
            yield from (f"{step}: {reason}" for reason in reasons)
        elif spell := spells.get(step_key_of(unit, step, "time")):
            yield f"{step}: {_progress(spell)}"
        else:
            clock_ms = unit.clock_ms(step, rule) or known.until_ms
            warning_ms = ceil_to(max(clock_ms + rule.warning_ms(after_ms), known.until_ms), MINUTE_MS)
            due_ms = ceil_to(max(clock_ms + after_ms, warning_ms + rule.lead_time_ms(after_ms)), MINUTE_MS)
            then = f", and the step at {format_time(due_ms)}" * (step != "notify")
            yield f"{step}: if nothing changes, a warning at {format_time(warning_ms)}{then}."
    if rule.on_demand:
        if reasons := [*_why_not(unit, "reclaim", rule, known.until_ms)]:
            yield from (f"on demand: {reason}" for reason in reasons)
        elif (spell := spells.get(step_key_of(unit, "reclaim", "demand"))) and (job := spell.action.for_job):
            yield f"on demand: chosen for {job.namespace}/{job.name}, and {_progress(spell)}"
        else:
            least = unit.standing + (not rule.equal_priority)
            yield f"on demand: only if a job of priority {least} or more waits, and would then start."


def _why_not(unit: OwnedPods, step: Step, rule: Rule, now_ms: int) -> Iterator[str]:
    if step == "share" and not unit.can_be_shared():
        yield "no. That takes one whole GPU, outside the shared pool, and a template that can change."
        return
    if is_restless := not unit.quiet_members(step):
        wanted = "under the threshold" if rule.takes_light_use else "idle"
        wanted = "idle or underused" if step == "share" else wanted
        yield f"not until it has been measured {wanted} for {rule.window_minutes} minutes on end."
        if all(each.quiet and each.quiet.finding.is_light for each in unit.members):
            yield _LIGHT_USE
    for obstacle in obstacles(unit, step, rule, now_ms):
        if not (is_restless and obstacle.reason == "replica_not_idle"):
            yield f"no, because {obstacle.words}. {obstacle.advice or ''}".rstrip()


def _progress(spell: Spell) -> str:
    if spell.is_planned:
        return f"planned at {spell.action.due}. The reaper checks again before it acts."
    return f"warned of, and due at {spell.action.due}." if spell.action.due else "its owner has been told."
