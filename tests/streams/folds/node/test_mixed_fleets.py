"""Random mixes of every stack, against a model that knows which part of which card each pod has."""

import random
from collections import defaultdict
from fractions import Fraction
from typing import NamedTuple

import pytest

from streams.folds.node.fast import across_nodes
from streams.runtime import checkpoints, stage
from tests.support import objects, stacks
from tests.support.objects import GPU
from tests.support.stacks import COUNT, MEMORY_MIB, PRODUCT, REPLICAS, UNDISCOVERED

MINUTES = 14


class Stay(NamedTuple):
    pod: str
    card: int
    share: Fraction
    start: int
    end: int


class Machine:
    """Each method named in STACKS builds the node under one stack, and notes what is true of it."""

    def __init__(self, scene, chance, name):
        self.scene, self.chance, self.name = scene, chance, name
        self.cards = chance.choice([1, 2, 3])
        self.percents = [chance.choice([0, 80]) for _ in range(self.cards)]
        self.stays = []

    def hold(self, card, share, make):
        """Returns the pod's name, or None if the place stays empty."""
        if self.chance.random() < 0.3:
            return None
        start, end = self.chance.choice([(0, MINUTES), sorted(self.chance.sample(range(MINUTES + 1), 2))])
        name = f"ml/{self.name}-{len(self.stays)}"
        self.scene.add(make(name), start, end)
        self.stays.append(Stay(name.removeprefix("ml/"), card, Fraction(share), start, end))
        return name

    def unit(self, card, share, resource):
        return self.hold(card, share, lambda name: objects.pod(name, self.name, {resource: 1}))

    def sample(self, card, holder):
        self.scene.gpu(self.name, card, holder, self.percents[card], end=MINUTES, every=1)

    def whole(self):
        resource = self.chance.choice([GPU, "nvidia.com/a100"])
        labels = self.chance.choice([{}, UNDISCOVERED, {COUNT: "1"}])
        self.scene.node(self.name, self.cards, labels=labels, resources={resource: self.cards})
        for card in range(self.cards):
            self.sample(card, self.unit(card, 1, resource))

    def time_sliced(self):
        replicas = self.chance.choice([2, 3, 4])
        labels = self.chance.choice([{REPLICAS: str(replicas)}, {}, UNDISCOVERED])
        self.scene.node(self.name, self.cards, labels=labels, resources={GPU: self.cards * replicas})
        for card in range(self.cards):
            self.sample(card, [self.unit(card, Fraction(1, replicas), GPU) for _ in range(replicas)][-1])

    def mig(self):
        profile, most = self.chance.choice([("2g.10gb", 3), ("3g.20gb", 2)])
        each = self.chance.randint(1, most)
        single = {COUNT: str(self.cards * each), PRODUCT: f"NVIDIA-A100-SXM4-40GB-MIG-{profile}"}
        mixed = f"nvidia.com/mig-{profile}"
        labels, resource = self.chance.choice(
            [(single, GPU), (UNDISCOVERED, GPU), ({}, mixed), (UNDISCOVERED, mixed)]
        )
        self.scene.node(self.name, self.cards, labels=labels, resources={resource: self.cards * each})
        for card in range(self.cards):
            for number in range(each):
                holder = self.unit(card, Fraction(int(profile[0]), 7), resource)
                stacks.instance(
                    self.scene,
                    self.name,
                    card,
                    number,
                    profile,
                    holder,
                    self.percents[card],
                    end=MINUTES,
                    every=1,
                )

    def amd(self):
        mode, each = self.chance.choice([("spx", 1), ("dpx", 2), ("qpx", 4)])
        resource = self.chance.choice(["amd.com/gpu", f"amd.com/{mode}_nps1"])
        self.scene.node(self.name, labels=UNDISCOVERED, resources={resource: self.cards * each})
        for card in range(self.cards):
            for partition in range(each):
                holder = self.unit(card, Fraction(1, each), resource)
                stacks.amd_device(
                    self.scene, self.name, card, mode, partition, holder, self.percents[card], end=MINUTES
                )

    def layered(self):
        form = self.chance.choice(["json", "seven", "nine", "volcano"])
        self.scene.add(
            stacks.layered_node(self.name, self.cards, form, labels=self.chance.choice([{}, UNDISCOVERED]))
        )
        for card in range(self.cards):
            self.sample(card, None)
            for _ in range(3):
                memory, cores = self.chance.randrange(1, MEMORY_MIB), self.chance.choice([0, 30, 70])
                given = self.name, [card], memory, cores
                share = max(Fraction(memory, MEMORY_MIB), Fraction(cores, 100))
                self.hold(
                    card,
                    share,
                    lambda name, given=given: stacks.layered_pod(name, *given, volcano=form == "volcano"),
                )

    def reserved(self):
        self.scene.node(self.name, self.cards)
        self.sample(0, self.unit(0, 1, GPU))
        for card in range(1, self.cards):
            name, pod = stacks.reservation(self.name, card)
            self.scene.add(pod)
            self.sample(card, name)
            for text in self.chance.sample(["0.1", "0.25", "0.33", "0.3"], 3):
                given = self.name, [card], {"gpu-fraction": text}
                self.hold(card, text, lambda name, given=given: stacks.sharer(name, *given))

    def minutes_by_pod(self):
        minutes = defaultdict(Fraction)
        for minute in range(MINUTES):
            for card in range(self.cards):
                present = [
                    each for each in self.stays if each.card == card and each.start <= minute < each.end
                ]
                for each in present:
                    minutes[each.pod] += each.share / max(1, sum(other.share for other in present))
        return minutes


def restarting(step):
    """Takes up each minute from a checkpoint of the one before."""

    def restarted(self, start_ms, records):
        table = {}
        for key, value in checkpoints.save(table, 0, start_ms, self.fold, []):
            checkpoints.apply(table, key, value)
        self.fold = checkpoints.load(table, 0, self.fold_type)
        return step(self, start_ms, records)

    return restarted


STACKS = Machine.whole, Machine.time_sliced, Machine.mig, Machine.amd, Machine.layered, Machine.reserved


@pytest.mark.parametrize("seed", range(6))
def test_every_card_is_booked_once_and_to_its_pods(scene, seed, monkeypatch):
    chance = random.Random(seed)
    machines = [Machine(scene, chance, f"n{number}") for number in range(3 * len(STACKS))]
    for machine, stack in zip(machines, 3 * STACKS, strict=True):
        stack(machine)
    result = scene.replay(MINUTES)
    for machine in machines:
        rows = result.where(node=machine.name)
        assert sum(Fraction(row["gpu_seconds"]) for row in rows) == machine.cards * MINUTES * 60
        assert round(result.cost(node=machine.name) * 60, 6) == machine.cards * MINUTES
        held = {pod: sum(result.minutes(pod=pod).values()) for pod in {row["pod"] for row in rows} - {""}}
        assert held == pytest.approx(
            {pod: float(each) for pod, each in machine.minutes_by_pod().items()}, abs=1e-3
        )
        for stay in machine.stays:
            assert ("idle" if machine.percents[stay.card] else "busy") not in result.minutes(pod=stay.pod), (
                stay
            )

    monkeypatch.setattr(across_nodes, "steady_exporter_of", lambda *_: None)
    monkeypatch.setattr(stage.Stage, "_step", restarting(stage.Stage._step))
    by_sample = scene.replay(MINUTES)
    assert (by_sample.rows, by_sample.events, by_sample.summary.notes) == (
        result.rows,
        result.events,
        result.summary.notes,
    )
