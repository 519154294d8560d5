"""What could run on a waiting job's fragments without delaying it."""

import numpy as np

from schemas.events.stranded import Backfill
from streams.placement.capacity import Capacity
from streams.placement.diagnosis import Diagnosis
from streams.placement.gangs import Gang, Seats, place

_MOST_DOMAINS = 100  # that are named, so that an event stays small


def likeliest_seats(diagnosis: Diagnosis, emptied: Capacity) -> list[tuple[Gang, Seats]]:
    """For a job with no plan: in the domain with most free that could ever hold it."""
    if not (gang := diagnosis.nearest):
        return []
    free, domains = diagnosis.fragments.by_node, gang.domains(emptied.layout, gang.required_depth)
    seats = place(emptied, gang, -domains.total(free)[domains.of_node] * (free.max() + 1) - free)
    return [*diagnosis.attempt.placed, (gang, seats)] if seats else []


def backfill(diagnosis: Diagnosis, placed: list[tuple[Gang, Seats]]) -> Backfill:
    """Keeps clear the domains where the job would be placed."""
    layout, free = diagnosis.attempt.left.layout, diagnosis.fragments.by_node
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
