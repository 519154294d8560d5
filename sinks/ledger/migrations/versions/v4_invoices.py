"""Adds the stored bills and their tie-outs, undoing, charges, budgets' crossings and remarks on nodes."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Text, false

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("adjustments", Column("undoes", Text))
    op.add_column("adjustments", Column("follows_bills", Boolean, nullable=False, server_default=false()))
    op.create_table(
        "bill_pieces",
        Column("content_id", Text, primary_key=True),
        Column("piece", Integer, primary_key=True),
        Column("pieces", Integer, nullable=False),
        Column("packed", LargeBinary, nullable=False),
    )
    op.create_table(
        "reconciliations",
        Column("id", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("record", Text, nullable=False),
    )
    op.create_table(
        "budget_crossings", Column("id", Text, primary_key=True), Column("cluster", Text, nullable=False)
    )
    op.create_table(
        "node_remarks",
        *(Column(name, Text, primary_key=True) for name in ("cluster", "node_uid", "kind", "about")),
        *(Column(name, BigInteger, primary_key=True) for name in ("since_ms", "until_ms")),
        Column("node", Text, nullable=False),
    )
    _give_charges_no_outcome()


def _give_charges_no_outcome() -> None:
    """The view is changed in place, so that on PostgreSQL its grants and the views over it stay."""
    connection, name = op.get_bind(), "ledger_entries"
    if connection.dialect.name == "sqlite":
        found = connection.exec_driver_sql(f"SELECT sql FROM sqlite_master WHERE name = '{name}'")
        create = found.scalar_one().replace("'unavailable'", "'unavailable', 'charge'")
        connection.exec_driver_sql(f"DROP VIEW {name}")
    else:
        query = connection.exec_driver_sql(f"SELECT pg_get_viewdef('{name}')").scalar_one()
        create = f"CREATE OR REPLACE VIEW {name} AS {query}"
        create = create.replace("'unavailable'::text", "'unavailable'::text, 'charge'::text")
    connection.exec_driver_sql(create)
