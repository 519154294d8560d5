"""Whom a pod is charged to: by its labels, then its namespace's, then the config's `attribution`."""

from typing import NamedTuple

from connectors.kubernetes.objects import Object
from connectors.kubernetes.owners import Owners
from schemas.ledger_settings import assigned
from schemas.settings import Settings


class Payer(NamedTuple):
    workload: str  # empty where nothing names one, and the top owner stands for it
    team: str
    cost_centre: str


class Payers:
    def __init__(self, settings: Settings, owners: Owners) -> None:
        self._settings = settings
        self._owners = owners

    def of(self, pod: Object) -> Payer:
        """Each of the three may be mapped from those before it."""
        settings, owners = self._settings, self._owners
        namespace, top, team = pod.metadata.namespace, owners.top_name(pod), owners.team(pod)

        def mapped(key: str, workload: str, team: str) -> str:
            # An entry that renames a workload must go on matching it, so both names count.
            values = (
                assigned([entry], key, namespace, name, team)
                for entry in settings.attribution
                for name in (workload or top, top)
            )
            return next(filter(None, values), "")

        workload = owners.label(pod, settings.workload_labels) or mapped("workload", top, team)
        team = team or mapped("team", workload, team)
        cost_centre = owners.label(pod, settings.cost_centre_labels) or mapped("cost_centre", workload, team)
        return Payer(workload, team, cost_centre)
