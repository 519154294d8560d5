"""Puts every part of a node's cards into exactly one state, for one stretch of time.

Shares of a card are counted in whole parts, so nothing is rounded here.
"""

from operator import attrgetter

from schemas.records.fleet import Tenant
from schemas.records.lifecycle import Pod, Pool, Rules
from schemas.records.scheduling import DRA_PREFIX
from streams.folds.node.attribution import Track
from streams.folds.node.occupancy import Stay, Stretch, standby_reason
from streams.folds.node.open_hour import Books
from streams.folds.node.shared_devices import place_on

_SPANS = attrgetter("spans")


def books_of(stretch: Stretch, tracks: dict[str, list[Track]], rules: Rules) -> Books:
    books = Books(stretch.start_ms)
    book(books, stretch, tracks, rules)
    return books


def book(books: Books, stretch: Stretch, tracks: dict[str, list[Track]], rules: Rules) -> None:
    start_ms, end_ms, node, terms, is_estimated, stays, _ = stretch
    books.extend(terms, start_ms, end_ms)

    length_ms, left = end_ms - start_ms, node.cards * terms.parts_per_card
    held: dict[str, int] = {}  # parts, by resource
    unit_parts = {resource: _unit_parts(pool, stretch) for resource, pool in node.pools.items()}

    # Pods can claim more than there is, when the next is bound before the last is seen to end.
    def precedence(stay: Stay) -> tuple[bool, bool, int, str]:
        pod, estimated = stay
        return estimated, not any(map(_SPANS, tracks[pod.uid])), pod.bound_ms, pod.uid

    for pod, estimated in sorted(stays, key=precedence) if len(stays) > 1 else stays:
        busy = still = unmeasured = 0  # parts times milliseconds
        for track in tracks[pod.uid]:
            unit = unit_parts.get(resource := track.resource) or _unit_parts(node.pool(resource), stretch)
            wanted = _claimed_parts(track, unit, pod.uid, stretch) if track.claimed else track.units * unit
            held[resource] = held.get(resource, 0) + wanted
            parts = wanted if wanted < left else left
            left -= parts
            measured_ms = track.measured_ms(start_ms, end_ms)
            busy_ms = track.busy_ms(measured_ms, rules.threshold)
            busy += parts * busy_ms
            still += parts * (measured_ms - busy_ms)
            unmeasured += parts * (length_ms - measured_ms)
        tenant, estimated = _tenant(pod), estimated or is_estimated
        if busy:
            books.add(terms, tenant, "busy", estimated, busy)
        if still:
            books.add(terms, tenant, "standby" if standby_reason(pod, start_ms) else "idle", estimated, still)
        if unmeasured:
            books.add(terms, tenant, "unmeasured", estimated, unmeasured)

    free = min(left, _parts_on_offer(stretch, unit_parts, held)) if left and node.schedulable else 0
    books.add_free(terms, is_estimated, free, start_ms, end_ms)
    books.add(terms, None, "unavailable", is_estimated, (left - free) * length_ms)


def _tenant(pod: Pod) -> Tenant:
    # An annotation can hold a NUL, for which the ledger would refuse the whole node's hour.
    person = pod.ownership.person.replace("\0", "\ufffd") if pod.ownership else ""
    workload = pod.booked_as or pod.workload
    return Tenant(pod.uid, pod.namespace, pod.name, pod.team, workload, pod.cost_centre, pod.attempt, person)


def _unit_parts(pool: Pool, stretch: Stretch) -> int:
    card_slices = stretch.node.card_slices
    return stretch.terms.parts_per_card * (pool.slices or card_slices) // (card_slices * pool.replicas)


def _claimed_parts(track: Track, unit_parts: int, uid: str, stretch: Stretch) -> int:
    held = 0
    for device in track.claimed:
        # The edges are rounded and not the sizes, so that the shares of a full device add up to it.
        whole, (start, end) = (
            stretch.terms.parts_per_card if device.share else unit_parts,
            place_on(device, uid, stretch.sharers),
        )
        held += round(end * whole) - round(start * whole)
    return held


def _parts_on_offer(stretch: Stretch, unit_parts: dict[str, int], held: dict[str, int]) -> int:
    plugin_parts = plugin_left = dra_parts = 0
    for resource, pool in stretch.node.pools.items():
        parts = pool.allocatable * unit_parts[resource]
        if resource.startswith(DRA_PREFIX):
            dra_parts += parts
        else:
            plugin_parts += parts
            plugin_left += max(0, parts - held.get(resource, 0))
    if not dra_parts:
        return plugin_left
    # DRA's pools are taken together, because a partition that is cut on demand comes out of a whole card.
    dra_held = sum(parts for resource, parts in held.items() if resource.startswith(DRA_PREFIX))
    if plugin_parts + dra_parts <= stretch.node.cards * stretch.terms.parts_per_card:
        return plugin_left + max(0, dra_parts - dra_held)
    # The two offer the same devices.
    return max(0, plugin_left - dra_held, dra_parts - sum(held.values()))
