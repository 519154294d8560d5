"""Simulated events of the ledger topic, settled as the folds settle them."""

from msgspec.structs import asdict

from common.ids import derive_id
from common.times import HOUR_MS, MINUTE_MS, format_time, parse_time
from schemas.events.ledger import (
    CHARGE,
    Adjustment,
    Correction,
    Ending,
    Entry,
    Hour,
    LedgerCorrection,
    LedgerEnding,
    LedgerHour,
    LedgerNode,
    LedgerStatement,
    NodeLabels,
    Statement,
)
from schemas.records.fleet import NodeTerms, Tenant
from schemas.records.prices import Price
from schemas.settings.ledger import Assignment, Whose
from sinks.ledger.adjust import adjust
from sinks.ledger.booking import book
from sinks.ledger.close import DOUBTS, Request, close_month
from sinks.ledger.dimensions import dimensions_of
from sinks.ledger.reattribute import by_order
from sinks.ledger.report import build_report
from sinks.ledger.selection import Selection
from sinks.ledger.verify import verify
from streams.folds.fleet.statements import settle
from streams.folds.node.open_hour import Books

START = "2026-09-17T14:00:00Z"


def tenant(pod="a", team="red", namespace="lab", **more):
    return Tenant(f"uid-{pod}", namespace, pod, team, **{"workload": f"Job/{pod}"} | more)


def terms(node="n1", price="1.006", cards=3, **more):
    """`price` is a Price, a number of USD as text, or None."""
    price = Price(price, "USD", "config", name="a rule") if isinstance(price, str) else price
    described = {
        "provider_id": f"aws:///us-east-1a/i-{node}",
        "capacity_type": "on-demand",
        "instance_type": "g5.12xlarge",
        "region": "us-east-1",
        "node_pool": "gpu",
        "gpu_model": "A10G",
    }
    return NodeTerms(f"uid-{node}", cards, 1, price, **described | more)


def statement(
    minutes=60, *, start=START, node="n1", cluster="lab", team="red", held=None, provisional=None, **more
):
    """By default a node of three cards, one of which a pod holds idle. The rest of its cards are free.

    `held` lists (tenant, state, cards). It is provisional unless it lasts to the end of the hour.
    """
    start_ms, own = parse_time(start), terms(node, **more)
    length_ms = round(minutes * MINUTE_MS)
    books = Books(start_ms)
    books.extend(own, start_ms, start_ms + length_ms)
    held = [(tenant(team=team), "idle", 1)] if held is None else held
    for holder, state, cards in held:
        books.add(own, holder, state, False, cards * length_ms)
    books.add(own, None, "free", False, (own.cards - sum(cards for *_, cards in held)) * length_ms)
    provisional = bool((start_ms + length_ms) % HOUR_MS) if provisional is None else provisional
    return settle(books.tally(0, cluster, node, provisional=provisional), [])


def event(record, time=None):
    kind = {Statement: LedgerStatement, Hour: LedgerHour, NodeLabels: LedgerNode, Ending: LedgerEnding}
    time = time or getattr(record, "period_end", START)
    return kind[type(record)](
        id=derive_id(record), source=f"/fallow/{record.cluster}", subject="", time=time, data=record
    )


def charge(
    what, cost, start="2026-10-01T00:00:00Z", *, team="", cost_centre="", cluster="lab", currency="USD"
):
    """Money with no GPU time, for a team or else the platform."""
    own_id, blank = derive_id(what, cost, start, team, cluster), statement(held=[]).entries[0]
    entry = Entry(
        **{name: "" if isinstance(value, str) else value for name, value in asdict(blank).items()}
        | {"id": own_id, "state": CHARGE, "gpu_seconds": "0", "cost": cost.lstrip("-"), "currency": currency}
        | {"workload": what, "team": team, "cost_centre": cost_centre}
        | dict.fromkeys(("node_hour_price", "price_source", "price_name", "purchase"))
    )
    is_credit, end = cost.startswith("-"), format_time(parse_time(start) + HOUR_MS)
    correction = Correction(
        summary="",
        id=own_id,
        statement_id=own_id,
        cluster=cluster,
        node="",
        period_start=start,
        period_end=end,
        reverses=[entry] * is_credit,
        books=[entry] * (not is_credit),
        adjustment=Adjustment(own_id, "charge", start, "finance", what),
        billing_month=None,
    )
    return LedgerCorrection(id=own_id, source=f"/fallow/{cluster}", subject="", time=start, data=correction)


def hour(start=START, statements=1, cluster="lab"):
    return Hour("", cluster, start, format_time(parse_time(start) + HOUR_MS), statements)


def watched(start, end, cluster="lab"):
    """Says that these hours were watched, and claims no statements for them."""
    return [hour(format_time(ms), 0, cluster) for ms in range(parse_time(start), parse_time(end), HOUR_MS)]


def labels(node="n1", since="2026-01-01T00:00:00Z", cluster="lab", **given):
    return NodeLabels("", cluster, node, f"uid-{node}", since, given)


def ending(pod, outcome, time=START, attempt=0, cluster="lab"):
    return event(Ending("", cluster, "lab", pod, f"uid-{pod}", attempt, outcome), time)


def booked(ledger, *items):
    """Books records or events, none of which may be refused."""
    events = [each if hasattr(each, "specversion") else event(each) for each in items]
    with ledger.writing() as connection:
        assert book(connection, ledger.calendar, events) == {}
    return ledger


def report_of(ledger, *by, month=None, start=None, end=None, clusters=(), **options):
    selection = Selection(month, start and parse_time(start), end and parse_time(end), clusters)
    with ledger.reading() as connection:
        return build_report(connection, ledger.calendar, selection, dimensions_of(by), **options)


def costs(ledger, *by, **options):
    """To the cent, as text, by the row's names joined with slashes."""
    return {"/".join(row.names): str(row.cost) for row in report_of(ledger, *by, **options).rows}


def lines_of(ledger, *columns):
    """The rows of the entries' view, by default whole, in a fixed order."""
    with ledger.reading() as connection:
        rows = connection.exec_driver_sql(f"SELECT {', '.join(columns) or '*'} FROM ledger_entries")
        return sorted(map(tuple, rows), key=repr)


def verdict_of(ledger, month=None):
    with ledger.reading() as connection:
        return verify(connection, ledger.calendar, Selection(month))


def closed(ledger, month="2026-09", **more):
    """Accepts all that is uncertain, unless told otherwise."""
    request = {"by": "finance", "now_ms": parse_time("2030-01-01"), "accept": DOUBTS} | more
    return close_month(ledger, Request(month, **request))


def adjusted(ledger, restate, kind="reattribute", month="2026-09", **more):
    adjustment = Adjustment(kind, kind, "2026-10-03T09:00:00Z", "finance", "a test")
    return adjust(ledger, Selection(month), adjustment, restate, **more)


def move(team, to, cost_centre=""):
    return by_order(Assignment(match=Whose(team=team), team=to), lambda *_: cost_centre)
