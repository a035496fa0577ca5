"""The overlapped exchange for a user's own loop, which does not announce its backward passes."""

import itertools
import weakref
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from hpctrain.distributed.backends import Backend
from hpctrain.distributed.group import Group
from hpctrain.parallel.buckets import BucketExchange, Bucketing
from hpctrain.parallel.parallel import Number
from hpctrain.parallel.routes import Traffic


class OwnLoopExchange(BucketExchange):
    """Sends buckets early, on the guess that a step has the passes and row count of those before.

    A wrong guess costs a second exchange, and never changes the result.
    """

    def __init__(
        self, parameters: Sequence[Tensor], backend: Backend, stats: int, bucketing: Bucketing
    ) -> None:
        # Channels hold sockets and threads, so those of an exchange that is gone are used again.
        self._siblings = siblings = _exchanges(backend.group)
        busy = {n for n, (owner, traffic) in siblings.items() if owner() or not traffic.is_idle()}
        taken = set().union(*backend.group.allgather(busy))
        number = next(number for number in itertools.count() if number not in taken)
        super().__init__(parameters, backend, stats, bucketing, f"optimizer {number}")
        siblings[number] = weakref.ref(self), self._traffic
        self.before_backward(is_last=True)

    def admit_unfrozen(self) -> None:
        """Finish the old layout's buckets first, since some ranks may have sent them already."""
        if any(parameter.requires_grad for parameter in self._frozen):
            for number in range(len(self.parameters)):
                self._own_gradient(number)
            self.abandon()
            self._group.wait("the gradient exchange", self._traffic.advance, True)
            super().admit_unfrozen()

    def finish(self, stats: Sequence[Number], also: Tensor | None = None) -> list[float]:
        numbers = super().finish(stats, also)
        self.before_backward(is_last=True)
        return numbers

    def _on_gradient(self) -> None:
        """Send complete buckets early, except on GPUs when the program has several exchanges.

        NCCL needs one order over all exchanges, which a rank without rows would not keep.
        """
        if self._buffer.values.is_cpu or sum(bool(o()) for o, _ in self._siblings.values()) == 1:
            super()._on_gradient()

    def _send_next(self, is_early: bool = False) -> None:
        for number in self._members[self._order[self._sent]]:
            self._own_gradient(number)
        super()._send_next(is_early)

    def _own_gradient(self, number: int) -> Tensor | None:
        """Return a parameter's `.grad`, after moving it out of the buffer if it lies there.

        A loop that zeroes gradients in place adds to the buffer itself, which sums overwrite.
        """
        parameter, view = self.parameters[number], self._buffer.views[number]
        if parameter.grad is not None and parameter.grad.data_ptr() == view.data_ptr():
            parameter.grad = view.clone()
        return parameter.grad

    def _mark(self, number: int) -> object:
        """Return a copy of the gradient, since a change through `.data` leaves no other trace."""
        gradient = self.parameters[number].grad
        return [] if gradient is None or gradient.is_sparse else [gradient.clone()]

    def _has_changed(self) -> bool:
        differences = []
        for number, copies in self._taken.items():
            if not isinstance(copies, list):
                continue
            gradient = self.parameters[number].grad
            if bool(copies) != (gradient is not None):
                return True
            differences += [(copy != gradient).any() for copy in copies]
        return bool(differences) and bool(torch.stack(differences).any())


@cache
def _exchanges(group: Group) -> dict[int, tuple["weakref.ref[OwnLoopExchange]", Traffic]]:
    """Return the group's exchanges and their traffic, by the number of their channels."""
    return {}
