"""Forecasts the spend of the days to come from that of the days before, with an 80% range.

A day's spend is taken to be a level that may drift or trend, a weekend's difference, and noise that may last
for days. How much there is of each is not known, so several mixes are tried, and each counts by how well it
explains the past. benchmarks/forecast.py measures how often the range holds.
"""

from collections.abc import Mapping
from datetime import date
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

LEAST_DAYS = 3
MOST_DAYS = 56

_QUANTILES = 0.1, 0.5, 0.9
_NORMAL = np.array([NormalDist().inv_cdf((index + 0.5) / 99) for index in range(99)])
_SATURDAY = 5
# Variances, beside the noise's.
_DRIFTS = 0.0, 0.05, 1.0, 100.0  # of the level, in a day
_TRENDS = 0.0, 0.01  # of its steady rise or fall, in a day
_WEEKENDS = 0.0, 10.0, 10_000.0
_UNKNOWN_LEVEL = 1e6
_CARRY_OVERS = 0.0, 0.6  # how much of a day's noise is left on the next


class Outlook(NamedTuple):
    expected: float
    low: float
    high: float


def outlook(past: Mapping[date, float], ahead: Mapping[date, float]) -> Outlook:
    """`past` has the spend of at least LEAST_DAYS whole days, and `ahead` how much of each day is to come."""
    days, count = [*past, *ahead], len(past)
    spend, parts = np.array(list(past.values())), np.array(list(ahead.values()))
    usual = spend.mean()
    if np.ptp(spend) <= 1e-9 * abs(usual):
        return Outlook(*[max(0.0, float(usual * parts.sum()))] * 3)
    scores, means, spreads = _fit(_covariances(days), spend - usual, parts)
    weights = np.exp(scores - scores.max())
    # Each mix gives a Student's distribution, here as equally likely outcomes.
    outcomes = means[:, None] + spreads[:, None] * _student(count - 1)
    low, middle, high = np.quantile(
        outcomes.ravel(), _QUANTILES, weights=weights.repeat(len(_NORMAL)), method="inverted_cdf"
    )
    return Outlook(*(max(0.0, float(usual * parts.sum() + each)) for each in (middle, low, high)))


def _covariances(days: list[date]) -> np.ndarray:
    """Between the days, for each mix."""
    times = np.array([(day - days[0]).days for day in days], float)
    is_weekend = np.array([day.weekday() >= _SATURDAY for day in days], float)
    terms = (
        np.multiply.outer(_DRIFTS, np.minimum.outer(times, times)),
        np.multiply.outer(_TRENDS, np.outer(times, times)),
        np.multiply.outer(_WEEKENDS, np.outer(is_weekend, is_weekend)),
        np.power.outer(_CARRY_OVERS, abs(times[:, None] - times)),
    )
    return np.array([sum(mix, _UNKNOWN_LEVEL) for mix in product(*terms)])


def _fit(covariances: np.ndarray, spend: np.ndarray, parts: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each mix, with noise of any size: the past's log likelihood, and the mean and spread of the sum."""
    count = len(spend)
    known, links = covariances[:, :count, :count], covariances[:, :count, count:] @ parts
    solved = np.linalg.solve(known, np.stack(np.broadcast_arrays(spend, links), axis=-1))
    noise = solved[..., 0] @ spend / (count - 1)
    means, explained = np.einsum("md,mdk->km", links, solved)
    variances = noise * np.maximum(0, covariances[:, count:, count:] @ parts @ parts - explained)
    return -(np.linalg.slogdet(known)[1] + (count - 1) * np.log(noise)) / 2, means, np.sqrt(variances)


def _student(freedom: int) -> np.ndarray:
    """By the Cornish-Fisher expansion."""
    z = _NORMAL
    return np.asarray(z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2))
