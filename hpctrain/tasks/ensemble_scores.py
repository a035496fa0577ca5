"""How good an ensemble is: the CRPS of its members, and their spread."""

import math
from collections.abc import Sequence

from torch import Tensor

from hpctrain.tasks.comparison import Comparison
from hpctrain.tasks.crps import fair_crps
from hpctrain.tasks.metrics import Mean, widened


def crps_of(comparison: Comparison) -> tuple[Tensor, Tensor] | None:
    """Return each element's CRPS and weight, or None without an ensemble of values."""
    if (members := _members_of(comparison)) is None:
        return None
    return fair_crps(members - widened(comparison.true).unsqueeze(1)), comparison.weights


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
    def values(self, states: Sequence[Tensor]) -> dict[str, float]:
        return {name: math.sqrt(mean) for name, mean in super().values(states).items()}


ENSEMBLE_METRICS = (Mean("crps", crps_of), _RootOfMean("spread", variance_of))
