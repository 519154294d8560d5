"""The report of one simulated fleet, against its ledger, its backtest, and sums worked out by hand."""

import json
from decimal import Decimal

import pytest

from tests.fallow.backtest.backtests import answer_of, arguments_of
from tests.fallow.report.reading import Report, number, outlines
from tests.support.objects import kube
from tests.support.scene import Scene
from tests.support.traps import API

MINUTES = 360
CENT, TENTH = Decimal("0.01"), Decimal("0.1")
HUB = {"component": "singleuser-server"}


def working(*spells):
    return lambda minute: 80 * any(first <= minute < last for first, last in spells)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Eight cards at 1.37 an hour, which leaves every sum something to round."""
    scene = Scene(tmp_path_factory.mktemp("fleet"))
    scene.config["prices"] = [{"gpu_hour": 1.37}]
    scene.config["policies"] = [{"match": {"framework": "serving"}, "reclaim_after": "30m"}]

    def hold(name, kind, team, percent, sampled=((0, MINUTES),), labels=None):
        scene.node(name)
        owner = kind and scene.add(kube(API[kind], kind, f"ml/{name}"))
        scene.pod(f"ml/{name}", name, owner=owner, labels={"team": team} | (labels or {}))
        for start, end in sampled:
            scene.gpu(name, 0, f"ml/{name}", percent, start=start, end=end, every=1)

    hold("book", "Notebook", "vision", working((0, 20)))
    hold("hub", None, "vision", working((0, 40)), labels=HUB)
    hold("job", "Job", "speech", working((0, 60), (200, MINUTES)))
    hold("web", "Deployment", "search", working((100, 110)))
    hold("gappy", "Deployment", "search", working((0, 60), (120, 300)), sampled=((0, 59), (120, MINUTES)))
    hold("steady", "Job", "speech", working((7, MINUTES)))
    scene.node("empty", 2)
    return scene


@pytest.fixture(scope="module")
def result(scene):
    return scene.replay(MINUTES)


@pytest.fixture(scope="module")
def report(result):
    return Report(result)


def test_the_headline(report):
    # Of 2,880 GPU-minutes, 720 were free and 340 + 320 + 140 + 350 + 60 + 7 idle.
    assert (
        report.headline == "GPUs that did little or no work cost 44 USD: 67% of the 66 USD spent in 6 hours."
    )
    assert {name: figure for name, (figure, _) in report.tiles.items()} == {
        "pods": "28 USD",
        "stranded": "16 USD",
        "nodes": "2",
        "policies": "2.74 USD",
    }


@pytest.mark.parametrize(
    ("section", "count", "selects"),
    [
        ("states", 4, lambda name: {"state": name.lower()}),
        ("teams", 4, lambda name: {"pod": ""} if name == "(platform)" else {"team": name}),
        ("pods", 6, lambda name: {"state": "idle", "pod": name.removeprefix("ml/")}),
    ],
)
def test_each_row_is_the_ledgers_and_the_rows_add_up(report, result, section, count, selects):
    rows = report.rows(section)
    total = rows.pop("Total")
    assert len(rows) == count
    for name, row in rows.items():
        seconds = sum(Decimal(each["gpu_seconds"]) for each in result.where(**selects(name)))
        assert abs(number(row["Cost, USD"]) - result.cost(**selects(name))) < CENT
        assert abs(number(row["GPU-hours"]) - seconds / 3600) < TENTH
    for column in ("Cost, USD", "GPU-hours"):
        assert sum(number(row[column]) for row in rows.values()) == number(total[column])


def test_the_tables_agree_with_each_other(report, result):
    states, teams, pods = map(report.rows, ("states", "teams", "pods"))
    assert (
        number(states["Total"]["Cost, USD"]) == number(teams["Total"]["Cost, USD"]) == round(result.cost(), 2)
    )
    assert states["Idle"]["Cost, USD"] == teams.pop("Total")["Idle, USD"] == pods["Total"]["Cost, USD"]
    assert sum(number(row["Idle, USD"]) for row in teams.values()) == number(states["Idle"]["Cost, USD"])
    assert sum(number(row["Share"]) for row in states.values()) == 200


def test_policies_have_the_figures_of_a_backtest(scene, report):
    consenting = {
        "match": {"labels": HUB},
        "warn_after": "2h",
        "reclaim_after": "4h",
        "evict_bare_pods": True,
    }
    (scene.folder / "consenting.yaml").write_text(json.dumps([consenting]))
    columns = answer_of(*arguments_of(scene, MINUTES), "--policies", scene.folder / "consenting.yaml")[
        "columns"
    ]
    suggested, rules = report.rows("suggested"), columns["suggested"]["rules"]
    pairs = [
        (suggested["Model servers"], rules["serving"]),
        (suggested["Notebooks"], rules["notebooks"]),
        (suggested["Training jobs"], rules["training"]),
        (suggested["Total"], columns["suggested"]["total"]),
        (suggested["More, if pods with no owner may be stopped"], columns["consenting"]["total"]),
        (report.rows("own")["Total"], columns["config"]["total"]),
    ]
    for row, tally in pairs:
        assert int(row["Warnings"]) == tally["notices"] + tally["warnings"] > 0
        assert int(row["Stopped or moved"]) == tally["reclaim"]["decisions"]
        assert abs(number(row["Released, USD"]) - Decimal(tally["released"]["cost"])) < CENT


def test_serving_is_only_told_and_a_stop_that_woke_is_owned_up_to(report):
    outcomes = {name: list(row.values())[2:5] for name, row in report.rows("suggested").items()}
    assert outcomes["Model servers"][::2] == ["0", "0.0"]
    assert outcomes["Notebooks"] == ["1", "0 of 1", "1.7"]  # from minute 260
    assert outcomes["Training jobs"] == ["1", "1 of 1", "0.3"]  # from minute 180 to 200
    assert "50% woke again within an hour" in report.tiles["policies"][1]
    assert "Left alone, as nothing would start them again: Pod ml/hub." in report.text("policies")


def test_a_job_that_hardly_paused_is_no_offender(report):
    assert list(report.pod_charts()) == ["ml/web", "ml/book", "ml/hub", "ml/job", "ml/gappy"]
    assert report.rows("pods")["ml/steady"]["Of its time"] == "2%"


def test_a_pods_chart_shows_its_samples_and_breaks_where_there_were_none(report):
    assert outlines(report.pod_charts()["ml/gappy"], "mean", MINUTES) == [
        [(0, 80), (60, 80)],
        [(120, 80), (300, 80), (300, 0), (360, 0)],
    ]


def test_the_fleets_chart_counts_from_zero_to_all_its_gpus(report):
    (outline,) = outlines(report.part("states").find(".//svg"), "free", MINUTES)
    assert set(outline) == {(0, 0), (0, 8), (360, 8), (360, 0)}


def test_it_says_how_much_of_the_fleet_was_ever_needed(report):
    # In the first hour 20 + 40 + 60 + 60 + 53 of 480 GPU-minutes were busy.
    assert "more than 49% of the fleet's GPU time busy or unmeasured. Pods held at most 75%." in report.text(
        "nodes"
    )
