"""Seeded random clusters and Workloads: would Fallow have said what real Kueue then does?

Kueue keeps separate books for each flavor, so the cases of one round share their nodes and not their room.
"""

import gzip
import json
import os
import random
import time
from collections import Counter
from contextlib import suppress

from tests.controllers.admission import judge
from tests.controllers.cluster import run_cluster, wait_for
from tests.controllers.kueue import gpu_node, gpu_queue, kueues_word, run_kueue
from tests.support.objects import GPU, container, kube, pod
from tests.support.queues import BLOCK, HOST, RACK, V1BETA2, flavor, local_queue, topology, workload

SEEDS = range(*map(int, os.environ.get("ADMISSION_SEEDS", "0-40").split("-")))
CASES_A_ROUND = 30
_LEVELS = {"hosts": [BLOCK, RACK, HOST], "racks": [BLOCK, RACK]}
_FORMS = ["one"] * 4 + ["two"] * 3 + ["three", "group", "partial"]
_ANSWER_SECONDS = 60  # some groups of a leader and workers send Kueue into a loop


def random_nodes(chance, name):
    """With the pods on them."""
    for block in range(chance.randint(1, 2)):
        for rack in range(chance.randint(1, 3)):
            for index in range(chance.randint(1, 3)):
                cards = chance.choice([4, 8, 8])
                labels = {"round": name, BLOCK: f"b{block}", RACK: f"r{rack}", "model": chance.choice("xxy")}
                host = (
                    f"{name}-{chance.randrange(100):02}-{block}{rack}{index}"  # names do not follow the racks
                )
                node = gpu_node(host, labels, cards, chance.choice([16, 64]))
                match chance.randrange(25):
                    case 0:
                        node["status"]["conditions"][0]["status"] = "False"
                    case 1:
                        node["spec"]["unschedulable"] = True
                    case 2 | 3:
                        effect = chance.choice(["NoSchedule", "NoExecute", "PreferNoSchedule"])
                        node["spec"]["taints"] = [{"key": "team", "effect": effect}]
                    case 4:
                        del node["metadata"]["labels"][RACK]
                yield node
                if chance.random() < 0.7:
                    holder = pod(
                        f"{name}/on-{host}",
                        host,
                        {GPU: chance.randrange(cards), "cpu": chance.choice([1, 4, 12])},
                    )
                    yield holder | {"status": {"phase": chance.choice(["Running"] * 9 + ["Succeeded"])}}


def random_pod_set(chance, name, levels, *, most=8):
    resources = {GPU: chance.choice([1, 1, 2, 2, 3, 4, 4, 8]), "cpu": chance.choice([1, 1, 4, 10])}
    spec = {"containers": [container(resources)], "restartPolicy": "Never"}
    match chance.randrange(10):
        case 0 | 1:
            spec["nodeSelector"] = {"model": "x"}
        case 2:
            term = {"matchExpressions": [{"key": "model", "operator": "NotIn", "values": ["x"]}]}
            required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
            spec["affinity"] = {"nodeAffinity": required}
        case 3:
            sidecar = chance.choice([{}, {"restartPolicy": "Always"}])
            spec["initContainers"] = [container({"cpu": 8}, "first", **sidecar)]
    if chance.random() < 0.3:
        spec["tolerations"] = [{"key": "team", "operator": "Exists"}]
    count, depth = chance.randint(1, most), chance.randrange(len(levels))
    request = chance.choice(
        [{"required": levels[depth]}] * 3 + [{"preferred": levels[depth]}, {"unconstrained": True}, {}]
    )
    if count % 2 == 0 and "unconstrained" not in request and chance.random() < 0.25:
        request = request | {
            "podSetSliceRequiredTopology": chance.choice(levels[depth:]),
            "podSetSliceSize": 2,
        }
    return {"name": name, "count": count, "template": {"spec": spec}} | (
        {"topologyRequest": request} if request else {}
    )


