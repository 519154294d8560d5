"""Simulated recordings, whose answers can be worked out by hand. A card costs 1 an hour."""

import json
from decimal import Decimal

import pytest

from common.errors import FallowError
from tests.fallow.backtest.backtests import HOURLY, answer_of, arguments_of, run, story
from tests.streams.folds.fleet.reclaim.cast import running
from tests.support.objects import kube
from tests.support.scene import Scene
from tests.support.traps import API


def hold(scene, name, percent=0, *, end=None, sampled=200, **metadata):
    """A pod on a node of its own."""
    node = name.rpartition("/")[2]
    scene.node(node)
    scene.pod(name, node, end=end, **metadata)
    scene.gpu(node, 0, name, percent, end=min(end or sampled, sampled), every=1)


def busy_from(first, last=1000):
    return lambda minute: 90 if first <= minute < last else 0


@pytest.fixture(scope="module")
def fates(tmp_path_factory):
    scene = Scene(tmp_path_factory.mktemp("fates"))
    scene.config["policies"] = [HOURLY]
    hold(scene, "ml/forgotten")
    hold(scene, "ml/just-in-time", busy_from(119))
    hold(scene, "ml/just-after", busy_from(120))
    hold(scene, "ml/one-request", lambda minute: 6 if minute == 70 else 90 * (minute > 75))
    hold(scene, "ml/ends", end=90)
    hold(scene, "ml/exporter-dies", sampled=79)
    hold(scene, "ml/late", lambda minute: 0 if 81 <= minute < 150 else 90)
    hold(scene, "ml/heeds-warning", busy_from(45))
    (scene.folder / "patient.yaml").write_text("- {reclaim_after: 130m, evict_bare_pods: true}")
    (scene.folder / "timid.yaml").write_text("policies: [{reclaim_after: 1h}]")
    files = [f"--policies={scene.folder / name}.yaml" for name in ("patient", "timid")]
    return scene, [*arguments_of(scene, 200), *files]


@pytest.fixture(scope="module")
def columns(fates):
    return answer_of(*fates[1])["columns"]


def test_what_became_of_each_decision(columns):
    assert story(columns["config"]) == [
        (60, "Pod ml/ends", "reclaim", "ended", 30),
        (60, "Pod ml/exporter-dies", "reclaim", "unknown", 20),
        (60, "Pod ml/forgotten", "reclaim", "stayed_idle", 140),
        (60, "Pod ml/just-after", "reclaim", "stayed_idle", 60),
        (60, "Pod ml/just-in-time", "reclaim", "woke", 59),
        (60, "Pod ml/one-request", "reclaim", "woke", 10),
        (141, "Pod ml/late", "reclaim", "too_late", 9),
    ]
    total = columns["config"]["total"]
    assert (total["warnings"], total["reclaim"]["woke_share"]) == (8, 2 / 5)
    assert Decimal(total["released"]["cost"]) == round(Decimal(328) / 60, 9)


def test_columns_differ_only_by_their_policies(columns):
    assert list(columns) == ["config", "patient", "timid", "suggested"]
    assert story(columns["patient"]) == [(130, "Pod ml/forgotten", "reclaim", "stayed_idle", 70)]
    (withheld,) = columns["timid"]["withheld"]
    assert (withheld["reason"], len(withheld["workloads"]), story(columns["timid"])) == ("bare_pod", 8, [])


def test_a_later_column_decides_as_a_replay_of_its_own_does(fates, columns):
    scene = Scene(fates[0].folder / "again")
    scene.events, scene.lines = fates[0].events, fates[0].lines
    scene.config["policies"] = [HOURLY | {"reclaim_after": "130m"}]
    planned = scene.replay(200).told("action.planned")
    assert [each["spell"] for each in planned] == [each["spell"] for each in columns["patient"]["decisions"]]


def test_the_text(fates):
    text = run(*fates[1][:-2]).stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"woke within an hour 2 (40%) -", "too near the end to judge 1 0"} <= set(lines)
    assert "Released USD 5.47 0.00" in lines
    worst = [line.split()[2] for line in lines if line.endswith(" min")]
    assert worst == ["ml/late", "ml/one-request", "ml/just-in-time"]
    assert "What a backtest cannot know" in lines


