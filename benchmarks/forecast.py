"""Measures how often a budget's forecast range holds, on simulated months."""

import random
from collections.abc import Callable
from datetime import date, timedelta
from statistics import median

from sinks.ledger.budgets.forecast import MOST_DAYS, outlook

MONTH_DAYS = 30
Days = list[date]


def steady(rng: random.Random, days: Days) -> list[float]:
    """A service, whose days differ by a tenth."""
    return [rng.gauss(100, 10) for _ in days]


def office(rng: random.Random, days: Days) -> list[float]:
    """Notebooks, which are mostly off at the weekend."""
    return [rng.lognormvariate(0, 0.25) * (30 if day.weekday() >= 5 else 100) for day in days]


def training(rng: random.Random, days: Days) -> list[float]:
    """About one job a day, of 1 to 64 GPUs, and from hours to weeks long."""
    spend, start = [0.0] * len(days), -60.0
    while (start := start + rng.expovariate(1)) < len(days):
        gpus, end = rng.choice([1, 1, 2, 4, 8, 8, 16, 64]), start + rng.lognormvariate(0, 1.2)
        for day in range(max(0, int(start)), min(len(days), int(end) + 1)):
            spend[day] += gpus * max(0, min(end, day + 1) - max(start, day))
    return spend


def growing(rng: random.Random, days: Days) -> list[float]:
    """By 1% a day."""
    return [100 * 1.01**index * rng.lognormvariate(0, 0.1) for index in range(len(days))]


def stepping(rng: random.Random, days: Days) -> list[float]:
    """A fixed fleet that is resized about once a month, by up to a third."""
    level = 100.0
    return [level := level * (rng.uniform(0.67, 1.33) if rng.random() < 1 / 30 else 1) for _ in days]


KINDS = steady, office, training, growing, stepping


def measure(
    kind: Callable[[random.Random, Days], list[float]],
    months: int,
    days_gone: int,
    days_before: int,
    seed: int = 0,
) -> tuple[float, float]:
    """The share of months that ended within the range, and the forecast's median error."""
    rng, held, errors = random.Random(f"{seed} {kind.__name__} {days_gone} {days_before}"), 0, []
    for _ in range(months):
        first = date(2026, 1, 1) + timedelta(rng.randrange(7))
        days = [first + timedelta(index) for index in range(days_before + MONTH_DAYS)]
        spend, now = kind(rng, days), days_before + days_gone
        past = list(zip(days[:now], spend, strict=False))[-MOST_DAYS:]
        expected, low, high = outlook(dict(past), dict.fromkeys(days[now:], 1))
        to_come = sum(spend[now:])
        held += low - 0.005 <= to_come <= high + 0.005
        errors.append(abs(expected - to_come) / (sum(spend[days_before:]) or 1))
    return held / months, median(errors)


if __name__ == "__main__":
    moments = (5, MOST_DAYS), (15, MOST_DAYS), (25, MOST_DAYS), (5, 0), (15, 0)
    heads = (f"Day {gone}{'' if before else ', new ledger'}" for gone, before in moments)
    print("| Spend |", " | ".join(heads), "|")
    for each in KINDS:
        cells = ("{:.0%} ({:.0%})".format(*measure(each, 300, *moment)) for moment in moments)
        print(f"| {each.__name__} |", " | ".join(cells), "|", flush=True)
