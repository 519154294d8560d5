"""The ledger's side of the join: when each instance was booked, before any stored bill changed it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import sqlalchemy as sql
from msgspec import Struct

from common.billing import Calendar
from common.interning import intern
from common.times import HOUR_MS, floor_to
from connectors.bills.instances import cloud_of_node, instance_of_node
from connectors.prices.labels import purchase_of
from schemas.events.invoices import Invoice
from schemas.events.ledger import Entry
from schemas.records.prices import Purchase
from sinks.ledger import tables
from sinks.ledger.adjust import unsettled
from sinks.ledger.amounts import instant_ms, microseconds_of, nanos_of
from sinks.ledger.gaps import Span
from sinks.ledger.lost import capacity_of
from sinks.ledger.rates import by_machine, replayed
from sinks.ledger.reconcile.result import WhyUnbilled
from sinks.ledger.selection import Selection, known_clusters
from sinks.ledger.stated import Stated, hour_pages, in_batches, read_finals, read_hours

_LATEST_NODES = 1000  # which tell the clouds that a cluster is on
_late_fields = attrgetter("provider_id", "instance_type", "capacity_type")


class Machine(NamedTuple):
    cluster: str
    node: str
    node_uid: str
    instance: str  # empty if the Node had no provider ID
    cloud: str
    instance_type: str
    capacity_type: str

    @property
    def purchase(self) -> Purchase:
        return purchase_of({"karpenter.sh/capacity-type": self.capacity_type})


class Stretch(Struct, gc=False):
    """One machine's part of one statement."""

    machine: Machine
    start_ms: int
    end_ms: int
    booked_ms: int
    seen_ms: int  # of that, what is no estimate
    currency: str  # empty if unpriced
    unbilled_nanos: int  # at its own price
    has_unstored_bill: bool = False  # that price is from a bill that an older Fallow did not keep
    # Set from the bills.
    ended_ms: int | None = None
    billed_nanos: dict[Invoice, int] | None = None  # each in its own currency
    purchase: Purchase = "on-demand"
    why_unbilled: WhyUnbilled = WhyUnbilled.NO_LINE

    def bill(self, invoice: Invoice, nanos: int) -> None:
        self.billed_nanos = self.billed_nanos or {}
        self.billed_nanos[invoice] = self.billed_nanos.get(invoice, 0) + nanos


class Cluster(NamedTuple):
    first_ms: int  # since when it is booked
    currency: str  # its latest; empty if it has had no price
    clouds: set[str]


@dataclass
class Booked:
    clusters: dict[str, Cluster]
    stretches: dict[tuple[str, str], Stretch] = field(default_factory=dict)  # by statement and node UID
    by_instance: defaultdict[str, list[Stretch]] = field(
        default_factory=lambda: defaultdict(list)
    )  # in order
    watched_ms: Counter[tuple[str, int]] = field(default_factory=Counter)  # by cluster and hour

    def unwatched_ms(self, cluster: str, start_ms: int, end_ms: int) -> int:
        hours_ms = range(start_ms, end_ms, HOUR_MS)
        return sum(max(0, HOUR_MS - self.watched_ms[cluster, hour_ms]) for hour_ms in hours_ms)


def known_instances(connection: sql.Connection) -> dict[str, str]:
    """With their clouds."""
    provider_ids = connection.scalars(sql.select(tables.machines.c.provider_id).distinct())
    return {instance_of_node(each): cloud_of_node(each) for each in provider_ids if each}


def unbilled_entries(hour: Stated) -> list[Entry]:
    """As they would be if no bill had been stored, with all other corrections."""
    if not any(step.follows_bills for step in hour.steps):
        return hour.entries
    found: list[Entry] = []
    last = max(at for at, step in enumerate(hour.steps) if not step.follows_bills)
    for step, before, after in islice(hour.history(), last + 1):
        if not step.follows_bills and (changed := replayed(found, before, after)) is not None:
            found = changed
    return found


