"""Reads a recording with the live connectors' parsers, and gives the messages that they would have sent."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from common.bus import Message
from common.times import HOUR_MS, MINUTE_MS, SECOND_MS, floor_to
from connectors.bus.writer import clamp, route
from connectors.dcgm.answers import Answer, is_answer, parse_answer
from connectors.dcgm.exposition import parse_exposition
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.samples import Counts, Samples
from connectors.fabric.store import read_tests
from connectors.karpenter.instances import add_instances
from connectors.karpenter.parse import parse_line
from connectors.kubernetes.directory import Directory
from connectors.kubernetes.objects import Object, Observation
from connectors.kubernetes.records import Records
from connectors.prices import price_book
from connectors.recording.documents import json_documents, jsonl_documents, yaml_documents
from connectors.recording.files import TextFile, format_of
from connectors.recording.observations import Observations
from connectors.recording.period import Period, choose_period, last_period
from connectors.recording.spool import Spool
from connectors.recording.ties import Ties
from schemas.records.batches import Timed, encode_timed, pack
from schemas.records.dead_letters import DeadLetter, Reject
from schemas.records.karpenter import KarpenterLine
from schemas.records.lifecycle import SIMULATED, Change, Node, Stop
from schemas.records.objects import Fabric
from schemas.records.samples import Scrape
from schemas.settings.config import Settings
from schemas.topics import Topics

if TYPE_CHECKING:
    from connectors.recording.columns import StoredSamples

_LINES_AT_ONCE = 50_000
# Samples from just before the period say which values stand at its start, and which cards are frozen.
_LEAD_IN_MS = HOUR_MS
_DOCUMENTS = {"json": json_documents, "jsonl": jsonl_documents, "yaml": yaml_documents}


def with_lead_in(period: Period) -> Period:
    return period._replace(start_ms=period.start_ms - _LEAD_IN_MS)


class Parsed(NamedTuple):
    """A history from Prometheus, which has no files to read."""

    columns: Path  # the samples
    observations: Observations
    letters: list[DeadLetter]


class Recording:
    """Call `read`, then `settle`, then `messages`."""

    def __init__(self, settings: Settings, topics: Topics, spool: Spool, reject: Reject) -> None:
        self.counts = Counts()
        self.observations = Observations(settings.kinds(), settings.kubernetes.gpu_resources)
        self.karpenter: list[KarpenterLine] = []
        self.gpu_nodes: set[str] = set()
        self.ties = Ties()
        self.is_simulated = False
        self.shelves: dict[str, StoredSamples] = {}  # by node, the samples that are columns and not messages
        self.overrun_ms: int | None = None  # its own last time, if the period goes on well past that
        self.usage = False  # whether the folds write what the dashboard shows
        self.relayed: Sequence[Change] = ()  # further records for the objects topic
        self._settings = settings
        self._prices = price_book(settings)  # a broken rate card is found before a long read
        self._topics = topics
        self._spool = spool
        self._reject = reject
        self._fields = fields_by_name(settings.dcgm.gpu_util_full_scale)
        self._fabric = Fabric(time_ms=0, tests=read_tests(Path(settings.fabric_path())))
        self._in_order: list[Observation] = []
        self._directory = Directory()
        self._untimed: list[Samples] = []
        self._sample_times_ms: list[int] = []
        self._last_sample_ms: dict[tuple[str, str], int] = {}  # by namespace and name; nodes under ""

    def is_empty(self) -> bool:
        return not (self.observations.found or self.karpenter or self._untimed or self._sample_times_ms)

    def unused_prices(self) -> list[str]:
        """The price rules, and whole rate cards, that match no Node here, perhaps by a typo."""
        nodes = (
            each.object.metadata.labels for each in self.observations.found if each.object.kind == "Node"
        )
        distinct = {frozenset(labels.items()) for labels in nodes}
        used = {origin for labels in distinct for origin in self._prices.origins_for(dict(labels))}
        origins = dict.fromkeys(rate.origin for rate in (*self._prices.rules, *self._prices.rows))
        return [origin for origin in origins if origin not in used]

    def read(self, folder: Path, paths: list[Path], advance: Callable[[int], None]) -> None:
        """`advance` is told of each number of bytes read."""
        files = [
            (format_of(path), TextFile(path, str(path.relative_to(folder)), self._reject, advance))
            for path in paths
        ]
        # The cluster comes first, because it says which node a sample is from.
        for form, file in files:
            if form == "log":
                self._read_log(file)
            elif form in _DOCUMENTS:
                self._read_documents(file, _DOCUMENTS[form](file))
        for observation in self.observations.found:
            self._directory.see(observation)
        self._read_answers()
        for form, file in files:
            if form == "prom":
                self._read_exposition(file)
        self.observations.date_deletions(self._last_sampled_ms)
        self._in_order = self.observations.in_order()

    def read_parsed(self, parsed: Parsed) -> None:
        """In place of `read`."""
        from connectors.recording.columns import shelve

        self.observations, self._in_order = parsed.observations, parsed.observations.in_order()
        for letter in parsed.letters:
            self._reject(letter)
        directory = Directory()
        for observation in self.observations.found:
            directory.see(observation)
        self.shelves = shelve(parsed.columns, directory.locate, self._reject, self.counts)

    def settle(self, start_ms: int | None, end_ms: int | None, only_last_ms: int | None = None) -> Period:
        """Fixes the period, and dates the samples that have no time at its start."""
        times_ms = (
            self._sample_times_ms + self.observations.stated_ms + [line.time_ms for line in self.karpenter]
        )
        if not times_ms:
            # Only the objects' own times are left. A bare scrape was taken no earlier than the last.
            times_ms = sorted(
                observation.seen_ms for observation in self.observations.found if observation.seen_ms
            )
            times_ms = times_ms[-1:] if self._untimed else times_ms
        if self._untimed and (first_ms := start_ms or min(times_ms, default=None)):
            times_ms.append(first_ms + self._settings.max_sample_gap.ms)  # for as long as they stand
        period = (
            last_period(only_last_ms, end_ms, times_ms)
            if only_last_ms
            else choose_period(start_ms, end_ms, times_ms)
        )
        last_ms = max(times_ms, default=period.end_ms)
        if period.end_ms > last_ms + self._settings.max_sample_gap.ms + MINUTE_MS:
            self.overrun_ms = floor_to(last_ms, SECOND_MS)
        for samples in self._untimed:
            self._spool.add_scrapes(samples.scrapes(self._directory.locate, period.start_ms))
        return period

    def changes(
        self, period: Period, settings: Settings, without: Container[str] = ()
    ) -> tuple[list[Change], list[Change]]:
        """The records of the lifecycle topic and of the objects topic, not yet clamped to the period.

        `without` has the UIDs of objects to leave out.
        """
        joined = Records(settings)
        rules = settings.fleet_rules(0)
        joined.view.add(rules if self.usage else msgspec.structs.replace(rules, advice_period_ms=None))
        joined.view.add(self._fabric)
        for observation in self._in_order:
            if observation.object.metadata.uid not in without:
                joined.see(observation)
        joined.add_to_lifecycle(Stop(time_ms=period.end_ms))
        joined.pass_to(period.end_ms)
        joined.view.add(Stop(time_ms=period.end_ms))
        changes, objects = (
            [change for change in records if change.time_ms < period.end_ms or isinstance(change, Stop)]
            for records in joined.drain()
        )
        return changes, objects

    def scrapes_of(self, node: str, period: Period) -> Iterator[Scrape]:
        """Of a node that has no shelf: oldest first, with the same lead-in as the folds get."""
        return self._spool.scrapes_of(node, *with_lead_in(period))

    def messages(self, period: Period, settings: Settings | None = None) -> Iterator[Message]:
        """The lifecycle topic's come first. A second call, as with other policies, reads nothing again."""

        def batches(topic: str, partition: int, encoded: Iterable[tuple[int, bytes]]) -> Iterator[Message]:
            return (Message(topic, partition, None, batch) for batch in pack(encoded, period.closed_ms))

        topics, partitions = self._topics, range(self._topics.partitions)
        settings = settings or self._settings
        changes, objects = self.changes(period, settings)
        self.ties = Ties(chain(changes, objects))
        nodes = [change for change in changes if isinstance(change, Node)]
        self.gpu_nodes = {each.node for each in nodes}
        self.is_simulated = any(each.provider_id.startswith(SIMULATED) for each in nodes)
        rules: list[Timed] = [settings.rules(0, usage=self.usage)]
        for partition, share in route(changes, topics, partitions).items():
            yield from batches(topics.lifecycle, partition, encode_timed(rules + clamp(share, *period)))
        for partition in partitions:
            scrapes = self._spool.scrapes(partition, *with_lead_in(period))
            yield from batches(topics.samples, partition, scrapes)
        yield from batches(topics.objects, 0, encode_timed(clamp([*objects, *self.relayed], *period)))
        lines = [line for line in self.karpenter if period.start_ms <= line.time_ms < period.end_ms]
        yield from batches(topics.karpenter, 0, encode_timed(clamp(lines, *period)))

    def _read_log(self, file: TextFile) -> None:
        for number, text in enumerate(file.lines(), 1):
            try:
                if line := parse_line(text):
                    self.karpenter.append(add_instances(line, self._settings))
            except ValueError as error:
                file.reject(number, error, text)

    def _read_documents(self, file: TextFile, documents: Iterable[tuple[int, object]]) -> None:
        for line, document in documents:
            if not (isinstance(document, dict) and is_answer(document)):
                self.observations.read(file, line, document)
                continue
            try:
                self._spool.add_answer(file.name, line, msgspec.convert(document, Answer))
            except (ValueError, TypeError) as error:
                file.reject(line, f"not a Prometheus answer: {error}")

    def _read_answers(self) -> None:
        for source, line, answer in self._spool.answers():
            samples = Samples(source, self._reject, self.counts)
            try:
                parse_answer(answer, self._fields, samples, line)
            except ValueError as error:
                self._reject(DeadLetter.of(source, line, str(error)))
            self._keep(samples)

    def _read_exposition(self, file: TextFile) -> None:
        samples, lines, first_line = Samples(file.name, self._reject, self.counts), file.lines(), 1
        while chunk := list(islice(lines, _LINES_AT_ONCE)):
            parse_exposition(chunk, self._fields, samples, first_line)
            first_line += len(chunk)
            self._keep(samples)
        if samples.rows:
            self._untimed.append(samples)

    def _keep(self, samples: Samples) -> None:
        if times_ms := [time_ms for time_ms, _ in samples.rows if time_ms is not None]:
            self._sample_times_ms += [min(times_ms), max(times_ms) + 1]  # the period excludes its end
        scrapes = samples.scrapes(self._directory.locate)
        self._spool.add_scrapes(scrapes)
        if self.observations.has_undated_deletions():
            self._note_last_samples(scrapes)

    def _note_last_samples(self, scrapes: list[Scrape]) -> None:
        for scrape in scrapes:
            pods = [(holder.namespace, holder.pod) for each in scrape.labels() for holder in each.holders]
            for name in [("", scrape.node), *pods]:
                self._last_sample_ms[name] = max(scrape.time_ms, self._last_sample_ms.get(name, 0))

    def _last_sampled_ms(self, obj: Object) -> int:
        return self._last_sample_ms.get((obj.metadata.namespace, obj.metadata.name), 0)
