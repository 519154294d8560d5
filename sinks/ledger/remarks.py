"""The remarks on nodes that bear on a part of the ledger."""

from collections.abc import Iterator

import sqlalchemy as sql

from common.billing import Calendar
from common.times import LATEST_MS
from schemas.events.remarks import Remark
from sinks.ledger.selection import Selection
from sinks.ledger.tables import node_remarks


def remarks_in(
    connection: sql.Connection, calendar: Calendar, selection: Selection
) -> Iterator[tuple[str, Remark]]:
    """Each with its node. A card's fault changes no figure, and is left out."""
    start_ms, end_ms = selection.hours_ms(calendar)
    own = node_remarks.c
    query = (
        sql.select(own.node, own.kind, own.about)
        .where(own.kind != "fault", own.since_ms < (LATEST_MS if end_ms is None else end_ms))
        .where(own.cluster.in_(selection.clusters) if selection.clusters else sql.true())
        .group_by(own.cluster, own.node_uid, own.node, own.kind, own.about, own.since_ms)
        .having(sql.func.min(own.until_ms) > own.since_ms, sql.func.min(own.until_ms) > (start_ms or 0))
    )
    return ((node, Remark(kind, about)) for node, kind, about in connection.execute(query))
