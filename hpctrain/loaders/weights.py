"""The weights of a target's elements: given ones, and zeros for padding and missing values."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.loaders.deferred_checks import refuse_if

Weights = tuple[Tensor | None, ...]  # one for each target, where None weighs all alike


def spread(weights: Tensor, shape: Sequence[int]) -> Tensor:
    """Expand weights to `shape`. They follow its leading axes, so one per row is enough."""
    sizes = list(weights.shape)
    while len(sizes) > len(shape) and 1 in sizes[1:]:
        del sizes[sizes.index(1, 1)]
    sizes += [1] * (len(shape) - len(sizes))
    if len(sizes) > len(shape) or any(n not in (1, m) for n, m in zip(sizes, shape, strict=True)):
        raise InputError(
            f"Weights of shape {per_row(weights.shape)} do not fit a loss of shape "
            f"{per_row(shape)}. Give one per row or per element."
        )
    return weights.reshape(sizes).expand(*shape)


def without_padding(shape: Sequence[int], lengths: ArrayLike, weights: ArrayLike | None) -> Tensor:
    """Return weights for this shape that are zero past each row's or frame's length."""
    lengths = torch.as_tensor(lengths)
    has_frames = len(shape) > 2 and tuple(lengths.shape) == tuple(shape[:2])
    lengths = lengths if has_frames else lengths.reshape(-1)
    is_real = torch.arange(shape[lengths.ndim]) < lengths[..., None]
    if weights is None:
        return is_real
    return spread(is_real, shape) * spread(torch.as_tensor(weights), shape)


def without_missing(
    target: Tensor, weights: Tensor | None, nan_as_missing: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the target and its weights, with zeros for no weight, as NaN times zero is NaN."""
    if weights is not None:
        require_not_negative(weights)
    if nan_as_missing and (target.is_floating_point() or target.is_complex()):
        known = (~target.isnan()).to(target.dtype.to_real())
        weights = known if weights is None else known * spread(weights, target.shape)
    if weights is None:
        return target, None
    return target.where(spread(weights, target.shape) != 0, target.new_zeros(())), weights


def require_not_negative(weights: Tensor) -> None:
    """Refuse negative weights, without making a device wait."""

    def refuse() -> None:
        raise InputError("A weight is negative. Weights must be 0 or more.")

    refuse_if((weights < 0).any(), refuse)


def per_row(shape: Sequence[int]) -> str:
    """Format a batch's shape for a message, as in `[rows, 3]`."""
    return f"[{', '.join(['rows', *map(str, shape[1:])])}]" if shape else "[]"


def laid_over(weights: np.ndarray, axes: Sequence[int | None]) -> np.ndarray:
    """Give weights the axes of their target.

    For each axis of the target, `axes` has that axis of the weights, or None for a length of 1.
    """
    kept = [axis for axis in axes if axis is not None]
    moved = np.moveaxis(weights, kept, range(len(kept)))
    return moved.reshape([1 if axis is None else weights.shape[axis] for axis in axes])
