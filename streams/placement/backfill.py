"""What could run on a waiting job's fragments without delaying it."""

import numpy as np

from schemas.events.stranded import Backfill
from streams.placement.capacity import Capacity
from streams.placement.diagnosis import Diagnosis
from streams.placement.gangs import Gang, PlacementAttempt, Seats, place

_MOST_DOMAINS = 100  # that are named, so that an event stays small


def backfill(diagnosis: Diagnosis, planned: PlacementAttempt | None, emptied: Capacity) -> Backfill:
    """Keeps clear where the plan puts the job, or else the domain with most free that could ever hold it."""
    layout, free = emptied.layout, diagnosis.fragments.by_node
    placed: list[tuple[Gang, Seats]] = []
    if planned:
        placed = planned.placed
    elif gang := diagnosis.nearest:
        domains = gang.domains(layout, gang.required_depth)
        seats = place(emptied, gang, -domains.total(free)[domains.of_node] * (free.max() + 1) - free)
        placed = [*diagnosis.attempt.placed, (gang, seats)] if seats else []

    keep_clear, open_to_others = [], np.ones(len(free), dtype=bool)
    for gang, seats in placed:
        domains = gang.domains(layout, gang.required_depth or len(gang.levels))
        kept = np.zeros(len(domains.first_node), dtype=bool)
        kept[domains.of_node[list(seats)]] = True
        open_to_others &= ~kept[domains.of_node]
        keep_clear += [layout.labels_of(node, domains.path) for node in domains.first_node[kept].tolist()]
    spare = free[open_to_others]
    return Backfill(
        gpus=int(spare.sum()),
        largest_pod_gpus=int(spare.max(initial=0)),
        keep_clear=keep_clear[:_MOST_DOMAINS],
    )
