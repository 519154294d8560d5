"""`fallow replay`: sends a recording through the same topics and folds as a live cluster."""

import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace
from rich.progress import Progress

from connectors.bus.reader import read_topic
from connectors.bus.sqlite import SqliteBus
from connectors.recording.files import find_files, format_of
from connectors.recording.period import Period
from connectors.recording.reader import Recording
from connectors.recording.spool import Spool
from fallow.report.html import write_report
from fallow.report.summary import Summary
from fallow.run import run_worker
from fallow.storage import open_bus, topic_specs, topics_file
from fallow.text import printable
from schemas.bus import Bus
from schemas.dead_letters import DeadLetter
from schemas.errors import FallowError
from schemas.events import Event, LedgerStatement
from schemas.settings import Settings
from sinks.ledger.csv_file import LedgerCsv

OUTPUTS = EVENTS, JOBS, LEDGER, REPORT, DEAD_LETTERS = (
    "events.jsonl",
    "jobs.jsonl",
    "ledger.csv",
    "report.html",
    "dead-letters.jsonl",
)
_FEW = 5
_LOOKED_FOR = """Looked for these, plain or gzipped:
  *.prom          Prometheus text with DCGM fields
  *.json, *.yaml  Prometheus API answers, or the output of kubectl get -o json or -o yaml
  *.jsonl         Kubernetes watch events
  *.log           Karpenter's log"""


@dataclass
class Replay:
    folder: Path
    out: Path
    start_ms: int | None = None
    end_ms: int | None = None
    config: Path | None = None  # not read as part of the recording, if it lies there
    simulated: bool = False


class _Letters:
    """Writes dead letters to a file, and keeps the first few to show."""

    def __init__(self, file: BinaryIO) -> None:
        self.count = 0
        self.first: list[str] = []
        self._file = file

    def add(self, letter: DeadLetter) -> None:
        self._file.write(msgspec.json.encode(letter) + b"\n")
        self.count += 1
        if self.count <= _FEW:
            self.first.append(printable(str(letter)))


async def replay(job: Replay, settings: Settings, progress: Progress) -> Summary:
    """Nothing in `job.out` is replaced unless the whole replay succeeds."""
    paths = find_files(
        job.folder,
        [*(job.out / name for name in OUTPUTS), Path(settings.fabric_path()), *filter(None, [job.config])],
    )
    job.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fallow-replay-") as folder:
        scratch = Path(folder)
        prefix = f"{settings.topics().prefix}.replay-{secrets.token_hex(4)}"
        settings = replace(
            settings,
            state_dir=folder,
            fabric_file=settings.fabric_path(),
            kafka=replace(settings.kafka, prefix=prefix),
        )
        with (
            (scratch / DEAD_LETTERS).open("wb") as file,
            closing(Spool(scratch / "spool.db", settings.topics())) as spool,
        ):
            letters = _Letters(file)
            recording = Recording(settings, settings.topics(), spool, letters.add)
            async with _throw_away_bus(settings) as bus:
                period = _read(job, paths, recording, letters, progress)
                await _fold(recording, period, settings, bus, progress)
                summary = Summary(settings.cluster, str(period), simulated=job.simulated)
                await _collect(bus, settings, scratch, summary, letters)
        summary.notes += _notes(job, paths, recording, letters)
        write_report(summary, scratch / REPORT)
        for name in OUTPUTS:
            shutil.move(scratch / name, job.out / name)
    return summary


@asynccontextmanager
async def _throw_away_bus(settings: Settings) -> AsyncIterator[Bus]:
    if not settings.kafka.brokers:
        with closing(SqliteBus(topics_file(settings), topic_specs(settings), durable=False)) as local:
            yield local
        return
    from connectors.bus.kafka_topics import delete_topics, ensure_topics

    await ensure_topics(replace(settings.kafka, create_topics=True), topic_specs(settings))
    try:
        async with open_bus(settings) as bus:
            yield bus
    finally:
        await delete_topics(settings.kafka, topic_specs(settings))


