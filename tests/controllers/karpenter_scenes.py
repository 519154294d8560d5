"""What Fallow must say of Karpenter's scenes, live and in their recording."""

from collections import defaultdict

# By NodePool, the story of each of its GPU nodes.
STORIES = {
    "lab": [
        ["blocked: standby"],
        ["candidate: empty", "started: empty", "completed: 1.006"],
        ["candidate: idle", "candidate: empty", "started: empty", "completed: 1.006"],
    ],
    "daemon": [["blocked: no_disruptions_allowed", "started: empty", "completed: 1.006"]],
    "weekend": [["blocked: invalid_budget"]],
    "cpu": [["candidate: underutilized", "started: underutilized", "completed: 0.814"]],
}


def check_stories(told):
    """A verdict that holds for under a minute may be missed, so further ones may come between."""
    by_node = defaultdict(list)
    for each in (each for each in told if each["type"] not in ("advice", "cleared")):
        detail = each["saving_per_hour" if each["type"] == "completed" else "reason"]
        by_node[each["node_pool"], each["node"]].append(f"{each['type']}: {detail}")
    for pool, wanted in STORIES.items():
        stories = [story for (its_pool, _), story in by_node.items() if its_pool == pool]
        assert sorted(story[-1] for story in stories) == sorted(story[-1] for story in wanted), stories
        for steps in wanted:
            assert any(_has_in_order(story, steps) for story in stories), (steps, stories)
    assert not [each for each in told if each["type"] == "blocked" and each["node_pool"] == "cpu"]


def check_savings(savings, told):
    """Only the notebook's node is credited to Fallow: the others would have gone anyway."""
    (node,) = {each["node"] for each in told if each["type"] == "candidate" and each["reason"] == "idle"}
    assert {(each["workload"], each["node"]) for each in savings} == {("Pod/forgotten-notebook", node)}
    assert {each["kind"] for each in savings} == {"released", "realised"}
    for each in savings:
        assert abs(float(each["amount"]) - 1.006 * float(each["gpu_seconds"]) / 3600) < 1e-8


def _has_in_order(story, steps):
    rest = iter(story)
    return all(step in rest for step in steps)
