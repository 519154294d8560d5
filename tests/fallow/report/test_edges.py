"""Reports of fleets with no prices, no samples or no GPUs, with odd names, and of great size."""

import re

from tests.fallow.report.reading import Report, number, outlines
from tests.support.objects import kube

DAY = 1440
LISTED = {"node.kubernetes.io/instance-type": "g5.xlarge"}


def hold(scene, node, percent, end=60, **more):
    scene.node(node, **more)
    scene.pod(f"ml/{node}", node)
    scene.gpu(node, 0, f"ml/{node}", percent, end=end, every=1)


def test_with_no_prices_it_speaks_of_time(scene):
    scene.config["prices"] = []
    hold(scene, "idle", 0)
    hold(scene, "busy", 90)
    report = Report(scene.replay())
    assert (
        report.headline
        == "GPUs that did little or no work took 1.0 GPU-hours: 50% of the 2.0 GPU-hours in 1 hour."
    )
    assert not re.search("USD|None(?! was)|Cost,", report.source)


def test_a_few_priced_nodes_do_not_speak_for_the_fleet(scene):
    scene.config["prices"] = []
    hold(scene, "listed", 90, labels=LISTED)
    hold(scene, "own", 0, cards=3)
    report = Report(scene.replay())
    assert "75% of the 4.0 GPU-hours" in report.headline
    costs = {name: row["Cost, USD"] for name, row in report.rows("states").items()}
    assert costs == {"Busy": "≈1.01", "Idle": "unpriced", "Free": "unpriced", "Total": "≈1.01*"}


def test_list_prices_are_owned_up_to_under_the_headline(scene):
    scene.config["prices"] = []
    hold(scene, "listed", 0, labels=LISTED)
    report = Report(scene.replay())
    assert "cost 1.01 USD: 100%" in report.headline
    assert (
        report.root.find(".//header/p[@class='faint']").text
        == "All of the cost is estimated from list prices."
    )


def test_what_was_not_measured_is_not_called_waste(scene):
    scene.node("n1")
    scene.pod("ml/a", "n1")
    report = Report(scene.replay())
    assert report.headline == "GPU use was not measured for 100% of the 1.00 USD spent in 1 hour."
    assert [figure for figure, _ in report.tiles.values()] == ["Unknown", "0 USD", "0", "Unknown"]
    assert "Idle share" not in report.text("teams")


def test_with_no_gpus_it_says_why(scene):
    scene.gpu("n1", 0, "ml/a", 0, end=5)
    report = Report(scene.replay())
    assert (report.headline, report.tiles) == ("No GPU time was booked.", {})
    assert "no Node with GPUs" in report.text("notes")


def test_a_period_of_seconds(scene):
    hold(scene, "n1", 0)
    report = Report(scene.replay(start=10.25, end=10.75))
    assert report.headline.endswith("in 30 seconds.")
    assert list(report.pod_charts()) == ["ml/n1"]


def test_names_stay_text_and_nothing_is_fetched(scene):
    markup = '"><img src=x onerror=alert(1)></svg><script>x</script>{{7*7}}'
    scene.config["policies"] = [{"match": {"labels": {"team": markup}}, "reclaim_after": "20m"}]
    scene.node("n1", 2)
    scene.pod("ml/a", "n1", labels={"team": markup}, owner=scene.add(kube("v1", "<b>Kind", "ml/<i>owner")))
    scene.pod("ml/b", "n1", labels={"team": "\u202egnol" + "g" * 100_000})
    scene.gpu("n1", 0, "ml/a", 0)
    scene.gpu("n1", 1, "ml/b", 0)
    report = Report(scene.replay())
    assert all(markup in report.text(section) for section in ("teams", "pods", "policies"))
    assert "ml/<i>owner" in report.text("details")
    assert r"\u202egnol" in report.text("teams")
    assert len(report.source) < 50_000
    elements = list(report.root.iter())
    assert not {each.tag for each in elements} & {"script", "img", "b", "link", "iframe"}
    assert all(each.get("href", "#").startswith("#") and "src" not in each.attrib for each in elements)
    assert set(re.findall(r"url\((.)", report.source)) == {"#"}


def test_a_large_fleet_gets_as_many_rows_as_a_small_one_and_they_still_add_up(scene):
    for index in range(120):
        scene.node(f"n{index}")
        scene.pod(f"ml/p{index}", f"n{index}", labels={"team": f"team-{index}"})
        scene.gpu(f"n{index}", 0, f"ml/p{index}", 0, end=20, every=1)
    report = Report(scene.replay(20))
    for section in ("teams", "pods"):
        *rows, rest, total = report.rows(section).items()
        assert (len(rows), rest[0]) == (15, f"105 other {section}")
        assert (
            sum(number(row["Cost, USD"]) for _, row in [*rows, rest]) == number(total[1]["Cost, USD"]) == 40
        )
    assert len(report.pod_charts()) == 6
    assert len(report.source) < 60_000


def test_the_longest_period(scene):
    scene.node("n1", 4)
    scene.pod("ml/a", "n1", start=300 * DAY, end=300 * DAY + 60)
    scene.gpu("n1", 0, "ml/a", 0, start=300 * DAY, end=300 * DAY + 60, every=1)
    report = Report(scene.replay(400 * DAY))
    assert (
        report.headline
        == "GPUs that did little or no work cost 38,400 USD: 100% of the 38,400 USD spent in 400 days."
    )
    assert "14:30" in [each.text for each in report.pod_charts()["ml/a"].iter("text")]
    assert len(report.source) < 40_000


def test_a_pod_that_moves_keeps_one_chart_and_its_neighbours_stay_out_of_it(scene):
    scene.node("n1", 2)
    scene.node("n2")
    scene.pod("ml/neighbour", "n1")
    scene.gpu("n1", 1, "ml/neighbour", 100, every=1)
    for node, start, end, percent in (("n1", 0, 20, 0), ("n2", 40, 60, 60)):
        scene.pod("ml/book-0", node, start=start, end=end)
        scene.gpu(node, 0, "ml/book-0", percent, start=start, end=end, every=1)
    (chart,) = Report(scene.replay()).pod_charts().values()
    assert outlines(chart, "mean", 60) == [[(0, 0), (20, 0)], [(40, 60), (60, 60)]]


def test_the_same_history_gives_the_same_bytes(scene):
    hold(scene, "n1", 0)
    assert Report(scene.replay()).source == Report(scene.replay()).source
