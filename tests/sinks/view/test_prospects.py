"""What a waiting job could use, and what would start it."""

from msgspec.structs import astuple

from fallow.dashboard.responses.topology import TopologyQuery, WaitingQuery
from tests.sinks.view.lab import folded_scene, model_of
from tests.support import gangs, queues
from tests.support.objects import GPU
from tests.support.queues import RACK, pod_set, waiting_pod

END = 12
DEDICATED = {"key": "dedicated", "value": "ml", "effect": "NoSchedule"}


def fleet(scene):
    """Of 4 cards each: a1 has 1 free beside an idle pod, a2 has 2 free, and l1 and t1 are empty."""
    for name, model, spec in [
        ("a1", "A10G", None),
        ("a2", "A10G", None),
        ("c1", "A10G", {"unschedulable": True}),
        ("l1", "L4", None),
        ("t1", "A10G", {"taints": [DEDICATED]}),
    ]:
        scene.node(
            name, 4, labels={f"{GPU}.product": model, RACK: "r"}, resources={GPU: 4, "cpu": 8}, spec=spec
        )
    scene.pod("lab/idle", "a1", {GPU: 3})
    scene.pod("lab/busy", "a2", {GPU: 2})
    for card in range(3):
        scene.gpu("a1", card, "lab/idle", 0, end=END, every=1)


def asking(name, gpus, model="A10G", cpu=1, **spec):
    return waiting_pod(name, {GPU: gpus, "cpu": cpu}, spec={"nodeSelector": {f"{GPU}.product": model}} | spec)


async def maps_of(scene, **query):
    """The map with each job's cards marked, by its name."""
    async with folded_scene(scene, END) as (settings, bus):
        model = await model_of(settings, bus)
    jobs = (await model.waiting(WaitingQuery())).jobs.rows
    return {job.name: await model.topology(TopologyQuery(job=job.id, **query)) for job in jobs}


def lit(topology):
    """By node that the job may use, the cards that it could have."""
    return {
        node.name: round(sum(part.share for card in node.cards for part in card.parts if part.usable), 2)
        for domain in topology.domains
        for node in domain.nodes
        if node.may_use
    }


async def test_selectors_taints_and_cordons_decide_the_cards(scene):
    fleet(scene)
    scene.pod("lab/no-gpu", "l1", {"cpu": 7})
    scene.add(asking("lab/short", 4))
    scene.add(asking("lab/stranded", 3))
    scene.add(asking("lab/tolerant", 4, tolerations=[{"key": "dedicated", "operator": "Exists"}]))
    scene.add(asking("lab/cores", 1, "L4", cpu=2))
    scene.add(asking("lab/nowhere", 1, "H100"))
    maps = await maps_of(scene)

    short = maps["short"].job
    assert lit(maps["short"]) == lit(maps["stranded"]) == {"a1": 1, "a2": 2}
    assert list(map(astuple, short.models)) == [("A10G", 2, 8, 3)]
    assert list(map(astuple, short.roomiest)) == [("a2", 2), ("a1", 1)]
    assert list(map(astuple, short.kept_off)) == [("dedicated=ml:NoSchedule", 1, 4)]
    assert short.no_room == "it asks for 4 and 3 are free on the nodes that it may use"
    assert [each.pod for each in short.plan.unblock] == ["idle"]
    assert [each.pod for each in maps["stranded"].job.plan.unblock] == ["idle"]

    tolerant = maps["tolerant"].job
    assert lit(maps["tolerant"]) == {"a1": 1, "a2": 2, "t1": 4}
    assert (tolerant.no_room, tolerant.kept_off, tolerant.plan.placement.seats[0].node) == (None, [], "t1")

    # The dashboard keeps no pod without GPUs, but must count what they take.
    assert maps["cores"].job.no_room == "4 are free, but their nodes are short of cpu"
    assert (lit(maps["nowhere"]), maps["nowhere"].job.plan.never_fits) == ({}, True)

    taints = {node.name: node.taints for node in maps["short"].domains[0].nodes if node.taints}
    assert taints == {"t1": ["dedicated=ml:NoSchedule"]}


async def test_a_map_of_several_pages_keeps_to_the_jobs_nodes(scene):
    fleet(scene)
    scene.add(asking("lab/five", 5, "L4"))
    (topology,) = (await maps_of(scene, page_size=2)).values()
    assert (topology.total, lit(topology)) == (1, {"l1": 4})


async def test_part_of_a_card_is_marked_for_a_job_that_asks_for_an_instance(scene):
    small, large = "nvidia.com/mig-1g.5gb", "nvidia.com/mig-3g.20gb"
    scene.node("mig", 1, resources={small: 4, large: 1})
    scene.pod("lab/holder", "mig", {small: 1})
    scene.add(waiting_pod("lab/one", {small: 1}))
    assert lit((await maps_of(scene))["one"]) == {"mig": round(3 / 7, 2)}


async def test_the_quota_of_kueues_queue_with_what_it_may_borrow(scene):
    fleet(scene)
    for each in [
        queues.topology([RACK, queues.HOST]),
        queues.flavor(nodeLabels={f"{GPU}.product": "L4"}),
        queues.cluster_queue(quotas={"gpu": 2}, cohortName="all"),
        queues.cluster_queue("lender", {"gpu": 1}, cohortName="all"),
        queues.cluster_queue("stopped", {"gpu": 9}, stopPolicy="Hold"),
        queues.local_queue(),
        queues.local_queue("lab/stopped", "stopped"),
        queues.workload("lab/runs", pod_set(1), status=queues.admitted({"l1": 1})),
        queues.workload("lab/three", pod_set(3)),
        queues.workload("lab/held", pod_set(1), queueName="stopped"),
    ]:
        scene.add(each)
    maps = await maps_of(scene)

    three = maps["three"].job
    assert lit(maps["three"]) == {"l1": 3}  # its flavor's nodes, less the place that Kueue has given away
    assert (three.no_room, three.queue, three.quota_blocked, three.held) == (None, "main", True, None)
    assert list(map(astuple, three.quota)) == [("main", "gpu", GPU, 3, 2, 1, 2)]
    assert maps["held"].job.held.startswith("its queue is on hold")


async def test_the_quota_of_a_gang_schedulers_queue(scene):
    fleet(scene)
    scene.add(gangs.volcano_queue(capability={GPU: "3"}, allocated={GPU: "2"}))
    group = scene.add(gangs.volcano_group("lab/gang", 2))
    for pod in gangs.members(group, 2, 1):
        scene.add(pod)
    gang = (await maps_of(scene))["gang"].job
    assert (gang.queue, gang.quota_blocked) == ("default", True)
    assert list(map(astuple, gang.quota)) == [("default", "", GPU, 2, 3, 2, 1)]


async def test_a_plan_may_give_the_quota_back_too(scene):
    scene.node("n1", 2)
    for each in queues.queues([queues.HOST], quotas={"gpu": 2}):
        scene.add(each)
    scene.add(queues.workload("lab/runs", pod_set(1), status=queues.admitted({"n1": 1})))
    scene.pod("lab/runs-0", "n1", annotations={"kueue.x-k8s.io/workload": "runs"})
    scene.add(queues.workload("lab/two", pod_set(2)))
    two = (await maps_of(scene))["two"].job
    assert ([each.pod for each in two.plan.awaits], two.quota_blocked) == (["runs-0"], True)
    assert two.plan_frees_quota
