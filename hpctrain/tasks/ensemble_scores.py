"""How good an ensemble is: the CRPS of its members, and their spread."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.metrics import Mean, widened


def fair_crps(members: Tensor, target: Tensor) -> Tensor:
    """Return the fair CRPS of each element of `target`, from `members` of [rows, N, ...].

    That is the mean of |x_i - y|, less the sum over i < j of |x_i - x_j| / (N (N - 1)). Each
    absolute value is a difference times its sign, so the whole is a weighted sum of the errors.
    Autograd then keeps N values for each element, and not one for each pair.
    """
    errors, count = members - target.unsqueeze(1), members.shape[1]
    with torch.no_grad():
        slopes = errors.sgn() * (count - 1)
        for apart in range(1, count):
            signs = (errors[:, apart:] - errors[:, :-apart]).sgn_()
            slopes[:, apart:] -= signs
            slopes[:, :-apart] += signs
    return (errors * slopes.conj()).real.sum(1) / (count * (count - 1))


def crps_of(comparison: Comparison) -> tuple[Tensor, Tensor] | None:
    """Return each element's CRPS and weight, or None without an ensemble of values."""
    if (members := _members_of(comparison)) is None:
        return None
    return fair_crps(members, widened(comparison.true)), comparison.weights


def variance_of(comparison: Comparison) -> tuple[Tensor, Tensor] | None:
    """Return each element's variance among the members, with n - 1, and its weight."""
    if (members := _members_of(comparison)) is None:
        return None
    squares = (members - members.mean(1, keepdim=True)).abs().square()
    return squares.sum(1) / (members.shape[1] - 1), comparison.weights


def _members_of(comparison: Comparison) -> Tensor | None:
    if comparison.members is None or comparison.are_classes or comparison.predicted is None:
        return None
    return widened(comparison.members)


class _RootOfMean(Mean):
    def values(self, states: Sequence[np.ndarray]) -> dict[str, float]:
        return {name: math.sqrt(mean) for name, mean in super().values(states).items()}


ENSEMBLE_METRICS = (Mean("crps", crps_of), _RootOfMean("spread", variance_of))
