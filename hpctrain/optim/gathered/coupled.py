"""Several Kalman filters whose parameters shape the same predictions."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from hpctrain.optim.gathered.base import GatheredOptimizer
from hpctrain.optim.gathered.covariance import factored
from hpctrain.optim.gathered.kalman import Kalman
from hpctrain.optim.gathered.rows import GradientRows, clip_errors

_ROWS_AT_ONCE = 512


class CoupledFilters(GatheredOptimizer):
    """Updates several filters together. Each counts the others' uncertainty as noise.

    Left alone, each would correct the whole error, and three or more would diverge. Filters with
    the same keys add up to one decoupled filter, and those that share no prediction do not meet.
    """

    uses_jacobian = True

    def __init__(self, filters: Sequence[Kalman], sizes: Sequence[int]) -> None:
        super().__init__(filters[0].comm, root=filters[0].root)
        self._filters, self._team = filters, filters[0]._team
        self._columns = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def initialize_defaults(self) -> None:
        """Set no keys, since each filter has its own."""

    def update(
        self, parameters: np.ndarray, gradients: np.ndarray, losses: np.ndarray, weights: np.ndarray
    ) -> None:
        # For each filter, its Jacobian and then the errors, with the weights multiplied in.
        tables = []
        for kalman, columns in zip(self._filters, self._columns, strict=True):
            own = GradientRows(gradients[:, columns], losses.copy(), weights)
            clip_errors(own, kalman.clip_norm, kalman.clip_value)
            # A copy, as the rounding of a matrix product depends on the alignment.
            tables.append(
                torch.tensor(np.column_stack(own[:2]) * np.sqrt(weights)[:, None], device="cpu")
            )
        for blocks in zip(*(table.split(_ROWS_AT_ONCE) for table in tables), strict=True):
            self._whiten(blocks)
        for kalman, columns, table in zip(self._filters, self._columns, tables, strict=True):
            values = table.numpy()
            kalman.update(parameters[columns], values[:, :-1], values[:, -1], np.ones(len(values)))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"filters": [kalman.state_dict() for kalman in self._filters]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        super().load_state_dict(saved)
        for kalman, state in zip(self._filters, saved["filters"], strict=True):
            kalman.load_state_dict(state)

    def _gather_state(self) -> None:
        for kalman in self._filters:
            kalman._gather_state()

    def _whiten(self, blocks: Sequence[torch.Tensor]) -> None:
        """Mix each filter's rows so that its noise and the others' H P H' look like its noise."""
        pairs = list(zip(self._filters, blocks, strict=True))
        spreads = [kalman.uncertainty(block[:, :-1]) for kalman, block in pairs]
        for index, (kalman, block) in enumerate(pairs):
            noise = torch.stack(spreads[:index] + spreads[index + 1 :]).sum(0) / kalman.noise
            block.copy_(torch.linalg.solve_triangular(factored(noise, 1.0), block, upper=False))
