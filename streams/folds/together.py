"""Folds a minute of all the nodes that have a routine, as columns.

Python then spends a few steps on each card and node, and none on arithmetic.
"""

from collections import defaultdict
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

from schemas.columns import SIGNALS, Floats, Ints
from schemas.fleet import Found
from schemas.lifecycle import Rules
from schemas.samples import Scrape
from schemas.times import MINUTE_MS
from streams.folds.gist import ACTIVITY_SCALE, Gists, gists_of, table_of
from streams.folds.routine import BUSY, QUIET, STRONG, WORKED, Routine
from streams.folds.usage import Meter
from streams.folds.window import MINUTE_BYTES, pack


class Turn(NamedTuple):
    node: str
    routine: Routine
    scrapes: list[Scrape]  # oldest first, and such as the routine expects


def fold_together(
    turns: list[Turn], start_ms: int, rules: Rules, meter: Meter | None
) -> dict[str, list[Found]]:
    """The events of each node that was folded. One whose signals have changed is left as it was."""
    alike: dict[int, list[Turn]] = defaultdict(list)
    for turn in turns:
        alike[len(turn.scrapes)].append(turn)
    events: dict[str, list[Found]] = {}
    for group in alike.values():
        events |= _fold(group, start_ms, rules, meter)
    return events


def _fold(turns: list[Turn], start_ms: int, rules: Rules, meter: Meter | None) -> dict[str, list[Found]]:
    counts = [len(turn.routine.devices) for turn in turns]
    firsts = np.array([0, *accumulate(counts[:-1])])  # each node's first column
    cube = _cube(turns)
    tables = dict(zip(SIGNALS, cube, strict=True))
    has_same_signals = ((cube >= 0) == (cube[:, :1] >= 0)).all(axis=(0, 1))
    is_fit = np.logical_and.reduceat(has_same_signals, firsts)
    energy_mj = tables["energy_mj"]
    is_rising = np.logical_and.reduceat((np.diff(energy_mj, axis=0) > 0).all(axis=0), firsts)
    edges_ms = [[start_ms, *(each.time_ms for each in turn.scrapes), start_ms + MINUTE_MS] for turn in turns]
    gists = gists_of(tables, np.repeat(np.diff(edges_ms).T, counts, axis=1))

    turns = list(compress(turns, is_fit))
    firsts, is_rising = firsts[is_fit], is_rising[is_fit]
    if not turns:
        return {}
    routines = [turn.routine for turn in turns]
    columns = _columns([each.track_devices for each in routines], firsts)
    thresholds = np.concatenate([each.track_thresholds for each in routines])
    of_tracks = Gists._make(each[columns] for each in gists)
    minutes, moods = pack(of_tracks, thresholds), _moods(of_tracks, thresholds, rules)
    watts, last = of_tracks.peak_power_watts.tolist(), cube[:, -1].copy()
    events, high = {}, 0
    for (node, routine, scrapes), first, rises in zip(
        turns, firsts.tolist(), is_rising.tolist(), strict=True
    ):
        routine.standing = last[:, first : first + len(routine.devices)]
        routine.read(scrapes, is_rising=rises)
        low, high = high, high + len(routine.track_devices)
        own = minutes[low * MINUTE_BYTES : high * MINUTE_BYTES], watts[low:high], moods[low:high]
        events[node] = routine.take(*own, start_ms + MINUTE_MS)
    if meter:
        columns = _columns([each.row_devices for each in routines], firsts)
        levels = [gists.activity_ms[columns], np.full(len(columns), MINUTE_MS), gists.memory_mib[columns]]
        meter.read_many([each.scales for each in routines], np.array(levels, float).T)
    return events


def _cube(turns: list[Turn]) -> Floats:
    """By signal, scrape and device. The first scrape is what stands from the minute before."""
    rounds = [
        table_of([reading.values for scrape in scrapes for reading in scrape.readings])
        for scrapes in zip(*(turn.scrapes for turn in turns), strict=True)
    ]
    return np.stack([np.hstack([turn.routine.standing for turn in turns]), *rounds], axis=1)


def _columns(devices: list[Ints], firsts: Ints) -> Ints:
    """From each node's own numbers for its devices."""
    columns: Ints = np.concatenate(devices) + np.repeat(firsts, list(map(len, devices)))
    return columns


def _moods(gists: Gists, thresholds: Floats, rules: Rules) -> bytes:
    worked = gists.peak >= thresholds
    is_enough = gists.activity_ms >= np.rint(thresholds * ACTIVITY_SCALE).astype(np.int64) * MINUTE_MS
    moods = BUSY * (gists.peak >= rules.threshold) + WORKED * worked
    moods += STRONG * (worked & is_enough & ~gists.is_at_rest) + QUIET * ~(worked | is_enough)
    return moods.astype(np.uint8).tobytes()
