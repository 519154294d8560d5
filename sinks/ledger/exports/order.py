"""Sorts text alike on both databases."""

import sqlalchemy as sql


def bytewise(connection: sql.Connection, text: sql.ColumnElement[str]) -> sql.ColumnElement[str]:
    """As Python sorts, whatever the database's locale."""
    return text.collate("C" if connection.dialect.name == "postgresql" else "BINARY")
