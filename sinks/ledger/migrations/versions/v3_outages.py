"""Adds the gaps that connectors declare."""

from alembic import op
from sqlalchemy import BigInteger, Column, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "outages",
        Column("cluster", Text, primary_key=True),
        Column("source", Text, primary_key=True),
        Column("start_ms", BigInteger, primary_key=True),
        Column("end_ms", BigInteger, primary_key=True),
    )
