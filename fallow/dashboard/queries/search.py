"""What a search box finds: each row goes by all the names that the pages show for it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from fallow.dashboard.queries.nodes import Holder, Site
from fallow.dashboard.queries.workloads import Group
from fallow.report.advice import title_of
from schemas.events.advice import Item
from sinks.view.log import LogEntry

Row = TypeVar("Row")
Names = Iterable[str | None]

_CAPTIONS = frozenset({"team", "rule", "pod", "node", "owner"})  # which the pages write before a name
_PUNCTUATION = "\"'`,.:;()"  # that is copied along with a name


def matching(rows: Sequence[Row], search: str, names_of: Callable[[Row], Names]) -> Sequence[Row]:
    """Each word must be part of some name, in any letter case.

    A word with a slash that is the whole name of some rows finds only those, so `lab/api` leaves `lab/api-v2`
    out. Other filters must come afterwards, or they could take away the row that has the whole name.
    """
    if not (words := _words(search)):
        return rows
    found = [(row, "\n".join(["", *filter(None, names_of(row)), ""]).lower()) for row in rows]
    for word in sorted(words, key=lambda each: "/" not in each):
        found, whole = [each for each in found if word in each[1]], f"\n{word}\n"
        if "/" in word:
            found = [each for each in found if whole in each[1]] or found
    return [row for row, _ in found]


def _words(search: str) -> list[str]:
    words = [each.strip(_PUNCTUATION) or each for each in search.lower().split()]
    return list(dict.fromkeys([each for each in words[:-1] if each not in _CAPTIONS] + words[-1:]))


def of_pod(holder: Holder) -> Names:
    row, ownership = holder.row, holder.bound_pod.ownership
    return (
        holder.bound_pod.key,
        *_of_owner(row.namespace, row.owner_kind, row.owner_name),
        row.node,
        row.team,
        row.framework,
        ownership.person if ownership else None,
    )


def of_workload(group: Group) -> Iterator[str | None]:
    row = group.row
    yield from (*_of_owner(row.namespace, row.kind, row.name), row.team, row.person, row.framework, row.rule)
    yield from (pod.key for pod in group.pending)
    for holder in group.holders:
        yield from (holder.bound_pod.key, holder.row.node)


def of_node(site: Site) -> Iterator[str | None]:
    yield from (site.row.name, site.row.gpu_model, site.row.layer, *site.row.taints)
    yield "tainted" if site.row.taints else None
    for holder in site.holders:
        yield from of_pod(holder)


def of_item(item: Item, groups: Mapping[str, Group]) -> Iterator[str | None]:
    yield from (item.id, title_of(item), item.team, item.person)
    if item.namespace:
        yield from _of_owner(item.namespace, item.owner_kind, item.name)
    if group := groups.get(f"{item.namespace}/{item.owner_kind}/{item.name}"):
        yield from of_workload(group)


def of_entry(entry: LogEntry) -> Names:
    about = _of_owner(entry.namespace, entry.kind, entry.name) if entry.namespace else ()
    return *about, entry.team, entry.rule, entry.by, entry.summary


def _of_owner(namespace: str, kind: str | None, name: str | None) -> tuple[str, str]:
    return f"{namespace}/{name}", f"{namespace}/{kind}/{name}"
