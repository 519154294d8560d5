"""Simulated pools of unlike nodes, and an exact solver for them that shares no code with the advice."""

import random
from typing import NamedTuple

import highspy

from schemas.records.scheduling import Taint, Toleration, selector_of
from tests.streams.advice.periods import Period

HOURS = 6
_KINDS = (2, 16, 5), (4, 24, 9), (4, 48, 11), (8, 64, 20)  # cards, cores and price


class Node(NamedTuple):
    name: str
    cards: int
    cpu: int
    price: int
    daemon_cpu: int
    zone: str
    is_tainted: bool
    start: float


class Pod(NamedTuple):
    cards: int
    cpu: int
    zone: str | None
    tolerates: bool
    is_pinned: bool
    start: float
    end: float
    node: Node | None = None

    def may_use(self, node):
        if self.is_pinned and self.node:
            return node == self.node
        is_in_time = node.start <= self.start
        return is_in_time and self.zone in (None, node.zone) and (self.tolerates or not node.is_tainted)


def random_pool(seed, most_nodes=10):
    """Pods go to any node that has room, as a scheduler that spreads them would put them."""
    chance, nodes, pods = random.Random(seed), [], []
    kinds = chance.sample(_KINDS, chance.randint(1, 3))
    for number in range(chance.randint(most_nodes // 2, most_nodes)):
        start = chance.uniform(1, HOURS) * (chance.random() < 0.08)
        traits = chance.randint(0, 2), chance.choice("aab"), chance.random() < 0.2, start
        nodes.append(Node(f"n{number}", *chance.choice(kinds), *traits))
    starts = [max(0, chance.uniform(-2, HOURS - 0.1)) for _ in range(len(nodes) * chance.randint(2, 5))]
    for start in sorted(starts):
        asks = chance.choice((0, 1, 1, 1, 1, 2, 2, 3, 4, 8)), chance.choice((1, 2, 4, 6, 9, 14))
        rules = chance.choice((None, None, None, "a", "b")), chance.random() < 0.6, chance.random() < 0.02
        pod = Pod(*asks, *rules, start, start + 0.1 + chance.expovariate(0.5))
        for node in chance.sample(nodes, len(nodes)):
            there = [pod, *(each for each in pods if each.node == node and each.end > start)]
            cards, cpu = sum(each.cards for each in there), sum(each.cpu for each in there)
            if pod.may_use(node) and cards <= node.cards and cpu + node.daemon_cpu <= node.cpu:
                pods.append(pod._replace(node=node))
                break
    return nodes, pods


def advised(nodes, pods):
    period = Period()
    for node in nodes:
        traits = {"labels": {"zone": node.zone}, "taints": (Taint("own"),) * node.is_tainted}
        period.node(node.name, node.cards, node.price, cpu=node.cpu, start=node.start, **traits)
        period.pod(node.name, node.name, 0, cpu=node.daemon_cpu, start=node.start, controller="DaemonSet")
    for number, pod in enumerate(pods):
        needs = {
            "selector": selector_of({"zone": pod.zone} if pod.zone else {}),
            "tolerations": (Toleration("own", "Exists"),) * pod.tolerates,
            "unmodelled": ("host ports",) * pod.is_pinned,
        }
        period.pod(
            f"p{number}", pod.node.name, pod.cards, cpu=pod.cpu, start=pod.start, end=pod.end, needs=needs
        )
    return period.item(HOURS, measured=False)


def can_go(nodes, pods, count=0, names=()):
    """Whether every pod has a place without those nodes, and without `count` in all."""
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("threads", 1)

    def binary(most=1):
        solver.addVar(0, most)
        solver.changeColIntegrality(column := solver.getNumCol() - 1, highspy.HighsVarType.kInteger)
        return column

    def between(least, terms, most):
        solver.addRow(least, most, len(terms), list(terms), list(terms.values()))

    gone = {node: binary(not node.start) for node in nodes}
    between(count, dict.fromkeys(gone.values(), 1), len(nodes))
    between(len(names), {gone[node]: 1 for node in nodes if node.name in names}, len(names))
    places = [{node: binary() for node in nodes if pod.may_use(node)} for pod in pods]
    for own in places:
        between(1, dict.fromkeys(own.values(), 1), 1)
    crowds = {
        frozenset(n for n, pod in enumerate(pods) if pod.start <= each.start < pod.end) for each in pods
    }
    for crowd in (each for each in crowds if not any(each < other for other in crowds)):
        for node in nodes:
            there = [
                (places[number][node], pods[number]) for number in sorted(crowd) if node in places[number]
            ]
            for field, room in ("cards", node.cards), ("cpu", node.cpu - node.daemon_cpu):
                between(0, {column: getattr(pod, field) for column, pod in there} | {gone[node]: room}, room)
    solver.run()
    return {"Optimal": True, "Infeasible": False}[solver.modelStatusToString(solver.getModelStatus())]


def nodes_missed(seed, most_nodes=10):
    """Checks the advice for one pool, and returns how many more nodes could have gone."""
    nodes, pods = random_pool(seed, most_nodes)
    item, missed = advised(nodes, pods), 0
    names = item.evidence.node_names if item else []
    assert not item or (len(names) == item.nodes and can_go(nodes, pods, names=names)), f"seed {seed}"
    while can_go(nodes, pods, len(names) + missed + 1):
        missed += 1
    assert not (missed and item and item.evidence.is_exact), f"seed {seed}"
    return missed
