"""The optimizers that hpctrain makes by name and steps with averaged gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpctrain._torch_compat import LeanOptimizer

_CLASSES = {
    "adam": "Adam",
    "adamw": "AdamW",
    "adagrad": "Adagrad",
    "rmsprop": "RMSprop",
    "sgd": "SGD",
}


def make_averaged(kind: str, parameters: Sequence[Tensor], options: dict[str, Any]) -> Optimizer:
    if kind in ("adam", "adamw"):
        options = dict(options)
        options["betas"] = options.pop("beta1", 0.9), options.pop("beta2", 0.999)
        sorts = {(parameter.dtype, parameter.device) for parameter in parameters}
        fusable = len(sorts) == 1 and parameters[0].dtype in (torch.float32, torch.float64)
        if fusable and not options.get("amsgrad"):
            options.pop("amsgrad", None)
            return FusedAdam(parameters, decoupled=kind == "adamw", **options)
    return getattr(torch.optim, _CLASSES[kind])(parameters, **options)


class FusedAdam(LeanOptimizer):
    """torch's fused Adam or AdamW kernel, without the Python that torch runs around it."""

    def __init__(self, parameters: Sequence[Tensor], decoupled: bool, **options: Any) -> None:
        defaults = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.01 if decoupled else 0.0}
        super().__init__(parameters, defaults | options)
        self._kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
        self._ready: tuple[list[int], list[list[Tensor]]] = [], []

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._ready = [], []

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        gradients = [parameter.grad for parameter in group["params"]]
        used = [i for i, gradient in enumerate(gradients) if gradient is not None]
        if not used:
            return
        if used != self._ready[0]:
            self._ready = used, self._operands([group["params"][i] for i in used])
        values, averages, squares, steps = self._ready[1]
        self._counts.add_(self._ones)
        beta1, beta2 = group["betas"]
        self._kernel(
            values, [gradients[i] for i in used], averages, squares, [], steps,
            lr=group["lr"], beta1=beta1, beta2=beta2, weight_decay=group["weight_decay"],
            eps=group["eps"], amsgrad=False, maximize=False,
        )  # fmt: skip

    def _operands(self, parameters: list[Tensor]) -> list[list[Tensor]]:
        # The kernel counts steps in float32 on the device. In one tensor, one addition does all.
        counts = [float(self.state[parameter].get("step", 0)) for parameter in parameters]
        self._counts = torch.tensor(counts, dtype=torch.float32, device=parameters[0].device)
        self._ones = torch.ones_like(self._counts)
        for parameter, count in zip(parameters, self._counts, strict=True):
            state = self.state[parameter]
            if not state:
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["step"] = count
        keys = ("exp_avg", "exp_avg_sq", "step")
        return [
            [parameter.detach() for parameter in parameters],
            *([self.state[parameter][key] for parameter in parameters] for key in keys),
        ]
