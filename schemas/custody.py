"""Whose a GPU pod is, and what stands against acting on it."""

from msgspec import Struct

from schemas.times import Instant

SNOOZE_UNTIL, SNOOZE_REASON = "fallow/snooze-until", "fallow/snooze-reason"
EXEMPT, EXEMPT_UNTIL = "fallow/exempt", "fallow/exempt-until"
PERSON, FRAMEWORK = "fallow/owner", "fallow/framework"


class Owner(Struct, frozen=True):
    """The object to act on: a pod's top owner, or a bare pod itself. It is in the pod's namespace."""

    kind: str
    name: str
    api_version: str = ""  # empty, like `uid`, where it is known only by name
    uid: str = ""


class Snooze(Struct, frozen=True):
    until_ms: Instant
    reason: str = ""


class Custody(Struct, frozen=True, omit_defaults=True):
    owner: Owner
    framework: str = ""
    person: str = ""  # from `fallow/owner`, or JupyterHub's user
    snooze: Snooze | None = None
    empty_dirs: tuple[str, ...] = ()  # and ephemeral volumes, by name; not that of /dev/shm
    gitops: str = ""  # Argo CD or Flux, if it manages the owner
    system: bool = False  # in a system namespace, or of a system priority
    shareable: bool = False  # its owner's template can be changed, and it is not on the shared pool yet


def workload_key(namespace: str, owner: Owner) -> str:
    """By name, so that it also holds for an owner that is made anew."""
    return f"{namespace}/{owner.kind}/{owner.name}"


def workload_title(namespace: str, owner: Owner) -> str:
    return f"{owner.kind} {namespace}/{owner.name}"
