"""An output beside its target, in the form that metrics and plots are made from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpctrain.loaders.weights import spread
from hpctrain.tasks.losses import Loss, labels_for


class Comparison(NamedTuple):
    """An output and its target, on the model's device and in original units.

    Attributes:
        output: Values, or a classifier's raw scores.
        target: The target as it is stored.
        predicted: Values or classes. None if the output is not of the target's kind.
        true: The values or classes that were right.
        weights: One weight for each element of `true`, which is 0 where a target is missing.
        are_classes: Whether the output holds scores.
        frame_axes: The number of leading axes that count frames: rows, and a window's frames.
        images: The layout's function that makes images of this target, if it has one.
        last_input: The frame before the target's first, if the target is an input too.
        grid_axes: The axes that run along a grid, if the target is known to lie on one.
        members: The outputs of an ensemble, as [rows, members, ...]. `predicted` is their mean.
    """

    output: Tensor
    target: Tensor
    predicted: Tensor | None
    true: Tensor
    weights: Tensor
    are_classes: bool
    frame_axes: int = 1
    images: Callable[[Tensor, bool], Tensor] | None = None
    last_input: Tensor | None = None
    grid_axes: Sequence[int] = ()
    members: Tensor | None = None


def compared(
    loss: Loss, output: Tensor, target: Tensor, weights: Tensor | None, frame_axes: int = 1
) -> Comparison:
    """Compare an output with its target, as values or as scores, whichever the loss takes."""
    output, target = output.detach(), target.detach()
    if loss.kind == "classes":
        return of_classes(output, target, weights, loss.ignored_label)
    if loss.kind == "binary":
        predicted, true = (output > loss.threshold).long(), (target > 0.5).long()
        return Comparison(output, target, predicted, true, _in_full(weights, true), True)
    return of_values(output, target, weights, frame_axes)


def has_one_target(repeated: Comparison, rows: int, count: int) -> Tensor | None:
    """Return whether each row's members share their target, or None if the rows are no members.

    An objective may draw its targets.
    """
    if {len(repeated.output), len(repeated.target)} != {rows * count}:
        return None
    targets = repeated.target.unflatten(0, (rows, count))
    return ((targets == targets[:, :1]) | (targets.isnan() & targets[:, :1].isnan())).all()


def of_members(loss: Loss, repeated: Comparison, rows: int, count: int) -> Comparison:
    """Compare the mean of each row's `count` members, where the rows hold members of one target."""
    members, targets = (v.unflatten(0, (rows, count)) for v in (repeated.output, repeated.target))
    weights, last = repeated.weights[::count], repeated.last_input
    mean = (
        members if members.is_floating_point() or members.is_complex() else members.double()
    ).mean(1)
    found = compared(loss, mean, targets[:, 0], None, repeated.frame_axes)
    return found._replace(
        weights=weights,
        images=repeated.images,
        last_input=None if last is None else last[::count],
        grid_axes=repeated.grid_axes,
        members=members,
    )


def of_values(
    output: Tensor, target: Tensor, weights: Tensor | None, frame_axes: int
) -> Comparison:
    predicted = output if output.shape == target.shape else None
    weights = _in_full(weights, target)
    return Comparison(output, target, predicted, target, weights, False, frame_axes)


def of_classes(scores: Tensor, target: Tensor, weights: Tensor | None, ignored: int) -> Comparison:
    true = labels_for(scores, target, ignored)
    if true.is_floating_point():  # probabilities
        true = true.argmax(1)
    weights = _in_full(weights, true) * (true != ignored)
    return Comparison(scores, target, scores.argmax(1), true, weights, True)


def _in_full(weights: Tensor | None, true: Tensor) -> Tensor:
    if weights is None:
        return torch.ones(true.shape, dtype=torch.float64, device=true.device)
    return spread(weights.double(), true.shape)
