"""What each policy of a set would have done, in the figures of `fallow backtest` and in plain words."""

from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from fallow.backtest.figures import Outcomes, Release, RuleTally, column_of
from fallow.backtest.trial import Trial
from fallow.report.lines import Line
from fallow.report.words import format_length
from schemas.settings.config import Settings
from schemas.settings.policies import Match, Policy
from sinks.ledger.totals import Total

_FRAMEWORKS = {"notebook": "notebooks", "serving": "model servers", "training": "training jobs"}
_SPARED = {
    "bare_pod": "nothing would start them again",
    "empty_dir": "they would lose data on a temporary disk",
    "standby": "an autoscaler's minimum keeps them, used or not",
    "exempt": "they are exempt",
    "snoozed": "their owners asked for more time",
    "system": "they are part of the cluster itself",
    "gitops": "a deployment tool would put them straight back",
    "do_not_disrupt": "they are marked as not to be disturbed",
    "replica_not_idle": "another part of them was not known to be idle",
    "replica_has_no_rule": "no policy covers another part of them",
    "owned_by_pod": "another pod would only start them again",
    "card_presumed": "the exporter does not name their cards",
    "too_large": "they have too many pods",
    "shared_workload": "other owners' pods would stop too",
    "no_retries": "a resume would fail their Volcano Job",
    "unknown_owner": "Fallow does not know how to stop their kind of workload",
    "unsafe": "stopping them would do harm, or would not end their pods",
    "not_shareable": "a change to their template would not move them",
    "already_stopped": "somebody has paused their autoscaler",
    "ambiguous": "two autoscalers manage them",
    "budget": "a disruption budget does not let their pods go",
    "point_readings": "they are servers, and their GPUs' readings would miss most requests",
    "priority": "they outrank the jobs that waited",
}


class Result(NamedTuple):
    """Of one policy, or of all."""

    whom: str
    what: str
    warnings: int
    steps: int
    woke: int
    judged: int  # the steps of which the hour after is known
    released: Line


class Spared(NamedTuple):
    why: str
    workloads: list[str]


class PolicySet(NamedTuple):
    policies: list[Result]
    total: Result
    spared: list[Spared]


def policy_set(settings: Settings, trial: Trial) -> PolicySet:
    column = column_of("", trial)
    alike: dict[str, list[Policy]] = defaultdict(list)  # two policies may have one name
    for policy, rule in zip(settings.policies, settings.reclaim_rules(), strict=True):
        alike[rule.name].append(policy)
    total = Line.of("Total", _total(column.total.released))
    released = {
        name: _total(column.rules[name].released) if name in column.rules else Total() for name in alike
    }
    return PolicySet(
        [
            _result(alike[each.name], settings, column.rules.get(each.name), each)
            for each in total.split(released.items())
        ],
        _result([], settings, column.total, total),
        [
            Spared(_SPARED.get(each.reason, f"the reason {each.reason} forbade it"), each.workloads)
            for each in sorted(column.withheld, key=lambda each: -len(each.workloads))
        ],
    )


def _result(
    policies: Sequence[Policy], settings: Settings, tally: RuleTally | None, released: Line
) -> Result:
    whom = "; ".join(_whom(each.match, is_first=each is settings.policies[0]) for each in policies)
    what = "; ".join(map(_what, policies)).capitalize()
    if tally is None:
        return Result(whom, what, 0, 0, 0, 0, released)
    steps: list[Outcomes] = [tally.reclaim, tally.share]
    return Result(
        whom,
        what,
        warnings=tally.notices + tally.warnings,
        steps=sum(each.decisions for each in steps),
        woke=sum(each.woke for each in steps),
        judged=sum(each.woke + each.stayed_idle + each.ended for each in steps),
        released=released,
    )


def _total(release: Release) -> Total:
    return Total(
        gpu_seconds=Decimal(str(release.gpu_hours)) * 3600,
        cost=Decimal(release.cost or 0),
        list_price_cost=Decimal(release.list_price_cost),
        unpriced_gpu_seconds=Decimal(str(release.unpriced_gpu_hours)) * 3600,
    )


def _whom(match: Match, *, is_first: bool) -> str:
    def listed(wanted: str | Sequence[str] | None) -> Sequence[str]:
        return [wanted] if isinstance(wanted, str) else wanted or []

    if match == Match():
        return "All workloads" if is_first else "All other workloads"
    words = " and ".join(_FRAMEWORKS[each] for each in listed(match.framework)) or "workloads"
    for lead, names in (
        ("of the kind", listed(match.owner_kind)),
        ("in", listed(match.namespace)),
        ("labelled", [f"{key}={value}" for key, value in match.labels.items()]),
    ):
        words += f" {lead} {', '.join(names)}" if names else ""
    return words[0].upper() + words[1:]


def _what(policy: Policy) -> str:
    warning = "warn" if policy.share_after or policy.reclaim_after else "only tell"
    steps = [
        f"{step} after {format_length(after.ms)} idle"
        for step, after in (
            (f"{warning} the owner", policy.warn_after),
            ("move to a shared GPU", policy.share_after),
            ("stop", policy.reclaim_after),
        )
        if after
    ]
    if policy.on_demand:
        steps.append("stop when idle if a more important job waits")
    return ", ".join(steps) or "leave alone"
