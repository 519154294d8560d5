"""Sends a recording through the same topics and folds as a live cluster."""

import asyncio
import secrets
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from rich.progress import Progress

from common.bus import Bus
from common.errors import FallowError
from common.tasks import together
from common.times import format_time
from common.words import first_few, printable
from connectors.bus.sqlite import SqliteBus
from connectors.dcgm.unread import unread_notes
from connectors.recording.files import find_files, format_of
from connectors.recording.period import Period
from connectors.recording.reader import Parsed, Recording, with_lead_in
from connectors.recording.spool import Spool
from fallow.run import run_worker
from fallow.storage import open_bus, topic_specs, topics_file
from schemas.records.dead_letters import DeadLetter
from schemas.records.lifecycle import Change
from schemas.settings.config import Settings
from streams.folds.fleet.fold import UnjudgedFleetFold
from streams.runtime.local_runner import run_local
from streams.runtime.stage import ABRIDGED_STAGES, STAGES, ConsolidationStage, FleetStage, NodeStage, Stage

DEAD_LETTERS = "dead-letters.jsonl"
_FEW = 5
_ASK_EVERY_SECONDS = 10
_LOOKED_FOR = """Looked for these, plain or gzipped:
  *.prom          Prometheus text with DCGM fields
  *.json, *.yaml  Prometheus API answers, or the output of kubectl get -o json or -o yaml
  *.jsonl         Kubernetes watch events
  *.log           Karpenter's log"""


@dataclass
class Source:
    folder: Path
    start_ms: int | None = None
    end_ms: int | None = None
    leave_out: Sequence[Path] = ()  # files that lie in the folder, but are not part of the recording
    only_last_ms: int | None = None  # fold only this much, up to and including the end
    usage: bool = False  # also write what the dashboard shows
    relayed: Sequence[Change] = ()  # control records, as the Kubernetes connector would have relayed them
    parsed: Parsed | None = None  # in place of the folder's files. It is folded without Kafka.
    judges_waiting: bool = True  # without it, no event or ledger entry may be read


class _UnjudgedFleetStage(FleetStage):
    fold_type = UnjudgedFleetFold


_UNJUDGED_STAGES = NodeStage, _UnjudgedFleetStage, ConsolidationStage


class Letters:
    """Writes dead letters to a file, and keeps the first few to show."""

    def __init__(self, path: Path) -> None:
        self.count = 0
        self.first: list[str] = []
        self._file = path.open("wb")

    def close(self) -> None:
        self._file.close()

    def add(self, letter: DeadLetter) -> None:
        self._file.write(msgspec.json.encode(letter) + b"\n")
        self.count += 1
        if self.count <= _FEW:
            self.first.append(printable(str(letter)))

    def notes(self) -> list[str]:
        return [f"Skipped as unusable: {self.count:,}. The first: {self.first[0]}"] if self.count else []


class Folded(NamedTuple):
    """A recording that has gone through the folds. Its topics last until the context ends."""

    bus: Bus
    settings: Settings
    recording: Recording
    period: Period
    paths: list[Path]
    letters: Letters
    scratch: Path


@asynccontextmanager
async def folded(
    source: Source, settings: Settings, progress: Progress, *, abridged: bool = False
) -> AsyncIterator[Folded]:
    """The ledger topic is as a live one, unless `abridged` lets a `Repeat` stand for a quiet node's hours."""
    paths = (
        [] if source.parsed else find_files(source.folder, [*source.leave_out, Path(settings.fabric_path())])
    )
    with tempfile.TemporaryDirectory(prefix="fallow-replay-") as folder:
        scratch = Path(folder)
        kafka = replace(settings.kafka, prefix=f"{settings.topics().prefix}.replay-{secrets.token_hex(4)}")
        settings = replace(settings, state_dir=folder, fabric_file=settings.fabric_path(), kafka=kafka)
        with (
            closing(Letters(scratch / DEAD_LETTERS)) as letters,
            closing(Spool(scratch / "spool.db", settings.topics())) as spool,
        ):
            recording = Recording(settings, settings.topics(), spool, letters.add)
            recording.usage, recording.relayed = source.usage, source.relayed
            async with _throw_away_bus(settings) as bus:
                period = _read(source, paths, recording, letters, progress)
                kinds = ABRIDGED_STAGES if abridged else STAGES
                kinds = kinds if source.judges_waiting else _UNJUDGED_STAGES
                await _fold(recording, period, settings, bus, progress, kinds)
                yield Folded(bus, settings, recording, period, paths, letters, scratch)


