"""Statements for tests: a node of three cards, one of which a pod holds idle."""

from msgspec.structs import replace

from schemas.fleet import Tenant
from schemas.lifecycle import Node, Pool
from schemas.prices import Price
from streams.folds.books import Books, terms_of
from streams.folds.statements import settle
from tests.support.scene import ms


def statement(minutes=60, *, node="n1", team="red", price="1.006"):
    """Provisional unless it covers the hour."""
    price = Price(price, "USD", "config") if price else None
    pools = {"gpu": Pool(3, 3)}
    terms = terms_of(
        Node(
            time_ms=0, node=node, uid="u", cards=3, card_slices=7, pools=pools, schedulable=True, price=price
        )
    )
    books, card_ms = Books(ms(0)), terms.parts_per_card * (ms(minutes) - ms(0))
    books.extend(terms, ms(0), ms(minutes))
    books.add(terms, Tenant("p", "lab", "a", team), "idle", False, card_ms)
    books.add(terms, None, "free", False, 2 * card_ms)
    made = settle(books.tally(0, "lab", node, provisional=minutes < 60), [])
    return replace(made, summary="", entries=sorted(made.entries, key=lambda entry: entry.id))
