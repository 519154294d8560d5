"""Folds a minute of all the nodes that have a routine, as columns.

Python then spends a few steps on each node and held card, and none on a sample.
"""

from collections import defaultdict
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

from schemas.columns import Floats, Ints
from schemas.fleet import Found
from schemas.lifecycle import Rules
from schemas.samples import HIGHEST_VALUE, SIGNALS, Scrape
from schemas.times import MINUTE_MS
from streams.folds.gist import ABSENT, ACTIVITY_SCALE, Gists, gists_of
from streams.folds.node_state import NodeState
from streams.folds.routine import BUSY, QUIET, STRONG, WORKED, Routine
from streams.folds.usage import Meter
from streams.folds.window import MINUTE_BYTES, pack


class Turn(NamedTuple):
    node: str
    state: NodeState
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
    counts = [turn.routine.device_count for turn in turns]
    firsts = np.array([0, *accumulate(counts[:-1])])  # each node's first column
    cube = _cube(turns)
    tables = dict(zip(SIGNALS, cube, strict=True))
    has_same_signals = ((cube >= 0) == (cube[:, :1] >= 0)).all(axis=(0, 1))
    is_fit = np.logical_and.reduceat(has_same_signals, firsts)
    energy_mj = tables["energy_mj"]
    rises = (np.diff(energy_mj, axis=0) > 0).all(axis=0) | (energy_mj[0] < 0)
    is_rising = np.logical_and.reduceat(rises, firsts)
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
    watts, events, high = of_tracks.peak_power_watts.tolist(), {}, 0
    for (node, state, routine, scrapes), has_risen in zip(turns, is_rising.tolist(), strict=True):
        state.read(routine, scrapes, is_rising=has_risen)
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
    packed = [turn.routine.standing for turn in turns]
    for scrapes in zip(*(turn.scrapes for turn in turns), strict=True):
        packed += [scrape.values for scrape in scrapes]
    rows = np.frombuffer(b"".join(packed), "<f8").reshape(1 + len(turns[0].scrapes), -1, len(SIGNALS))
    cube = np.ascontiguousarray(rows.transpose(2, 0, 1))
    return np.where((cube >= 0) & (cube <= HIGHEST_VALUE), cube, ABSENT)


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
