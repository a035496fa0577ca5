"""Hooks on parameters' gradients, which must see the global gradient, as in plain PyTorch.

During the backward pass they would see one rank's sum, which is many times larger.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hpctrain._torch_compat import gradient_hooks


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
