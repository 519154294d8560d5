"""A workload's or a pod's story, in sentences."""

from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile

from msgspec import Struct

from common.times import SECOND_MS, floor_to, format_time
from common.words import counted
from fallow.explain.evidence import evidence_of
from fallow.explain.holds import HOLD_NOTES
from fallow.explain.known import Known
from fallow.explain.outlook import Forecast, Outlook
from fallow.explain.policy import criterion_of, policy_of, rule_in_words
from fallow.explain.subject import Subject, witnesses
from schemas.events.actions import Step
from schemas.events.idle import OpenFinding
from schemas.records.objects import BoundPod, key_of
from schemas.records.ownership import workload_title
from schemas.settings.policies import Rule
from sinks.chat.stops import start_lines
from sinks.view.log import LogEntry
from streams.cluster.pod_index import owner_key
from streams.folds.fleet.reclaim.workloads import OwnedPods
from streams.folds.node.state import NodeState

MayRead = Callable[[LogEntry], bool]

MOST_EVENTS = 20
_LIGHT_USE = (
    "It does light work, such as rare requests or a health probe that runs a kernel, and so is never idle. "
    "reclaim_light_use in the rule would take it."
)


class Story(Struct, kw_only=True):
    """As `fallow explain` tells it. Each list is of sentences."""

    summary: str
    time: str
    finding: OpenFinding | None = None  # of a pod
    rule: Rule | None = None  # once its pods have gone, the last that it had
    outlook: Outlook | None = None  # of its workload
    criterion: list[str] = []  # what makes a finding
    evidence: list[str] = []
    policy: list[str] = []
    next: list[str] = []  # the outlook's summary, then any other step, and what else stands in the way
    history: list[str] = []  # the newest 20, oldest first: a time, a type and a summary
    notes: list[str] = []

    def sections(self) -> dict[str, list[str]]:
        return {
            "Criterion": self.criterion,
            "Evidence": self.evidence,
            "Policy": self.policy,
            f"Next, as of {self.time}": self.next,
            "So far": self.history,
            "Notes": self.notes,
        }


def story_of(
    forecast: Forecast, subject: Subject, nodes: Mapping[str, NodeState], may_read: MayRead | None = None
) -> Story:
    """`nodes` should have those of the subject's `witnesses`. `may_read` knows the reader's own events."""
    known = forecast.known
    unit, pods = known.units([subject.key]).get(subject.key), witnesses(known, subject)
    history = _history(known, subject)
    if may_read:
        begun_ms = min(each.pod.bound_ms for each in unit.members) if unit else known.until_ms
        history = _without_namesake(history, subject, may_read, begun_ms)
    story = Story(
        summary=_summary(known, subject, unit, pods),
        time=format_time(known.until_ms),
        history=[_line(forecast, each) for each in reversed(history[:MOST_EVENTS])],
        notes=list(known.notes),
    )
    if subject.owner:
        story.outlook = forecast.of(subject.key, unit)
        story.next = [story.outlook.summary]
        if (story.outlook.kind, story.outlook.step) == ("stopped", "reclaim"):
            story.next += _how_to_start(known, subject, history)
    if unit and pods:
        members = [each for each in unit.members if subject.pod in ("", each.pod.name)]
        story.rule = members[0].rule if subject.pod else unit.rule
        if len(members) == 1 and members[0].quiet:
            story.finding = members[0].quiet.finding
        story.criterion = [*criterion_of(story.rule, known.settings)]
        story.evidence = [*evidence_of(known, pods, nodes, of_pods=len(members))]
        story.policy = [*policy_of(known, unit, members, story.rule)]
        story.next += _more_of_next(forecast, unit, story.next[0])
    elif rule := known.last_rule(subject.key):
        story.rule, story.policy = rule, [f"It last had this rule. {rule_in_words(rule)}"]
    story.next += _room_for(forecast, subject)
    return story


