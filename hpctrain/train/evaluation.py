"""Losses and metrics over whole data sets, exact on any number of ranks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hpctrain.distributed.group import Group
from hpctrain.errors import InputError
from hpctrain.loaders.loader import Loader
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.loaders.targets import labels_for, spread
from hpctrain.models.mlp import MLP
from hpctrain.models.scaled import ScaledModel, as_tuple
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.moments import Moments

_VALUES_AT_ONCE = 1 << 18

# Predicted values or classes, the true ones, and their weights, all of one shape.
Comparison = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Forward:
    """Runs the model on inputs in original units, and gives its output in scaled ones."""

    network: ScaledModel
    device: torch.device
    precision: str | None = None

    def __call__(self, inputs: tuple[Any, ...]) -> Any:
        scaled = self.network.scale_inputs(inputs)
        try:
            if not self.precision:
                return self.network.model(*scaled)
            with torch.autocast(self.device.type, getattr(torch, self.precision)):
                output = self.network.model(*scaled)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                "BatchNorm cannot train on the one row that a rank has of a batch. Set drop_last "
                "or allow_duplicates, with a batch_size of at least 2 rows for each rank."
            ) from None
        return _widened(output)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Gradients stay on for users' models, which may differentiate by their input."""
        model = self.network.model
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            with torch.set_grad_enabled(type(model) is not MLP):
                yield
        finally:
            for module, training in modes:
                module.training = training

    def rows_at_once(self) -> int:
        """More than in training where the memory that takes is known, and otherwise 0."""
        if type(model := self.network.model) is not MLP:
            return 0
        widths = [width for layer in model.layers for width in layer.weight.shape]  # type: ignore[union-attr]
        return max(1, _VALUES_AT_ONCE // max(widths))


def _widened(output: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, output)


@dataclass
class Tally:
    sums: Counter[str] = field(default_factory=Counter)
    truth: dict[tuple[int, int], Moments] = field(default_factory=dict)  # by target and width

    def add(self, other: "Tally") -> None:
        self.sums.update(other.sums)
        for key, moments in other.truth.items():
            self.truth[key] = self.truth[key] + moments if key in self.truth else moments


def evaluate(
    forward: Forward,
    loss: Loss,
    loader: Loader,
    group: Group,
    most: int | None = None,
    gives_up: Callable[[], object] = bool,
) -> dict[str, float] | None:
    """`loss` and `rows`, then `rmse`, `mae` and `r2`, or `accuracy`. None if a rank gave up."""

    def mine() -> Tally | None:
        tally = Tally()
        with forward.evaluating():
            for part in loader.sample(most, forward.rows_at_once()):
                if gives_up():
                    return None
                tally.add(_tally(forward, loss, part))
        return tally

    total = Tally()
    for tally in group.allgather(group.run_on_all(mine)):
        if tally is None:
            return None
        total.add(tally)
    return _scores(total, loss)


def compare(network: ScaledModel, loss: Loss, output: Any, part: MicroBatch) -> list[Comparison]:
    """One for each target, in original units. None at all if the outputs are not the targets'."""
    outputs = as_tuple(output)
    if len(outputs) != len(part.targets) or not all(map(torch.is_tensor, outputs + part.targets)):
        return []
    found = []
    unscaled = network.unscale(tuple(values.detach() for values in outputs))
    for predicted, true, weights in zip(unscaled, part.targets, part.weights, strict=True):
        if loss.kind == "classes":
            true = labels_for(predicted, true, loss.ignored_label)
            predicted, true = (
                predicted.argmax(1),
                true.argmax(1) if true.is_floating_point() else true,
            )
        elif predicted.shape != true.shape:
            return []
        elif loss.kind == "binary":
            predicted, true = (predicted > loss.threshold).long(), (true > 0.5).long()
        counted = (
            true != loss.ignored_label
            if loss.kind == "classes"
            else torch.ones_like(true, dtype=torch.bool)
        )
        weights = counted if weights is None else counted * spread(weights, true.shape)
        found.append((predicted.cpu(), true.cpu(), weights.cpu().double()))
    return found


def _tally(forward: Forward, loss: Loss, part: MicroBatch) -> Tally:
    network, tally = forward.network, Tally()
    output = forward(part.inputs)
    total, weight = loss(output, network.scale_targets(part.targets), part.weights)
    sums: dict[str, Any] = {"loss": total.item(), "weight": weight, "rows": part.rows}
    tally.sums.update(sums)
    for index, (predicted, true, weights) in enumerate(compare(network, loss, output, part)):
        if loss.kind in ("classes", "binary"):
            sums = {"labelled": weights, "right": weights * (predicted == true)}
        else:
            wide = torch.complex128 if true.is_complex() else torch.float64
            errors = (predicted.to(wide) - true.to(wide)).abs()
            sums = {
                "compared": weights,
                "absolute": weights * errors,
                "square": weights * errors**2,
            }
            # R² measures against each column's mean in a table, and otherwise against one mean.
            width = true.shape[1] if true.ndim == 2 else 1
            columns, weights = true.to(wide).reshape(-1, width), weights.reshape(-1, width)
            if columns.is_complex():
                columns, weights = torch.cat([columns.real, columns.imag], 1), weights.repeat(1, 2)
            tally.truth[index, width] = Moments.of(columns.numpy(), weights.numpy())
        tally.sums.update({name: values.sum().item() for name, values in sums.items()})
    return tally


def _scores(total: Tally, loss: Loss) -> dict[str, float]:
    sums = total.sums
    scores = {
        "loss": _ratio(sums["loss"], sums["weight"] if loss.is_mean else 1),
        "rows": sums["rows"],
    }
    if "labelled" in sums:
        scores["accuracy"] = _ratio(sums["right"], sums["labelled"])
    if "compared" in sums:
        spread_of_truth = sum(float(moments.squares.sum()) for moments in total.truth.values())
        scores["rmse"] = math.sqrt(_ratio(sums["square"], sums["compared"]))
        scores["mae"] = _ratio(sums["absolute"], sums["compared"])
        scores["r2"] = 1 - _ratio(sums["square"], spread_of_truth)
    return scores


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