def test_overlapping_spells_count_once_and_underused_time_not_at_all(scene):
    scene.config |= {
        "policies": [{"share_after": "20m", "reclaim_after": "40m"}],
        "shared_pool": {"node_selector": {"pool": "shared"}},
    }
    for name, percent in (("idle", 0), ("light", lambda minute: 10 * (minute % 5 == 0))):
        hold(
            scene,
            f"ml/{name}",
            percent,
            sampled=100,
            owner=scene.add(kube("apps/v1", "Deployment", f"ml/{name}")),
        )
    column = answer_of(*arguments_of(scene, 100))["columns"]["config"]
    assert story(column) == [
        (20, "Deployment ml/idle", "share", "stayed_idle", 80),
        (20, "Deployment ml/light", "share", "stayed_idle", 0),
        (40, "Deployment ml/idle", "reclaim", "stayed_idle", 60),
    ]
    assert column["total"]["released"]["cost"] == "1.333333333"
    assert column["frameworks"] == {"serving": column["total"]}


def test_money_follows_each_pod_and_its_price(scene):
    scene.config["policies"] = [{"reclaim_after": "20m"}]
    scene.config["prices"] = [
        {"match": {"kubernetes.io/hostname": "leaves"}, "gpu_hour": 6},
        {"match": {"deal": "new"}, "gpu_hour": 60},
        {"match": {"kubernetes.io/hostname": "repriced"}, "gpu_hour": 12},
    ]
    job = scene.add(kube("batch/v1", "Job", "ml/ranks"))
    hold(scene, "ml/leaves", end=30, owner=job)
    hold(scene, "ml/repriced", sampled=50, owner=job)
    node = scene.events[-2]["object"]
    scene.see(
        45,
        "MODIFIED",
        node | {"metadata": node["metadata"] | {"labels": node["metadata"]["labels"] | {"deal": "new"}}},
    )
    hold(scene, "ml/unpriced", sampled=50, owner=scene.add(kube("apps/v1", "Deployment", "ml/web")))
    arguments = arguments_of(scene, 50)
    column = answer_of(*arguments)["columns"]["config"]
    costs = {name: tally["released"]["cost"] for name, tally in column["frameworks"].items()}
    assert costs == {"serving": None, "training": str(1 + 5 + 5)}
    assert column["total"]["released"]["unpriced_gpu_hours"] == 0.5
    assert {"11.00+", "unpriced"} <= set(run(*arguments).stdout.split())


def test_the_suggestion_spares_serving_and_data_and_can_be_pasted(scene):
    def owner(kind, name):
        return scene.add(kube(API[kind], kind, f"ml/{name}"))

    hold(scene, "ml/web", sampled=245, owner=owner("Deployment", "web"))
    hold(scene, "ml/job", sampled=245, owner=owner("Job", "job"))
    hold(scene, "ml/book", sampled=245, owner=owner("Notebook", "book"))
    hold(scene, "ml/hub", sampled=245, labels={"component": "singleuser-server"})
    hold(scene, "ml/scratch", sampled=245, owner=owner("Job", "scratch"))
    scene.events[-1]["object"]["spec"]["volumes"] = [{"name": "work", "emptyDir": {}}]
    arguments = arguments_of(scene, 245)
    (suggested,) = answer_of(*arguments)["columns"].values()
    assert [each[:2] for each in story(suggested)] == [(150, "Job ml/job"), (240, "Notebook ml/book")]
    assert suggested["frameworks"]["serving"]["notices"] == 1
    assert [each["reason"] for each in suggested["withheld"]] == ["bare_pod", "empty_dir"]

    pasted = run(*arguments).stdout.partition("to paste into the config\n")[2]
    config = "".join(f"{key}: {json.dumps(value)}\n" for key, value in scene.config.items())
    (scene.folder / "fallow.yaml").write_text(config + pasted)
    assert answer_of(*arguments)["columns"]["config"] == suggested | {"name": "config"}


def test_no_samples_is_an_error_and_not_a_harmless_policy(scene):
    scene.node("n1")
    with pytest.raises(FallowError, match="no GPU sample"):
        run(*arguments_of(scene, 5))


def test_caps_count_in_every_column_and_a_file_may_have_its_own(scene):
    scene.config |= {"policies": [HOURLY | {"reclaim_after": "20m"}], "max_exemption": "30m"}
    running(scene, "lab/a", annotations={"fallow/exempt": "mine"})
    files = {"same": {}, "longer": {"max_exemption": "50m"}, "spared": {"uncapped_namespaces": ["lab"]}}
    options = []
    for name, keys in files.items():
        (path := scene.folder / f"{name}.yaml").write_text(
            json.dumps({"policies": scene.config["policies"]} | keys)
        )
        options += ["--policies", path]
    columns = answer_of(*arguments_of(scene, 80), *options)["columns"]
    planned = [[each[0] for each in story(columns[name])] for name in ("config", *files)]
    assert planned == [[50], [50], [70], []]