def machine_of(hour: Stated, entries: list[Entry]) -> Machine:
    # A Node may get its provider ID and its labels some moments after it registers.
    provider_id, instance_type, capacity_type = map(max, zip(*map(_late_fields, entries), strict=True))
    identity = hour.cluster, hour.node, entries[0].node_uid, instance_of_node(provider_id)
    return Machine(*identity, cloud_of_node(provider_id), instance_type.lower(), capacity_type)


def read_booked(connection: sql.Connection, calendar: Calendar, span: Span) -> Booked:
    """Reads all clusters' hours, so that an hour's share does not depend on a selection."""
    booked, hours, machines = Booked(_clusters(connection)), tables.hours, dict[Machine, Machine]()

    def take(hour: Stated, unbilled: list[Entry] | None) -> bool:
        for uid, entries in by_machine(unbilled or []).items():
            machine = machine_of(hour, entries)
            stretch = booked.stretches[hour.id, uid] = _stretch(
                hour, machines.setdefault(machine, machine), entries
            )
            booked.by_instance[machine.instance].append(stretch)
        return unbilled is not None

    for page in hour_pages(connection, calendar, Selection(None, *span)):
        left = unsettled(connection, page, read_finals(connection, page), lambda it: take(it, it.unbilled))
        for hour in (hour for batch in in_batches(left) for hour in read_hours(connection, batch)):
            take(hour, unbilled_entries(hour))
    for stretches in booked.by_instance.values():
        stretches.sort(key=lambda each: (each.start_ms, each.machine))
    for row in connection.execute(hours.select().where(hours.c.start_ms.between(*span))):
        booked.watched_ms[row.cluster, floor_to(row.start_ms, HOUR_MS)] += row.end_ms - row.start_ms
    return booked


def _stretch(hour: Stated, machine: Machine, entries: list[Entry]) -> Stretch:
    own = (each for each in capacity_of(hour, entries) if each.node_uid == machine.node_uid)
    spans = [(instant_ms(each.start), instant_ms(each.end)) for each in own]
    spans = [(start, end) for start, end in spans if start < end] or [(hour.start_ms, hour.end_ms)]
    booked_ms, time = sum(end - start for start, end in spans), sum(map(microseconds_of, entries))
    # An unpriced hour keeps the currency that a bill has given it.
    priced = (each for each in (*entries, *hour.entries) if each.node_uid == machine.node_uid)
    return Stretch(
        machine,
        start_ms=min(start for start, _ in spans),
        end_ms=max(end for _, end in spans),
        booked_ms=booked_ms,
        seen_ms=booked_ms
        * sum(microseconds_of(each) for each in entries if not each.estimated)
        // max(1, time),
        currency=intern(max(entry.currency or "" for entry in priced)),
        unbilled_nanos=sum(nanos_of(entry) or 0 for entry in entries),
        has_unstored_bill=any(entry.price_source == "bill" for entry in entries),
    )


def _clusters(connection: sql.Connection) -> dict[str, Cluster]:
    postings, rollups, hours, entries = tables.postings, tables.rollups, tables.hours, tables.entries
    found = {}
    for name in known_clusters(connection):
        nodes = connection.execute(
            sql.select(sql.func.min(postings.c.start_ms), sql.func.max(postings.c.key))
            .where(postings.c.cluster == name, postings.c.node != "")
            .group_by(postings.c.node)
        ).all()
        watched_ms = connection.scalar(
            sql.select(sql.func.min(hours.c.start_ms)).where(hours.c.cluster == name)
        )
        provider_ids = (
            sql.select(tables.machines.c.provider_id)
            .join_from(entries, tables.machines, entries.c.machine == tables.machines.c.key)
            .where(entries.c.posting.in_(sorted(key for _, key in nodes)[-_LATEST_NODES:]))
        )
        currency = (
            sql.select(rollups.c.currency)
            .where(rollups.c.cluster == name, rollups.c.currency != "", rollups.c.kind != "charge")
            .order_by(rollups.c.kind != "usage", rollups.c.usage_day.desc(), rollups.c.currency)
        )
        found[name] = Cluster(
            min(filter(None, [watched_ms, *(start_ms for start_ms, _ in nodes)]), default=0),
            connection.scalar(currency.limit(1)) or "",
            set(map(cloud_of_node, connection.scalars(provider_ids))),
        )
    return found
