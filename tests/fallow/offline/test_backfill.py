"""An audit books a real Prometheus's history in the ledger."""

import json
from contextlib import closing
from urllib.request import Request

import pytest

from common.errors import FallowError
from common.times import format_time
from sinks.ledger.store import Ledger
from tests.fallow.offline.stores import audit, stored
from tests.sinks.ledger.statements import costs, verdict_of
from tests.support.processes import free_ports, open_url
from tests.support.prometheus import run_prometheus
from tests.support.scene import at, ms


def test_it_books_what_prometheus_saw_once_and_leaves_a_silence_as_a_gap(scene, start_prometheus):
    def is_in_silence(line):
        return line.startswith("kube_") and ms(70) <= float(line.rpartition(" ")[2]) * 1000 < ms(100)

    path = scene.folder / "ledger.db"
    scene.config |= {"ledger": {"file": str(path)}, "state_dir": str(scene.folder / "state")}
    scene.node("n1", 2)
    scene.pod("lab/a", "n1", labels={"team": "red"})
    scene.gpu("n1", 0, "lab/a", lambda minute: 80 * (minute < 30), end=120)
    url = start_prometheus("\n".join(x for x in stored(scene, 120).split("\n") if not is_in_silence(x))).url

    assert "Would book 2 node-hours" in audit(scene, url, 120, "--backfill", "--dry-run").printed
    with closing(Ledger(path)) as ledger:
        assert costs(ledger, "team") == {}
        for _ in range(2):
            audit(scene, url, 120, "--backfill")
            assert costs(ledger, "team", "state") == {
                "red/busy": "0.50",
                "red/idle": "0.98",
                "(platform)/free": "1.49",
            }
        verdict = verdict_of(ledger)
    assert (verdict.faults, verdict.gaps) == (
        [],
        [f"lab was not watched from {format_time(ms(70) - 1)} to {at(101)}"],
    )


def test_a_history_that_prometheus_calls_partial_is_reported_and_not_booked(scene, tmp_path_factory):
    path, folder = scene.folder / "ledger.db", tmp_path_factory.mktemp("prometheus")
    scene.config |= {"ledger": {"file": str(path)}, "state_dir": str(scene.folder / "state")}
    scene.node("n1")
    scene.pod("lab/a", "n1")
    scene.gpu("n1", 0, "lab/a", 80, end=60)
    with run_prometheus(folder, stored(scene, 60)) as server:
        store = {"url": f"http://127.0.0.1:{free_ports(1)[0]}", "read_recent": True}
        (folder / "prometheus.yml").write_text(json.dumps({"remote_read": [store]}))
        open_url(Request(f"{server.url}/-/reload", method="POST")).close()
        for more in ["--dry-run"], []:
            with pytest.raises(FallowError, match=f"nothing was booked.* partial.*{store['url']}"):
                audit(scene, server.url, 60, "--backfill", *more)
        assert not any((scene.folder / "audit").iterdir())
        assert "may have left samples out" in audit(scene, server.url, 60).printed
    with closing(Ledger(path)) as ledger:
        assert costs(ledger, "team") == {}
