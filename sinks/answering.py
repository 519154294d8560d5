"""Who may answer for a workload: its owner, and the members of its team or else of its namespace.

Chat's buttons and the dashboard both go by this. Each knows people by its own names, and has its own admins.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

_EMAIL = re.compile(r"[^\s@]+@[^\s@]+")

Entry = TypeVar("Entry")


def entries_for(
    team: str | None, namespace: str, teams: Mapping[str, Entry], namespaces: Mapping[str, Entry]
) -> list[Entry]:
    """The team's, then the namespace's by name, then by wildcard."""
    entries = [teams.get(team or ""), namespaces.get(namespace)]
    entries += [entry for name, entry in namespaces.items() if fnmatchcase(namespace, name)]
    return [entry for entry in entries if entry is not None]


def members_for(
    team: str | None,
    namespace: str,
    teams: Mapping[str, Sequence[Entry]],
    namespaces: Mapping[str, Sequence[Entry]],
) -> Sequence[Entry]:
    """Those who may answer beside the owner: the first list that has any."""
    if not namespace:  # a pool, which no wildcard's members own
        return ()
    return next(filter(None, entries_for(team, namespace, teams, namespaces)), ())


def address_of(person: str, email_domain: str | None) -> str | None:
    """The e-mail address that an owner's name stands for."""
    address = f"{person}@{email_domain}" if email_domain and "@" not in person else person
    return address if _EMAIL.fullmatch(address) else None
