"""`fallow replay`: folds a recording, and writes out its events, its ledger and a report."""

import shutil
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec
from rich.progress import Progress

from common.bus import Bus
from common.times import parse_time
from connectors.bus.reader import read_topic
from connectors.dcgm.unread import unread_notes
from connectors.recording.reader import Recording
from fallow.backtest.trial import Trial
from fallow.offline.pipeline import (
    DEAD_LETTERS,
    Folded,
    Letters,
    Source,
    folded,
    ignored,
    past_the_end,
    unused_prices,
)
from fallow.report.html import write_report
from fallow.report.page_extras import gather
from fallow.report.summary import Summary
from schemas.events.advice import Advice
from schemas.events.idle import Event
from schemas.events.ledger import Hour, LedgerEvent, LedgerHour, LedgerRemark, LedgerStatement, Statement
from schemas.records.dead_letters import DeadLetter
from schemas.records.fleet import Repeat
from schemas.settings.config import Settings
from sinks.ledger.csv_file import LedgerCsv, Row, rows_of
from sinks.ledger.totals import Totals
from streams.folds.fleet.statements import entry_id
from streams.rules.remarks import notes_over
from streams.runtime.stage import ConsolidationStage

EVENTS, JOBS, LEDGER, REPORT = "events.jsonl", "jobs.jsonl", "ledger.csv", "report.html"
ADVICE = "advice.json"
OUTPUTS = EVENTS, JOBS, LEDGER, REPORT, ADVICE, DEAD_LETTERS
_BUFFER_BYTES = 1024 * 1024


class _Run(NamedTuple):
    """Hours of one node that are all like `draft`."""

    draft: Statement
    rows: list[Row]
    hours_before: int


class ReplayLedger:
    """Rows are in the order of their hours, and then of their nodes."""

    def __init__(self, file: TextIO, totals: Totals) -> None:
        self._csv = LedgerCsv(file)
        self._totals = totals
        self._statements: dict[str, Statement] = {}  # of the open hour, by node
        self._runs: dict[str, _Run] = {}
        self._hours = 0

    def take(self, message: LedgerEvent | Repeat) -> None:
        match message:
            case LedgerStatement(data=statement):
                self._statements[statement.node] = statement
                self._totals.add(statement)
            case Repeat(draft=None):
                self._end_run(message.node)
            case Repeat(draft=Statement() as draft):
                self._runs[draft.node] = _Run(draft, rows_of(draft), self._hours)
            case LedgerHour():
                self._write(message.data)

    def finish(self) -> None:
        assert not (self._statements or self._runs), "the end of a replay closes its last hour"

    def _end_run(self, node: str) -> None:
        run = self._runs.pop(node)
        self._totals.add_again(run.draft, self._hours - run.hours_before)

    def _write(self, hour: Hour) -> None:
        nodes, start_ms = sorted([*self._statements, *self._runs]), parse_time(hour.period_start)
        assert len(nodes) == hour.statements, f"statements are missing from {hour.period_start}"
        for node in nodes:
            if run := self._runs.get(node):
                for row in run.rows:
                    row_id = entry_id(hour.cluster, node, start_ms, row.id)
                    self._csv.write_row(hour.period_start, hour.period_end, row.middle, row_id, row.person)
            else:
                self._csv.write(self._statements.pop(node))
        self._hours += 1


@dataclass
class Replay:
    folder: Path
    out: Path
    start_ms: int | None = None
    end_ms: int | None = None
    config: Path | None = None  # not read as part of the recording, if it lies there


async def replay(job: Replay, settings: Settings, progress: Progress) -> Summary:
    """Nothing in `job.out` is replaced unless the whole replay succeeds."""
    leave_out = [*(job.out / name for name in OUTPUTS), *filter(None, [job.config])]
    if job.folder.is_dir():  # so that a folder that cannot be made is found out before the work
        job.out.mkdir(parents=True, exist_ok=True)
    source = Source(job.folder, job.start_ms, job.end_ms, leave_out)
    async with folded(source, settings, progress, abridged=True) as done:
        notes, last_notes = _notes(done.recording), ignored(job.folder, done.paths)
        notes += past_the_end(done.recording)
        return await write_outputs(done, job.out, progress, notes=notes, last_notes=last_notes)


