"""Each table is found by the names that the pages show."""

from fallow.dashboard.responses.advice import AdviceQuery
from fallow.dashboard.responses.control import PodsQuery, WorkloadQuery
from fallow.dashboard.responses.costs import ActionsQuery
from fallow.dashboard.responses.overview import NodesQuery, WorkloadsQuery
from fallow.dashboard.responses.topology import TopologyQuery, WaitingQuery
from tests.sinks.view.lab import folded_scene, model_of
from tests.support.advice import item, message
from tests.support.objects import GPU, kube
from tests.support.queues import RACK, waiting_pod
from tests.support.scene import ms

END = 20


def build(scene):
    """Both are idle, and have been warned."""
    scene.config |= {"topology": [RACK], "policies": [{"name": "strict", "reclaim_after": "30m"}]}
    for name, node, team, person in ("api", "n1", "vision", "user-a"), ("api-v2", "n2", "speech", "user-b"):
        taints = [{"key": "dedicated", "value": team, "effect": "NoSchedule"}] * (node == "n2")
        scene.node(node, labels={RACK: f"rack-of-{team}"}, spec={"taints": taints})
        owner = scene.add(kube("apps/v1", "StatefulSet", f"lab/{name}", spec={}))
        marks = {"owner": owner, "labels": {"team": team}, "annotations": {"fallow/owner": person}}
        scene.pod(f"lab/{name}-pod{node}", node, **marks)
        scene.gpu(node, 0, f"lab/{name}-pod{node}", 0, end=END, every=1)
        job = scene.add(kube("batch/v1", "Job", f"next/{name}"))
        scene.add(waiting_pod(f"next/{name}-x7k", {GPU: 2}, owner=job, labels={"team": f"next-{node}"}))
    return scene


async def test_every_table_by_every_name(scene):
    async with folded_scene(build(scene), END) as (settings, bus):
        items = (item(name, namespace="lab", owner_kind="StatefulSet") for name in ("api", "api-v2"))
        await bus.send([message(settings.topics(), ms(END), "opened", each) for each in items])
        model = await model_of(settings, bus)

    async def found(search):
        on_map = (await model.topology(TopologyQuery(search=search))).domains
        workloads = (await model.workloads(WorkloadsQuery(search=search, holding=True))).workloads
        owners = {"n1": "api", "n2": "api-v2"}
        return {
            "workloads": {row.name for row in workloads.rows},
            "pods": {row.owner_name for row in (await model.pods(PodsQuery(search=search))).pods.rows},
            "nodes": {owners[row.name] for row in (await model.nodes(NodesQuery(search=search))).nodes.rows},
            "map": {owners[node.name] for domain in on_map for node in domain.nodes},
            "advice": {row.name for row in (await model.advice(AdviceQuery(search=search))).items.rows},
            "actions": {row.name for row in (await model.actions(ActionsQuery(search=search))).actions.rows},
        }

    for searches, wanted in [
        (["lab/api", " LAB/API. ", "StatefulSet lab/api", "lab/StatefulSet/api", "team vision"], {"api"}),
        (["lab/api-podn1", "pod api-podn1", "user-a", "lab user-a"], {"api"}),
        (["lab/api-v", "lab/api-v2:", "user-b"], {"api-v2"}),
        (["", " ", "lab/", "lab/ap", "api"], {"api", "api-v2"}),
        (["other/api", "vision user-b", ".*"], set()),
    ]:
        for search in searches:
            tables = await found(search)
            assert tables == dict.fromkeys(tables, wanted), search

    for search in "tainted", "dedicated=speech", "rack-of-speech":
        assert (await found(search))["map"] == {"api-v2"}
    assert (await found("rule strict"))["workloads"] == {"api", "api-v2"}

    pods = WorkloadQuery(namespace="lab", kind="StatefulSet", name="api", search="n2")
    assert (await model.workload(pods)).pods.total == 0
    for search in "next/api", "next/api-x7k", "next-n1":
        waiting = await model.waiting(WaitingQuery(search=search))
        assert ([row.name for row in waiting.jobs.rows], waiting.total) == (["api-x7k"], 2), search
    (pending,) = (await model.workloads(WorkloadsQuery(search="next/api-x7k"))).workloads.rows
    assert (pending.name, pending.status) == ("api", "pending")
