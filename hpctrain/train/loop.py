"""The one training loop. Every decision in it rests on numbers that all ranks share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from time import perf_counter

from hpctrain.base.errors import InputError, RunError
from hpctrain.base.log import logger
from hpctrain.loaders.micro_batch import Steps
from hpctrain.optim.faint import warn_if_faint
from hpctrain.tasks.task import StepIndex
from hpctrain.tasks.terms import add_sums
from hpctrain.train.cadence import UNLIMITED
from hpctrain.train.epoch_record import (
    has_other_rows,
    measure,
    measure_best_again,
    rehearse_validation,
    try_rows,
)
from hpctrain.train.job import Job, Observer
from hpctrain.train.policies import Requests
from hpctrain.train.progress import Progress
from hpctrain.train.step import Outcome

_WARNINGS_PER_EPOCH = 3
_CALLS_PER_PROBE = 32  # of step callbacks
_STEPS_PER_CHECKSUM = 64


def train(job: Job, observers: Sequence[Observer], save: Callable[[], object]) -> Requests | None:
    """Train until the run is over, or return the request that stopped it before that. Collective.

    `save` writes a checkpoint, and is collective too.
    """
    job.stepper.set_mode(training=True)
    if job.saves or job.probe.compares_ranks:
        job.probe.fetch_rows()
    if not job.progress.step:
        job.probe.fetch_rows_to_split()
    walk, stop = _DataWalk(job, observers, save), None
    while not stop and job.stopping.goes_on(job.progress, job.group):
        job.group.phase = f"training in epoch {job.progress.epoch}"
        job.replicas.buffers.unpool()
        with job.parallel.stepping():
            while not stop and (most := job.cadence.steps_left(job.progress)):
                stop = walk.take_steps(most)
        stop = stop or _close_epoch(job, observers)
    job.replicas.buffers.pool()
    if stop:
        return stop
    if job.progress.step and not job.progress.updates and job.group.rank == 0:
        logger.warning("The run has made no update, so the model is as it began.")
    return None


class _DataWalk:
    """Takes steps through the training data, pass after pass. A pass stays open across epochs."""

    def __init__(self, job: Job, observers: Sequence[Observer], save: Callable[[], object]) -> None:
        self._job, self._save = job, save
        self._step_observers = [observer for observer in observers if observer.watches_steps]
        self._first_step = job.progress.step + 1  # of this attempt
        self._batches: Steps | None = None  # the rest of the pass under way

    def take_steps(self, most: int) -> Requests | None:
        """Take `most` steps, or fewer if the pass ends. Return the request to stop, if any."""
        job, step_observers, first_step = self._job, self._step_observers, self._first_step
        progress, stepper = job.progress, job.stepper
        started = perf_counter() - progress.seconds
        if not progress.pass_step:
            job.supply.begin_pass(progress, partial(try_rows, job))
        loader = job.train
        check = None
        if job.parallel.is_sharded:
            check = partial(_check_before_update, job, first_step)
        if self._batches is None:
            self._batches = loader.steps(progress.data_pass, progress.pass_step)
        left_in_pass = UNLIMITED
        if loader.in_lockstep:
            left_in_pass = (loader.steps_per_pass or 0) - progress.pass_step

        for left in reversed(range(min(most, left_in_pass))):
            lr = stepper.lr if step_observers else math.nan
            index = StepIndex(progress.epoch, progress.step + 1)
            is_due = job.callbacks.steps and (progress.pass_step + 1) % job.callbacks.steps == 0
            reads_ahead = left > 0 and not is_due  # A callback may change the rows to come.
            outcome = stepper.step(
                self._batches, index, job.interrupts.requests, check, reads_ahead
            )
            if outcome is None:  # no rank has any data left
                self._close_pass()
                return None
            sums = outcome.sums
            _count(job, outcome)
            if progress.step == first_step:
                _check_first_step(job)
            progress.seconds = perf_counter() - started
            if outcome.gradient_norm is not None:
                loss = sums.loss / sums.weight if job.task.loss.is_mean else sums.loss
                job.schedule.after_update(loss)
                if step_observers or is_due:
                    with _relaying(job, is_after_epoch=False) if is_due else nullcontext():
                        for observer in step_observers:
                            observer.step(progress, loss, lr, outcome.gradient_norm)
                if is_due and progress.step // job.callbacks.steps % _CALLS_PER_PROBE == 0:
                    job.probe.require_ranks_alike(progress.reached)
            if sums.end or sums.requeue:
                return Requests(sums.end, sums.requeue)
            if sums.save or job.interrupts.saves_after(progress.step):
                self._save()
        if left_in_pass <= most:
            self._close_pass()
        return None

    def _close_pass(self) -> None:
        job, progress = self._job, self._job.progress
        if not progress.pass_step:
            raise InputError(f"The training data gives no batch in epoch {progress.epoch}.")
        self._batches = None
        # All ranks go on with rank 0's buffers, but keep the statistics of their own rows.
        job.replicas.buffers.pool()
        job.replicas.buffers.unpool(only_statistics=True)
        progress.close_pass()


def _check_first_step(job: Job) -> None:
    """Run the checks that need one step, so that a mistake costs no epoch. Once per attempt."""
    with job.parallel.whole_weights():
        if job.progress.step == 1:
            if job.train.batching.per_rank:
                job.replicas.buffers.require_independent_of_rows()
            job.replicas.buffers.pool()
            job.replicas.buffers.unpool(only_statistics=True)
            job.replicas.sync_first_step()
            job.probe.require_terms_that_add_up(job.progress.reached)
        job.probe.begin_comparing_ranks(job.progress.reached)
        rehearse_validation(job)


def _check_before_update(job: Job, first_step: int, has_changed_weights: bool) -> None:
    """Check that the ranks' weights are the same, since a sharded update would hide any drift.

    Torch counts changes in place, except those through `.data`. Only a checksum finds these.
    """
    step = job.progress.step
    is_due = step <= first_step or not job.progress.epoch_step or step % _STEPS_PER_CHECKSUM == 0
    if not step:
        job.replicas.sync_first_step()
    elif is_due or has_changed_weights:
        job.replicas.require_same()


@contextmanager
def _relaying(job: Job, is_after_epoch: bool) -> Iterator[None]:
    """Repeat on all ranks what rank 0's callbacks change inside the block."""
    with (
        job.parallel.whole_state(everywhere=True),
        job.replicas.relaying(job.trained_values, is_after_epoch),
    ):
        yield
    job.stepper.refresh()


