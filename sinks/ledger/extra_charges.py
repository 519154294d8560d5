"""Money with no GPU time: a manual charge or credit, and what a bill leaves to the platform."""

from msgspec.structs import replace

from common.billing import Calendar
from common.ids import derive_id
from common.times import HOUR_MS
from schemas.events.ledger import CHARGE, Adjustment, Entry
from sinks.ledger.adjust import Change, correct
from sinks.ledger.amounts import money_text
from sinks.ledger.stated import Stated, stated_charges
from sinks.ledger.store import Ledger

_NOBODYS = Entry(
    id="",
    namespace="",
    pod="",
    team="",
    state=CHARGE,
    gpu_seconds="0",
    cost=None,
    currency=None,
    node_hour_price=None,
    price_source=None,
    estimated=False,
    workload="",
    pod_uid="",
    node_uid="",
    provider_id="",
    capacity_type="",
    instance_type="",
    region="",
    node_pool="",
    gpu_model="",
)


def charge_entry(what: str, nanos: int, currency: str, **described: str) -> Entry:
    return replace(_NOBODYS, workload=what, cost=money_text(nanos), currency=currency, **described)


def new_charge(charge_id: str, cluster: str, hour_ms: int, calendar: Calendar) -> Stated:
    month = calendar.month_of(hour_ms)
    return Stated(charge_id, cluster, "", hour_ms, hour_ms + HOUR_MS, month, month, [], [], [])


def book_charge(
    ledger: Ledger, cluster: str, hour_ms: int, entry: Entry, adjustment: Adjustment, *, dry_run: bool = False
) -> Change:
    """The same charge for the same day and reason is booked once."""
    charge_id, change = derive_id(cluster, hour_ms, entry), Change()
    with ledger.reading() if dry_run else ledger.writing() as connection:
        charge = stated_charges(connection, charge_id).get(charge_id)
        charge = charge or new_charge(charge_id, cluster, hour_ms, ledger.calendar)
        correct(connection, ledger.calendar, [(charge, [entry])], adjustment, change, dry_run=dry_run)
    return change
