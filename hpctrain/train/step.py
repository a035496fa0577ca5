"""One step: read, differentiate, exchange once, and update from the global numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple, TypeVar

from torch import nn
from torch.optim import Optimizer

from hpctrain.base.collectives import raise_together
from hpctrain.base.errors import RunError, listing
from hpctrain.distributed.group import Group
from hpctrain.kalman.adapter import GatheredAdapter
from hpctrain.loaders.deferred_checks import PutOff
from hpctrain.loaders.micro_batch import MicroBatch, Steps
from hpctrain.models.state import copy_buffers, set_buffers
from hpctrain.parallel.exchange import GradientExchange, Number
from hpctrain.tasks.task import StepIndex
from hpctrain.tasks.terms import Sums
from hpctrain.train.gradients import Backpropagation
from hpctrain.train.policies import Requests
from hpctrain.train.term_weights import TermWeights

T = TypeVar("T")
_LATE_WEIGHTS = " (if the model reads its weights outside torch, set shard_optimizer to false)"


class StepStats(NamedTuple):
    """The sums of the numbers that ride along with the gradients."""

    loss: float
    weight: float
    rows: float
    has_data: float
    has_gradients: float
    has_failed: float
    has_bad_rows: float  # for a gathered optimizer, which are not among the gradients
    has_hooks: float  # on gradients
    has_changed_weights: float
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
        balance: TermWeights,
        optimizers: Sequence[Optimizer],
        *,
        is_mean: bool,
        clip_grad: float | None,
        scale: LossScale,
        guarded: nn.Module | None,
        after_update: Sequence[Callable[[StepIndex], None]],
    ) -> None:
        self.balance, self._after_update = balance, after_update
        self.optimizers, self.scale, self.clock = optimizers, scale, Clock()
        self._group, self._differentiate, self.exchange = group, differentiate, exchange
        self._checks, self._steps_taken = PutOff(), 0
        self.rows = 0  # this rank's in the latest step
        self._is_mean, self._clip_grad, self._guarded = is_mean, clip_grad, guarded
        self._gathered = [o for o in optimizers if isinstance(o, GatheredAdapter)]
        self._rated = [o for o in optimizers if o.param_groups[0].get("lr") is not None]

    @property
    def lr(self) -> float:
        """The rate of the first optimizer that has one."""
        return float(self._rated[0].param_groups[0]["lr"]) if self._rated else math.nan

    def hidden_share(self) -> float | None:
        """How much of the exchange's time the model has hidden, if they overlap. Collective."""
        if not (self.exchange.seconds_alone and self._steps_taken):
            return None
        waited = min(self._group.allgather(self.clock.exchanging))  # others also wait for that rank
        return max(0.0, 1 - waited / self._steps_taken / self.exchange.seconds_alone)

    def refresh(self) -> None:
        """After a callback, which may have changed the model or the optimizers."""
        self._differentiate.refresh()

    def gather_state(self) -> None:
        """Make the optimizers' state whole on rank 0, until the next update. Collective."""
        self.exchange.gather_state(everywhere=False)
        for adapter in self._gathered:
            adapter.gather_state()

    def set_mode(self, training: bool) -> None:
        """Schedule-free optimizers put in other weights for evaluation, in their `eval`."""
        for optimizer in self.optimizers:
            if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
                switch = optimizer.train if training else optimizer.eval
                switch()

    def step(
        self,
        steps: Steps,
        moment: StepIndex,
        requests: Callable[[], Requests],
        before_update: Callable[[bool], None] | None = None,
    ) -> Outcome | None:
        """None when the data of every rank has ended. An error on one rank is raised on all.

        `before_update` is told whether the model is known to have changed its own weights.
        """
        exchange, started, waited = self.exchange, perf_counter(), self.exchange.seconds_waited
        kept = {} if self._guarded is None else copy_buffers(self._guarded)
        batches, error = _attempt(next, steps, None)
        read = perf_counter()
        exchange.admit_unfrozen()
        if slices := self._differentiate.slices:
            slices.start()
        mine, error = self._compute(batches, moment, error)
        computed = perf_counter()
        numbers = exchange.finish([*mine, *requests()], self.balance.unread)
        exchanged = perf_counter()

        sums = StepStats._make(numbers[: len(StepStats._fields)])
        if sums.has_failed:
            raise_together(self._group, self._checks.first_error() or error)
        if not sums.has_data:
            return None
        if slices:
            sums = StepStats(*slices.finish(moment), *sums[2:])
        terms = self.balance.terms(sums.loss, sums.weight, numbers[len(sums) :])
        if before_update:
            before_update(bool(sums.has_changed_weights))
        divisor = sums.weight if self._is_mean else 1.0
        if sums.weight and sums.has_hooks:
            self._run_hooks(divisor * self.scale.value, sums.has_hooks < self._group.size)
        norm_of_sum = exchange.norm() / self.scale.value
        fault, gradient_norm = None, None
        if sums.has_bad_rows or not math.isfinite(norm_of_sum + sums.loss):
            is_overflow = math.isfinite(sums.loss) and self.scale.can_shrink()
            fault = None if is_overflow else self._fault(float(mine[0]), terms)
            if self._guarded is not None:
                set_buffers(self._guarded, kept)
        elif sums.weight:
            gradient_norm = self._update(norm_of_sum, divisor, sums.weight)
            for action in self._after_update:
                exchange.settle()
                action(moment)
        for adapter in self._gathered:
            adapter.discard()

        exchanging = exchanged - computed + exchange.seconds_waited - waited
        self._steps_taken += 1
        self.clock.reading += read - started
        self.clock.exchanging += exchanging
        self.clock.computing += perf_counter() - read - exchanging
        return Outcome(sums, terms, gradient_norm, fault)

    def _compute(
        self, batches: list[MicroBatch] | None, moment: StepIndex, error: BaseException | None
    ) -> tuple[tuple[Number, ...], BaseException | None]:
        """This rank's StepStats but for its requests, and the error that it has met, if any."""
        self.balance.start()
        sums = None
        with self._checks:
            if error is None:
                sums, error = _attempt(self._differentiate, batches or [], moment, self.scale.value)
        if error is not None:
            self.balance.abandon()
            self.exchange.abandon()
        loss, weight = sums or (0.0, 0.0)
        rows = self.rows = sum([batch.rows for batch in batches or ()])
        has_gradients = self.exchange.has_gradients() or any(a.has_rows() for a in self._gathered)
        has_failed = error is not None or self._checks.any_failed()
        has_bad_rows = not all(map(GatheredAdapter.is_finite, self._gathered))
        has_data, has_hooks = batches is not None, self._differentiate.has_hooks()
        flags = has_data, has_gradients, has_failed, has_bad_rows, has_hooks
        return (loss, weight, rows, *flags, self.exchange.were_weights_changed()), error

    def _run_hooks(self, divisor: float, some_lack_them: bool) -> None:
        self._differentiate.run_hooks(divisor)
        if some_lack_them and len(set(self._group.allgather(repr(self.exchange.norm())))) > 1:
            raise RunError(
                "A hook changes a gradient on some ranks only, since others have not run the code "
                "that registers it. Register it when the model is built."
            )

    def _update(self, norm_of_sum: float, divisor: float, weight: float) -> float:
        norm = norm_of_sum / divisor
        clipping = min(1.0, self._clip_grad / (norm + 1e-6)) if self._clip_grad else 1.0
        factor = clipping / (divisor * self.scale.value)
        for adapter in self._gathered:
            adapter.scale_gradient(factor * weight)  # they take the mean themselves
        self.exchange.update(self.optimizers, factor)
        if self.scale.adapts:
            self.scale.count_good_step()
        return norm

    def _fault(self, my_loss: float, terms: dict[str, Sums]) -> str:
        losses, have_run_ahead = zip(
            *self._group.allgather((my_loss, self.exchange.runs_ahead)), strict=True
        )
        if not (ranks := [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]):
            return "the gradient is not finite"
        spoiled = self.balance.not_finite(terms)
        which = f", in {listing(spoiled)}" if spoiled else ""
        hint = _LATE_WEIGHTS if any(have_run_ahead) else ""
        return f"the loss is {losses[ranks[0]]} on rank {listing(ranks)}{which}{hint}"


def _attempt(work: Callable[..., T], *arguments: object) -> tuple[T | None, BaseException | None]:
    try:
        return work(*arguments), None
    except (Exception, SystemExit) as error:
        return None, error