def folded_here(
    source: Source, settings: Settings, progress: Progress, *, abridged: bool = False
) -> AbstractAsyncContextManager[Folded]:
    """In this process: a config shared with `fallow run` must not send a question to its broker."""
    return folded(
        source, replace(settings, kafka=replace(settings.kafka, brokers=None)), progress, abridged=abridged
    )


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
    source: Source, paths: list[Path], recording: Recording, letters: Letters, progress: Progress
) -> Period:
    if source.parsed:
        recording.read_parsed(source.parsed)
    else:
        task = progress.add_task(
            "Reading", total=sum(path.stat().st_size for path in paths if format_of(path))
        )
        recording.read(source.folder, paths, lambda size_bytes: progress.advance(task, size_bytes))
    if recording.is_empty():
        found = [*letters.first, *unread_notes(recording.counts.unread), *ignored(source.folder, paths)]
        raise FallowError("\n".join([f"found nothing usable in {source.folder}. {_LOOKED_FOR}", *found]))
    return recording.settle(source.start_ms, source.end_ms, source.only_last_ms)


async def _fold(
    recording: Recording,
    period: Period,
    settings: Settings,
    bus: Bus,
    progress: Progress,
    kinds: tuple[type[Stage], ...],
) -> None:
    work: list[Coroutine[None, None, None]] = []
    if recording.shelves:
        # The other folds take each step while the workers measure the next.
        sampled = with_lead_in(period)
        measuring = progress.add_task("Measuring", total=sampled.closed_ms - sampled.start_ms)
        work.append(_fold_columns(recording, period, settings, bus, partial(progress.advance, measuring)))
        kinds = tuple(kind for kind in kinds if kind is not NodeStage)
    else:
        for message in recording.messages(period, settings):
            await bus.send([message])
    task = progress.add_task("Folding", total=period.closed_ms - period.start_ms)

    def show(folded_ms: int) -> None:
        progress.update(task, completed=max(0, folded_ms - period.start_ms))

    if kinds != STAGES and isinstance(bus, SqliteBus):
        work.append(run_local(bus, settings.topics(), kinds=kinds, until_ms=period.closed_ms, progress=show))
        await together(work)
    elif isinstance(bus, SqliteBus):
        await run_worker(settings, bus, until_ms=period.closed_ms, progress=show)
    else:
        async with asyncio.TaskGroup() as tasks:
            asking = tasks.create_task(_fail_once_silent(bus, settings.topics().relay))
            await run_worker(settings, bus, until_ms=period.closed_ms, progress=show)
            asking.cancel()


async def _fail_once_silent(bus: Bus, topic: str) -> None:
    """Faust waits for a broker for good, which a command must not."""
    while True:
        await asyncio.sleep(_ASK_EVERY_SECONDS)
        await bus.end_offset(topic, 0)


async def _fold_columns(
    recording: Recording, period: Period, settings: Settings, bus: Bus, advance: Callable[[float], None]
) -> None:
    from fallow.offline.node_columns import NodeColumns, workers_for

    assert isinstance(bus, SqliteBus), "columns are folded in this process"
    topics, sampled = settings.topics(), with_lead_in(period)
    with workers_for(recording.shelves, sampled) as workers:
        nodes = NodeColumns(recording.shelves, sampled, topics)
        messages = recording.messages(period, settings)
        for message in messages:
            if message.topic != topics.lifecycle:
                break
            await bus.send(nodes.offer(message))
        for_fleet = nodes.start(workers, advance)
        for other in chain([message], messages):
            await bus.send([other])
        async for message in for_fleet:
            await bus.send([message])


def own_period(source: Source, settings: Settings, progress: Progress) -> Period:
    """Reads a recording only to learn its span."""
    paths = find_files(source.folder, [*source.leave_out, Path(settings.fabric_path())])
    with (
        tempfile.TemporaryDirectory(prefix="fallow-replay-") as folder,
        closing(Letters(Path(folder) / DEAD_LETTERS)) as letters,
        closing(Spool(Path(folder) / "spool.db", settings.topics())) as spool,
    ):
        recording = Recording(settings, settings.topics(), spool, letters.add)
        return _read(source, paths, recording, letters, progress)


def ignored(folder: Path, paths: Iterable[Path]) -> list[str]:
    names = [printable(str(path.relative_to(folder))) for path in paths if format_of(path) is None]
    return [f"Not read, because of the name's ending: {first_few(names)}."] if names else []


def unused_prices(recording: Recording) -> list[str]:
    names = [printable(origin) for origin in recording.unused_prices()]
    return [f"Price rules that match no node: {first_few(names)}."] if names else []


def past_the_end(recording: Recording) -> list[str]:
    if recording.overrun_ms is None:
        return []
    return [
        f"The recording has nothing after {format_time(recording.overrun_ms)}. From then on, "
        "its nodes and pods are only assumed to stay, and no GPU is measured."
    ]
