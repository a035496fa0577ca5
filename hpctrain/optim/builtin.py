"""The optimizers of torch that a line can name, and a faster way to call Adam's kernel."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpctrain.base.torch_compat import LeanOptimizer, fused_adam_kernel, is_sharded, local_part
from hpctrain.optim.lbfgs import LBFGS
from hpctrain.optim.muon import Muon
from hpctrain.optim.soap import DEFAULTS, Soap

_CLASSES = {
    "adam": "Adam",
    "adamw": "AdamW",
    "adagrad": "Adagrad",
    "rmsprop": "RMSprop",
    "sgd": "SGD",
}
_BETAS = 0.9, 0.999


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def make_averaged(kind: str, parameters: Sequence[Tensor], options: dict[str, Any]) -> Optimizer:
    if kind == "lbfgs":
        return LBFGS(parameters, **options)
    if kind in ("adam", "adamw", "muon", "soap"):
        options, (beta1, beta2) = dict(options), DEFAULTS["betas"] if kind == "soap" else _BETAS
        options["betas"] = options.pop("beta1", beta1), options.pop("beta2", beta2)
    if kind == "soap":
        return Soap(parameters, **options)
    if kind == "muon":
        return Muon(parameters, **options)
    if kind in ("adam", "adamw"):
        sorts = {(parameter.dtype, parameter.device) for parameter in parameters}
        fusable = len(sorts) == 1 and parameters[0].dtype in (torch.float32, torch.float64)
        kernel = fused_adam_kernel(decoupled=kind == "adamw")
        if kernel and fusable and not options.get("amsgrad"):
            options.pop("amsgrad", None)
            defaults = {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.01 if kind == "adamw" else 0.0}
            return FusedAdam(parameters, kernel, defaults | options)
    return getattr(torch.optim, _CLASSES[kind])(parameters, **options)


class _Operands(NamedTuple):
    """The kernel's arguments for the parameters that have a gradient, kept from step to step."""

    used: Sequence[int]
    parameters: list[Tensor]
    values: list[Tensor]  # views of the parameters, or copies in their gradient's memory order
    copies: list[tuple[Tensor, Tensor]]
    averages: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]
    all_steps: Tensor  # of which `steps` are views, so that one addition counts for all
    ones: Tensor
    state: object  # the optimizer's, which loading or sharding replaces

    def are_valid(self, used: Sequence[int], state: object) -> bool:
        """Return whether these can be used again: the same parameters, memory and state."""
        is_same = used == self.used and state is self.state
        return is_same and all(map(Tensor.is_set_to, self.parameters, self.values))


class FusedAdam(LeanOptimizer):
    """torch's fused Adam or AdamW kernel, without the Python that torch runs around it.

    Attributes:
        takes_factor: Whether `step` can scale the gradients on its way, which saves a pass over
            them. The kernel takes that number in float32.
    """

    def __init__(
        self, parameters: Sequence[Tensor], kernel: Callable[..., None], options: dict[str, Any]
    ) -> None:
        super().__init__(parameters, options)
        self._kernel = kernel
        self._operands: dict[Tensor, _Operands] = {}  # by a group's first parameter
        self._is_sharded = any(map(is_sharded, parameters))
        self.takes_factor = parameters[0].dtype == torch.float32

    def step(self, closure: None = None, factor: float = 1.0) -> None:  # type: ignore[override]
        for group in self.param_groups:
            self._step(group, factor)

    def _step(self, group: dict[str, Any], factor: float) -> None:
        parameters = group["params"]
        gradients = [gradient for one in parameters if (gradient := one.grad) is not None]
        if not gradients:
            return
        if self._is_sharded:  # The kernel takes this rank's parts.
            gradients = list(map(local_part, gradients))
        used: Sequence[int] = range(len(parameters))
        if len(gradients) < len(parameters):
            used = [index for index in used if parameters[index].grad is not None]
        first = parameters[0]
        operands = self._operands.get(first)
        if operands is None or not operands.are_valid(used, self.state):
            operands = self._operands[first] = self._gather(parameters, used)
        beta1, beta2 = group["betas"]
        operands.all_steps.add_(operands.ones)
        self._kernel(
            operands.values,
            gradients,
            operands.averages,
            operands.squares,
            [],  # amsgrad's maxima
            operands.steps,
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            grad_scale=None if factor == 1 else _divisor(factor, first.device),
        )
        for parameter, copy in operands.copies:
            parameter.detach().copy_(copy)

    def _gather(self, parameters: list[Tensor], used: Sequence[int]) -> _Operands:
        parameters = [parameters[index] for index in used]
        states = [self.state[parameter] for parameter in parameters]
        counts = [float(state.get("step", 0)) for state in states]
        # The kernel counts steps in float32 on the device.
        all_steps = torch.tensor(counts, dtype=torch.float32, device=parameters[0].device)
        values, copies = [], []
        for parameter, state, count in zip(parameters, states, all_steps, strict=True):
            assert parameter.grad is not None
            state["step"], gradient, own = count, local_part(parameter.grad), local_part(parameter)
            for key in ("exp_avg", "exp_avg_sq"):
                average = state[key] if key in state else torch.zeros_like(parameter.grad)
                state[key] = _laid_out_like(parameter.grad, average)
            values.append(_laid_out_like(gradient, own.detach()))
            if not values[-1].is_set_to(own):
                copies.append((own, values[-1]))
        averages = [local_part(state["exp_avg"]) for state in states]
        squares = [local_part(state["exp_avg_sq"]) for state in states]
        steps, ones = list(all_steps), torch.ones_like(all_steps)
        return _Operands(
            used,
            list(map(local_part, parameters)),
            values,
            copies,
            averages,
            squares,
            steps,
            all_steps,
            ones,
            self.state,
        )


@lru_cache(maxsize=8)  # without clipping, most steps have the same
def _divisor(factor: float, device: torch.device) -> Tensor:
    return torch.full((), 1 / factor, dtype=torch.float32, device=device)


def lie_alike(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors hold their elements in the same order in memory."""
    return first.stride() == second.stride() or (first.is_contiguous() and second.is_contiguous())


def _laid_out_like(gradient: Tensor, values: Tensor) -> Tensor:
    """Return `values` in the gradient's memory order, since the kernel ignores strides."""
    return values if lie_alike(values, gradient) else torch.empty_like(gradient).copy_(values)
