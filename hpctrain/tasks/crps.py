"""The fair continuous ranked probability score of an ensemble."""

import torch
from torch import Tensor


def fair_crps(errors: Tensor) -> Tensor:
    """Return the score of each element, from the members' errors of shape [rows, N, ...].

    That is the mean of |x_i - y|, less the sum over i < j of |x_i - x_j| / (N (N - 1)). Each
    absolute value is a difference times its sign, so the whole is a weighted sum of the errors.
    Autograd then keeps N values for each element, and not one for each pair.
    """
    count = errors.shape[1]
    with torch.no_grad():
        slopes = errors.sgn() * (count - 1)
        for apart in range(1, count):
            signs = (errors[:, apart:] - errors[:, :-apart]).sgn_()
            slopes[:, apart:] -= signs
            slopes[:, :-apart] += signs
    return (errors * slopes.conj()).real.sum(1) / (count * (count - 1))
