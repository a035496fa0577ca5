"""Metrics from sums that add up over micro-batches and ranks, and are divided once."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.tasks.losses import Term
from hpctrain.tasks.moments import Moments


class Comparison(NamedTuple):
    """Predicted values or classes, the true ones, and their weights, all of one shape."""

    predicted: Tensor
    true: Tensor
    weights: Tensor
    are_classes: bool


@dataclass
class Tally:
    """What a pass over some rows has found so far."""

    sums: dict[str, float] = field(default_factory=lambda: defaultdict(int))
    truth: dict[tuple[str, int], Moments] = field(default_factory=dict)  # by target and width

    def count(self, rows: int, loss: Term, comparisons: dict[str, Comparison]) -> None:
        """Take in one micro-batch."""
        self._add_sums({"rows": rows, "loss": loss.total.item(), "weight": loss.weight})
        for name, (predicted, true, weights, are_classes) in comparisons.items():
            if are_classes:
                found = {"labelled": weights, "right": weights * (predicted == true)}
            else:
                true = true.to(torch.complex128 if true.is_complex() else torch.float64)
                errors = (predicted.to(true.dtype) - true).abs()
                found = {"compared": weights, "absolute": weights * errors}
                found["square"] = weights * errors**2
                # R² measures against each column's mean in a table, and otherwise against one.
                width = true.shape[1] if true.ndim == 2 else 1
                self._add_truth((name, width), _moments(true, weights, width))
            self._add_sums({key: values.sum().item() for key, values in found.items()})

    def merge(self, other: "Tally") -> None:
        self._add_sums(other.sums)
        for key, moments in other.truth.items():
            self._add_truth(key, moments)

    def scores(self, loss_is_mean: bool) -> dict[str, float]:
        """`loss` and `rows`, then `rmse`, `mae` and `r2`, or `accuracy`."""
        sums = self.sums
        loss = _ratio(sums["loss"], sums["weight"] if loss_is_mean else 1)
        scores = {"loss": loss, "rows": sums["rows"]}
        if "labelled" in sums:
            scores["accuracy"] = _ratio(sums["right"], sums["labelled"])
        if "compared" in sums:
            spread_of_truth = sum(float(moments.squares.sum()) for moments in self.truth.values())
            scores["rmse"] = math.sqrt(_ratio(sums["square"], sums["compared"]))
            scores["mae"] = _ratio(sums["absolute"], sums["compared"])
            scores["r2"] = 1 - _ratio(sums["square"], spread_of_truth)
        return scores

    def _add_sums(self, sums: dict[str, float]) -> None:
        for key, value in sums.items():
            self.sums[key] += value

    def _add_truth(self, key: tuple[str, int], moments: Moments) -> None:
        self.truth[key] = self.truth[key] + moments if key in self.truth else moments


def _moments(true: Tensor, weights: Tensor, width: int) -> Moments:
    columns, weights = true.reshape(-1, width), weights.reshape(-1, width)
    if columns.is_complex():
        columns, weights = torch.cat([columns.real, columns.imag], 1), weights.repeat(1, 2)
    return Moments.of(columns.numpy(), weights.numpy())


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
