"""Whom a pod is charged to: by its labels, then its namespace's, then the config's `attribution`."""

from connectors.kubernetes.objects import Object
from connectors.kubernetes.owners import Owners
from schemas.ledger_settings import Payer, assigned
from schemas.settings import Settings


class Payers:
    def __init__(self, settings: Settings, owners: Owners) -> None:
        self._settings = settings
        self._owners = owners

    def of(self, pod: Object) -> Payer:
        settings, owners = self._settings, self._owners
        labelled = Payer(
            owners.label(pod, settings.workload_labels),
            owners.team(pod),
            owners.label(pod, settings.cost_centre_labels),
        )
        return assigned(settings.attribution, pod.metadata.namespace, owners.top_name(pod), labelled)
