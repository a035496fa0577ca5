"""A base for optimizers that start fast.

The methods of torch's Optimizer import its compiler on first use, which takes as long again as
importing torch, and wrap each step in profiler hooks. These are the same methods, unwrapped.
"""

from inspect import unwrap
from typing import Any

from torch.optim import Optimizer


class LeanOptimizer(Optimizer):
    add_param_group = unwrap(Optimizer.add_param_group)
    state_dict = unwrap(Optimizer.state_dict)
    load_state_dict = unwrap(Optimizer.load_state_dict)

    def _patch_step_function(self) -> None:
        self._zero_grad_profile_name = type(self).__name__

    def step(self, closure: Any = None) -> Any:
        raise NotImplementedError
