"""The parts of DRA's objects that Fallow reads."""

from connectors.kubernetes.objects import Object

CLASSES: dict[str, type[Object]] = {}
