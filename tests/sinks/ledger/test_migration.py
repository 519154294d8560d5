"""A ledger of the released format opens with the same figures, on either database."""

import shutil
from contextlib import closing

import sqlalchemy as sql

from sinks.ledger import store
from tests.connectors.bills.simulated import cur
from tests.formats.stores import FIXTURES
from tests.sinks.ledger.reconciling import Desk, line
from tests.sinks.ledger.statements import adjusted, costs, lines_of, move, verdict_of


def test_the_released_ledger_keeps_its_figures_and_takes_a_bill(new_location, tmp_path, monkeypatch):
    shutil.unpack_archive(FIXTURES / "ledger-v3.zip", tmp_path / "released")
    location = new_location()
    with monkeypatch.context() as patch:
        patch.setattr(store, "REVISION", "3")
        patch.setattr("sinks.ledger.report.remarks_in", lambda *_: ())  # that format has none
        with (
            closing(store.Ledger(tmp_path / "released" / "ledger.db")) as released,
            closing(store.Ledger(location)) as old,
        ):
            with released.reading() as source, old.writing() as target:
                (found := sql.MetaData()).reflect(source)
                for table in found.sorted_tables:
                    rows = [row._asdict() for row in source.execute(table.select())]
                    if rows and table.name not in ("alembic_version", "calendar", "outbox"):
                        target.execute(table.insert(), rows)
            before = [(*each, "") for each in lines_of(old)], costs(old, "month", "team", "kind")
    with closing(store.Ledger(location)) as ledger:
        assert before[0] and (lines_of(ledger), costs(ledger, "month", "team", "kind")) == before
        assert (verdict_of(ledger).faults, verdict_of(ledger).unexplained) == ([], [])
        assert costs(ledger, "person").keys() == {"(unattributed)", "(platform)"}
        # The correction's entries must be known as those of the tenants that are already there.
        assert adjusted(ledger, move("red", "blue")).corrected and verdict_of(ledger).faults == []
        desk = Desk(ledger, tmp_path)
        desk.give([cur("-1", instance="", kind="Credit"), line("2", 14, node="N2")])
        assert ("charge", "") in lines_of(ledger, "state", "outcome")
