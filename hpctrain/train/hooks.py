"""Hooks on parameters' gradients, which must see the global gradient, as in plain PyTorch.

During the backward pass they would see one rank's sum, which is many times larger.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hpctrain._torch_compat import backward_hooks, gradient_hooks
from hpctrain.log import logger


@contextmanager
def held_back(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, a backward pass calls none of their hooks."""
    kept = [(hooks, dict(hooks)) for p in parameters for hooks in gradient_hooks(p)]
    for hooks, _ in kept:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, content in kept:
            hooks.update(content)


@torch.no_grad()
def after_hooks(parameter: Tensor, gradient: Tensor) -> Tensor:
    before_accumulating, after_accumulating = gradient_hooks(parameter)
    for hook in list(before_accumulating.values()):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    parameter.grad = gradient
    for hook in list(after_accumulating.values()):
        hook(parameter)
    return torch.zeros_like(gradient) if parameter.grad is None else parameter.grad


def warn_of_module_hooks(model: nn.Module) -> None:
    """They run inside the backward pass, and so cannot wait for the exchange."""
    if any(backward_hooks(model.modules())):
        logger.warning(
            "Backward hooks on modules see the gradients of one rank's summed loss, which are "
            "larger than those of the mean. Hooks on parameters see the true ones."
        )
