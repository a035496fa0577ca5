"""The plain gradient exchange, which the bucketed and the sharded ones build on."""

import math
from collections.abc import Iterable, Sequence
from operator import or_

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpctrain.distributed.backends import Backend
from hpctrain.parallel.buffer import ALIGNMENT, GradientBuffer, sum_squares
from hpctrain.parallel.parallel import Number, Parallel
from hpctrain.parallel.slice_sums import BLOCK, PARAMETER_ALIGNMENT, SliceSums, Slicing


class GradientExchange(Parallel):
    """Sums all gradients, and `stats` numbers with them, in one all-reduce of one buffer."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        backend: Backend,
        stats: int,
        slicing: Slicing | None = None,
    ) -> None:
        self._slicing = slicing
        self._all, self._backend, self._stats = list(parameters), backend, stats
        self._group = backend.group
        self._squares: float | None = None
        self._optimizers_seen: Sequence[Optimizer] | None = None
        self._take_factor = False
        self._lay_out([parameter for parameter in self._all if parameter.requires_grad])

    @property
    def parameters(self) -> list[Tensor]:
        return self._buffer.parameters

    def admit(self, parameters: Iterable[Tensor]) -> None:
        known = set(self._all)
        new = [parameter for parameter in parameters if parameter not in known]
        self._all += new
        self._frozen += new

    def admit_unfrozen(self) -> None:
        if self._frozen and any(parameter.requires_grad for parameter in self._frozen):
            still_frozen = {p for p in self._frozen if not p.requires_grad}
            self._lay_out([parameter for parameter in self._all if parameter not in still_frozen])

    def start(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        if self._slices:
            self._slices.start()
            self._used_earlier = self._unused

    def end_slice(self) -> None:
        if self._slices:
            self.wait_for_weights()
            self._buffer.take(range(len(self.parameters)), 1.0)
            self._slices.keep()
            self._used_earlier = self._used()
            for parameter in self.parameters:
                parameter.grad = None

    def collect(self, factor: float = 1.0) -> None:
        self._buffer.take(range(len(self.parameters)), factor)

    def destinations(self) -> dict[Tensor, Tensor]:
        return dict(zip(self.parameters, self._buffer.views, strict=True))

    def count_as_written(self) -> None:
        self._buffer.used = [True] * len(self._users)

    def has_gradients(self) -> bool:
        return any(self._used())

    def finish(self, stats: Sequence[Number], also: Tensor | None = None) -> list[float]:
        self._buffer.write_tail(stats, self._used())
        if self._slices:  # Several ranks sum their slices in a `BucketExchange`.
            self._slices.finish_alone()
        self._all_reduce()
        self._measure()
        return self._read(also)

    def norm(self) -> float:
        if self._squares is None or self._squares == math.inf:
            values = self._whole()[: max((span.stop for span in self._buffer.spans), default=0)]
            largest = values.abs().max().item() if len(values) else 0.0
            return largest * (values / largest).norm().item() if 0 < largest < math.inf else largest
        return math.sqrt(self._squares)

    def sums(self) -> dict[Tensor, Tensor]:
        self._whole()
        self._squares = None
        members = zip(self.parameters, self._buffer.views, self._users, strict=True)
        return {parameter: view for parameter, view, users in members if users}

    def deliver(self, factor: float) -> None:
        """Set each `.grad` to its sum times `factor`, or to None if no rank used the parameter."""
        buffer = self._buffer
        if factor != 1:
            buffer.values.mul_(factor)
        for parameter, view, users in zip(
            buffer.parameters, buffer.views, self._users, strict=True
        ):
            if not users:
                parameter.grad = None
            elif parameter.grad is not view:
                parameter.grad = view if buffer.views_fit else view.to(parameter)

    def update(self, optimizers: Sequence[Optimizer], factor: float) -> None:
        if optimizers is not self._optimizers_seen:  # a run passes the same ones at each step
            self._optimizers_seen, self._take_factor = optimizers, take_factor(optimizers)
        keywords = {"factor": factor} if self._take_factor else {}
        self.deliver(1 if keywords else factor)
        for optimizer in optimizers:
            optimizer.step(**keywords)  # type: ignore[call-overload]

    def _lay_out(self, parameters: list[Tensor]) -> None:
        chosen = set(parameters)
        self._frozen = [parameter for parameter in self._all if parameter not in chosen]
        for parameter in self._frozen:  # or each step would apply one from earlier training
            parameter.grad = None
        self._users = [0.0] * len(parameters)
        self._squares = None
        self._connect(parameters)

    def _connect(self, parameters: list[Tensor]) -> None:
        self._allocate(parameters)
        self._all_reduce = self._backend.all_reduce(self._buffer.whole)

    def _allocate(self, parameters: list[Tensor], shares: int = 1) -> int:
        """Make the buffer. Return the fewest values that can be cut into `shares` aligned parts."""
        granule = shares * (BLOCK if self._slicing else ALIGNMENT)
        alignment = PARAMETER_ALIGNMENT if self._slicing else ALIGNMENT
        self._buffer = GradientBuffer(parameters, self._stats, granule, alignment)
        self._slices: SliceSums | None = None
        if self._slicing:
            self._slices = SliceSums(self._slicing, self._group, self._buffer.values)
        self._used_earlier = self._unused = [False] * len(parameters)
        return granule

    def _used(self) -> list[bool]:
        """Return whether this rank has used each parameter, in any slice."""
        if not self._slices:
            return self._buffer.used
        return list(map(or_, self._buffer.used, self._used_earlier))

    def _measure(self) -> None:
        if not self._slices:
            sum_squares(self._buffer.values, self._buffer.squares)

    def _read(self, also: Tensor | None) -> list[float]:
        tail, end = self._buffer.tail, self._stats + len(self._users) + 1
        both = tail if also is None else torch.cat([tail, also.to(tail.device)])
        # A GPU may only have queued the sums, and the watchdog must see the wait for them.
        numbers = both.tolist() if tail.is_cpu else self._group.wait("the exchange", both.tolist)
        *self._users, self._squares = numbers[self._stats : end]
        if self._slices:
            self._squares = self._slices.squares()
        return numbers[: self._stats] + numbers[end:]

    def _whole(self) -> Tensor:
        """Return all summed gradients, in one flat tensor."""
        return self._buffer.values


def take_factor(optimizers: Sequence[Optimizer]) -> bool:
    """Return whether every optimizer can scale the gradients itself, as part of its step."""
    return all(getattr(optimizer, "takes_factor", False) for optimizer in optimizers)
