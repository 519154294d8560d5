"""Gives each sighting to both of the topics that describe the cluster."""

from connectors.kubernetes.cluster import Cluster
from connectors.kubernetes.sighting import Sighting
from connectors.kubernetes.view import View
from schemas.lifecycle import Change
from schemas.settings import Settings


class Records:
    def __init__(self, settings: Settings) -> None:
        self.cluster = Cluster(settings)
        self.view = View(settings, self.cluster)
        self._lifecycle: list[Change] = []

    def see(self, sighting: Sighting) -> None:
        self.cluster.see(sighting)
        changes = self.cluster.drain()
        self._lifecycle += changes
        self.view.see(sighting, changes)

    def add_to_lifecycle(self, record: Change) -> None:
        """Nodes that still wait for the rest of their DRA slices are counted first."""
        self.cluster.add(record)
        changes = self.cluster.drain()
        self._lifecycle += changes
        self.view.follow(changes, record.time_ms)

    def drain(self) -> tuple[list[Change], list[Change]]:
        """The new records of the lifecycle topic, and of the objects topic."""
        lifecycle, self._lifecycle = self._lifecycle, []
        return lifecycle, self.view.drain()
