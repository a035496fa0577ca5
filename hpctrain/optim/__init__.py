"""Optimizers and schedules for many ranks. Only `DistributedOptimizer` loads torch."""

from typing import TYPE_CHECKING

from hpctrain.optim.factors import LinearCosine, LinearExponential, LinearInverse
from hpctrain.optim.gathered import (
    GatheredAdam,
    GatheredOptimizer,
    GatheredSGD,
    Kalman,
    register_optimizer,
)

if TYPE_CHECKING:
    from hpctrain.parallel.distributed_optimizer import DistributedOptimizer

__all__ = [
    "DistributedOptimizer",
    "GatheredAdam",
    "GatheredOptimizer",
    "GatheredSGD",
    "Kalman",
    "LinearCosine",
    "LinearExponential",
    "LinearInverse",
    "register_optimizer",
]


def __getattr__(name: str) -> object:
    if name == "DistributedOptimizer":
        from hpctrain.parallel.distributed_optimizer import DistributedOptimizer

        return DistributedOptimizer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
