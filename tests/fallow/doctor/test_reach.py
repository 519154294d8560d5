"""How many running GPU pods no rule reaches."""

from common.times import DAY_MS, format_time
from connectors.clock import now_ms
from tests.fallow.doctor.clinic import POLICY, old_pod
from tests.support.objects import kube, node


def test_pods_that_no_rule_matches_and_pods_that_are_older_than_theirs(check_cluster, cluster):
    cluster.create(node("n1", 8))
    web = cluster.create(kube("batch/v1", "Job", "default/tune", labels={"tier": "dev"}, spec=_job_spec()))
    cluster.create(old_pod("default/tune-0", "n1", owner=web))
    cluster.create(old_pod("default/other", "n1"))
    cluster.create(old_pod("default/no-gpu", "n1", {}))
    rule = POLICY | {"match": {"labels": {"tier": "dev"}}}

    found = check_cluster("kubernetes", policies=[rule])["policies"]
    assert (found.status, found.paste) == ("warning", "apply_to_running: true")
    assert found.summary.startswith(
        "No rule reaches 2 of 2 running GPU pods: none matches 1 (default/other), "
        "and 1 ran before the rule that matches (default/tune-0)."
    )
    rule["apply_to_running"] = True
    found = check_cluster("kubernetes", policies=[rule])["policies"]
    assert (found.status, found.subjects) == ("ok", ["default/other"])
    assert "each of the 2" in check_cluster("kubernetes", policies=[rule | {"match": {}}])["policies"].summary
    assert "no rule reaches the 2" in check_cluster("kubernetes")["policies"].summary


def test_what_the_caps_will_cut_short_and_what_nothing_ends(check_cluster, cluster):
    cluster.create(node("n1", 8))
    for name, annotations in {
        "forever": {"fallow/exempt": "mine"},
        "brief": {"fallow/exempt": "a demo", "fallow/exempt-until": format_time(now_ms() + DAY_MS)},
        "typo": {"fallow/snooze-until": "tomorrow"},
    }.items():
        cluster.create(old_pod(f"default/{name}", "n1", annotations=annotations))
    found = check_cluster("kubernetes", policies=[POLICY], max_exemption="7d")["policies.caps"]
    cut, endless = found.summary.split(". No cap or date")
    assert "1 protection" in cut and "default/Pod/forever (exemption, no sooner than" in cut
    assert "1 workload (default/Pod/typo)" in endless


def _job_spec():
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "main"}]}
    return {"suspend": True, "template": {"spec": pod}}
