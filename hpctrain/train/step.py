"""One step: read, differentiate, exchange once, and update from the global numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from hpctrain._comm import raise_together
from hpctrain.distributed.exchange import GradientExchange
from hpctrain.distributed.group import Group
from hpctrain.errors import listing
from hpctrain.loaders.micro_batch import Steps
from hpctrain.models.state import copy_buffers, set_buffers
from hpctrain.optim.adapter import GatheredAdapter
from hpctrain.tasks.task import Moment
from hpctrain.tasks.terms import Sums
from hpctrain.train.balance import Balance
from hpctrain.train.gradients import Backpropagation
from hpctrain.train.policies import Requests


class StepStats(NamedTuple):
    """The numbers that ride along with the gradients: one rank's, and then their sums."""

    loss: float
    weight: float
    rows: float
    has_data: float
    has_gradients: float
    has_failed: float
    has_bad_rows: float  # for a gathered optimizer, which are not among the gradients
    end: float  # this and the rest are the ranks' Requests
    requeue: float
    save: float


class Outcome(NamedTuple):
    """The same on all ranks."""

    sums: StepStats
    terms: dict[str, Sums]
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
    """Takes a run's steps.

    Args:
        guarded: The module whose buffers, such as BatchNorm's, survive a skipped step.
        after_update: Called in this order, once the optimizers have stepped.
    """

    def __init__(
        self,
        group: Group,
        differentiate: Backpropagation,
        exchange: GradientExchange,
        balance: Balance,
        optimizers: Sequence[Optimizer],
        *,
        is_mean: bool,
        clip_grad: float | None,
        scale: LossScale,
        guarded: nn.Module | None,
        after_update: Sequence[Callable[[Moment], None]],
    ) -> None:
        self.balance, self._after_update = balance, after_update
        self.optimizers, self.scale, self.clock = optimizers, scale, Clock()
        self._group, self._differentiate, self._exchange = group, differentiate, exchange
        self._is_mean, self._clip_grad, self._guarded = is_mean, clip_grad, guarded
        self._gathered = [o for o in optimizers if isinstance(o, GatheredAdapter)]
        self._rated = [o for o in optimizers if o.param_groups[0].get("lr") is not None]

    @property
    def lr(self) -> float:
        """The rate of the first optimizer that has one."""
        return float(self._rated[0].param_groups[0]["lr"]) if self._rated else math.nan

    def refresh(self) -> None:
        """After a callback, which may have changed the model or the optimizers."""
        self._differentiate.refresh()

    def set_mode(self, training: bool) -> None:
        """Schedule-free optimizers put in other weights for evaluation, in their `eval`."""
        for optimizer in self.optimizers:
            if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
                switch = optimizer.train if training else optimizer.eval
                switch()

    def step(
        self, steps: Steps, moment: Moment, requests: Callable[[], Requests]
    ) -> Outcome | None:
        """None when the data of every rank has ended. An error on one rank is raised on all."""
        started = read = perf_counter()
        error, batches = None, None
        loss = weight = 0.0
        kept = {} if self._guarded is None else copy_buffers(self._guarded)
        self.balance.start()
        try:
            batches = next(steps, None)
            read = perf_counter()
            loss, weight = self._differentiate(batches or [], moment, self.scale.value)
        except (Exception, SystemExit) as caught:
            error = caught
            self.balance.abandon()
            self._exchange.abandon()
        rows = sum([batch.rows for batch in batches or ()])
        has_data, has_failed = batches is not None, error is not None
        has_gradients = self._exchange.has_gradients() or any(a.has_rows() for a in self._gathered)
        has_bad_rows = not all(map(GatheredAdapter.is_finite, self._gathered))
        mine = StepStats(
            loss, weight, rows, has_data, has_gradients, has_failed, has_bad_rows, *requests()
        )
        computed = perf_counter()

        sums = StepStats._make(self._exchange.finish(mine))
        exchanged = perf_counter()
        if sums.has_failed:
            raise_together(self._group, error)
        if not sums.has_data:
            return None

        divisor = sums.weight if self._is_mean else 1.0
        if sums.weight:
            self._differentiate.run_hooks(divisor * self.scale.value)
        norm_of_sum = self._exchange.norm() / self.scale.value
        fault, gradient_norm = None, None
        if sums.has_bad_rows or not math.isfinite(norm_of_sum + sums.loss):
            is_overflow = math.isfinite(sums.loss) and self.scale.can_shrink()
            fault = None if is_overflow else self._fault(mine.loss)
            if self._guarded is not None:
                set_buffers(self._guarded, kept)
        elif sums.weight:
            gradient_norm = self._update(norm_of_sum, divisor, sums.weight)
            for action in self._after_update:
                action(moment)
        for adapter in self._gathered:
            adapter.discard()

        self.clock.reading += read - started
        self.clock.exchanging += exchanged - computed
        self.clock.computing += computed - read + perf_counter() - exchanged
        return Outcome(sums, self.balance.terms(sums.loss, sums.weight), gradient_norm, fault)

    def _update(self, norm_of_sum: float, divisor: float, weight: float) -> float:
        norm = norm_of_sum / divisor
        clipping = min(1.0, self._clip_grad / (norm + 1e-6)) if self._clip_grad else 1.0
        factor = clipping / (divisor * self.scale.value)
        self._exchange.deliver(factor)
        for adapter in self._gathered:
            adapter.scale_gradient(factor * weight)  # they take the mean themselves
        for optimizer in self.optimizers:
            optimizer.step()
        if self.scale.adapts:
            self.scale.count_good_step()
        return norm

    def _fault(self, my_loss: float) -> str:
        losses = self._group.allgather(my_loss)
        if ranks := [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]:
            terms = self.balance.not_finite()
            which = f", in {listing(terms)}" if terms else ""
            return f"the loss is {losses[ranks[0]]} on rank {listing(ranks)}{which}"
        return "the gradient is not finite"
