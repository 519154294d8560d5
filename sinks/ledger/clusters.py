"""The clusters that share a ledger, and how far each has got."""

import sqlalchemy as sql

from sinks.ledger.tables import hours, rollups


def known_clusters(connection: sql.Connection) -> dict[str, int]:
    """By name: the instant up to which each has sent all of its statements, or 0."""
    passed_ms = dict.fromkeys(connection.scalars(sql.select(rollups.c.cluster).distinct()), 0)
    latest = sql.select(hours.c.cluster, sql.func.max(hours.c.end_ms)).group_by(hours.c.cluster)
    return dict(sorted((passed_ms | dict(connection.execute(latest).all())).items()))
