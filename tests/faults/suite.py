"""Runs scenarios side by side, and tells what they injected and compared."""

import asyncio
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from statistics import median

from fallow.demo.recording import write_demo
from tests.faults import recovery
from tests.faults.day import Day
from tests.faults.run import Run


async def run_suite(tracks, folder, seed, limit_seconds=recovery.LIMIT_SECONDS):
    """A track is scenarios that run one after another, each with how often to inject each fault."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))  # most only wait for a server
    recording, reading = cache(lambda: write_demo(folder / "day")), asyncio.Lock()
    read = cache(lambda partitions: Day(*recording(), partitions))

    copies = Counter()

    async def days(partitions):
        async with reading:
            return await asyncio.to_thread(read, partitions)

    async def carry_out(scenario, counts):
        copies[scenario] += 1
        run = Run(name := f"{scenario.__name__}-{copies[scenario]}", folder / name, seed, limit_seconds)
        try:
            async with run.stack:
                await scenario(run, days, counts)
        except Exception:
            run.failures.append(traceback.format_exc())
        for evidence in run.evidence:
            run.compared += evidence.sizes()
            run.failures += evidence.differences()
        run.note(f"ended with {len(run.failures)} failures\n{report([run])}")
        return run

    async def follow(track):
        return [await carry_out(scenario, counts) for scenario, counts in track]

    return [*chain(*await asyncio.gather(*map(follow, tracks)))]


def report(runs):
    injected, in_flight = (
        sum((getattr(run, key) for run in runs), Counter()) for key in ("injected", "in_flight")
    )
    seconds = {kind: [each for run in runs for each in run.recoveries[kind]] for kind in injected}
    rows = [(kind, count, in_flight[kind], seconds[kind]) for kind, count in sorted(injected.items())]
    rows.append(("All", injected.total(), in_flight.total(), [*chain(*seconds.values())]))
    lines = [f"{'Fault':<56}{'Injected':>9}{'In flight':>11}{'Median s':>10}{'Longest s':>11}"]
    lines += [
        f"{kind:<56}{count:>9}{met:>11}{median(times or [0]):>10.0f}{max(times, default=0):>11.0f}"
        for kind, count, met, times in rows
    ]
    if stops := [each for run in runs for each in run.stop_seconds]:
        lines.append(f"While a peer was silent, SIGTERM ended a role in at most {max(stops):.0f} s.")
    for run in runs:
        verdict = (
            f"FAILED, see {run.folder}" if run.failures else "equal to the replay, and the ledger verifies"
        )
        lines += ["", f"{run.name}, after {run.injected.total()} faults: {verdict}"]
        lines += [f"  {count:>9,} {what}" for what, count in run.compared.items()]
        lines += [f"  {count:>9,} exits of {why}" for why, count in sorted(run.exits.items())]
        lines += [f"  {text}" for text in (*run.remarks, *run.failures)]
    return "\n".join(lines)
