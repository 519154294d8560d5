"""Injects every kind of fault many times over, in several kinds of deployment side by side: `make faults`."""

import argparse
import asyncio
import logging
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.faults import accelerated, faults, live, live_silent, silent
from tests.faults.suite import report, run_suite

_ON_KAFKA = {
    faults.kill_worker: 7,
    faults.kill_ledger: 6,
    faults.freeze_worker: 4,
    faults.join_and_leave: 3,
    faults.stop_postgresql: 3,
    faults.restart_broker: 2,
    faults.give_wrong_password: 2,
}
_ON_THREE = {faults.lose_leader: 4, faults.fill_ledgers_disk: 6, faults.kill_worker: 2, faults.kill_ledger: 3}
_LIVE = [
    {
        live.kill_kubernetes: 6,
        live.kill_single_process: 2,
        live.restart_api_server: 2,
        live.compact_history: 2,
        live.restart_broker: 1,
    },
    {live.kill_dcgm: 8},
    {live.kill_karpenter: 12},
    {live.kill_dashboard: 12},
    {live.kill_reaper: 3},
    {live.kill_chat: 10},
]
_SILENT_KAFKA = {
    silent.one_kafka_connection: 7,
    silent.open_kafka_connections: 4,
    silent.all_kafka_connections: 3,
}
_SILENT_START = {silent.kafka_connection_at_start: 5, silent.start_before_broker: 2}
_SILENT_POSTGRESQL = {
    silent.one_postgresql_connection: 6,
    silent.open_postgresql_connections: 2,
    silent.all_postgresql_connections: 3,
}
# Some of these inject a second fault. Crashes cost CPU, so more of them at once would only slow each
# recovery. Silent connections cost waiting.
TRACKS = [
    [
        (accelerated.scram_and_postgresql, _ON_KAFKA),
        (accelerated.oauth, {faults.expire_token: 4, faults.kill_worker: 1}),
        (accelerated.no_broker, {faults.kill_single_process: 16, faults.fill_single_process_disk: 4}),
    ],
    [(live.real_time, _LIVE), (accelerated.three_brokers, _ON_THREE)],
    [
        (accelerated.behind_proxies, _SILENT_KAFKA | _SILENT_START),
        (accelerated.three_brokers_behind_proxies, _SILENT_KAFKA),
    ],
    [(accelerated.behind_proxies_with_tls, _SILENT_KAFKA | _SILENT_POSTGRESQL)] * 2,
    *[[(live_silent.real_time_silent, live_silent.LANES)]] * 2,
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    names = sorted({scenario.__name__ for track in TRACKS for scenario, _ in track})
    parser.add_argument("--only", action="append", choices=names)
    options = parser.parse_args()
    tracks = [[plan for plan in track if plan[0].__name__ in (options.only or names)] for track in TRACKS]

    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # the suite's own clients lose their brokers too
    folder, began = Path(tempfile.mkdtemp(prefix="fallow-faults-")), time.monotonic()
    print(f"Seed {options.seed}. Follow it with: tail -F {folder}/*/faults.log", flush=True)
    runs = asyncio.run(run_suite(tracks, folder, options.seed))
    print(f"\n{report(runs)}\n\nIt took {(time.monotonic() - began) / 60:.1f} minutes.")
    if not (failed := any(run.failures for run in runs)):
        shutil.rmtree(folder)
    return failed


if __name__ == "__main__":
    sys.exit(main())