def _read(
    job: Replay, paths: list[Path], recording: Recording, letters: _Letters, progress: Progress
) -> Period:
    task = progress.add_task("Reading", total=sum(path.stat().st_size for path in paths if format_of(path)))
    recording.read(job.folder, paths, lambda size_bytes: progress.advance(task, size_bytes))
    if recording.is_empty():
        found = [*letters.first, *_ignored(job, paths)]
        raise FallowError("\n".join([f"found nothing usable in {job.folder}. {_LOOKED_FOR}", *found]))
    return recording.settle(job.start_ms, job.end_ms)


async def _fold(
    recording: Recording, period: Period, settings: Settings, bus: Bus, progress: Progress
) -> None:
    task = progress.add_task("Folding", total=period.closed_ms - period.start_ms)
    for message in recording.messages(period):
        await bus.send([message])

    def show(folded_ms: int) -> None:
        progress.update(task, completed=max(0, folded_ms - period.start_ms))

    await run_worker(settings, bus, until_ms=period.closed_ms, progress=show)


async def _collect(bus: Bus, settings: Settings, folder: Path, summary: Summary, letters: _Letters) -> None:
    topics = settings.topics()
    for name, sources in ((EVENTS, topics.events), (JOBS, [topics.jobs])):
        values = [value for topic in sources async for value in _each_once(bus, topic)]
        # Each topic is in time order already, and the sort keeps that order within a minute.
        values.sort(key=lambda value: msgspec.json.decode(value, type=_Identified).time)
        with (folder / name).open("wb") as events:
            for value in values:
                events.write(value + b"\n")
                summary.add_event(msgspec.json.decode(value, type=Event))
    with (folder / LEDGER).open("w", encoding="utf-8", newline="") as file:
        ledger = LedgerCsv(file)
        async for value in _each_once(bus, topics.ledger):
            statement = msgspec.json.decode(value, type=LedgerStatement).data
            ledger.write(statement)
            summary.totals.add(statement)
    async for value in _each_once(bus, topics.dead_letters):
        letters.add(msgspec.json.decode(value, type=DeadLetter))


class _Identified(msgspec.Struct):
    id: str
    time: str = ""


async def _each_once(bus: Bus, topic: str) -> AsyncIterator[bytes]:
    seen = set()
    async for messages in read_topic(bus, topic):
        for message in messages:
            if (message_id := msgspec.json.decode(message.value, type=_Identified).id) not in seen:
                seen.add(message_id)
                yield message.value


def _ignored(job: Replay, paths: Iterable[Path]) -> list[str]:
    names = [printable(str(path.relative_to(job.folder))) for path in paths if format_of(path) is None]
    return [f"Not read, because of the name's ending: {_first_few(names)}."] if names else []


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - _FEW:,} more" if len(names) > _FEW else ""
    return ", ".join(names[:_FEW]) + more


def _notes(job: Replay, paths: list[Path], recording: Recording, letters: _Letters) -> list[str]:
    counts = recording.counts
    notes = [
        f"Read GPU samples: {counts.samples:,}. "
        f"Kubernetes objects and events: {len(recording.sightings.found):,}. "
        f"Karpenter lines: {len(recording.karpenter):,}."
    ]
    if not recording.gpu_nodes:
        notes.append(
            "The ledger is empty, because no Node with GPUs exists in the period. Kubernetes says who holds "
            "what: add the output of `kubectl get nodes,pods -A -o json` to the recording."
        )
    elif unused := recording.unused_prices():
        notes.append(
            f"Price rules that match no node: {_first_few([f'prices[{index}]' for index in unused])}."
        )
    if counts.dropped_values:
        notes.append(f"Values dropped as out of range: {counts.dropped_values:,}.")
    if counts.unplaced:
        notes.append(f"GPU samples dropped for having no known node: {counts.unplaced:,}.")
    if letters.count:
        notes += [
            f"Skipped as unusable: {letters.count:,}, listed in {DEAD_LETTERS}. The first:",
            *letters.first,
        ]
    return notes + _ignored(job, paths)
