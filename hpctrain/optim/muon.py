"""One optimizer that gives torch's Muon the matrices, and AdamW all other parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpctrain.base.errors import InputError
from hpctrain.base.torch_compat import LeanOptimizer

_DEFAULTS = {
    "lr": 1e-3,
    "weight_decay": 0.01,
    "momentum": 0.95,
    "nesterov": True,
    "ns_steps": 5,
    "adjust_lr_fn": "match_rms_adamw",  # so that one rate suits both optimizers
    "betas": (0.9, 0.999),
    "eps": 1e-8,
}
_OF_MUON = ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")
_OF_ADAMW = ("lr", "weight_decay", "betas", "eps")


class Muon(LeanOptimizer):
    """Holds the groups and the state, and lends them to torch's two optimizers for each step."""

    def __init__(self, parameters: Sequence[Tensor], **options: Any) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise InputError(
                f"muon needs torch 2.9 or later, and this is {torch.__version__}. Upgrade torch, "
                "or name a library's Muon as package.module:Class."
            )
        super().__init__(parameters, _DEFAULTS | options)
        placeholder = [torch.zeros(1, 1)]
        self._muon, self._adamw = torch.optim.Muon(placeholder), torch.optim.AdamW(placeholder)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, others = {}, {}
            for parameter in group["params"]:
                if parameter.grad is not None and _is_matrix(parameter):
                    matrix = matrices[parameter] = parameter.detach().flatten(1)
                    matrix.grad = parameter.grad.flatten(1)
                elif parameter.grad is not None:
                    others[parameter] = parameter
            self._step_with(self._muon, matrices, {key: group[key] for key in _OF_MUON})
            self._step_with(self._adamw, others, {key: group[key] for key in _OF_ADAMW})
            for parameter, matrix in matrices.items():
                if not parameter.is_contiguous():  # whose matrix may be a copy
                    parameter.copy_(matrix.view(parameter.shape))

    def _step_with(
        self, optimizer: Optimizer, stand_ins: dict[Tensor, Tensor], options: dict[str, Any]
    ) -> None:
        optimizer.param_groups[0].update(options, params=list(stand_ins.values()))
        optimizer.state.update({one: self.state[own] for own, one in stand_ins.items()})
        optimizer.step()
        optimizer.state.clear()


def _is_matrix(parameter: Tensor) -> bool:
    """A convolution counts, with one row for each output channel. A single row or column not."""
    has_two_sides = parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()
    return has_two_sides and not parameter.is_complex()
