"""All that a story is told from. Nothing is decided a second time."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from connectors.bus.rule_edits import Edits
from schemas.records.ownership import workload_key
from schemas.records.protections import Protections
from schemas.settings.config import Settings
from schemas.settings.policies import Rule
from sinks.view.reclaims import Reclaims
from streams.cluster.pod_index import PodIndex
from streams.folds.fleet.fold import FleetFold
from streams.folds.fleet.reclaim.workloads import OwnedPods


class Known(NamedTuple):
    settings: Settings
    fleet: FleetFold
    until_ms: int  # the end of the last minute that the fold has decided
    reclaims: Reclaims
    edits: Edits
    is_live: bool = True  # a recording has no reaper
    notes: Sequence[str] = ()

    def units(self, keys: Iterable[str] | None = None) -> dict[str, OwnedPods]:
        """By default, all. They have the snoozes that the fold will only meet in its next minute, too."""
        units, standing = self.fleet.reclaim.workloads(self.fleet.cluster, keys), self.reclaims.standing
        for key in units.keys() & {workload_key(it.namespace, it.owner) for it in standing.snoozes.values()}:
            units[key].protections = standing.protections(key, units[key].protections)
        return units

    def protections(self, key: str, unit: OwnedPods | None) -> Protections:
        return unit.protections if unit else self.reclaims.standing.protections(key, None)

    def last_rule(self, key: str) -> Rule | None:
        """Of a workload with no running pod: that of one that is terminating, or of its last event."""
        pods, assigned = self.fleet.cluster.view(PodIndex).of_owner.get(key, {}), self.fleet.reclaim.assigned
        rules = (assigned[pod.uid].rule for pod in pods.values() if pod.uid in assigned)
        last = self.reclaims.log.last_event(key)
        return next(filter(None, rules), last.whole_rule if last else None)

    def is_dry_run(self, namespace: str) -> bool:
        """The fold has the running Fallow's settings, which a command may not have been given."""
        rules = self.fleet.cluster.rules
        named, selected = (rules.acting_in, rules.selected) if rules else ((), ())
        is_on = namespace in selected or any(fnmatchcase(namespace, each) for each in named)
        return self.is_live and not (is_on or self.settings.reaper.acts_in(namespace))
