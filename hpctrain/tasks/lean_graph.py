"""Spares validation the activations that autograd keeps, unless the user's code differentiates."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd.graph import saved_tensors_hooks

from hpctrain.loaders.randomness import note_generators

T = TypeVar("T")


class LeanGraph:
    """Makes calls in which autograd is on, but drops the tensors that a backward pass would need.

    The first call that asks for one is repeated with all of them, as are all later calls. Under
    `no_grad`, a derivative could silently lack the part of the model that ran without a graph.
    """

    def __init__(self, keeps_all: bool = False) -> None:
        self._needs_tensors = keeps_all

    def call(self, work: Callable[[], T]) -> T:
        if self._needs_tensors or not torch.is_grad_enabled():
            return work()
        put_back_generators = note_generators()  # so that a repeated call draws the same
        try:
            with saved_tensors_hooks(lambda _: None, self._ask_for_tensor):
                result = work()
            if not self._needs_tensors:
                return result
        except RuntimeError:  # also from torch.func, which refuses the hooks
            self._needs_tensors = True
        except TypeError:
            if not self._needs_tensors:
                raise
        put_back_generators()
        return work()

    def _ask_for_tensor(self, _: object) -> Any:
        """Give no tensor, for which torch raises a TypeError.

        An error raised here would be lost on the thread of a device that is written in Python.
        """
        self._needs_tensors = True  # even if the user's code catches the error
