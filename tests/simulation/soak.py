"""Runs seed after seed until enough pod-hours have been simulated: `make soak`."""

import argparse
import sys
from collections import Counter

from tests.simulation.run import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pod-hours", type=int, default=100_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--hours", type=int, default=24, help="simulated for each seed")
    options = parser.parse_args()

    totals, seed, violations = Counter(), options.first_seed, 0
    while totals["pod-hours"] < options.pod_hours:
        counts, found = simulate(seed, options.hours)
        totals += counts
        violations += len(found)
        print(f"seed {seed}: {totals['pod-hours']:,} pod-hours so far", *found, sep="\n", flush=True)
        seed += 1
    print(f"\nSimulated, with seeds {options.first_seed} to {seed - 1} of {options.hours} hours each:")
    for name, count in [*sorted(totals.items()), ("violations", violations)]:
        print(f"{count:>12,}  {name}")
    return violations > 0


if __name__ == "__main__":
    sys.exit(main())
