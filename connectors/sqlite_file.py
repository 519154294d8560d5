"""Readies a SQLite file whose format has a version."""

import sqlite3
from pathlib import Path
from typing import Literal

from schemas.errors import FallowError


def prepare(
    db: sqlite3.Connection,
    path: Path,
    format_version: int,
    schema: str,
    synchronous: Literal["FULL", "NORMAL", "OFF"],
) -> None:
    """`schema` is run on an older file, and must set its user_version. A newer file is left untouched."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > format_version:
        raise FallowError(f"{path} has format {version}, from a newer Fallow. Upgrade to open it.")
    db.execute("PRAGMA journal_mode = WAL")
    db.execute(f"PRAGMA synchronous = {synchronous}")
    if version < format_version:
        db.executescript(schema)
