"""One step: read, differentiate, exchange once, and update from the global numbers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from hpctrain._comm import raise_together
from hpctrain.distributed.exchange import FlatGradients
from hpctrain.distributed.group import Group
from hpctrain.errors import listing
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.train.gradients import Backpropagation
from hpctrain.train.policies import Requests

NOTES = 6 + len(Requests._fields)


class Outcome(NamedTuple):
    """The same on all ranks."""

    loss: float  # a sum, like the next two
    weight: float
    rows: int
    requests: Requests
    gradient_norm: float | None = None  # before clipping, and None if there was no update
    fault: str | None = None  # what was not finite, and where


@dataclass
class Clock:
    """Where this rank's seconds went."""

    reading: float = 0.0
    computing: float = 0.0
    exchanging: float = 0.0


@dataclass
class LossScale:
    """float16 gradients underflow, so the loss is scaled up as far as they stay finite."""

    value: float = 1.0
    adapts: bool = False
    good_steps: int = 0

    def can_shrink(self) -> bool:
        if shrinks := self.adapts and self.value > 2**-24:
            self.value, self.good_steps = self.value / 2, 0
        return shrinks

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps % 2000 == 0:
            self.value *= 2


class Stepper:
    """The buffers of `guarded`, such as BatchNorm's statistics, survive a skipped step."""

    def __init__(
        self,
        group: Group,
        differentiate: Backpropagation,
        flat: FlatGradients,
        optimizers: Sequence[Optimizer],
        *,
        is_mean: bool,
        clip_grad: float | None,
        scale: LossScale,
        guarded: nn.Module | None,
    ) -> None:
        self.optimizers, self.scale, self.clock = optimizers, scale, Clock()
        self._group, self._differentiate, self._flat = group, differentiate, flat
        self._is_mean, self._clip_grad, self._guarded = is_mean, clip_grad, guarded
        self._gathered = [o for o in optimizers if isinstance(o, GatheredAdapter)]
        self._rated = [o for o in optimizers if o.param_groups[0].get("lr") is not None]

    @property
    def lr(self) -> float:
        """The rate of the first optimizer that has one."""
        return float(self._rated[0].param_groups[0]["lr"]) if self._rated else math.nan

    def step(
        self,
        steps: Iterator[list[MicroBatch]],
        before_forward: Callable[[], Any] | None,
        requests: Callable[[], Requests],
    ) -> Outcome | None:
        """None when the data of every rank has ended. An error on one rank is raised on all."""
        started = read = perf_counter()
        flat, error, parts = self._flat, None, None
        loss = weight = 0.0
        kept = [] if self._guarded is None else [(b, b.clone()) for b in self._guarded.buffers()]
        try:
            parts = next(steps, None)
            read = perf_counter()
            if before_forward:
                before_forward()
            loss, weight = self._differentiate(parts or [], self.scale.value)
        except (Exception, SystemExit) as caught:
            error = caught
            flat.fill_with_zeros()
        bad_rows = not all(map(GatheredAdapter.is_finite, self._gathered))
        rows = sum([part.rows for part in parts or ()])
        computed = perf_counter()

        mine = loss
        notes = (loss, weight, rows, parts is not None, error is not None, bad_rows, *requests())
        loss, weight, total_rows, alive, failed, any_bad_rows, *asked = flat.exchange(notes)
        exchanged = perf_counter()
        if failed:
            raise_together(self._group, error)
        if not alive:
            return None

        norm = flat.norm() / self.scale.value
        fault, gradient_norm = None, None
        if any_bad_rows or not math.isfinite(norm + loss):
            if not (math.isfinite(loss) and self.scale.can_shrink()):
                fault = self._fault(mine)
            for buffer, before in kept:
                buffer.copy_(before)
        elif weight:
            gradient_norm = self._update(norm, weight)
        for adapter in self._gathered:
            adapter.discard()

        self.clock.reading += read - started
        self.clock.exchanging += exchanged - computed
        self.clock.computing += computed - read + perf_counter() - exchanged
        return Outcome(loss, weight, round(total_rows), Requests(*asked), gradient_norm, fault)

    def _update(self, norm_of_sum: float, weight: float) -> float:
        divisor = weight if self._is_mean else 1.0
        norm = norm_of_sum / divisor
        clipping = min(1.0, self._clip_grad / (norm + 1e-6)) if self._clip_grad else 1.0
        factor = clipping / (divisor * self.scale.value)
        self._flat.values.mul_(factor)
        self._flat.deliver()
        for adapter in self._gathered:
            adapter.gradient_factor = factor * weight  # they take the mean themselves
        for optimizer in self.optimizers:
            optimizer.step()
        if self.scale.adapts:
            self.scale.count_good_step()
        return norm

    def _fault(self, my_loss: float) -> str:
        losses = self._group.allgather(my_loss)
        if ranks := [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]:
            return f"the loss is {losses[ranks[0]]} on rank {listing(ranks)}"
        return "the gradient is not finite"
