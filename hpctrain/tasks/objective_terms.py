"""Turns what an objective returns into terms."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from hpctrain.base.errors import InputError
from hpctrain.loaders.weights import require_not_negative, spread
from hpctrain.tasks.terms import WHOLE, Term, weighted

_FORMS = (
    "A term is Compare(output, target), a tensor of losses, or a pair of losses and weights, and "
    'several come in a dict, as in {"data": Compare(u, batch["u"]), "residual": r.square()}.'
)


@dataclass(frozen=True, eq=False)
class Compare:
    """A term of an objective that applies the setting `loss`, and has metrics and a parity plot.

    Args:
        output: What the model predicts, or anything that is computed from that.
        target: What it should be.
        weights: One for each row or element. Where one is 0, the target may be anything.
    """

    output: Tensor
    target: Tensor
    weights: Tensor | None = None


def named_terms(given: object) -> Mapping[str, object]:
    """Return the entries of an objective's result by name. A single one has the name `WHOLE`."""
    if not isinstance(given, Mapping):
        return {WHOLE: given}
    if not (given and all(isinstance(name, str) and name for name in given)):
        raise InputError(f"The objective's terms need names, and have {list(given)}. {_FORMS}")
    return given


def terms_beside_loss(named: Mapping[str, object], weighed: Collection[str]) -> dict[str, object]:
    """Keep `loss` and what `loss_weights` names. The other entries may be outputs."""
    terms = {name: value for name, value in named.items() if name == "loss" or name in weighed}
    for name, value in named.items():
        if name not in terms and _looks_like_a_term(value):
            raise InputError(
                f"The objective returns {name} beside loss, which may already include it. Name "
                f"{name} in loss_weights, with 1 to add it or 0 to only report it."
            )
    return terms


def term_of_losses(value: object, rows: int, ragged_by: str | None) -> Term:
    """Return the term for losses, or for a pair of losses and weights.

    `ragged_by` names the setting by which the rows may differ in size, if there is one.
    """
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    losses, weights = value if isinstance(value, tuple | list) and is_pair else (value, None)
    if not isinstance(losses, Tensor) or losses.is_complex():
        kind = "complex" if isinstance(losses, Tensor) else f"of type {type(losses).__name__}"
        raise InputError(f"It is {kind}. {_FORMS}")
    if not losses.is_floating_point():
        losses = losses.to(torch.get_default_dtype())
    if weights is not None:
        weights = weights_like(weights, losses)
        if not losses.ndim and weights.numel() == 1:  # a mean and its count
            losses, weights = losses.reshape(1), weights.reshape(1)
        weights = spread(weights, losses.shape)
        require_not_negative(weights)
        return weighted(losses.where(weights != 0, 0), weights)
    if losses.ndim:
        return weighted(losses, None)
    if ragged_by:
        raise InputError(
            f"It has no axes. With {ragged_by}, rows may differ in size, and a mean over one "
            "rank's part of them would depend on the ranks. Return the losses of its elements, "
            'as in {"forces": (predicted - true).square()}, or a pair of a mean and its count.'
        )
    return Term(losses * rows, rows, from_mean=True)


def weights_like(given: object, like: Tensor) -> Tensor:
    if not isinstance(given, Tensor | np.ndarray | Real):
        raise InputError(f"Its weights are of type {type(given).__name__}. {_FORMS}")
    dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
    if isinstance(given, Real):  # To copy a number there would make the host wait for the device.
        return like.new_full((), float(given), dtype=dtype)
    weights = torch.as_tensor(given, dtype=dtype, device=like.device)
    if weights.requires_grad:
        raise InputError(
            f"Its weights have a gradient. Detach them, or multiply them into the losses. {_FORMS}"
        )
    return weights


def _looks_like_a_term(value: object) -> bool:
    is_trained_number = isinstance(value, Tensor) and not value.ndim and value.requires_grad
    return is_trained_number or isinstance(value, Compare)
