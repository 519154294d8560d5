"""Holds the advice for pools against an exact solver, and times it: python -m benchmarks.pools"""

import argparse
import random
import time
from collections import Counter

from tests.streams.advice.periods import Period
from tests.streams.advice.random_pools import nodes_missed


def simulated(gpus, hours, job_minutes):
    """Nodes of 8 cards, about half held. One node in ten has an idle server of 4 cards."""
    chance, period, pods = random.Random(0), Period(), 0
    for number in range(gpus // 8):
        period.node(node := f"n{number}", 8)
        for lane, cards in enumerate((4, 2, 1, 1)):
            is_idle, start = number % 10 == lane == 0, chance.uniform(-1, 1) * job_minutes / 60
            while start < hours:
                length = 2 * hours if is_idle else chance.uniform(0.5, 1.5) * job_minutes / 60
                span = {"start": 0 if is_idle else max(0, start), "end": max(0, start) + length}
                pods += 1
                period.pod(f"p{pods}", node, cards, cpu=4 * cards, working=0 if is_idle else None, **span)
                start = span["end"] + chance.uniform(0, 2) * job_minutes / 60
    return period, pods


def cpu_seconds(work):
    began = time.process_time()
    return work(), round(time.process_time() - began, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pools", type=int, default=200, help="random pools to solve exactly")
    parser.add_argument("--pool-nodes", type=int, default=10, help="the most in one of those")
    parser.add_argument("--gpus", type=int, default=1000)
    parser.add_argument("--hours", type=int, default=7 * 24)
    parser.add_argument("--job-minutes", type=float, nargs="*", default=[180])
    options = parser.parse_args()
    missed = Counter(nodes_missed(seed, options.pool_nodes) for seed in range(options.pools))
    print(
        f"pools, by the nodes that the solver could spare beyond the advice: {dict(sorted(missed.items()))}"
    )
    for job_minutes in options.job_minutes:
        measure(*simulated(options.gpus, options.hours, job_minutes), options.hours)


def measure(period, pods, hours):
    _, gathering = cpu_seconds(lambda: period.run(hours))
    advice, advising = cpu_seconds(lambda: period.advisor.advice(period.cluster))
    period.advisor.history.forget_before(0)
    period.advisor.pools_due_ms = 0
    _, daily = cpu_seconds(
        lambda: period.advisor._review(period.cluster, "lab", period.advisor.history.until_ms)
    )
    _, hourly = cpu_seconds(
        lambda: period.advisor._review(period.cluster, "lab", period.advisor.history.until_ms)
    )
    counts = [
        (each.nodes, each.nodes_with_advice, each.evidence.peak_held_gpus)
        for each in advice.items
        if each.nodes
    ]
    print(
        f"{pods:,} simulated pods. CPU seconds: gathering {gathering}, advice {advising}, a running Fallow's "
        f"daily review {daily} and hourly {hourly}. Nodes today, with advice, and peak GPUs: {counts}"
    )


if __name__ == "__main__":
    main()
