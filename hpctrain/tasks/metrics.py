"""Metrics, from states that add up over micro-batches and ranks and are read once at the end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.moments import Moments
from hpctrain.tasks.comparison import Comparison

S = TypeVar("S")
_EPSILON = 1e-7  # under the root of nrmse and vrmse, in squared original units, as in The Well


class Metric(ABC, Generic[S]):
    """A score of outputs. Its state `S` summarizes some rows, and can be sent between ranks."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def of(self, comparison: Comparison) -> S | None:
        """Return the state for a micro-batch of a target, or None if the metric does not apply."""

    def merged(self, first: Any, second: S) -> S:
        """Return the state for the rows of both states. This may change `first`."""
        first += second
        return first

    @abstractmethod
    def values(self, states: Sequence[S]) -> dict[str, float]:
        """Return the metric's numbers by name, over all targets whose states are given."""

    def values_of_one(self, state: S) -> dict[str, Any]:
        """Return the metric's numbers for a single target."""
        return self.values([state])


class Mean(Metric[np.ndarray]):
    """A weighted mean. `measure` gives the values and their weights."""

    def __init__(
        self, name: str, measure: Callable[[Comparison], tuple[Tensor, Tensor] | None]
    ) -> None:
        super().__init__(name)
        self._measure = measure

    def of(self, comparison: Comparison) -> np.ndarray | None:
        if (measured := self._measure(comparison)) is None:
            return None
        values, weights = measured
        return np.array(
            [(values.where(weights > 0, 0) * weights).sum().item(), weights.sum().item()]
        )

    def values(self, states: Sequence[np.ndarray]) -> dict[str, float]:
        return {self.name: ratio(*np.sum(states, axis=0).tolist())}


class _ErrorSums(NamedTuple):
    sums: np.ndarray  # of the weights, the absolute errors and the squared errors
    truth: dict[int, Moments]  # by the number of columns


class Errors(Metric[_ErrorSums]):
    """The usual errors of values: `rmse`, `mae` and `r2`."""

    def of(self, comparison: Comparison) -> _ErrorSums | None:
        if (errors := absolute_errors(comparison)) is None:
            return None
        true, weights = _widened(comparison.true), comparison.weights
        sums = [weights, weights * errors, weights * errors**2]
        # R² measures against each column's mean in a table, and otherwise against one.
        width = true.shape[1] if true.ndim == 2 else 1
        truth = {width: _moments(true, weights, width)} if true.numel() else {}
        return _ErrorSums(np.array([values.sum().item() for values in sums]), truth)

    def merged(self, first: _ErrorSums, second: _ErrorSums) -> _ErrorSums:
        both = {n: first.truth[n] + second.truth[n] for n in first.truth.keys() & second.truth}
        return _ErrorSums(first.sums + second.sums, first.truth | second.truth | both)

    def values(self, states: Sequence[_ErrorSums]) -> dict[str, float]:
        weight, absolute, square = np.sum([state.sums for state in states], axis=0).tolist()
        spread = sum(float(one.squares.sum()) for state in states for one in state.truth.values())
        return {
            "rmse": math.sqrt(ratio(square, weight)),
            "mae": ratio(absolute, weight),
            "r2": 1 - ratio(square, spread),
        }


class LargestError(Metric[float]):
    """The largest absolute error, which is NaN if any error is. No rows give minus infinity."""

    def of(self, comparison: Comparison) -> float | None:
        if (errors := absolute_errors(comparison)) is None:
            return None
        return float(errors[comparison.weights > 0].numpy().max(initial=-math.inf))

    def merged(self, first: float, second: float) -> float:
        return float(np.maximum(first, second))

    def values(self, states: Sequence[float]) -> dict[str, float]:
        largest = reduce(self.merged, states)
        return {self.name: math.nan if largest < 0 else largest}


def is_right(comparison: Comparison) -> tuple[Tensor, Tensor] | None:
    if comparison.predicted is None or not comparison.are_classes:
        return None
    return (comparison.predicted == comparison.true).double(), comparison.weights


def error_over_size(comparison: Comparison) -> tuple[Tensor, Tensor] | None:
    """Return `nrmse`: each frame's RMSE, divided by the root of its target's mean square."""
    if (frames := _Frames.of(comparison)) is None:
        return None
    return frames.relative_to(frames.mean(frames.true.abs() ** 2)), frame_weights(frames.weights)


def error_over_deviation(comparison: Comparison) -> tuple[Tensor, Tensor] | None:
    """Return `vrmse`: each frame's RMSE, divided by its target's deviation with n - 1."""
    if (frames := _Frames.of(comparison)) is None or frames.true.shape[1] < 2:
        return None
    true, weights = frames.true, frames.weights
    squares = frames.mean((true - frames.mean(true)[:, None]).abs() ** 2)
    variance = squares / (1 - weights.square().sum(1) / weights.sum(1).square())
    return frames.relative_to(variance), frame_weights(weights) * ((weights > 0).sum(1) > 1)


def frame_weights(weights: Tensor) -> Tensor:
    """Return each frame's mean weight over its known points, from weights of [frames, points]."""
    return weights.sum(1) / (weights > 0).sum(1).clamp(min=1)


class _Frames(NamedTuple):
    """The errors, true values and weights of a comparison, each of shape [frames, points]."""

    errors: Tensor
    true: Tensor
    weights: Tensor

    @classmethod
    def of(cls, comparison: Comparison) -> "_Frames | None":
        if (errors := absolute_errors(comparison)) is None:
            return None
        points = math.prod(errors.shape[comparison.frame_axes :])
        members = errors, _widened(comparison.true), comparison.weights
        return cls(*(member.reshape(-1, points) for member in members))

    def mean(self, values: Tensor) -> Tensor:
        return (values * self.weights).sum(1) / self.weights.sum(1)

    def relative_to(self, squares: Tensor) -> Tensor:
        return (self.mean(self.errors**2) / (squares + _EPSILON)).sqrt()


def absolute_errors(comparison: Comparison) -> Tensor | None:
    """Return the absolute errors in float64, or None if the comparison is not of values."""
    if comparison.are_classes or comparison.predicted is None:
        return None
    return (_widened(comparison.predicted) - _widened(comparison.true)).abs()


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _moments(true: Tensor, weights: Tensor, width: int) -> Moments:
    columns, weights = true.reshape(-1, width), weights.reshape(-1, width)
    if columns.is_complex():
        columns, weights = torch.cat([columns.real, columns.imag], 1), weights.repeat(1, 2)
    return Moments.of(columns.numpy(), weights.numpy())


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
