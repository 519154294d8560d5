"""The GET routes, and `fallow demo --serve`."""

import json
import re
import signal

import pytest

from fallow.commands.demo import _dashboard_settings
from tests.fallow.dashboard.visits import visiting
from tests.support.command import eventually, fallow, running
from tests.support.processes import open_url


async def test_queries_are_read_and_bad_ones_refused(lab):
    async with visiting(lab.settings, lab.bus, lab.model) as visitor:
        _, answer = await visitor.get("/workloads?holding=true&sort=name&order=asc&page=2&page_size=2")
        assert [row["name"] for row in answer["workloads"]["rows"]] == ["s-0", "s-1"]
        _, answer = await visitor.get("/workloads/lab/Job/train?range=1h")
        assert answer["chart"]["gpu_percent"] == [70] * 60
        for path, status, cause in [
            ("/overview?range=2y", 400, "range"),
            ("/nodes?page_size=501", 400, "page_size"),
            ("/nodes?sort=__class__", 400, "sort"),
            ("/costs?month=2026-13", 400, "month"),
            ("/costs/export", 400, "month"),
            ("/pods/lab/nobody", 404, "no pod lab/nobody"),
            ("/workloads/lab/Job/nb", 404, "no Job lab/nb"),
        ]:
            refused, body = await visitor.get(path)
            assert (refused, cause in body["error"]) == (status, True), path


def test_the_demo_serves_a_simulated_fleet_and_leaves_nothing(tmp_path):
    log = tmp_path / "demo.log"
    with running(log, "demo", "--serve", "--listen", "127.0.0.1:0") as process:
        url = eventually(lambda: re.search(r"simulated fleet is at (\S+)\n", log.read_text()), "the URL")[1]
        overview, costs, waiting, stopped, coming = (
            json.load(open_url(f"{url}/api/v1/{path}"))
            for path in (
                "overview",
                "costs",
                "waiting",
                "workloads?status=reclaimed",
                "workloads?next=scheduled",
            )
        )
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert overview["freshness"]["simulated"]
    assert {each["status"] for each in overview["freshness"]["sources"]} == {"fresh"}
    assert sum(overview["cards"]["by_state"].values()) == pytest.approx(overview["cards"]["total"], abs=0.01)
    assert all(float(costs["totals"][0][name]) > 0 for name in ("cost", "released", "realised"))
    assert [step["pod"] for job in waiting["jobs"]["rows"] for step in job["stranded"]["unblock"]] == [
        "forecast-0"
    ]
    assert [row["can_restore"] for row in stopped["workloads"]["rows"]] == [True]
    assert "not_warned" not in {row["next"]["reason"] for row in coming["workloads"]["rows"]}
    assert list(tmp_path.iterdir()) == [log]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--listen", "127.0.0.1:0"], "--listen: it is for --serve"),
        (["--serve", "--out", "here"], "--out: --serve writes no files"),
        (["--serve", "--listen", "8470"], "--listen: must be HOST:PORT"),
    ],
)
def test_the_demo_refuses_options_that_do_not_fit(tmp_path, words, cause):
    done = fallow("demo", *words, cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr


def test_off_loopback_the_demo_needs_a_token_of_its_own():
    first, second = (_dashboard_settings("0.0.0.0:8470") for _ in range(2))
    assert first.anonymous_role() is None
    assert first.tokens["demo"].token != second.tokens["demo"].token
