"""Sends one history through the folds, and has each set of policies decide on it."""

from collections.abc import AsyncIterator, Sequence

import msgspec
from rich.progress import Progress

from common.errors import FallowError
from common.times import format_time
from connectors.bus.reader import read_topic
from fallow.backtest.candidates import SUGGESTED, Candidate
from fallow.backtest.figures import Backtest, SetFigures, column_of
from fallow.backtest.rerun import Changes, bystanders, rerun
from fallow.backtest.trial import Trial
from fallow.offline.pipeline import Folded, Source, folded_here, ignored, past_the_end, unused_prices
from schemas.events.idle import Event
from schemas.events.ledger import LedgerStatement
from sinks.ledger.totals import Totals

CANNOT_KNOW = [
    "Whether the reaper would have acted. It checks the live cluster first, for the pod's CPU, disruption "
    "budgets, a delivered warning, its caps and its breaker, and may refuse or wait.",
    "What a warning or a reclaim would have changed. The history runs on as it did: nobody snoozes or "
    "restores, no waiting job gets the GPUs, and a workload that wakes and idles again is counted again.",
    "What would have been saved. Released GPUs cost the same until other work uses them or their node goes, "
    "and a shared pod still takes its part of a card.",
]


async def over_recording(source: Source, candidates: Sequence[Candidate], progress: Progress) -> Backtest:
    first, *others = candidates
    settings = first.settings
    async with folded_here(source, settings, progress) as done:
        _check(done)
        columns, totals = [await _column(first.name, done)], Totals()
        async for event in _events(done, done.settings.topics().ledger):
            if isinstance(event, LedgerStatement):
                totals.add(event.data)
        for candidate in progress.track(others, description="Comparing"):
            without = await bystanders(done, candidate.settings)
            trial = await rerun(done, Changes.of(done, candidate.settings, without))
            columns.append(column_of(candidate.name, trial))
    states = totals.overall.states
    held = sum(states[state].gpu_hours for state in ("busy", "idle", "standby", "unmeasured"))
    return Backtest(
        cluster=settings.cluster,
        source=str(source.folder),
        start=format_time(done.period.start_ms),
        end=format_time(done.period.end_ms),
        currency=settings.currency,
        held_gpu_hours=round(float(held), 6),
        idle_gpu_hours=round(float(states["idle"].gpu_hours), 6),
        unmeasured_gpu_hours=round(float(states["unmeasured"].gpu_hours), 6),
        columns=columns,
        suggested=SUGGESTED,
        notes=[*(note for each in candidates for note in each.notes), *_notes(source, done)],
        history_lacks=[],
        cannot_know=CANNOT_KNOW,
    )


async def _column(name: str, done: Folded) -> SetFigures:
    trial, topics = Trial(done.period.end_ms), done.settings.topics()
    for topic in (topics.idle_events, topics.action_events):
        async for event in _events(done, topic):
            trial.add(event)
    return column_of(name, trial)


async def _events(done: Folded, topic: str) -> AsyncIterator[Event]:
    decoder = msgspec.json.Decoder(Event)
    async for messages in read_topic(done.bus, topic):
        for message in messages:
            yield decoder.decode(message.value)


def _check(done: Folded) -> None:
    """Columns of zeros would read as policies that do no harm."""
    lacking = "Node with GPUs" if not done.recording.gpu_nodes else "GPU sample of a known node"
    if not (done.recording.gpu_nodes and done.recording.counts.samples):
        reason = f"no {lacking} was found from {done.period}, so there is nothing to judge."
        raise FallowError("\n".join([reason, *done.letters.first]))


def _notes(source: Source, done: Folded) -> list[str]:
    notes = [*unused_prices(done.recording), *done.letters.notes(), *ignored(source.folder, done.paths)]
    # A history's samples are not dated by the recording, and it tells of its own gaps.
    return notes if source.parsed else past_the_end(done.recording) + notes
