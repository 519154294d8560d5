"""Counts the events of 2,000 stranded pods over half an hour: `python -m benchmarks.stranded`.

The cluster is simulated. Each minute one pod ends and three small ones start, so the free GPUs keep changing.
"""

import random
import time
from collections import Counter

import msgspec

from common.times import MINUTE_MS
from schemas.events.stranded import StrandedEvent
from schemas.records.lifecycle import Pool
from schemas.records.objects import BoundPod, FleetRules, NodeInfo, PendingPod, Removed
from schemas.records.scheduling import GPU, HOSTNAME, Needs
from streams.folds.fleet.fold import FleetFold

NODES, PENDING, MINUTES = 200, 2000, 30
_START_MS = 1_790_002_800_000


def main() -> None:
    chance, fold, names = random.Random(0), FleetFold(), iter(range(10**9))
    running: list[BoundPod] = []
    free = {f"node-{number:03}": 8 for number in range(NODES)}

    def named(prefix: str, time_ms: int) -> dict:
        name = f"{prefix}-{next(names)}"
        return {"time_ms": time_ms, "uid": name, "name": name, "namespace": "lab"}

    def start(node: str, gpus: int, time_ms: int) -> BoundPod:
        free[node] -= gpus
        needs = Needs({GPU: gpus, "pods": 1})
        running.append(BoundPod(**named("running", time_ms), node=node, needs=needs, recreated=True))
        return running[-1]

    room, pools = {GPU: 8, "pods": 110}, {GPU: Pool(8, 8)}
    records = [FleetRules(time_ms=_START_MS, cluster="lab")]
    records += [
        NodeInfo(
            time_ms=_START_MS, uid=n, name=n, labels={HOSTNAME: n}, allocatable=room, cards=8, pools=pools
        )
        for n in free
    ]
    records += [start(node, gpus, _START_MS) for node in list(free) for gpus in (1, 2, 2)]
    records += [
        PendingPod(**named("waiting", _START_MS), needs=Needs({GPU: 8, "pods": 1})) for _ in range(PENDING)
    ]
    counts, size, began = Counter(), 0, time.process_time()
    for start_ms in range(_START_MS, _START_MS + MINUTES * MINUTE_MS, MINUTE_MS):
        running.remove(gone := chance.choice([pod for pod in running if free[pod.node] + pod.needs.gpus < 8]))
        free[gone.node] += gone.needs.gpus
        records.append(
            Removed(time_ms=start_ms, of="resident", uid=gone.uid, name=gone.name, namespace="lab")
        )
        records += [start(chance.choice([n for n in free if free[n]]), 1, start_ms) for _ in range(3)]
        numbered = [msgspec.structs.replace(each, sequence=place) for place, each in enumerate(records)]
        for event in (each for each in fold.step(start_ms, numbered) if isinstance(each, StrandedEvent)):
            counts[type(event).__name__] += 1
            size += len(msgspec.json.encode(event))
        records = []
    seconds = (time.process_time() - began) / MINUTES
    print(f"{PENDING:,} simulated pods that wait on {NODES} nodes for {MINUTES} minutes: {dict(counts)}")
    print(f"  {counts.total():,} events, {size / 1e6:.1f} MB, {seconds:.2f} s of CPU a minute")


if __name__ == "__main__":
    main()
