"""A Kalman filter's covariance and the matrix work on it.

torch does the products: it updates in place, which numpy cannot, and on the model's own threads.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from hpctrain.errors import InputError

_STRIP_ROWS = 128
_ROWS_AT_ONCE = 512
_ANCHORS_AT_ONCE = 64
# An anchor takes a variance this far below its ceiling, so that it is seldom needed.
_ANCHOR_DEPTH = 0.1


def stored_bytes(blocks: Sequence[int]) -> int:
    """The memory that a Covariance with these blocks takes."""
    return sum(4 * size * (size + min(size, _STRIP_ROWS)) for size in blocks)


def factored(innovation: torch.Tensor, noise: float) -> torch.Tensor:
    """L, where L L' = innovation + noise I. It overwrites `innovation`."""
    # Repeated rows make H P H' singular, and rounding can then outweigh a small noise.
    innovation.diagonal().mul_(1 + 4 * len(innovation) * math.ulp(1.0)).add_(noise)
    factor, failed = torch.linalg.cholesky_ex(innovation)
    if failed or not factor.isfinite().all():
        raise InputError(
            "The Kalman filter ran out of precision. "
            "Standardize the inputs and targets, or lower p_initial and p_max."
        )
    return factor


class Covariance:
    """A symmetric block-diagonal matrix P in float64.

    Only strips of rows up to the diagonal are stored. That halves the memory and the work of an
    update, and the two triangles cannot drift apart.
    """

    def __init__(self, blocks: Sequence[int], variance: float) -> None:
        self.blocks, self.size = list(blocks), sum(blocks)
        self._strips: list[_Strip] = []
        for first, size in zip(accumulate(blocks, initial=0), blocks, strict=False):
            for start in range(first, first + size, _STRIP_ROWS):
                self._strips.append(_Strip(first, start, min(start + _STRIP_ROWS, first + size)))
        for strip in self._strips:
            strip.diagonal.fill_(variance)

    def stored(self) -> list[np.ndarray]:
        """Views of all the stored values."""
        return [strip.values.numpy() for strip in self._strips]

    def dense(self) -> np.ndarray:
        """A copy of P as one n-by-n array."""
        return self._times(torch.eye(self.size, dtype=torch.float64, device="cpu")).numpy()

    def seen_through(self, rows: torch.Tensor) -> torch.Tensor:
        """H P H'."""
        return self._times(rows) @ rows.T

    def absorb(
        self,
        jacobian: np.ndarray,
        errors: np.ndarray,
        weights: np.ndarray,
        *,
        noise: float,
        growth: float,
        drift: float,
    ) -> np.ndarray:
        """Take in measurements of variance noise / weight, and return the parameters' change.

        Afterwards P is multiplied by `growth`, and `drift` is added to its diagonal.
        """
        roots = torch.from_numpy(np.sqrt(weights))
        all_rows = torch.from_numpy(jacobian) * roots[:, None]
        all_errors = torch.from_numpy(errors) * roots
        # Subtraction leaves rounding errors of about this size, which must not make P negative.
        margin = self._variances() * (math.sqrt(self.size) * math.ulp(1.0))
        change = all_rows.new_zeros(self.size)
        # Rows taken in turn give the full filter the same result, without an m-by-m matrix.
        for start in range(0, len(errors), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            rows = all_rows[part]
            factor, gain = self._gain(rows, noise)
            left = (all_errors[part] - rows @ change)[:, None]
            change += torch.linalg.solve_triangular(factor, left, upper=False)[:, 0] @ gain
            self._subtract_square(gain, growth if part.stop >= len(errors) else 1.0)
        margin += drift
        for strip in self._strips:
            strip.diagonal.add_(margin[strip.rows])
        return change.numpy()

    def limit(self, ceiling: float) -> None:
        """Bring every variance down to `ceiling` or less.

        Forgetting inflates P without end in directions that the data never excites. A weight
        that passes the ceiling is anchored: measured to be where it is. Unlike scaling P down,
        that leaves the well-known directions alone, and they go on forgetting.
        """
        while len(loose := torch.nonzero(self._variances() > ceiling)[:_ANCHORS_AT_ONCE, 0]):
            rows = torch.nn.functional.one_hot(loose, self.size).double()
            self._subtract_square(self._gain(rows, ceiling * _ANCHOR_DEPTH)[1], 1.0)

    def _gain(self, rows: torch.Tensor, noise: float) -> tuple[torch.Tensor, torch.Tensor]:
        """L and G, where L L' = H P H' + noise I and G = L^-1 H P. The Kalman gain is G' L^-1."""
        spread = self._times(rows)
        factor = factored(spread @ rows.T, noise)
        # Solving from the right keeps the rows contiguous, which spares two transposed copies.
        return factor, torch.linalg.solve_triangular(factor.T, spread.T, upper=True, left=False).T

    def _times(self, rows: torch.Tensor) -> torch.Tensor:
        """rows @ P."""
        product = torch.zeros_like(rows)
        for strip in self._strips:
            product[:, strip.columns].addmm_(rows[:, strip.rows], strip.values)
            if strip.left.numel():
                product[:, strip.rows].addmm_(rows[:, strip.left_columns], strip.left.T)
        return product

    def _subtract_square(self, gain: torch.Tensor, growth: float) -> None:
        """P = growth * (P - gain' gain)."""
        for strip in self._strips:
            mine, others = gain[:, strip.rows], gain[:, strip.columns]
            strip.values.addmm_(mine.T, others, beta=growth, alpha=-growth)
            # BLAS may round the square's two halves differently, and forgetting would amplify it.
            torch.mul(strip.square + strip.square.T, 0.5, out=strip.square)

    def _variances(self) -> torch.Tensor:
        return torch.cat([strip.diagonal for strip in self._strips])


class _Strip:
    """Rows `start` to `stop` of P, from their block's first column through the diagonal."""

    def __init__(self, first: int, start: int, stop: int) -> None:
        self.rows, self.columns = slice(start, stop), slice(first, stop)
        self.left_columns = slice(first, start)
        self.values = torch.zeros(stop - start, stop - first, dtype=torch.float64, device="cpu")
        self.left, self.square = self.values[:, : start - first], self.values[:, start - first :]
        self.diagonal = self.square.diagonal()
