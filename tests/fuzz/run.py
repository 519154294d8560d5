"""Fuzzes each parser with fresh seeds: `make fuzz`. An input is fixed by its target and its seed."""

import argparse
import logging
import secrets
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy

from common.errors import FallowError
from tests.fuzz import file_targets as files
from tests.fuzz import record_targets as records
from tests.fuzz import text_targets as texts
from tests.fuzz.mutation import Mutator
from tests.fuzz.slack_target import slack_buttons

HANG_CPU_SECONDS = 10  # an input takes a fraction of one

TARGETS = {
    each.__name__: each
    for each in (
        texts.exposition,
        texts.prometheus_answers,
        texts.karpenter_log,
        texts.sharing_annotations,
        texts.quantities,
        texts.selectors,
        texts.durations,
        texts.times,
        files.config,
        files.rate_card_csv,
        files.rate_card_xlsx,
        files.bills,
        files.nccl_tests,
        files.node_and_job_lists,
        files.recordings,
        slack_buttons,
        records.kubernetes_objects,
        records.control,
        records.batch_envelopes,
    )
} | records.BATCHES


class Hang(BaseException):
    """No handler in the product may take it for bad input."""


@contextmanager
def _cpu_limit():
    def stop(*_):
        raise Hang(f"still running after {HANG_CPU_SECONDS} CPU-seconds")

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, HANG_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def attempt(name, seed):
    """Returns "accepted" or "refused". Anything raised is a finding."""
    mutator = Mutator(f"{name} {seed}")
    try:
        with TemporaryDirectory() as folder, _cpu_limit(), numpy.errstate(all="raise", under="ignore"):
            return "accepted" if TARGETS[name](mutator, Path(folder)) else "refused"
    except (Exception, Hang) as error:
        # From a fold, even a clear error is a finding: the worker would meet it again at each start.
        if isinstance(error, FallowError) and TARGETS[name].__module__ == files.__name__:
            return "refused"
        error.add_note(
            "\n".join([f"make fuzz ARGS='{name} --first-seed {seed} --seconds 0'", *mutator.edits])
        )
        raise


def fuzz(name, first_seed, seconds):
    """Shows only the first finding from each line of code, or for each field that a decoder names."""
    counts, places, until = Counter(), set(), time.process_time() + seconds
    for seed in count(first_seed):
        try:
            counts[attempt(name, seed)] += 1
        except (Exception, Hang) as error:
            counts["findings"] += 1
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = frame.filename, frame.lineno, str(error).partition(" - at ")[2][-12:]
            if place not in places:
                places.add(place)
                traceback.print_exception(error, limit=-4, file=sys.stdout, chain=False)
        if time.process_time() >= until:
            break
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"all, or some of: {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=30, help="of CPU time, for each target")
    parser.add_argument("--first-seed", type=int, default=secrets.randbelow(10**12))
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    logging.disable()

    totals = Counter()
    for name in options.targets or TARGETS:
        totals += (counts := fuzz(name, options.first_seed, options.seconds))
        print(f"{name}: {counts.total():,} inputs, {dict(sorted(counts.items()))}", flush=True)
    print(f"{totals.total():,} inputs from seed {options.first_seed}, with {totals['findings']:,} findings")
    return totals["findings"] > 0


if __name__ == "__main__":
    sys.exit(main())
