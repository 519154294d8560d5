"""Puts every part of a node's cards into exactly one state, for one stretch of time.

Shares of a card are counted in whole parts, so nothing is rounded here.
"""

from schemas.fleet import Tenant
from schemas.ledger import State
from schemas.lifecycle import Pool, Rules
from streams.folds.attribution import Track
from streams.folds.books import Books
from streams.folds.occupancy import Stay, Stretch, standby_reason


def book(books: Books, stretch: Stretch, tracks: dict[str, list[Track]], rules: Rules) -> None:
    node, terms, length_ms = stretch.node, stretch.terms, stretch.end_ms - stretch.start_ms
    books.extend(terms, stretch.start_ms, stretch.end_ms)

    def parts_of(pool: Pool) -> int:
        return terms.parts_per_card * (pool.slices or node.card_slices) // (node.card_slices * pool.replicas)

    left = node.cards * terms.parts_per_card
    unheld = {resource: pool.allocatable for resource, pool in node.pools.items()}

    # Pods can claim more than there is, when the next is bound before the last is seen to end.
    def precedence(stay: Stay) -> tuple[bool, bool, int, str]:
        measured = any(track.spans for track in tracks[stay.pod.uid])
        return stay.estimated, not measured, stay.pod.bound_ms, stay.pod.uid

    for pod, estimated in sorted(stretch.stays, key=precedence):
        tenant = Tenant(pod.uid, pod.namespace, pod.name, pod.team, pod.workload)
        quiet: State = "standby" if standby_reason(pod, stretch.start_ms) else "idle"
        estimated = estimated or stretch.estimated
        for track in tracks[pod.uid]:
            parts = min(left, track.units * parts_of(node.pool(track.resource)))
            left -= parts
            unheld[track.resource] = unheld.get(track.resource, 0) - track.units
            measured_ms = track.measured_ms(stretch.start_ms, stretch.end_ms)
            state: State = "busy" if track.peak >= rules.threshold else quiet
            books.add(terms, tenant, state, estimated, parts * measured_ms)
            books.add(terms, tenant, "unmeasured", estimated, parts * (length_ms - measured_ms))

    offered = sum(max(0, unheld[resource]) * parts_of(pool) for resource, pool in node.pools.items())
    free = min(left, offered) if node.schedulable else 0
    books.add_free(terms, stretch.estimated, free, stretch.start_ms, stretch.end_ms)
    books.add(terms, None, "unavailable", stretch.estimated, (left - free) * length_ms)
