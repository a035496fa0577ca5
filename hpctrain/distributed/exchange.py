"""How the gradients of a step become their sums over the ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor

from hpctrain._torch_compat import copy_each
from hpctrain.distributed.backends import AllReduce, Backend
from hpctrain.errors import InputError

_ALIGNMENT = 16  # values, which keeps every gradient on a cache line of its own


class GradientExchange(ABC):
    """A step is `start`, the backward passes, `collect`, `finish` and, to update, `deliver`.

    Making one and `finish` are collective. Nothing else is, so a rank that fails on its way can
    `abandon` its gradients and still meet the others.
    """

    @abstractmethod
    def start(self) -> None:
        """Let the next backward pass begin from no gradients."""

    @abstractmethod
    def collect(self) -> None:
        """Take each parameter's `.grad` as this rank's part."""

    @abstractmethod
    def abandon(self) -> None:
        """Let this rank's part be zeros."""

    @abstractmethod
    def has_gradients(self) -> bool:
        """Whether this rank has used any parameter."""

    @abstractmethod
    def finish(self, stats: Sequence[float]) -> list[float]:
        """Sum the gradients over the ranks, and return the sums of the numbers that ride along."""

    @abstractmethod
    def norm(self) -> float:
        """Of the summed gradients. It is finite exactly if every one of them is."""

    @abstractmethod
    def deliver(self, factor: float) -> None:
        """Set each `.grad` to its sum times `factor`, or to None if no rank used the parameter."""

    @abstractmethod
    def admit(self, parameters: Iterable[Tensor]) -> None:
        """Let these take part from the next step on, if they do not yet. All ranks must alike."""

    @abstractmethod
    def sums(self) -> dict[Tensor, Tensor]:
        """After `finish`, each used parameter's summed gradient, which may be changed in place."""

    def destinations(self) -> dict[Tensor, Tensor]:
        """Where a pass without autograd may write each parameter's gradient, if anywhere."""
        return {}

    def count_as_written(self) -> None:
        """Stands for `start` and `collect`, when all `destinations` have been written."""
        raise NotImplementedError


class FlatExchange(GradientExchange):
    """All gradients lie in one buffer, with room for `stats` numbers, and take one all-reduce."""

    def __init__(self, parameters: Sequence[Tensor], backend: Backend, stats: int) -> None:
        self._all, self._backend, self._stats = list(parameters), backend, stats
        self._lay_out([parameter for parameter in self._all if parameter.requires_grad])

    def admit(self, parameters: Iterable[Tensor]) -> None:
        known = set(self._all)
        new = [parameter for parameter in parameters if parameter not in known]
        self._all += new
        self._frozen += new

    def admit_unfrozen(self) -> None:
        """Make room for parameters that have become trainable, as they must on all ranks alike."""
        if self._frozen and any(parameter.requires_grad for parameter in self._frozen):
            still_frozen = {p for p in self._frozen if not p.requires_grad}
            self._lay_out([parameter for parameter in self._all if parameter not in still_frozen])

    def start(self) -> None:
        self.admit_unfrozen()
        for parameter in self.parameters:
            parameter.grad = None

    def collect(self) -> None:
        self._used = []
        views, gradients = [], []
        for parameter, view in zip(self.parameters, self._views, strict=True):
            gradient = parameter.grad
            self._used.append(gradient is not None)
            if gradient is None:
                view.zero_()
            elif gradient.is_sparse:
                raise InputError(
                    "Sparse gradients cannot be exchanged. Make layers with sparse=False."
                )
            else:
                views.append(view)
                gradients.append(gradient)
        copy_each(views, gradients)

    def abandon(self) -> None:
        self._used = [False] * len(self.parameters)
        self.values.zero_()

    def destinations(self) -> dict[Tensor, Tensor]:
        return dict(zip(self.parameters, self._views, strict=True))

    def count_as_written(self) -> None:
        self._used = [True] * len(self.parameters)

    def has_gradients(self) -> bool:
        return any(self._used)

    def finish(self, stats: Sequence[float]) -> list[float]:
        if self._tail_array is not None:  # numpy is several times faster at this
            self._tail_array[:] = [*stats, *self._used]
            self._all_reduce()
            sums = self._tail_array.tolist()
        else:
            self._tail.copy_(torch.tensor([*stats, *self._used], dtype=self._tail.dtype))
            self._all_reduce()
            sums = self._tail.tolist()
        self._users = sums[self._stats :]
        return sums[: self._stats]

    def norm(self) -> float:
        squares = self.values.dot(self.values).item()
        if squares == math.inf and (largest := self.values.abs().max().item()) < math.inf:
            return largest * (self.values / largest).norm().item()
        return math.sqrt(squares)

    def deliver(self, factor: float) -> None:
        if factor != 1:
            self.values.mul_(factor)
        for parameter, view, users in zip(self.parameters, self._views, self._users, strict=True):
            if not users:
                parameter.grad = None
            elif parameter.grad is not view:
                parameter.grad = view if self._views_fit else view.to(parameter)

    def sums(self) -> dict[Tensor, Tensor]:
        pairs = zip(self.destinations().items(), self._users, strict=True)
        return {parameter: view for (parameter, view), users in pairs if users}

    def _lay_out(self, parameters: list[Tensor]) -> None:
        chosen = set(parameters)
        self.parameters, self._frozen = parameters, [p for p in self._all if p not in chosen]
        # No backend has bfloat16 or complex sums, and counts need float32's digits.
        dtype = reduce(torch.promote_types, (p.dtype.to_real() for p in parameters), torch.float32)
        dtype = dtype if parameters else torch.float64  # for the stats of a Kalman run
        device = parameters[0].device if parameters else torch.device("cpu")
        sizes = [p.numel() * (2 if p.is_complex() else 1) for p in parameters]
        *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        # Behind the gradients lie the stats, and for each parameter how many ranks have used it.
        buffer = torch.zeros(end + self._stats + len(parameters), dtype=dtype, device=device)
        self.values, self._tail = buffer[:end], buffer[end:]
        self._tail_array = self._tail.numpy() if buffer.is_cpu else None
        self._views = [
            _shaped_like(parameter, buffer[start : start + size])
            for parameter, start, size in zip(parameters, starts, sizes, strict=True)
        ]
        pairs = self.destinations().items()
        self._views_fit = all((p.dtype, p.device) == (view.dtype, view.device) for p, view in pairs)
        self._used, self._users = [False] * len(parameters), [0.0] * len(parameters)
        self._all_reduce: AllReduce = self._backend.all_reduce(buffer)


def _shaped_like(parameter: Tensor, values: Tensor) -> Tensor:
    if parameter.is_complex():
        values = torch.view_as_complex(values.view(-1, 2))
    if parameter.is_contiguous():
        return values.view(parameter.shape)
    return values.as_strided(parameter.shape, torch.empty_like(parameter).stride())