async def write_outputs(
    done: Folded,
    out: Path,
    progress: Progress,
    *,
    notes: Sequence[str] = (),
    last_notes: Sequence[str] = (),
) -> Summary:
    """Writes all of `OUTPUTS` into the folder `out`, or none. `done` may be abridged.

    `notes` say what was read. They come before the notes on dead letters, and `last_notes` after those.
    """
    advice = await advice_of(done.bus, done.settings)
    assert advice, "a replay ends with a checkpoint"
    summary = Summary(
        done.settings.cluster, done.period, advice, done.recording.is_simulated, Totals(done.settings.ledger)
    )
    own = Trial(done.period.end_ms)
    await _collect(done.bus, done.settings, done.scratch, summary, own, done.letters)
    done.letters.close()
    (done.scratch / ADVICE).write_bytes(msgspec.json.format(msgspec.json.encode(advice.items)) + b"\n")
    summary.notes += [*notes, *_skipped(done.letters), *last_notes]
    write_report(summary, await gather(done, summary, own, progress), done.scratch / REPORT)
    for name in OUTPUTS:
        shutil.move(done.scratch / name, out / name)
    return summary


async def advice_of(bus: Bus, settings: Settings) -> Advice | None:
    """From the last fold's checkpoint, of a replay or of a running Fallow. None if there is none."""
    checkpoint = await ConsolidationStage.saved(bus, settings.topics(), 0)
    return checkpoint.fold.advisor.advice(checkpoint.fold.cluster) if checkpoint else None


async def _collect(
    bus: Bus, settings: Settings, folder: Path, summary: Summary, own: Trial, letters: Letters
) -> None:
    topics, decode_event = settings.topics(), msgspec.json.Decoder(Event).decode
    for name, sources in ((EVENTS, topics.events), (JOBS, [topics.jobs])):
        timed = [each for topic in sources async for some in _each_once(bus, topic) for each in some]
        # Each topic is in time order already, and the sort keeps that order within a minute.
        timed.sort(key=itemgetter(0))
        with (folder / name).open("wb", _BUFFER_BYTES) as events:
            for _, value in timed:
                events.write(value + b"\n")
                summary.add_event(event := decode_event(value))
                if settings.policies:
                    own.add(event)
    with (folder / LEDGER).open("w", _BUFFER_BYTES, encoding="utf-8", newline="") as file:
        ledger, decode = ReplayLedger(file, summary.totals), msgspec.json.Decoder(LedgerEvent | Repeat).decode
        remarks = []
        async for some in _each_once(bus, topics.ledger):
            for _, value in some:
                ledger.take(message := decode(value))
                summary.consolidations.launches.add(message)
                remarks += [message.data] if isinstance(message, LedgerRemark) else []
        ledger.finish()
    summary.notes += notes_over(remarks)
    async for some in _each_once(bus, topics.dead_letters):
        for _, value in some:
            letters.add(msgspec.json.decode(value, type=DeadLetter))


class _Identified(msgspec.Struct):
    id: str = ""  # a `Repeat` has none, and comes only on a bus that delivers once
    type: str = ""
    time: str = ""


async def _each_once(bus: Bus, topic: str) -> AsyncIterator[list[tuple[str, bytes]]]:
    """With their times. Those of one type come in time order, so only the newest minute's ids are kept."""
    newest: dict[str, tuple[str, set[str]]] = {}
    decode = msgspec.json.Decoder(_Identified).decode
    async for messages in read_topic(bus, topic):
        once = []
        for message in messages:
            head = decode(message.value)
            if head.type not in newest or head.time > newest[head.type][0]:
                newest[head.type] = head.time, set()
            time, seen = newest[head.type]
            if not head.id or (head.time == time and head.id not in seen):
                seen.add(head.id)
                once.append((time, message.value))
        yield once


def _notes(recording: Recording) -> list[str]:
    counts = recording.counts
    notes = [
        f"Read GPU samples: {counts.samples:,}. "
        f"Kubernetes objects and events: {len(recording.observations.found):,}. "
        f"Karpenter lines: {len(recording.karpenter):,}."
    ]
    if not recording.gpu_nodes:
        notes.append(
            "The ledger is empty, because no Node with GPUs exists in the period. Kubernetes says who holds "
            "what: add the output of `kubectl get nodes,pods -A -o json` to the recording."
        )
    else:
        notes += unused_prices(recording)
    if counts.dropped_values:
        notes.append(f"Values dropped as out of range: {counts.dropped_values:,}.")
    if counts.unplaced:
        notes.append(f"GPU samples dropped for having no known node: {counts.unplaced:,}.")
    return notes + unread_notes(counts.unread)


def _skipped(letters: Letters) -> list[str]:
    if not letters.count:
        return []
    return [f"Skipped as unusable: {letters.count:,}, listed in {DEAD_LETTERS}. The first:", *letters.first]
