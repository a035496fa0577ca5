"""Optimizers that need each rank's contribution separately. Importing loads no torch or MPI."""

from hpctrain.optim.gathered.base import GatheredOptimizer
from hpctrain.optim.gathered.first_order import GatheredAdam, GatheredSGD
from hpctrain.optim.gathered.kalman import Kalman
from hpctrain.optim.gathered.registry import register_optimizer

__all__ = ["GatheredAdam", "GatheredOptimizer", "GatheredSGD", "Kalman", "register_optimizer"]
