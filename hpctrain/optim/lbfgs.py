"""torch's L-BFGS, set up to go on improving a loss that is already small."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpctrain.base.torch_compat import LeanOptimizer

_DEFAULTS: dict[str, Any] = {
    "line_search_fn": "strong_wolfe",
    "tolerance_grad": 0.0,
    "tolerance_change": 0.0,
}
_SMALLEST_EXPONENT, _MOST_DOUBLINGS = -10, 60


class LBFGS(LeanOptimizer, torch.optim.LBFGS):
    """Has a line search and no tolerances by default, and magnifies a small loss.

    torch learns no curvature from a step that gains less than about 1e-10, whatever the
    tolerances are. So each step sees the loss times a power of two that lifts it to about 1e-3.
    That changes no digit of the steps that torch would have learned from.
    """

    def __init__(self, parameters: Sequence[Tensor], **options: Any) -> None:
        options = _DEFAULTS | options
        if options["line_search_fn"] == "none":
            options["line_search_fn"] = None
        super().__init__(parameters, **options)

    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        group = self.param_groups[0]
        first = [loss := closure()]
        # A tolerance for the change applies to the loss and to the weights, so no factor suits it.
        has_tolerance = group["tolerance_grad"] or group["tolerance_change"]
        factor = 1.0 if has_tolerance else _magnification(float(loss))
        self._rescale_history(factor)

        def magnified() -> Tensor:
            value = first.pop() if first else closure()
            for parameter in group["params"] if factor != 1 else ():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
            return value * factor

        super().step(magnified)
        return loss

    def _rescale_history(self, factor: float) -> None:
        """Make what torch remembers of earlier gradients fit the loss times `factor`."""
        state = self.state[self.param_groups[0]["params"][0]]
        ratio, state["factor"] = factor / state.get("factor", factor), factor
        if ratio != 1 and state.get("prev_flat_grad") is not None:
            state["old_dirs"] = [change * ratio for change in state["old_dirs"]]
            state["ro"] = [inverse / ratio for inverse in state["ro"]]
            state["H_diag"] = state["H_diag"] / ratio
            state["prev_flat_grad"] = state["prev_flat_grad"] * ratio


def _magnification(loss: float) -> float:
    _, exponent = math.frexp(loss)
    return 2.0 ** min(max(_SMALLEST_EXPONENT - exponent, 0), _MOST_DOUBLINGS)
