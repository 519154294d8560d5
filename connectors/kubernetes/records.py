"""Gives each sighting to both of the topics that describe the cluster."""

from bisect import bisect_right

from connectors.kubernetes.cluster import Cluster
from connectors.kubernetes.sighting import Sighting
from connectors.kubernetes.view import View
from connectors.prices import price_changes_ms
from schemas.lifecycle import Change
from schemas.settings import Settings


class Records:
    def __init__(self, settings: Settings) -> None:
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