@contextmanager
def _calling_back_after_epoch(job: Job) -> Iterator[None]:
    with job.probe.watching_rows(), _relaying(job, is_after_epoch=True):
        yield


def _count(job: Job, outcome: Outcome) -> None:
    """Add a step to the progress. A step that was not finite is skipped, or ends the run."""
    progress = job.progress
    progress.step += 1
    progress.pass_step += 1
    progress.epoch_step += 1
    job.replicas.buffers.rows += job.stepper.rows
    progress.rows += round(outcome.sums.rows)
    if outcome.gradient_norm is not None and outcome.sums.has_gradients:
        progress.updates += 1
        if progress.step == 1 and job.group.rank == 0:
            warn_if_faint(job.stepper.optimizers, outcome.gradient_norm)
    if outcome.fault is None:
        add_sums(progress.terms, outcome.terms)
        return
    event = f"At step {progress.step}, in epoch {progress.epoch}, {outcome.fault}."
    if not job.skips_nonfinite:
        raise RunError(
            f"{event} Non-finite values come from NaN or masked values in the data, also "
            "through a constraint or an objective, or too high an lr. If NaN marks missing "
            "targets, set nan_as_missing. To go on past such steps, set on_nonfinite to skip."
        )
    progress.skipped += 1
    if job.group.rank == 0 and progress.skipped <= _WARNINGS_PER_EPOCH:
        logger.warning(f"{event} All ranks skip this step.")


def _close_epoch(job: Job, observers: Sequence[Observer]) -> Requests | None:
    """Validate, tell the observers and step the schedule. Return the request to stop, if any."""
    progress, rank = job.progress, job.group.rank
    job.group.phase = f"validation after epoch {progress.epoch}"
    job.replicas.buffers.pool()
    job.replicas.require_same()
    if not progress.updates and progress.epoch == 1 and rank == 0:
        logger.warning(f"Epoch 1 made no update, since {_why_no_update(progress)}.")
    job.stepper.set_mode(training=False)
    with job.average.in_use() if job.average else nullcontext():
        if (record := measure(job)) and has_other_rows(job, record):
            record = record if measure_best_again(job) else None
        watched = record[job.monitor.key] if record else math.nan
        is_best = job.monitor.is_best(watched, progress)
        if is_best and job.keeps_best:
            job.keep_as_best()  # before a callback changes what was measured
    if record is None:  # a resumed run measures again
        job.stepper.set_mode(training=True)
        everyone = job.group.allgather(job.interrupts.requests())
        return Requests(any(r.end for r in everyone), any(r.requeue for r in everyone))
    with _calling_back_after_epoch(job) if job.callbacks.epochs else nullcontext():
        for observer in observers:
            observer.epoch(record)
    progress.is_last_epoch = job.group.bcast(progress.is_last_epoch)
    job.stepper.set_mode(training=True)
    job.probe.require_ranks_alike(progress.reached)
    job.replicas.buffers.unpool()
    job.schedule.after_epoch(watched)
    progress.close_epoch(record, watched if is_best else None)
    return None


def _why_no_update(progress: Progress) -> str:
    if progress.skipped == progress.epoch_step:
        return "no step had a finite loss and gradient. Look for NaN in the data"
    if not any(sums.weight for sums in progress.terms.values()):
        return "all its weights are 0, or all its targets are missing"
    return "no parameter had a finite gradient. See that the output is not detached"
