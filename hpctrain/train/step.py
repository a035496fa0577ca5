"""One training step: read the rows, evaluate the global batch, and apply the update."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple

from torch import Tensor

from hpctrain.base.collectives import raise_together
from hpctrain.base.errors import RunError, listing
from hpctrain.distributed.group import Group
from hpctrain.loaders.deferred_checks import PutOff
from hpctrain.loaders.micro_batch import MicroBatch, Steps, prepare_next
from hpctrain.models.state import copy_buffers, set_buffers
from hpctrain.parallel.parallel import Number
from hpctrain.tasks.task import StepIndex
from hpctrain.tasks.terms import Sums
from hpctrain.train.gradients import RankLoss, copy_batch
from hpctrain.train.policies import Requests
from hpctrain.train.step_times import GpuClock, StepTimes
from hpctrain.train.update import GlobalLoss, Update

_LATE_WEIGHTS = " (if the model reads its weights outside torch, set shard_optimizer to false)"


class StepStats(NamedTuple):
    """The numbers that travel with the gradients, summed over the ranks. A flag counts ranks."""

    loss: float
    weight: float
    rows: float
    has_data: float
    has_gradients: float
    has_failed: float
    has_bad_derivatives: float  # that are not finite, and that the update holds itself
    has_hooks: float  # on gradients
    has_changed_weights: float
    end: float  # this and the rest are the ranks' Requests
    requeue: float
    save: float


_STATS = len(StepStats._fields)


@dataclass(slots=True)
class Outcome:
    """The result of a step, which is the same on all ranks.

    Attributes:
        gradient_norm: The norm before clipping, or None if the step made no update.
        fault: What was not finite, and where, in words.
    """

    sums: StepStats
    terms: dict[str, Sums]
    gradient_norm: float | None = None
    fault: str | None = None


@dataclass
class LossScale:
    """The factor on the loss that keeps float16 gradients from underflowing.

    If it `adapts`, it stays about as large as finite gradients allow.
    """

    value: float = 1.0
    adapts: bool = False
    good_steps: int = 0

    def shrink(self) -> bool:
        """Halve the factor after an overflow. Return False if it cannot shrink."""
        if not self.adapts or self.value <= 2**-24:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps % 2000 == 0:
            self.value *= 2


class Stepper:
    """Takes a run's steps.

    Args:
        skips_nonfinite: Whether the run goes on after a step that is not finite. The model's
            buffers, such as BatchNorm's, then get back their values from before that step.
        after_update: The actions that follow each update, in order.

    Attributes:
        rows: The number of rows that this rank had in the latest step.
    """

    def __init__(
        self,
        group: Group,
        update: Update,
        *,
        clip_grad: float | None,
        scale: LossScale,
        skips_nonfinite: bool,
        after_update: Sequence[Callable[[StepIndex], None]],
    ) -> None:
        passes = self._backpropagation = update.backpropagation
        self.update, self.optimizers = update, update.optimizers
        self.parallel, self.term_weights = passes.parallel, passes.term_weights
        self.scale, self.times, self.rows = scale, StepTimes(), 0
        self._group, self._clip_grad, self._after_update = group, clip_grad, after_update
        self._modules, self._is_mean = passes.task.modules, passes.task.loss.is_mean
        self._skips_nonfinite = skips_nonfinite
        self._checks, self._steps_taken = PutOff(), 0
        self._own_loss = RankLoss()
        self._seconds_in_finish = self._seconds_ahead = 0.0
        device = passes.task.forward.device
        self._gpu_clock = None if device.type == "cpu" else GpuClock(device)
        self._rated = [one for one in self.optimizers if one.param_groups[0].get("lr") is not None]

    @property
    def lr(self) -> float:
        """The rate of the first optimizer that has one."""
        return float(self._rated[0].param_groups[0]["lr"]) if self._rated else math.nan

    def hidden_share(self) -> float | None:
        """Return the share of the exchange's time that computing hid, if any does. Collective."""
        if not (self.parallel.seconds_alone and self._steps_taken):
            return None
        waited = min(self._group.allgather(self.times.exchanging))  # others also wait for that rank
        return max(0.0, 1 - waited / self._steps_taken / self.parallel.seconds_alone)

    def refresh(self) -> None:
        """Take in what a callback or a checkpoint has changed in the model or the optimizers."""
        self._backpropagation.refresh()

    @contextmanager
    def whole_state(self) -> Iterator[None]:
        """Make the weights and the optimizers' state whole on rank 0 inside. Collective."""
        with self.parallel.whole_state():
            self.update.gather_state()
            yield

    def set_mode(self, training: bool) -> None:
        """Switch optimizers that have modes. Schedule-free ones evaluate with other weights."""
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
        reads_ahead: bool = True,
    ) -> Outcome | None:
        """Take one step, or return None if the data of every rank has ended. Collective.

        An error on one rank is raised on all. `before_update` is told whether the model is known
        to have changed its own weights. With `reads_ahead`, the next step's rows are prepared while
        a GPU computes this one.
        """
        parallel, update = self.parallel, self.update
        started, waited = perf_counter(), parallel.seconds_waited
        self._seconds_in_finish = self._seconds_ahead = 0.0
        buffers = {}
        if self._skips_nonfinite or update.evaluates_again:
            buffers = copy_buffers(self._modules)
        batches, error = None, None
        try:
            batches = next(steps, None)
        except (Exception, SystemExit) as failure:
            error = failure
        read = perf_counter()

        parallel.admit_unfrozen()
        outcome = self._sum_over_ranks(
            batches, moment, requests, error, steps if reads_ahead else None
        )
        if not outcome.sums.has_data:
            if self._gpu_clock:
                self._gpu_clock.forget_latest()
            return None
        if before_update:
            before_update(bool(outcome.sums.has_changed_weights))
        loss = self._global_loss(outcome.sums)
        if not loss.is_finite:
            is_overflow = math.isfinite(outcome.sums.loss) and self.scale.shrink()
            if not is_overflow:
                outcome.fault = self._describe_fault(outcome.terms)
            if self._skips_nonfinite:
                set_buffers(self._modules, buffers)
        elif loss.weight:
            update.apply(loss, partial(self._evaluate_again, batches, moment, buffers))
            outcome.gradient_norm = loss.gradient_norm
            if self.scale.adapts:
                self.scale.count_good_step()
            for action in self._after_update:
                parallel.wait_for_weights()
                action(moment)

        exchanging = self._seconds_in_finish + parallel.seconds_waited - waited
        self._steps_taken += 1
        self.times.reading += read - started + self._seconds_ahead
        self.times.exchanging += exchanging
        self.times.computing += perf_counter() - read - exchanging - self._seconds_ahead
        if self._gpu_clock:
            self._gpu_clock.correct(self.times)
        return outcome

    def _evaluate_again(
        self, batches: list[MicroBatch] | None, moment: StepIndex, buffers: dict[str, Tensor]
    ) -> GlobalLoss:
        """Evaluate the step's rows from the buffers that it began with, and leave no trace."""
        assert self.update.evaluates_again, "the step has kept no copies"
        after_first = copy_buffers(self._modules)
        set_buffers(self._modules, buffers)
        outcome = self._sum_over_ranks(batches, moment, Requests)
        set_buffers(self._modules, after_first)
        return self._global_loss(outcome.sums)

    def _sum_over_ranks(
        self,
        batches: list[MicroBatch] | None,
        moment: StepIndex,
        requests: Callable[[], Requests],
        error: BaseException | None = None,
        upcoming: Steps | None = None,
    ) -> Outcome:
        """Differentiate this rank's rows, and add up the results of all ranks. Collective.

        A rank that has met an error still joins the exchange, which tells the others.
        """
        parallel, term_weights = self.parallel, self.term_weights
        slices = self._backpropagation.slices
        if slices:
            slices.start()
        own, error = self._differentiate(batches or [], moment, error)
        self._own_loss, self.rows = own, 0
        for batch in batches or []:
            self.rows += batch.rows
        stats = [
            own.total,
            own.weight,
            self.rows,
            batches is not None,
            own.has_derivatives,
            error is not None or self._checks.any_failed(),
            not own.is_finite,
            bool(self._backpropagation.hooked),
            parallel.were_weights_changed(),
            *requests(),
        ]
        if self._gpu_clock:
            numbers = self._finish_on_gpu(stats, upcoming, self._gpu_clock)
        else:
            computed = perf_counter()
            numbers = parallel.finish(stats, term_weights.unread)
            self._seconds_in_finish += perf_counter() - computed

        sums = StepStats(*numbers[:_STATS])
        if sums.has_failed:
            raise_together(self._group, self._checks.first_error() or error)
        if not sums.has_data:
            return Outcome(sums, {})
        if slices:
            sums = StepStats(*slices.finish(moment), *sums[2:])
        return Outcome(sums, term_weights.terms(sums.loss, sums.weight, numbers[_STATS:]))

    def _finish_on_gpu(
        self, stats: Sequence[Number], upcoming: Steps | None, clock: GpuClock
    ) -> list[float]:
        """Prepare the next step while the GPU works through this one, and only then wait."""
        clock.passes_are_queued()
        queued = perf_counter()
        if upcoming:
            prepare_next(upcoming)
        prepared = perf_counter()
        numbers = self.parallel.finish(stats, self.term_weights.unread)
        reading, exchanging = prepared - queued, perf_counter() - prepared
        clock.exchange_has_ended(reading, exchanging)
        self._seconds_ahead += reading
        self._seconds_in_finish += exchanging
        return numbers

    def _differentiate(
        self, batches: list[MicroBatch], moment: StepIndex, error: BaseException | None
    ) -> tuple[RankLoss, BaseException | None]:
        """Return this rank's loss, or zeros and the error that it has met."""
        self.term_weights.start()
        with self._checks:
            if error is None:
                try:
                    if self.update.evaluates_again:
                        batches = list(map(copy_batch, batches))
                    return self.update.differentiate(batches, moment, self.scale.value), None
                except (Exception, SystemExit) as failure:
                    error = failure
        if self.parallel.divides_model:  # The others may wait for this rank inside the model.
            raise error
        self.term_weights.abandon()
        self.parallel.abandon()
        return RankLoss(), error

    def _global_loss(self, sums: StepStats) -> GlobalLoss:
        """Run any hooks on the summed gradients, and measure those gradients. Collective."""
        divisor = sums.weight if self._is_mean and sums.weight else 1.0
        if sums.weight and sums.has_hooks:
            self._run_hooks(divisor * self.scale.value, sums.has_hooks < self._group.size)
        norm_of_sum = self.parallel.norm() / self.scale.value
        norm = norm_of_sum / divisor
        clipping = min(1.0, self._clip_grad / (norm + 1e-6)) if self._clip_grad else 1.0
        return GlobalLoss(
            value=sums.loss / divisor,
            weight=sums.weight,
            gradient_norm=norm,
            factor=clipping / (divisor * self.scale.value),
            is_finite=not sums.has_bad_derivatives and math.isfinite(norm_of_sum + sums.loss),
        )

    def _run_hooks(self, divisor: float, some_lack_them: bool) -> None:
        self._backpropagation.run_hooks(divisor)
        if some_lack_them and len(set(self._group.allgather(repr(self.parallel.norm())))) > 1:
            raise RunError(
                "A hook changes a gradient on some ranks only, since others have not run the code "
                "that registers it. Register it when the model is built."
            )

    def _describe_fault(self, terms: dict[str, Sums]) -> str:
        """Say what is not finite, and on which ranks. Collective."""
        mine = float(self._own_loss.total), self.parallel.runs_ahead
        losses, have_run_ahead = zip(*self._group.allgather(mine), strict=True)
        if not (ranks := [rank for rank, loss in enumerate(losses) if not math.isfinite(loss)]):
            return "the gradient is not finite"
        spoiled = self.term_weights.not_finite(terms)
        which = f", in {listing(spoiled)}" if spoiled else ""
        hint = _LATE_WEIGHTS if any(have_run_ahead) else ""
        return f"the loss is {losses[ranks[0]]} on rank {listing(ranks)}{which}{hint}"
