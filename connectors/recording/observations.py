"""Reads Kubernetes objects, lists and watch events, and dates those that come with no time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from common.times import MINUTE_MS, ceil_to, epoch_ms, parse_time
from connectors.kubernetes.objects import Object, Observation, instant
from connectors.kubernetes.parsing import BUILT_IN_TABLE, Table, parse_object
from connectors.recording.files import TextFile
from schemas.records.dead_letters import DeadLetter

_CHANGES = ("ADDED", "MODIFIED", "DELETED")
_NOTICES = ("BOOKMARK", "ERROR")


class Observations:
    def __init__(self, table: Table = BUILT_IN_TABLE, gpu_resources: Sequence[str] = ()) -> None:
        self._parse = partial(parse_object, table=table, gpu_resources=gpu_resources)
        self.found: list[Observation] = []
        self.stated_ms: list[int] = []  # the times that the recording gave
        self._last: dict[str, Observation] = {}  # by UID, within the current file
        self._newest_ms = 0
        self._undated: dict[int, int | None] = {}  # index of a deletion: the next time in its file
        self._awaiting_next: list[int] = []
        self._file: TextFile | None = None
        self._parsed: tuple[Any, Object] | None = None  # the last event's document, and its object

    def read(self, file: TextFile, line: int, document: Any, kind: str | None = None) -> None:
        if file is not self._file:
            self._file, self._last, self._newest_ms, self._awaiting_next = file, {}, 0, []
        try:
            if isinstance(document, list):
                self._read_items(file, line, document, kind)
            elif not isinstance(document, dict):
                raise ValueError("not a Kubernetes object, a watch event or a Prometheus answer")
            elif "items" in document:
                self._read_items(
                    file, line, document["items"] or [], str(document.get("kind", "")).removesuffix("List")
                )
            elif "kind" not in document and "type" in document and not kind:
                self._read_event(document)
            elif not (document.get("kind") or kind):
                raise ValueError(
                    "not a Kubernetes object, a watch event or a Prometheus answer: it has no `kind`"
                )
            else:
                self._add(self._parse(document, kind), "ADDED", None, None)
        except ValueError as error:
            file.reject(line, f"{_name(document)}{error}")

    def read_events(self, source: str, events: Iterable[dict[str, Any]]) -> Iterator[DeadLetter]:
        """Of watch events that are in no file, and all have a time. Gives those that are unusable."""
        for number, event in enumerate(events, 1):
            try:
                self._read_event(event)
            except ValueError as error:
                yield DeadLetter.of(source, number, f"{_name(event)}{error}")
        self._last = {}

    def in_order(self) -> list[Observation]:
        """Oldest first, each once, however the lines were shuffled or repeated."""
        once = []
        versions: dict[tuple[str, int, bool], Object] = {}
        for observation in sorted(self.found, key=lambda each: (each.seen_ms, each.is_pod, _version(each))):
            key = observation.object.metadata.uid, _version(observation), observation.deleted
            if not _version(observation) or versions.get(key) != observation.object:
                once.append(observation)
                versions[key] = observation.object
        return once

    def has_undated_deletions(self) -> bool:
        return bool(self._undated)

    def date_deletions(self, last_sample_ms: Callable[[Object], int]) -> None:
        """Places each deletion that gave no time between its neighbours in its file.

        The last sample of the pod or node says where. With none, its end is an estimate.
        """
        for index, next_ms in self._undated.items():
            observation = self.found[index]
            sampled_ms = ceil_to(last_sample_ms(observation.object) + 1, MINUTE_MS)
            if sampled_ms > observation.seen_ms:
                dated = observation._replace(seen_ms=min(sampled_ms, next_ms or sampled_ms))
            else:
                dated = observation._replace(
                    seen_ms=next_ms or observation.seen_ms, missed_since_ms=observation.seen_ms
                )
            self.found[index] = dated

    def _read_items(self, file: TextFile, line: int, items: Any, kind: str | None) -> None:
        if not isinstance(items, list) or any(isinstance(item, list) for item in items):
            raise ValueError("expected a list of objects")
        for item in items:
            self.read(file, line, item, kind)

    def _read_event(self, event: dict[str, Any]) -> None:
        if event["type"] in _NOTICES:
            return
        if event["type"] not in _CHANGES:
            raise ValueError(f"{event['type']!r} is not a type of watch event")
        if not (self._parsed and self._parsed[0] is event.get("object")):  # a history's deletion repeats it
            self._parsed = event.get("object"), self._parse(event.get("object"))
        obj, seen_ms = self._parsed[1], _time_ms(event.get("time"))
        self._add(obj, event["type"], seen_ms, _time_ms(event.get("missedSince")))
        if seen_ms is not None:
            self.stated_ms.append(seen_ms)

    def _add(self, obj: Object, change: str, seen_ms: int | None, missed_since_ms: int | None) -> None:
        last = self._last.get(obj.metadata.uid)
        last_ms = last.seen_ms if last else None
        if last and last.object == obj:  # as a deletion often repeats it
            obj = last.object
        else:  # this raises on half a surrogate pair, which JSON allows and no topic can carry
            msgspec.json.encode(obj)
        if seen_ms is None:
            # The object's own newest time. If that says nothing new, the event's place in the file does.
            seen_ms = max(filter(None, map(instant, obj.moments())), default=0)
            if change == "DELETED" and (deleted_ms := instant(obj.metadata.deletion_timestamp)):
                seen_ms = max(seen_ms, deleted_ms)
            elif change == "DELETED":
                seen_ms = max(seen_ms, self._newest_ms)
                self._undated[len(self.found)] = None
            elif change == "MODIFIED" and last_ms is not None and seen_ms <= last_ms:
                seen_ms = self._newest_ms
            seen_ms = max(seen_ms, last_ms or 0)
        if seen_ms > self._newest_ms:
            self._undated |= dict.fromkeys(self._awaiting_next, seen_ms)
            self._newest_ms, self._awaiting_next = seen_ms, []
        if len(self.found) in self._undated:
            self._awaiting_next.append(len(self.found))
        self.found.append(Observation(obj, seen_ms, change == "DELETED", missed_since_ms))
        self._last[obj.metadata.uid] = self.found[-1]


def _version(observation: Observation) -> int:
    """Officially opaque, but a number in every API server, and all there is to order one second's events."""
    version = str(observation.object.metadata.resource_version)
    return int(version) if version.isdecimal() and len(version) < 20 else 0


def _time_ms(value: object) -> int | None:
    if value is None:
        return None
    return epoch_ms(value) if isinstance(value, int | float) else parse_time(str(value))


def _name(document: Any) -> str:
    """Says which object of a long list is meant."""
    try:
        return f"{document.get('object', document)['metadata']['name']}: "
    except (AttributeError, KeyError, TypeError):
        return ""
