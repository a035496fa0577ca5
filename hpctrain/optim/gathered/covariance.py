"""A Kalman filter's covariance and the matrix work on it.

torch does the products: it updates in place, which numpy cannot, and on the model's own threads.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from hpctrain.base.collectives import Team
from hpctrain.base.errors import InputError

_STRIP_ROWS = 128
_ROWS_AT_ONCE = 512
_ANCHORS_AT_ONCE = 64
# An anchor takes a variance this far below its ceiling, so that it is seldom needed.
_ANCHOR_DEPTH = 0.1


def stored_bytes(blocks: Sequence[int]) -> int:
    """Return the bytes that a Covariance with these blocks takes."""
    return sum(4 * size * (size + min(size, _STRIP_ROWS)) for size in blocks)


def factored(innovation: torch.Tensor, noise: float) -> torch.Tensor:
    """Return the Cholesky factor of `innovation` + noise I, and overwrite `innovation`."""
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
    update, and the two triangles cannot drift apart. The ranks of a `team` each hold some strips,
    and call every method together.
    """

    def __init__(self, blocks: Sequence[int], variance: float, team: Team | None = None) -> None:
        self.blocks, self.size, self._team = list(blocks), sum(blocks), team
        spans = [
            (first, start, min(start + _STRIP_ROWS, first + size))
            for first, size in zip(accumulate(blocks, initial=0), blocks, strict=False)
            for start in range(first, first + size, _STRIP_ROWS)
        ]
        self._count = len(spans)
        sizes = [(stop - start) * (stop - first) for first, start, stop in spans]
        self._mine = _dealt(sizes, team.size)[team.rank] if team else list(range(len(spans)))
        self._strips = [_Strip(*spans[number]) for number in self._mine]
        for strip in self._strips:
            strip.diagonal.fill_(variance)

    def copied(self) -> list[np.ndarray]:
        """Return a copy of all strips. In a team, only rank 0 gets them."""
        mine = {n: strip.values.numpy() for n, strip in zip(self._mine, self._strips, strict=True)}
        if not self._team:
            return [values.copy() for values in mine.values()]
        whole = {n: values for some in self._team.gather(mine) or () for n, values in some.items()}
        return [whole[number] for number in sorted(whole)]

    def load(self, copied: Sequence[np.ndarray]) -> None:
        """Fill the strips from the result of `copied`. In a team, only rank 0 needs to pass it."""
        team = self._team
        if (team.bcast(len(copied)) if team else len(copied)) != self._count:
            raise InputError("The saved covariance of the Kalman filter is not whole.")
        mine = dict(zip(self._mine, self._strips, strict=True))
        for number in range(self._count):
            values = team.bcast(None if team.rank else copied[number]) if team else copied[number]
            if number in mine:
                mine[number].values.numpy()[...] = values

    def dense(self) -> np.ndarray:
        """Return a copy of P as one n-by-n array."""
        return self._times(torch.eye(self.size, dtype=torch.float64, device="cpu")).numpy()

    def seen_through(self, rows: torch.Tensor) -> torch.Tensor:
        """Return H P H', the covariance of the predictions whose Jacobian H is `rows`."""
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
        margin = self._own_variances() * (math.sqrt(self.size) * math.ulp(1.0))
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
        """Return L and G, where L L' = H P H' + noise I and G = L^-1 H P. The gain is G' L^-1."""
        spread = self._times(rows)
        factor = factored(spread @ rows.T, noise)
        # Solving from the right keeps the rows contiguous, which spares two transposed copies.
        return factor, torch.linalg.solve_triangular(factor.T, spread.T, upper=True, left=False).T

    def _times(self, rows: torch.Tensor) -> torch.Tensor:
        """Return rows @ P."""
        product = rows.new_zeros(rows.shape)
        for strip in self._strips:
            product[:, strip.columns].addmm_(rows[:, strip.rows], strip.values)
            if strip.left.numel():
                product[:, strip.rows].addmm_(rows[:, strip.left_columns], strip.left.T)
        return self._summed(product)

    def _subtract_square(self, gain: torch.Tensor, growth: float) -> None:
        """Set P to growth * (P - gain' gain)."""
        for strip in self._strips:
            mine, others = gain[:, strip.rows], gain[:, strip.columns]
            strip.values.addmm_(mine.T, others, beta=growth, alpha=-growth)
            # BLAS may round the square's two halves differently, and forgetting would amplify it.
            torch.mul(strip.square + strip.square.T, 0.5, out=strip.square)

    def _variances(self) -> torch.Tensor:
        return self._summed(self._own_variances())

    def _own_variances(self) -> torch.Tensor:
        variances = torch.zeros(self.size, dtype=torch.float64, device="cpu")
        for strip in self._strips:
            variances[strip.rows] = strip.diagonal
        return variances

    def _summed(self, values: torch.Tensor) -> torch.Tensor:
        if self._team:
            self._team.add_up(values.numpy())
        return values


def _dealt(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Divide the strips among the ranks: the largest left goes to the rank with the least."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        rank = loads.index(min(loads))
        hands[rank].append(number)
        loads[rank] += sizes[number]
    return hands


class _Strip:
    """Rows `start` to `stop` of P, from their block's first column through the diagonal."""

    def __init__(self, first: int, start: int, stop: int) -> None:
        self.rows, self.columns = slice(start, stop), slice(first, stop)
        self.left_columns = slice(first, start)
        self.values = torch.zeros(stop - start, stop - first, dtype=torch.float64, device="cpu")
        self.left, self.square = self.values[:, : start - first], self.values[:, start - first :]
        self.diagonal = self.square.diagonal()
