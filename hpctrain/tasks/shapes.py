"""How outputs, targets and weights must fit each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpctrain.errors import InputError


def require_same_shape(output: Tensor, target: Tensor, only_if_broadcast: bool = False) -> None:
    """With `only_if_broadcast`, refuse just the shapes that would silently pair rows with rows."""
    if output.shape == target.shape:
        return
    if only_if_broadcast and (output.ndim == target.ndim or output.numel() != target.numel()):
        return
    lost_rows = target.shape[:1] == (1,) and output.shape == target.squeeze().shape
    raise InputError(
        f"The model's output has shape {_per_row(output)} but the target has {_per_row(target)}. "
        "Make the model return the target's shape."
        + " A rank may get one row, so give squeeze its axis."
        * lost_rows
    )


def labels_for(scores: Tensor, target: Tensor, ignored: int) -> Tensor:
    """Class numbers in the shape that cross entropy takes, or else class probabilities."""
    if scores.shape == target.shape and scores.ndim > 1 and scores.shape[1] > 1:
        return target.to(scores.dtype)
    if target.ndim == scores.ndim > 1 and target.shape[1] == 1:
        target = target.squeeze(1)
    if scores.ndim < 2 or target.shape != (len(scores), *scores.shape[2:]):
        raise InputError(
            f"The model's output has shape {_per_row(scores)} but the labels have "
            f"{_per_row(target)}. Return one score per class along the second axis."
        )
    labels = target.long()
    known = labels[labels != ignored]
    if len(known):
        require_classes(int(known.min()), int(known.max()), scores.shape[1])
    return labels


def require_classes(lowest: int, highest: int, classes: int) -> None:
    if lowest < 0 or highest >= classes:
        raise InputError(
            f"The label {lowest if lowest < 0 else highest} is out of range: the model scores "
            f"{classes} classes, so labels must run from 0 to {classes - 1}."
        )


def spread(weights: Tensor, shape: Sequence[int]) -> Tensor:
    """Weights in `shape`. Their axes are the leading ones, so one per row is enough."""
    sizes = list(weights.shape)
    while len(sizes) > len(shape) and 1 in sizes[1:]:
        del sizes[sizes.index(1, 1)]
    sizes += [1] * (len(shape) - len(sizes))
    if len(sizes) > len(shape) or any(n not in (1, m) for n, m in zip(sizes, shape, strict=True)):
        raise InputError(
            f"Weights of shape {_per_row(weights)} do not fit a loss of shape "
            f"{_per_row(torch.empty(shape, device='meta'))}. Give one per row or per element."
        )
    return weights.reshape(sizes).expand(*shape)


def without_missing(
    target: Tensor, weights: Tensor | None, nan_as_missing: bool
) -> tuple[Tensor, Tensor | None]:
    """The target with zeros wherever it has no weight, since NaN times zero is still NaN."""
    if nan_as_missing and (target.is_floating_point() or target.is_complex()):
        known = (~target.isnan()).to(target.dtype.to_real())
        weights = known if weights is None else known * spread(weights, target.shape)
    if weights is None:
        return target, None
    return target.where(spread(weights, target.shape) != 0, target.new_zeros(())), weights


def _per_row(values: Tensor) -> str:
    return f"[{', '.join(['rows', *map(str, values.shape[1:])])}]" if values.ndim else "[]"
