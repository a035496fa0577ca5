"""Hooks on parameters' gradients, which must see the global gradient, as in plain PyTorch.

During the backward pass they would see one rank's sum, which is many times larger.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpctrain.base.errors import InputError
from hpctrain.base.log import logger
from hpctrain.base.torch_compat import backward_hooks, gradient_hooks, map_tensors
from hpctrain.loaders.nested import tensors_in


@contextmanager
def held_back(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keep the backward passes inside from calling the parameters' gradient hooks."""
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
    """Run the parameter's gradient hooks on `gradient`, and return the result."""
    before_accumulating, after_accumulating = gradient_hooks(parameter)
    for hook in list(before_accumulating.values()):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    parameter.grad = gradient
    for hook in list(after_accumulating.values()):
        hook(parameter)
    return torch.zeros_like(gradient) if parameter.grad is None else parameter.grad


def warn_of_module_hooks(model: nn.Module) -> None:
    """Warn of backward hooks on modules, which run before the gradients are exchanged."""
    if any(backward_hooks(model.modules())):
        logger.warning(
            "Backward hooks on modules see the gradients of one rank's summed loss, which are "
            "larger than those of the mean. Hooks on parameters see the true ones."
        )


@contextmanager
def held_to_proportion(tables: Iterable[dict[int, Any]]) -> Iterator[None]:
    """Refuse, inside, a module's backward hook whose result is not proportional to its input."""
    kept = [(table, dict(table)) for table in tables]
    for table, content in kept:
        table.update({key: partial(_in_proportion, hook) for key, hook in content.items()})
    try:
        yield
    finally:
        for table, content in kept:
            table.update({key: hook for key, hook in content.items() if key in table})


def _in_proportion(hook: Callable[..., Any], module: nn.Module, *gradients: object) -> object:
    halves = map_tensors(lambda gradient: gradient / 2, gradients)
    if (changed := hook(module, *gradients)) is None:
        return None
    of_halves = hook(module, *halves)
    for whole, half in zip(tensors_in(changed), tensors_in(of_halves or halves[0]), strict=True):
        if (whole - 2 * half).abs().sum() > 8 * torch.finfo(whole.dtype).eps * whole.abs().sum():
            raise InputError(
                f"A backward hook on a {type(module).__name__} changes gradients by their "
                "size, and it sees those of one rank's summed loss. Put the hook on the "
                "parameters, where it sees the true gradient, or set clip_grad."
            )
    return changed
