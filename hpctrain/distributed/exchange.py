"""All gradients in one buffer, followed by a few numbers, so that a step has one exchange."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor

from hpctrain.distributed.backends import AllReduce, Backend
from hpctrain.errors import InputError

_ALIGNMENT = 16  # values, which keeps every gradient on a cache line of its own


class FlatGradients:
    """The gradients of `parameters`, and `notes` numbers that are summed along with them.

    A step is `collect` (or `fill_with_zeros`, or writing to `views`), `exchange`, and `deliver`.
    Making one and `exchange` are collective.
    """

    def __init__(self, parameters: Sequence[Tensor], backend: Backend, notes: int) -> None:
        self._all, self._backend, self._notes = list(parameters), backend, notes
        self._lay_out([p for p in self._all if p.requires_grad])

    def admit_unfrozen(self) -> None:
        if self._frozen and any(p.requires_grad for p in self._frozen):
            still_frozen = {id(p) for p in self._frozen if not p.requires_grad}
            self._lay_out([p for p in self._all if id(p) not in still_frozen])

    def release(self) -> None:
        """Let the next backward pass start from nothing."""
        self._delivered = False
        for parameter in self.parameters:
            parameter.grad = None

    def collect(self) -> None:
        """Take in each parameter's `.grad`."""
        self._delivered = False
        gradients = [parameter.grad for parameter in self.parameters]
        present = [gradient for gradient in gradients if gradient is not None]
        if any(gradient.is_sparse for gradient in present):
            raise InputError("Sparse gradients cannot be exchanged. Make layers with sparse=False.")
        self.used = [float(gradient is not None) for gradient in gradients]
        views = self.views
        if len(present) < len(views):
            torch._foreach_zero_([v for v, used in zip(views, self.used, strict=True) if not used])
            views = [view for view, used in zip(views, self.used, strict=True) if used]
        if present:
            with torch.no_grad():
                torch._foreach_copy_(views, present)

    def fill_with_zeros(self) -> None:
        self._delivered = False
        self.values.zero_()
        self.used = [0.0] * len(self.parameters)

    def exchange(self, notes: Sequence[float]) -> list[float]:
        """Sum the gradients over the ranks, and return the sums of the notes."""
        if self._tail_array is not None:
            self._tail_array[:] = [*notes, *self.used]
            self._sum_over_ranks()
            tail = self._tail_array.tolist()
        else:
            self._tail.copy_(torch.tensor([*notes, *self.used], dtype=self._tail.dtype))
            self._sum_over_ranks()
            tail = self._tail.tolist()
        self._used_anywhere = tail[self._notes :]
        return tail[: self._notes]

    def norm(self) -> float:
        """Finite exactly if every value is."""
        squares = self.values.dot(self.values).item()
        if squares == math.inf and (largest := self.values.abs().max().item()) < math.inf:
            return largest * (self.values / largest).norm().item()
        return math.sqrt(squares)

    def deliver(self) -> None:
        """Set each `.grad`. A parameter that no rank used gets None, as in plain PyTorch."""
        complete = 0 not in self._used_anywhere
        if self._delivered and complete:
            return
        for p, view, used in zip(self.parameters, self.views, self._used_anywhere, strict=True):
            p.grad = (view if self._uniform else view.to(p.device, p.dtype)) if used else None
        self._delivered = complete and self._uniform

    def _lay_out(self, parameters: list[Tensor]) -> None:
        chosen = {id(p) for p in parameters}
        self.parameters, self._frozen = parameters, [p for p in self._all if id(p) not in chosen]
        # No backend has bfloat16 or complex sums, and counts need float32's digits.
        dtype = reduce(torch.promote_types, (p.dtype.to_real() for p in parameters), torch.float32)
        dtype = dtype if parameters else torch.float64  # for the notes of a Kalman run
        device = parameters[0].device if parameters else torch.device("cpu")
        sizes = [p.numel() * (2 if p.is_complex() else 1) for p in parameters]
        *starts, end = accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0)
        buffer = torch.zeros(end + self._notes + len(parameters), dtype=dtype, device=device)
        self.values, self._tail = buffer[:end], buffer[end:]
        self._tail_array = self._tail.numpy() if buffer.is_cpu else None
        self.views = [
            _shaped_like(p, buffer[start : start + size])
            for p, start, size in zip(parameters, starts, sizes, strict=True)
        ]
        pairs = zip(parameters, self.views, strict=True)
        self._uniform = all((p.dtype, p.device) == (v.dtype, v.device) for p, v in pairs)
        self.used = self._used_anywhere = [0.0] * len(parameters)
        self._delivered = False
        self._sum_over_ranks: AllReduce = self._backend.all_reduce(buffer)


def _shaped_like(parameter: Tensor, values: Tensor) -> Tensor:
    if parameter.is_complex():
        values = torch.view_as_complex(values.view(-1, 2))
    if parameter.is_contiguous():
        return values.view(parameter.shape)
    return values.as_strided(parameter.shape, torch.empty_like(parameter).stride())
