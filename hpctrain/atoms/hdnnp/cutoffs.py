"""The cutoff functions, by n2p2's numbers, each with its derivative."""

import math

import numpy as np
from numpy.polynomial import Polynomial

_POLYNOMIALS = {
    5: Polynomial([1, 0, -3, 2]),
    6: Polynomial([1, 0, 0, -10, 15, -6]),
    7: Polynomial([1, 0, 0, 0, -35, 84, -70, 20]),
    8: Polynomial([1, 0, 0, 0, 0, -126, 420, -540, 315, -70]),
}
_SLOPES = {kind: polynomial.deriv() for kind, polynomial in _POLYNOMIALS.items()}


def faded(kind: int, alpha: float, cutoff: float, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a cutoff function's values and derivatives at distances below the cutoff.

    Types 1 and 4 to 8 stay at 1 up to `alpha` times the cutoff.
    """
    if kind == 0:
        return np.ones_like(r), np.zeros_like(r)
    if kind in (2, 3):
        tanh, norm = np.tanh(1 - r / cutoff), math.tanh(1) ** -3 if kind == 3 else 1.0
        square = tanh * tanh
        return norm * square * tanh, (3 * norm / cutoff) * square * (square - 1)
    width = cutoff * (1 - alpha)
    x = np.clip((r - alpha * cutoff) / width, 0, 1 - 1e-12)
    if kind == 1:
        return 0.5 * np.cos(np.pi * x) + 0.5, (-0.5 * np.pi / width) * np.sin(np.pi * x)
    if kind == 4:
        inverse = 1 / (1 - x * x)
        value = np.exp(1 - inverse)
        return value, (-2 / width) * x * inverse * inverse * value
    return _POLYNOMIALS[kind](x), _SLOPES[kind](x) / width
