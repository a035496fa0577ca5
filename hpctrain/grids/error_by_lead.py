"""The scores of a forecast for each frame ahead."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.ensemble_scores import crps_of, variance_of
from hpctrain.tasks.metrics import Measure, Metric, absolute_errors, ratio


class ByLead(Metric[Tensor]):
    """The weighted mean of what `measure` gives, to some `power`, for each target and lead."""

    def __init__(self, name: str, measure: Measure, power: float = 1) -> None:
        super().__init__(name)
        self._measure, self._power = measure, power

    def of(self, comparison: Comparison) -> Tensor | None:
        if (measured := self._measure(comparison)) is None:
            return None
        values, weights = measured
        other_axes = [0, *range(2, values.ndim)]
        weighted = weights * values.where(weights > 0, 0)
        return torch.stack([weighted.sum(other_axes), weights.sum(other_axes)], 1)

    def values(self, states: Sequence[Tensor]) -> dict[str, float]:
        return {}  # Targets differ in their units, so there is no number for all of them.

    def values_of_one(self, state: Tensor) -> dict[str, Any]:
        return {self.name: [ratio(*sums) ** self._power for sums in state.tolist()]}


def _squared_errors(comparison: Comparison) -> tuple[Tensor, Tensor] | None:
    errors = absolute_errors(comparison)
    return None if errors is None else (errors**2, comparison.weights)


def _of_persistence(comparison: Comparison) -> tuple[Tensor, Tensor] | None:
    """Return the squared errors of the forecast that nothing changes."""
    if (last := comparison.last_input) is None:
        return None
    weights = comparison.weights * ~last.isnan()
    return _squared_errors(comparison._replace(predicted=last, weights=weights))


BY_LEAD_METRICS = (
    ByLead("rmse_by_lead", _squared_errors, power=0.5),
    ByLead("persistence_by_lead", _of_persistence, power=0.5),
    ByLead("crps_by_lead", crps_of),
    ByLead("spread_by_lead", variance_of, power=0.5),
)
