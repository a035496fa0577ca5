"""Metrics that other code computes: scikit-learn, torchmetrics, or a function of the user's."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.metrics import Mean, Metric, frame_weights


class _Scored(NamedTuple):
    """Scores, labels and weights of shape [elements, tasks]. A higher score means positive."""

    scores: np.ndarray
    is_positive: np.ndarray
    weights: np.ndarray


class Area(Metric[list[_Scored]]):
    """The area `roc_auc` or `pr_auc`, as a mean over the tasks that have both kinds of label."""

    needs_host = True

    def of(self, comparison: Comparison) -> list[_Scored] | None:
        scores, true, weights = comparison.output, comparison.true, comparison.weights
        if comparison.predicted is None or scores.is_complex():
            return None
        if not (comparison.are_classes or ((true == 0) | (true == 1) | (weights == 0)).all()):
            return None
        tasks, is_positive = true.shape[1] if true.ndim == 2 else 1, true == 1
        if scores.shape != true.shape:  # Each class against the rest, which for two is one task.
            scores = scores.double().log_softmax(1).movedim(1, -1)
            classes = torch.arange(1 if scores.shape[-1] == 2 else 0, scores.shape[-1])
            scores, is_positive = scores[..., classes], true[..., None] == classes
            tasks, weights = tasks * len(classes), weights[..., None].expand(scores.shape)
        members = scores.double(), is_positive, weights
        return [_Scored(*(member.reshape(-1, tasks).numpy() for member in members))]

    def values(self, states: Sequence[list[_Scored]]) -> dict[str, float]:
        areas = [area for pieces in states for area in self._areas(pieces)]
        return {self.name: fmean(areas) if areas else math.nan}

    def _areas(self, pieces: list[_Scored]) -> Iterator[float]:
        from sklearn.metrics import average_precision_score, roc_auc_score

        area = roc_auc_score if self.name == "roc_auc" else average_precision_score
        by_task = (np.concatenate(member).T for member in zip(*pieces, strict=True))
        for scores, is_positive, weights in zip(*by_task, strict=True):
            known = weights > 0
            if not np.isfinite(scores[known]).all():
                yield math.nan
            elif 0 < is_positive[known].sum() < known.sum():
                yield float(area(is_positive[known], scores[known], sample_weight=weights[known]))


class OfTorchmetrics(Metric[list[tuple[Tensor, Tensor]]]):
    """A metric of torchmetrics.

    Rank 0 updates a copy of it with all rows, which is exact however its own states would merge.
    """

    needs_host = True

    def __init__(self, name: str, metric: Any) -> None:
        super().__init__(name)
        self._metric = metric

    def of(self, comparison: Comparison) -> list[tuple[Tensor, Tensor]]:
        output, target = _in_one_type(comparison.output, comparison.true)
        weights = _by_row(comparison.weights)
        known = weights.any(1)
        if (weights[known] != 1).any():
            raise InputError(
                f"The metric {self.name} takes no weights, and no rows that lack some targets. "
                "Use a built-in metric or a function."
            )
        return [(output[known], target[known])]

    def values(self, states: Sequence[list[tuple[Tensor, Tensor]]]) -> dict[str, float]:
        found = list(map(self._computed, states))
        return {name: fmean(numbers[name] for numbers in found) for name in found[0]}

    def _computed(self, pieces: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
        metric = copy.deepcopy(self._metric).cpu()
        metric.reset()
        metric.distributed_available_fn = bool  # Under torchrun it would wait for the other ranks.
        if all(target.dtype == torch.float64 for _, target in pieces):
            metric.set_dtype(torch.float64)
        # Some metrics tell logits from probabilities by their range, so they need all rows at once.
        if len({output.shape[1:] for output, _ in pieces}) == 1:
            pieces = [(torch.cat([p[0] for p in pieces]), torch.cat([p[1] for p in pieces]))]
        for output, target in pieces:
            metric.update(output, target)
        result = metric.compute()
        parts = result.items() if isinstance(result, Mapping) else [("", result)]
        if not all(isinstance(values, Tensor) for _, values in parts):
            raise InputError(f"The metric {self.name} gives no number. Use one that does.")
        return {f"{self.name}_{key}".rstrip("_"): v.double().mean().item() for key, v in parts}


class OfFunction(Mean):
    """The mean over the rows of a user's function."""

    needs_host = True

    def __init__(self, name: str, function: Callable[[Tensor, Tensor], object]) -> None:
        super().__init__(name, _measure_by(name, function))


def _measure_by(
    name: str, function: Callable[[Tensor, Tensor], object]
) -> Callable[[Comparison], tuple[Tensor, Tensor]]:
    """Wrap a user's metric so that it gives each row's value and weight.

    The user's function gets NaN in place of missing targets.
    """

    def measure(comparison: Comparison) -> tuple[Tensor, Tensor]:
        output, target = _in_one_type(comparison.output, comparison.target)
        if target.is_floating_point() and target.shape == comparison.weights.shape:
            target = target.where(comparison.weights > 0, math.nan)
        values = function(output, target)
        if not isinstance(values, Tensor | np.ndarray) or values.shape[:1] != target.shape[:1]:
            given = list(values.shape) if hasattr(values, "shape") else type(values).__name__
            raise InputError(
                f"The metric {name} must give a value for each row, and gives {given} for "
                f"{len(target)} rows. Leave the mean to the trainer."
            )
        of_rows = _by_row(torch.as_tensor(values).double()).mean(1)
        return of_rows, frame_weights(_by_row(comparison.weights))

    return measure


def _in_one_type(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if not target.is_floating_point():
        return output, target
    dtype = torch.promote_types(output.dtype, target.dtype)
    return output.to(dtype), target.to(dtype)


def _by_row(values: Tensor) -> Tensor:
    return values.reshape(len(values), math.prod(values.shape[1:]))
