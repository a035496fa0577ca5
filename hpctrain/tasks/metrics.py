"""Metrics, from states that add up over micro-batches and ranks and are read once at the end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from hpctrain.base.moments import Moments
from hpctrain.tasks.comparison import Comparison

S = TypeVar("S")
# Gives values and their weights, or None where it does not apply.
Measure = Callable[[Comparison], tuple[Tensor, Tensor] | None]
_EPSILON = 1e-7  # under the root of nrmse and vrmse, in squared original units, as in The Well


class Metric(ABC, Generic[S]):
    """A score of outputs. Its state `S` summarizes some rows, and can be sent between ranks.

    A state stays on the comparison's device, so `of` and `merged` must read no value.

    Attributes:
        needs_host: Whether the metric is other code's, and must get its comparisons on the host.
    """

    needs_host = False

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


class Mean(Metric[Tensor]):
    """A weighted mean. `measure` gives the values and their weights."""

    def __init__(self, name: str, measure: Measure) -> None:
        super().__init__(name)
        self._measure = measure

    def of(self, comparison: Comparison) -> Tensor | None:
        if (measured := self._measure(comparison)) is None:
            return None
        values, weights = measured
        return torch.stack([(values.where(weights > 0, 0) * weights).sum(), weights.sum()])

    def values(self, states: Sequence[Tensor]) -> dict[str, float]:
        return {self.name: ratio(*reduce(torch.add, states).tolist())}


class _ErrorSums(NamedTuple):
    sums: Tensor  # of the weights, the absolute errors and the squared errors
    truth: dict[int, Moments]  # of each component, by the components' number of axes

    @property
    def spread(self) -> float:
        """The summed squared deviations of the true values from their components' means."""
        return sum(float(one.squares.sum()) for one in self.truth.values())


class Errors(Metric[_ErrorSums]):
    """The usual errors of values: `rmse`, `mae` and `r2`.

    R² is measured from the mean of each component of a target, such as a column or a level. Over
    several targets it is the mean of theirs, since their units may differ.
    """

    def of(self, comparison: Comparison) -> _ErrorSums | None:
        if (errors := absolute_errors(comparison)) is None:
            return None
        true, weights = widened(comparison.true), comparison.weights
        sums = [weights, weights * errors, weights * errors**2]
        truth = self._truth(comparison, true) if true.numel() else {}
        return _ErrorSums(torch.stack([values.sum() for values in sums]), truth)

    def merged(self, first: _ErrorSums, second: _ErrorSums) -> _ErrorSums:
        both = {
            n: _joined(first.truth[n], second.truth[n]) for n in first.truth if n in second.truth
        }
        return _ErrorSums(first.sums + second.sums, first.truth | second.truth | both)

    def values(self, states: Sequence[_ErrorSums]) -> dict[str, float]:
        weight, absolute, square = reduce(torch.add, [one.sums for one in states]).tolist()
        unexplained = [float(one.sums[2]) / one.spread for one in states if one.spread]
        return {
            "rmse": math.sqrt(ratio(square, weight)),
            "mae": ratio(absolute, weight),
            "r2": 1 - ratio(sum(unexplained), len(unexplained)),
        }

    def _truth(self, comparison: Comparison, true: Tensor) -> dict[int, Moments]:
        """Measure each component over the rows, the frames and the grid."""
        frames = range(comparison.frame_axes if true.ndim > 2 else 1)
        moments = _moments(true, comparison.weights, [*frames, *comparison.grid_axes])
        return {moments.mean.ndim: moments}


class FormerR2(Errors):
    """R² as earlier releases had it, for runs that they began and that are judged by it.

    Only a table's columns had their own means, and the sums were pooled over all targets.
    """

    def values(self, states: Sequence[_ErrorSums]) -> dict[str, float]:
        square = sum(float(one.sums[2]) for one in states)
        return {"r2": 1 - ratio(square, sum(one.spread for one in states))}

    def _truth(self, comparison: Comparison, true: Tensor) -> dict[int, Moments]:
        moments = _moments(true, comparison.weights, range(1 if true.ndim == 2 else true.ndim))
        return {len(moments.mean): moments}


class LargestError(Metric[Tensor]):
    """The largest absolute error, which is NaN if any error is. No rows give minus infinity."""

    def of(self, comparison: Comparison) -> Tensor | None:
        if (errors := absolute_errors(comparison)) is None:
            return None
        counted = errors.where(comparison.weights > 0, -math.inf)
        return counted.amax() if counted.numel() else counted.new_full((), -math.inf)

    def merged(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.maximum(first, second)

    def values(self, states: Sequence[Tensor]) -> dict[str, float]:
        largest = reduce(self.merged, states).item()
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
        members = errors, widened(comparison.true), comparison.weights
        return cls(*(member.reshape(-1, points) for member in members))

    def mean(self, values: Tensor) -> Tensor:
        return (values * self.weights).sum(1) / self.weights.sum(1)

    def relative_to(self, squares: Tensor) -> Tensor:
        return (self.mean(self.errors**2) / (squares + _EPSILON)).sqrt()


def absolute_errors(comparison: Comparison) -> Tensor | None:
    """Return the absolute errors in float64, or None if the comparison is not of values."""
    if comparison.are_classes or comparison.predicted is None:
        return None
    return (widened(comparison.predicted) - widened(comparison.true)).abs()


def widened(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _moments(true: Tensor, weights: Tensor, pooled: Sequence[int]) -> Moments:
    """Return the moments along the `pooled` axes, for each place along the others."""
    shape = [side for axis, side in enumerate(true.shape) if axis not in pooled] or [1]
    true, weights = (
        values.movedim(tuple(pooled), tuple(range(len(pooled)))).reshape(-1, *shape)
        for values in (true, weights)
    )
    if true.is_complex():
        true, weights = torch.view_as_real(true.resolve_conj()), torch.stack([weights] * 2, -1)
    return Moments.weighted(true, weights, torch)


def _joined(first: Moments, second: Moments) -> Moments:
    """Add the moments of two batches, which may have been padded to different lengths."""
    if first.mean.shape == second.mean.shape:
        return first + second
    shape = list(map(max, first.mean.shape, second.mean.shape))

    def padded(values: Any) -> Any:
        larger = values.new_zeros(shape)
        larger[tuple(map(slice, values.shape))] = values
        return larger

    first, second = (Moments(*map(padded, vars(one).values())) for one in (first, second))
    return first + second


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