def random_pod_sets(chance, form, levels):
    count = {"two": 2, "three": 3}.get(form, 1)
    sets = [random_pod_set(chance, name, levels, most=8 // count) for name in "abc"[:count]]
    first = sets[0]
    if form == "partial" and first["count"] > 2 and "podSetSliceSize" not in first.get("topologyRequest", {}):
        first["minCount"] = 2
    if form == "group":
        first["topologyRequest"] = {"required": chance.choice(levels[:2]), "podSetGroupName": "both"}
        small = first["template"]["spec"] | {"containers": [container({GPU: chance.randrange(3), "cpu": 1})]}
        template = chance.choice([first["template"], {"spec": small}])
        sets.insert(0, first | {"name": "leader", "count": 1, "template": template})
    return sets


def random_case(chance, namespace, name):
    """Its flavors and queues, and its Workload."""
    form, levels = chance.choice(_FORMS), chance.choice(["hosts"] * 7 + ["racks"])
    choices = [{f"{name}-all": {}}] * 4 + [{f"{name}-{model}": {"model": model} for model in "xy"}]
    flavors = chance.choice(choices)
    queues = [
        flavor(key, topologyName=levels, nodeLabels={"round": namespace} | own)
        for key, own in flavors.items()
    ]
    queues.append(gpu_queue(name, {key: chance.choice([100] * 5 + [4, 8]) for key in flavors}))
    queues.append(local_queue(f"{namespace}/{name}", name))
    job = workload(f"{namespace}/{name}", *random_pod_sets(chance, form, _LEVELS[levels]), queueName=name)
    job["metadata"]["labels"]["form"] = form
    del job["status"]
    return queues, job


def play_round(cluster, seed):
    """Returns the round's objects, once Kueue has answered."""
    chance, name = random.Random(seed), f"r{seed}"
    cluster.create(kube("v1", "Namespace", name))
    made = [cluster.create(each) for each in random_nodes(chance, name)]
    cases = [random_case(chance, name, f"{name}-{number}") for number in range(CASES_A_ROUND)]
    made += [cluster.create(each) for queues, _ in cases for each in queues]

    def are_active():
        queues = cluster.items(V1BETA2, "LocalQueue", name)
        return all(
            each.get("status", {}).get("conditions", [{}])[0].get("status") == "True" for each in queues
        )

    wait_for(are_active, "the queues")
    for _, job in cases:
        cluster.create(job)

    def answers():
        return [
            (each["metadata"]["resourceVersion"], kueues_word(each))
            for each in cluster.items(V1BETA2, "Workload", name)
        ]

    def have_settled():
        """Kueue tries one flavor in each cycle, so its first word may not be its last."""
        before = answers()
        time.sleep(2)
        return all(word for _, word in before) and before == answers()

    with suppress(AssertionError):
        wait_for(have_settled, "Kueue's answers", seconds=_ANSWER_SECONDS, every=0)
    jobs = cluster.items(V1BETA2, "Workload", name)
    for each in [*jobs, *reversed(made)]:
        cluster.delete(each)
    objects = [*made, *jobs, *cluster.items(V1BETA2, "Topology")]
    for each in objects:
        each["metadata"].pop("managedFields", None)
    return objects


def test_fallow_agrees_with_kueue_or_flags_the_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("admission", numbered=False)
    cases = []
    with run_cluster(folder, with_pods=False) as cluster, run_kueue(cluster):
        for name, levels in _LEVELS.items():
            cluster.create(topology(levels, name))
        for seed in SEEDS:
            objects = play_round(cluster, seed)
            listing = {"apiVersion": "v1", "kind": "List", "items": objects}
            (folder / f"round-{seed}.json.gz").write_bytes(gzip.compress(json.dumps(listing).encode()))
            cases += judge(objects)
    for (form, verdict), count in sorted(Counter((each.form, each.verdict) for each in cases).items()):
        print(f"{count:5}  {form:8} {verdict}")
    answered = [each for each in cases if each.verdict != "no answer"]
    assert len(answered) >= 0.9 * len(SEEDS) * CASES_A_ROUND
    assert [each for each in answered if each.verdict.startswith("wrong")] == []
