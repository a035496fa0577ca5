"""Means and variances that add up over batches and ranks without losing digits."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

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
        if not len(values):
            return cls(*np.zeros((3, *values.shape[1:])))
        return cls.weighted(values, 1.0 if weights is None else weights.astype(np.float64), np)

    @classmethod
    def weighted(cls, values: Any, weights: Any, library: ModuleType) -> "Moments":
        """Measure one or more rows in float64, with numpy or with torch. Tensors add up too."""
        weights = library.isfinite(values) * weights
        counted = weights > 0
        highest = library.amax(library.where(counted, values, -np.inf), 0)
        origin = library.nan_to_num(highest, neginf=0)
        values, total = library.where(counted, values - origin, 0), weights.sum(0)
        shift = (values * weights).sum(0) / (total + (total == 0))
        return cls(total, origin + shift, (library.square(values - shift) * weights).sum(0))

    def __add__(self, other: "Moments") -> "Moments":
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / (weight + (weight == 0))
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
