"""Which reclaim rule applies to a pod. A changed rule spares what was running, unless it is more lenient."""

from msgspec import Struct
from msgspec.structs import replace

from schemas.lifecycle import Pod, Rules
from schemas.policies import Rule


class Ruling(Struct, omit_defaults=True):
    rule: Rule | None = None
    offered: Rule | None = None  # the rule of the pod's last record

    @property
    def newer(self) -> str:
        return (
            self.offered.name if self.offered and not (self.rule and self.rule.is_like(self.offered)) else ""
        )

    def update(self, pod: Pod, in_force_ms: dict[str, int], *, is_presumed: bool) -> bool:
        """Returns whether there is anything new to tell. A pod that went unseen is no longer measured."""
        if (offered := None if is_presumed else pod.rule) == self.offered:
            return False
        self.offered = offered
        if offered is None or offered.apply_to_running:
            self.rule = offered
        elif self.rule:
            self.rule = self.rule.gentler(offered)
        elif pod.bound_ms >= in_force_ms.get(offered.id, pod.time_ms):
            self.rule = offered
        return True

    def applied_to(self, rules: Rules) -> Rules:
        """A rule from before the cluster's threshold was lowered does not keep the higher one."""
        if not (rule := self.rule):
            return rules
        return replace(
            rules, threshold=min(rule.threshold, rules.threshold), window_minutes=rule.window_minutes
        )
