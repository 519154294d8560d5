"""Which reclaim rules the control panel shows beside a framework."""

from typing import NamedTuple

from fallow.dashboard.answers.control import FrameworkRow, RuleInUse
from fallow.dashboard.changes import Policies, PolicyInForce


class FrameworkRule(NamedTuple):
    name: str
    in_force: PolicyInForce | None  # None if only running pods still have it
    kept: list[RuleInUse]  # what running pods have instead


def rules_of(framework: FrameworkRow, policies: Policies) -> list[FrameworkRule]:
    """Those that its pods have, and those written for it alone, which its next pod may get."""
    own = [rule.rule for rule in policies.rules if rule.frameworks == [framework.framework]]
    shown = []
    for name in dict.fromkeys([*(rule.name for rule in framework.rules), *own]):
        named = (rule for rule in policies.rules if rule.rule == name)
        in_force = next((rule for rule in named if framework.framework in rule.frameworks), None)
        kept = [
            rule
            for rule in framework.rules
            if rule.name == name and (in_force is None or _tuning(rule) != _tuning(in_force))
        ]
        shown.append(FrameworkRule(name, in_force, kept))
    return shown


def _tuning(rule: RuleInUse | PolicyInForce) -> tuple[int, int]:
    return rule.priority, rule.idle_threshold_seconds
