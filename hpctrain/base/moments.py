"""Means and variances that add up over batches and ranks without losing digits."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Moments:
    """The total weight, mean and summed squared deviation of each element of a row."""

    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None = None) -> "Moments":
        """Measure the rows of `values`. Values that are not finite do not count."""
        values = values.astype(np.float64)
        if weights is None and len(values) and np.isfinite(values.sum()):
            # Measured from one of the values, a constant column has no deviation at all.
            origin = values[0].copy()
            values -= origin
            shift = values.mean(0)
            values -= shift
            return cls(np.full_like(origin, len(values)), origin + shift, np.square(values).sum(0))
        weights = np.isfinite(values) * (1.0 if weights is None else weights.astype(np.float64))
        counted = weights > 0
        origin = np.nan_to_num(values.max(0, where=counted, initial=-np.inf), neginf=0)
        values, total = np.where(counted, values - origin, 0), weights.sum(0)
        shift = (values * weights).sum(0) / np.where(total > 0, total, 1)
        return cls(total, origin + shift, (np.square(values - shift) * weights).sum(0))

    def __add__(self, other: "Moments") -> "Moments":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / np.where(weight > 0, weight, 1)
        squares = self.squares + other.squares + gap * gap * self.weight * share
        return Moments(weight, self.mean + gap * share, squares)

    def pooled(self, axes: tuple[int, ...]) -> "Moments":
        """Merge the moments of the elements along `axes`, which keep a length of 1."""
        weight = self.weight.sum(axes, keepdims=True)
        origin = self.mean.max(axes, keepdims=True)  # so that equal means leave no deviation
        shift = ((self.mean - origin) * self.weight).sum(axes, keepdims=True) / np.maximum(
            weight, 1e-300
        )
        between = self.weight * np.square(self.mean - origin - shift)
        return Moments(weight, origin + shift, (self.squares + between).sum(axes, keepdims=True))

    def varies(self) -> np.ndarray:
        """Return for each element whether it has had different values."""
        return (self.weight > 1) & (self.squares > 0)

    def deviation(self) -> np.ndarray:
        """Return the sample standard deviation, or 1 where that is zero or undefined."""
        return np.sqrt(np.where(self.varies(), self.squares / np.maximum(self.weight - 1, 1), 1))
