"""Tracks positive quantities, of which only noisy sums are ever measured."""

from collections.abc import Iterable, Mapping, Sequence
from math import copysign, log, sqrt

import numpy as np

Cause = tuple[float, Mapping[int, float]]
"""A common cause of error: its deviation as a logarithm, and how far each quantity follows it."""

_OUTLIER = 2.5  # deviations. One hiccup teaches no more than this


def covariance(size: int, causes: Iterable[Cause]) -> np.ndarray:
    total = np.zeros((size, size))
    for deviation, shares in causes:
        direction = _vector(size, shares)
        total += deviation**2 * np.outer(direction, direction)
    return total


class Estimator:
    """A Kalman filter over the logarithms of quantities such as a cost model's times.

    An error goes to the quantities that are least certain, and to those that share a cause with
    them. So what has not been measured for long is learned in a few steps.
    """

    def __init__(self, values: Sequence[float], spread: np.ndarray) -> None:
        self.values = list(values)
        self._spread = spread.copy()

    def deviation(self, shares: Mapping[int, float]) -> float:
        """Return the uncertainty of a weighted sum of the logarithms."""
        direction = _vector(len(self.values), shares)
        return sqrt(max(0.0, direction @ self._spread @ direction))

    def shares(self, amounts: Mapping[int, float]) -> tuple[float, dict[int, float]]:
        """Return the sum of these amounts of the quantities, and each one's share of it."""
        terms = {at: amount * self.values[at] for at, amount in amounts.items()}
        total = sum(terms.values())
        return total, {at: term / total for at, term in terms.items()} if total > 0 else {}

    def forget(self, share: float, spread: np.ndarray) -> None:
        """Go this share of the way back to the uncertainty `spread`."""
        self._spread += share * (spread - self._spread)

    def drift(self, spread: np.ndarray) -> None:
        self._spread += spread

    def observe(
        self, amounts: Mapping[int, float], measured: float, noise: float
    ) -> tuple[float, bool]:
        """Learn from a sum that was measured with this relative noise. Returns the logarithm of
        the error, as far as it was believed, and whether it was an outlier."""
        predicted, shares = self.shares(amounts)
        if predicted <= 0 or measured <= 0:
            return 0.0, False
        direction = _vector(len(self.values), shares)
        reach = self._spread @ direction
        variance = float(direction @ reach) + noise**2
        error, limit = log(measured / predicted), _OUTLIER * sqrt(variance)
        believed = copysign(min(abs(error), limit), error)
        self.values = (self.values * np.exp(reach * (believed / variance))).tolist()
        if abs(error) <= limit:  # what is still far off has become no more certain
            self._spread -= np.outer(reach, reach / variance)
        return believed, abs(error) > limit


def _vector(size: int, entries: Mapping[int, float]) -> np.ndarray:
    vector = np.zeros(size)
    vector[list(entries)] = list(entries.values())
    return vector
