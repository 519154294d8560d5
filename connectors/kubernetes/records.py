"""Gives each sighting to both of the topics that describe the cluster."""

from bisect import bisect_right

from msgspec.structs import replace

from connectors.kubernetes.cluster import Cluster
from connectors.kubernetes.sighting import Sighting
from connectors.kubernetes.view import View
from connectors.prices import price_changes_ms
from schemas.lifecycle import Change
from schemas.policies import Rule
from schemas.settings import Settings


class Records:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.cluster = Cluster(settings)
        self.view = View(settings, self.cluster)
        self._lifecycle: list[Change] = []
        self._price_changes_ms = price_changes_ms(settings)
        self._changes_passed = 0

    def see(self, sighting: Sighting) -> None:
        if bisect_right(self._price_changes_ms, sighting.seen_ms) > self._changes_passed:
            self.pass_to(sighting.seen_ms)
        self.cluster.see(sighting)
        changes = self.cluster.drain()
        self._lifecycle += changes
        self.view.see(sighting, changes)

    def add_to_lifecycle(self, record: Change) -> None:
        """Nodes that still wait for the rest of their DRA slices are counted first."""
        self.cluster.add(record)
        self._follow(record.time_ms)

    def enforce(self, rules: list[Rule], time_ms: int, from_ms: int) -> None:
        """Puts reclaim rules in force on a live cluster. New ones are for pods bound from `from_ms` on."""
        self.cluster.custodian.use(rules)
        record = self._settings.rules(time_ms, live_from_ms=from_ms, usage=True)
        self.cluster.add(replace(record, policies=tuple(rule.id for rule in rules)))
        self.cluster.rejoin_pods(time_ms)
        self._follow(time_ms)
        self.view.rejoin_jobs(time_ms)

    def pass_to(self, time_ms: int) -> None:
        """Time alone changes prices. Call this before promising that nothing older will follow."""
        self._changes_passed = bisect_right(self._price_changes_ms, time_ms)
        self.cluster.reprice(time_ms)
        self._follow(time_ms)
        self.view.reprice(time_ms)

    def drain(self) -> tuple[list[Change], list[Change]]:
        """The new records of the lifecycle topic, and of the objects topic."""
        lifecycle, self._lifecycle = self._lifecycle, []
        return lifecycle, self.view.drain()

    def _follow(self, time_ms: int) -> None:
        changes = self.cluster.drain()
        self._lifecycle += changes
        self.view.follow(changes, time_ms)