def _summary(known: Known, subject: Subject, unit: OwnedPods | None, pods: list[BoundPod]) -> str:
    cluster, key = known.fleet.cluster, key_of(subject.namespace, subject.pod)
    findings, stranded = known.fleet.reclaim.findings, known.fleet.stranded.open
    if subject.owner and not subject.pod:
        title = workload_title(subject.namespace, subject.owner)
        if unit is None:
            waiting = (pod for pod in cluster.pending_pods.values() if owner_key(pod) == subject.key)
            pod = next(waiting, None)
            return (
                _summary(known, subject._replace(pod=pod.name), None, [])
                if pod
                else f"{title} has no running pod."
            )
        if len(unit.members) == 1:
            return _summary(known, subject._replace(pod=pods[0].name), unit, pods)
        found = [each.quiet.finding.finding if each.quiet else "" for each in unit.members]
        counts = [
            f"{found.count(name)} {name or 'with no finding'}" for name in sorted(set(found), reverse=True)
        ]
        return f"{title} has {counted(len(found), 'GPU pod')}: {', '.join(counts)}."
    if bound := cluster.bound_pods.get(key):
        if not bound.ownership or bound.terminating:
            return f"{key} is terminating." if bound.ownership else f"{key} holds no GPU."
        return findings[bound.uid].finding.summary if bound.uid in findings else f"{key} has no finding."
    if pending := cluster.pending_pods.get(key):
        own = stranded.get(pending.uid) or stranded.get((cluster.group_of(pending) or pending).uid)
        return own.summary if own else f"{key} is waiting for a node, and is not stranded."
    if subject.owner is None and (workload := cluster.workloads.get(key)):
        own = stranded.get(workload.uid)
        return own.summary if own else f"{key} is a Kueue Workload, and is {workload.state}."
    return f"{key} has ended."


def _more_of_next(forecast: Forecast, unit: OwnedPods, headline: str) -> list[str]:
    """Its other steps, and all that stands in the way of any, of which an outlook names only the first."""
    outlooks, lines = forecast.steps(unit), []
    if forecast.is_stopped(unit) or not (rule := unit.rule):
        return []
    lines += [each.summary for each in outlooks]
    steps: set[Step] = {each.step for each in outlooks if each.step}
    if not unit.quiet_members("reclaim") and all(m.quiet and m.quiet.finding.is_light for m in unit.members):
        lines += [_LIGHT_USE] * ("reclaim" in steps)
    for step in sorted(steps):
        for obstacle in forecast.obstacles(unit, step, rule):
            if obstacle.reason == "replica_not_idle" and not unit.quiet_members(step):
                continue
            words = obstacle.words.rstrip(".")
            if not any(words[1:] in line for line in lines):
                lines.append(f"It is also kept because {words}.")
            lines += filter(None, [obstacle.advice])
    return [line for line in dict.fromkeys(lines) if line not in headline]


def _how_to_start(known: Known, subject: Subject, history: list[LogEntry]) -> Iterator[str]:
    stop = next((each for each in history if each.type == "applied" and each.workload == subject.key), None)
    if stop and subject.owner:
        kind = known.settings.kinds().get(subject.owner.kind)
        yield from start_lines(subject.namespace, subject.owner, stop.spawner, stop.patched, kind)


def _room_for(forecast: Forecast, subject: Subject) -> Iterator[str]:
    known = forecast.known
    for spell in known.fleet.reclaim.spells.open.values():
        action = spell.action
        if (job := action.for_job) and key_of(job.namespace, job.name) in _job_keys(known, subject):
            outlook = forecast.with_hold(forecast.of_spell(spell), action.namespace)
            title = workload_title(action.namespace, action.owner)
            yield f"{title} is to make room for it. {outlook.summary}"


def _history(known: Known, subject: Subject) -> list[LogEntry]:
    """Of its workload, and of those that were to make room for it. Newest first."""
    log = known.reclaims.log
    entries = [*log.about(subject.key), *log.for_job(*_job_keys(known, subject))]
    return sorted(entries, key=lambda each: (each.time_ms, each.rank, each.id), reverse=True)


def _without_namesake(
    history: list[LogEntry], subject: Subject, may_read: MayRead, begun_ms: int
) -> list[LogEntry]:
    """Somebody else may have had a workload of this name. Events say whose it was, and requests do not."""

    def is_anothers(entry: LogEntry) -> bool:
        return entry.workload == subject.key and bool(entry.person or entry.team) and not may_read(entry)

    later = list(takewhile(lambda each: not is_anothers(each), history))
    if len(later) == len(history):
        return history
    since_ms = min([begun_ms, *(each.time_ms for each in later if each.spell)])
    return [each for each in later if each.time_ms >= since_ms]


def _job_keys(known: Known, subject: Subject) -> set[str]:
    """The names by which it may wait, or have waited."""
    if subject.pod or not subject.owner:
        return {key_of(subject.namespace, subject.pod)}
    pods = known.fleet.cluster.pending_pods.values()
    return {
        key_of(subject.namespace, subject.owner.name),
        *(pod.key for pod in pods if owner_key(pod) == subject.key),
    }


def _line(forecast: Forecast, entry: LogEntry) -> str:
    note = HOLD_NOTES[forecast.hold_on(entry)]
    return f"{format_time(floor_to(entry.time_ms, SECOND_MS))}  {entry.type:<8}  {entry.summary}{note}"
