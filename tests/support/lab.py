"""The simulated history of a lab with 24 nodes."""

import random

from tests.support.objects import GPU

MINUTES = 90


def simulated_load(chance):
    """Spells of silence, of light and bursty use around the threshold, and of hard work."""
    percents = []
    while len(percents) < 2 * MINUTES:
        choices = chance.choice([[0], [0, 2, 4], [3, 5, 7], [0] * 12 + [60], [90]])
        percents += [chance.choice(choices) for _ in range(chance.randint(4, 70))]
    return lambda minute: percents[round(2 * minute)]


def add_lab(scene):
    chance = random.Random(1)
    for number in range(24):
        node, pod, cards = f"n{number}", f"lab/p{number}", 1 + number % 2
        scene.node(node, cards + 1)
        scene.pod(pod, node, {GPU: cards})
        for index in range(cards):
            scene.gpu(node, index, pod, simulated_load(chance), end=MINUTES)
        scene.gpu(node, cards, None, 0, end=MINUTES)
