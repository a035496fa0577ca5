"""Checks, joins and clips the rows that the ranks contribute to a gathered optimizer's step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpctrain.base.checker import NOT_NEGATIVE, checked
from hpctrain.base.errors import InputError


class GradientRows(NamedTuple):
    """A matrix of m gradients or Jacobian rows, with m losses or errors and m positive weights."""

    gradients: np.ndarray
    losses: np.ndarray
    weights: np.ndarray


def writable_view(parameters: object) -> np.ndarray:
    """Return the parameters' own memory as a flat array."""
    view = _numbers("parameters", parameters)
    is_a_copy = isinstance(parameters, list | tuple)
    if is_a_copy or view.ndim != 1 or view.dtype.kind != "f" or not view.flags.writeable:
        raise InputError(
            "parameters must be one flat, writable array of floats, since it is updated in place, "
            f"not a {type(parameters).__name__} of {view.dtype} with shape {view.shape}."
        )
    return view


def checked_rows(
    size: int, gradients: object, loss: object, count: object, weights: object, jacobian: bool
) -> GradientRows | None:
    """Check one rank's rows for `size` parameters. Return None if none has any weight."""
    if count is not None:
        count = checked("count", NOT_NEGATIVE, _numbers("count", count)[()])
    if count == 0 or (gradients is None and loss is None and count is None):
        return None
    given = _finite("gradients", gradients)
    if given.shape[:1] == (0,):
        return None
    if given.ndim not in (1, 2) or given.shape[-1] != size:
        raise InputError(f"gradients must have shape ({size},) or (m, {size}), not {given.shape}.")
    matrix = np.atleast_2d(given)
    length = len(matrix)
    losses = _per_row("loss", loss, length, may_be_shared=not jacobian)
    shares = _per_row("weights", 1 if weights is None else weights, length, may_be_shared=True)
    if (shares < 0).any():
        raise InputError("weights must not be negative.")
    # Jacobian rows are measurements, which count once each however the ranks divide them.
    if count is not None and not (jacobian and given.ndim == 2):
        shares = shares * (count / length)
    if shares.all():
        return GradientRows(matrix, losses, shares)
    kept = shares > 0
    return GradientRows(matrix[kept], losses[kept], shares[kept]) if kept.any() else None


def joined(parts: Sequence[GradientRows]) -> GradientRows:
    """Join all ranks' rows in rank order, as new float64 arrays."""
    return GradientRows(
        *(np.concatenate(arrays, dtype=np.float64) for arrays in zip(*parts, strict=True))
    )


def weighted_mean(gradients: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of the m rows."""
    # einsum, unlike @, wakes no BLAS threads to compete with torch's.
    return np.einsum("m,mn->n", weights / weights.sum(), gradients)


def clip_mean(rows: GradientRows, norm: float | None, value: float | None) -> None:
    """Scale the gradients in place so that their mean is clipped as torch clips a gradient."""
    if value is not None:
        mean = weighted_mean(rows.gradients, rows.weights)
        rows.gradients[...] *= value / np.maximum(np.abs(mean), value)
    if norm is not None:
        mean = weighted_mean(rows.gradients, rows.weights)
        rows.gradients[...] *= min(1, norm / (np.sqrt(np.square(mean).sum()) + 1e-6))


def clip_errors(rows: GradientRows, norm: float | None, value: float | None) -> None:
    """Shrink each error in place until its gradient, error times Jacobian row, is within limits.

    Shrinking the Jacobian instead would make the step longer.
    """
    for limit, order in ((value, np.inf), (norm, 2)):
        if limit is not None:
            sizes = np.abs(rows.losses) * np.linalg.norm(rows.gradients, order, axis=1)
            rows.losses[...] *= limit / np.maximum(sizes, limit)


def _per_row(name: str, given: object, length: int, may_be_shared: bool) -> np.ndarray:
    values = _finite(name, given).astype(np.float64)
    if values.shape in ((length,), (length, 1)):
        return values.reshape(length)
    if values.ndim == 0 and (may_be_shared or length == 1):
        return np.full(length, values)
    raise InputError(
        f"{name} must hold one value for each row of gradients, so shape ({length},), "
        f"not {values.shape}."
    )


def _finite(name: str, given: object) -> np.ndarray:
    values = _numbers(name, given)
    if not np.isfinite(values).all():
        raise InputError(
            f"NaN or infinity in {name}. Check the data, or take smaller steps if the run diverged."
        )
    return values


def _numbers(name: str, given: object) -> np.ndarray:
    try:
        values = np.asarray(given.detach() if hasattr(given, "detach") else given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers on the CPU: {error}") from None
    if values.dtype.kind not in "biuf":
        found = "None" if given is None else values.dtype
        raise InputError(f"{name} must hold real numbers, not {found}.")
    return values
