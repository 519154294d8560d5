"""Every test of the ledger runs on SQLite and on PostgreSQL."""

import shutil
from contextlib import ExitStack, closing
from itertools import count

import pytest

from sinks.ledger.exports.export import export
from sinks.ledger.exports.formats import FileFormat
from sinks.ledger.selection import Selection
from sinks.ledger.store import Ledger
from tests.sinks.ledger.reconciling import Desk

ALL = Selection()


@pytest.fixture(params=["sqlite", "postgresql"])
def new_location(request, tmp_path):
    """Gives a path or URL with no ledger at it yet."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgresql").new_schema
    numbers = count()
    return lambda: str(tmp_path / f"ledger-{next(numbers)}.db")


@pytest.fixture
def new_ledger(new_location):
    """Opens an empty ledger. Its `location` is what a command takes as --ledger."""
    with ExitStack() as stack:

        def new(time_zone=None):
            return stack.enter_context(closing(Ledger(new_location(), time_zone)))

        yield new


@pytest.fixture
def ledger(new_ledger):
    return new_ledger()


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def exported(out):
    def write(ledger, name, selection=ALL, wanted=None, *more, **options):
        export(ledger, selection, out / name, wanted and FileFormat(wanted), *more, **options)
        return out / name

    return write


@pytest.fixture
def desk(ledger, tmp_path):
    return Desk(ledger, tmp_path)


@pytest.fixture(scope="session")
def empty_ledger_file(tmp_path_factory):
    Ledger(path := tmp_path_factory.mktemp("empty") / "ledger.db").close()
    return path


@pytest.fixture
def sqlite_desk(empty_ledger_file, tmp_path):
    """For sums that no database has a part in."""
    with closing(Ledger(shutil.copy(empty_ledger_file, tmp_path))) as ledger:
        yield Desk(ledger, tmp_path)
