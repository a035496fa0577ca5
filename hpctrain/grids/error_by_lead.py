"""The error of a forecast for each frame ahead."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.metrics import Metric, absolute_errors, ratio


class ErrorByLead(Metric[np.ndarray]):
    """The RMSE of each target at each lead.

    Args:
        of_persistence: Whether to score the forecast that nothing changes, instead of the model's.
    """

    def __init__(self, name: str, of_persistence: bool) -> None:
        super().__init__(name)
        self._of_persistence = of_persistence

    def of(self, comparison: Comparison) -> np.ndarray | None:
        weights = comparison.weights
        if self._of_persistence:
            if (last := comparison.last_input) is None:
                return None
            comparison, weights = comparison._replace(predicted=last), weights * ~last.isnan()
        if (errors := absolute_errors(comparison)) is None:
            return None
        other_axes = [0, *range(2, errors.ndim)]
        squares = weights * errors.where(weights > 0, 0) ** 2
        return torch.stack([squares.sum(other_axes), weights.sum(other_axes)], 1).numpy()

    def values(self, states: Sequence[np.ndarray]) -> dict[str, float]:
        return {}  # Targets differ in their units, so there is no number for all of them.

    def values_of_one(self, state: np.ndarray) -> dict[str, Any]:
        return {self.name: [math.sqrt(ratio(*sums)) for sums in state.tolist()]}
