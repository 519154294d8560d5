"""Some hours of one simulated node, as records."""

import random
from operator import attrgetter

from msgspec.structs import replace

from common.times import MINUTE_MS
from schemas.records.lifecycle import Ended, Lost, Node, Pod, Pool, Rules, Standby, Stop
from schemas.records.samples import Holder, Reading, Scrape
from schemas.records.scheduling import GPU
from schemas.settings.policies import Rule
from tests.support.scene import ms

MINUTES = 260
MIG = "nvidia.com/mig-2g.10gb"
LEVELS = [[0], [0], [0] * 15 + [1e-6], [0, 0.03], [0.04, 0.05, 0.06], [0] * 15 + [0.3], [0.9], [1]]


def simulated_node(seed, phases_ms=(0, 7_123)):
    """Pods that come and go for some hours, on cards whose exporter has each kind of trouble."""
    chance, is_mig = random.Random(seed), seed % 4 == 3
    resource, pool = (MIG, Pool(3, 3, slices=2)) if is_mig else (GPU, Pool(3, 3))
    rules = Rules(
        time_ms=ms(0),
        cluster="lab",
        threshold=0.05,
        window_minutes=5,
        max_sample_gap_ms=2 * MINUTE_MS,
        provisional_minutes=0,
    )
    cards = 1 if is_mig else 3
    inventory = {"cards": cards, "card_slices": 7, "pools": {resource: pool}}
    changes = [Node(time_ms=ms(0), node="n", uid="n", schedulable=True, price=None, **inventory)]
    scrapes, every_ms = [], chance.choice([15_000, 30_000, 30_000, 60_000, 100_000])

    def instant(low, high):
        return ms(chance.choice([chance.uniform, chance.randint])(low, high))

    for name, devices in ("a", [0]), ("b", [1, 2]):
        stays, at_ms = [], ms(0)
        while (end_ms := at_ms + instant(20, 150) - ms(0)) < ms(MINUTES + 150) and at_ms < ms(MINUTES):
            about = {"node": "n", "uid": f"{name}{at_ms}"}
            pod = Pod(
                **about,
                time_ms=at_ms,
                namespace="ml",
                name=name,
                bound_ms=at_ms,
                requests={resource: len(devices) + chance.choice([0] * 8 + [1, 1 - len(devices)])},
                rule=chance.choice([None, Rule(id="r", name="r", threshold=0.02, window_minutes=3)]),
                standby=chance.choice([None, None, Standby("exempt", instant(0, MINUTES))]),
                privileged=seed % 3 == 0 and chance.random() < 0.25,
            )
            lost = Lost(**about, time_ms=end_ms - 300_000, noticed_ms=end_ms)
            changes += [pod, chance.choice([Ended(**about, time_ms=end_ms)] * 3 + [lost])]
            stays.append(
                range(at_ms + chance.choice([0, 20_000, 400_000]), end_ms + chance.choice([0, 90_000]))
            )
            at_ms = end_ms + chance.choice([0, instant(0, 15) - ms(0)])
        for device in devices:
            uuid, instance, slices = ("GPU-0", str(device), 2) if is_mig else (f"GPU-{device}", "", 0)
            for time_ms, values in simulated_values(
                random.Random(f"{seed}{name}"), chance, every_ms, phases_ms
            ):
                holders = (Holder("ml", name),) * any(time_ms in stay for stay in stays)
                scrapes.append(
                    Scrape.of(time_ms, "n", [Reading(uuid, values, instance, slices, holders, 700)])
                )
    changes = [rules, *(each for each in changes if each.time_ms < ms(MINUTES)), Stop(time_ms=ms(MINUTES))]
    changes.sort(key=attrgetter("time_ms"))
    for sequence, change in enumerate(changes):
        change.sequence = sequence
    return changes, sorted(scrapes, key=attrgetter("time_ms"))


def with_low_limits(scrapes):
    """For seven minutes in every twenty, the cards' limit is so low that a quiet one contradicts itself."""
    return [
        Scrape.of(each.time_ms, each.node, [replace(own, limit_watts=100) for own in each.readings()])
        if (each.time_ms + 20_000) // MINUTE_MS % 20 < 7
        else each
        for each in scrapes
    ]


MISREAD = {
    "video": {"encoder": 0.5},
    "frozen power": {"power_watts": 70.123},
    "whole watts": {"power_watts": 70},
    "dead": {"graphics": 0, "gpu": 0, "tensor": 0, "power_watts": 500},
    "latched": {"graphics": 0, "gpu": 1, "tensor": 0, "memory_mib": 0},
    "ratio": {"graphics": 0, "gpu": 0.0093, "tensor": 0},
}
UNREAD = {
    **dict.fromkeys(["no counter", "frozen power", "whole watts"], ("energy_mj",)),
    "blind": ["graphics", "gpu"],
    "unprofiled": ["graphics", "tensor"],
}


def simulated_values(of_pod, chance, every_ms, phases_ms):
    """A pod's devices work and rest together, but each has troubles of its own."""
    troubles = ["silent", "frozen", "no counter", "blind", "slow counter", "video"]
    troubles += ["frozen power", "whole watts", "unprofiled", "dead", "latched", "ratio"]
    energy_mj, spell_ms, trouble_ms = 0.0, 0, 0
    for time_ms in range(ms(0) + chance.choice(phases_ms), ms(MINUTES), every_ms):
        if time_ms >= spell_ms:
            spell_ms = time_ms + of_pod.randint(2, 30) * MINUTE_MS
            levels = of_pod.choice(LEVELS)
        if time_ms >= trouble_ms:
            trouble, trouble_ms = (
                chance.choice(troubles + [None] * 50),
                time_ms + chance.randint(1, 600) * 1000,
            )
        level = chance.choice(levels)
        energy_mj += trouble != "frozen" and (trouble != "slow counter" or chance.random() < 0.4)
        work = 0 if level == 1 else level
        values = {"graphics": level, "gpu": level / 2, "tensor": work, "dram": work, "energy_mj": energy_mj}
        values |= {"power_watts": 70 + 400 * work + chance.random(), "memory_mib": chance.randint(90, 99)}
        values["gpu"] = round(values["gpu"], 2)
        values |= MISREAD.get(trouble, {})
        for signal in UNREAD.get(trouble, []):
            del values[signal]
        if trouble != "silent":
            yield time_ms, {signal: float(value) for signal, value in values.items()}
