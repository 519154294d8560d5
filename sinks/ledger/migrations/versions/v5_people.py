"""Adds the person, whom older entries do not know, and the packs."""

import re

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, Text

from sinks.ledger.packs import pack_all

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("tenants", Column("person", Text, nullable=False, server_default=""))
    _show_the_person()
    op.create_table(
        "packs",
        Column("key", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("billing_month", "usage_day", "cluster", "kind")),
        Column("start_ms", BigInteger, nullable=False),
        Column("provisional", Boolean, nullable=False),
        Column("entries", Integer, nullable=False),
        Column("packed", LargeBinary, nullable=False),
        Index("packs_by_start", "start_ms"),
        Index("packs_by_month", "billing_month"),
    )
    pack_all(op.get_bind())


def _show_the_person() -> None:
    """As the view's last column, so that on PostgreSQL its grants and the views over it stay."""
    connection, name = op.get_bind(), "ledger_entries"
    if connection.dialect.name == "sqlite":
        found = connection.exec_driver_sql(f"SELECT sql FROM sqlite_master WHERE name = '{name}'")
        create = found.scalar_one()
        connection.exec_driver_sql(f"DROP VIEW {name}")
    else:
        query = connection.exec_driver_sql(f"SELECT pg_get_viewdef('{name}')").scalar_one()
        create = f"CREATE OR REPLACE VIEW {name} AS {query}"
    connection.exec_driver_sql(re.sub(r"cost_nanos(?=\s+FROM)", "cost_nanos, tenants.person", create))
