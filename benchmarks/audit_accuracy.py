"""Compares audits of a simulated autoscaled fleet with the truth: python -m benchmarks.audit_accuracy"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.audit import START_MS, measure, prometheus
from tests.support.autoscaled import Amounts, AutoscaledFleet
from tests.support.default_stack import load
from tests.support.victoria_metrics import flush, run_victoria_metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=36)
    parser.add_argument("--hours", type=int, default=7 * 24)
    options = parser.parse_args()
    fleet = AutoscaledFleet(START_MS, options.hours, options.nodes)
    with tempfile.TemporaryDirectory() as scratch:
        first, second, out = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3))
        with prometheus(first) as prometheus_url, run_victoria_metrics(second) as victoria_url:
            load([prometheus_url, victoria_url], fleet.stack)
            flush(victoria_url)
            for name, url in ("Prometheus", prometheus_url), ("VictoriaMetrics", victoria_url):
                print(f"{name}: {measure(url, options.hours, out)}")
                found, truth = Amounts.of_ledger(out / "ledger.csv"), fleet.truth
                for key in ("all", "held", "idle"):
                    hours, cost = (
                        _beside(found.hours[key], truth.hours[key]),
                        _beside(found.cost[key], truth.cost[key]),
                    )
                    print(f"{name}, {key}: GPU-hours {hours}, USD {cost}")


def _beside(found: float, truth: float) -> str:
    return f"{found:,.1f} of {truth:,.1f} ({found / truth - 1:+.3%})"


if __name__ == "__main__":
    main()
