"""The one training loop. Every decision in it rests on numbers that all ranks share."""

import math
from itertools import count
from time import perf_counter

from hpctrain.cluster import signals
from hpctrain.distributed.agreement import broadcast_tensors
from hpctrain.errors import InputError, RunError
from hpctrain.loaders.randomness import seed_place
from hpctrain.log import logger
from hpctrain.train.evaluation import evaluate
from hpctrain.train.job import Job
from hpctrain.train.policies import Requests
from hpctrain.train.progress import Record
from hpctrain.train.step import Outcome

_WARNINGS_PER_EPOCH = 3


def train(job: Job) -> Requests | None:
    """Train until a limit is reached, or return the request that stopped the run before that."""
    while not job.stopping.reached(job.progress):
        if stop := _train_epoch(job) or _close_epoch(job):
            return stop
    return None


def _train_epoch(job: Job) -> Requests | None:
    progress, stepper, loader = job.progress, job.stepper, job.train
    job.group.phase = f"training in epoch {progress.epoch}"
    step_observers = [observer for observer in job.observers if observer.watches_steps]
    started = perf_counter() - progress.seconds

    def seed_model() -> None:
        seed_place(job.seed or 0, "model", progress.step, job.group.rank)

    steps = loader.steps(progress.epoch, progress.epoch_step)
    for _ in (
        range(progress.epoch_step, loader.steps_per_epoch or 0) if loader.in_lockstep else count()
    ):
        lr = stepper.lr if step_observers else math.nan
        outcome = stepper.step(
            steps, None if job.seed is None else seed_model, job.interrupts.requests
        )
        if outcome is None:
            break
        _count(job, outcome)
        progress.seconds = perf_counter() - started
        if outcome.gradient_norm is not None:
            loss = outcome.loss / outcome.weight if job.loss.is_mean else outcome.loss
            job.schedule.after_update(loss)
            for observer in step_observers:
                observer.step(progress, loss, lr, outcome.gradient_norm)
        if outcome.requests.end or outcome.requests.requeue:
            return outcome.requests
        if outcome.requests.save or (
            job.save_every_steps and not progress.step % job.save_every_steps
        ):
            job.save()
    if not progress.epoch_step:
        raise InputError(f"The training data gives no batch in epoch {progress.epoch}.")
    return None


def _count(job: Job, outcome: Outcome) -> None:
    progress = job.progress
    progress.step += 1
    progress.epoch_step += 1
    progress.rows += outcome.rows
    if outcome.fault is None:
        progress.loss += outcome.loss
        progress.weight += outcome.weight
        return
    event = f"At step {progress.step}, in epoch {progress.epoch}, {outcome.fault}."
    if not job.skips_nonfinite:
        raise RunError(
            f"{event} Non-finite values come from NaN in the data or too high an lr. To go on "
            "past such steps, set on_nonfinite to skip."
        )
    progress.skipped += 1
    if job.group.rank == 0 and progress.skipped <= _WARNINGS_PER_EPOCH:
        logger.warning(f"{event} All ranks skip this step.")


def _close_epoch(job: Job) -> Requests | None:
    progress, model = job.progress, job.network.model
    job.group.phase = f"validation after epoch {progress.epoch}"
    broadcast_tensors(job.group, dict(model.named_buffers()))
    if (record := _measure(job)) is None:  # a resumed run measures again
        return Requests(
            *map(sum, zip(*job.group.allgather(job.interrupts.requests()), strict=True))
        )
    watched = record["valid_loss" if job.valid else "train_loss"]
    for observer in job.observers:
        observer.epoch(record)
    job.schedule.after_epoch(watched)
    if progress.close_epoch(record, watched) and job.best and job.group.rank == 0:
        job.best.keep(model.state_dict())
    if job.seed is not None:  # a callback on rank 0 may have frozen or unfrozen layers
        flags = job.group.bcast([parameter.requires_grad for parameter in model.parameters()])
        for parameter, flag in zip(model.parameters(), flags, strict=True):
            parameter.requires_grad_(flag)
    return None


def _measure(job: Job) -> Record | None:
    """The epoch's record, or None if a signal came first."""
    progress, started = job.progress, perf_counter()
    loss = progress.loss / (progress.weight or math.nan) if job.loss.is_mean else progress.loss
    scores = {"train": {"loss": loss}, "valid": {"loss": math.nan}}
    for name, loader, most in (
        ("train", job.max_n and job.train, job.max_n),
        ("valid", job.valid, None),
    ):
        if not loader:
            continue
        if job.seed is not None:
            seed_place(job.seed, "validation", job.group.rank)
        found = evaluate(job.forward, job.loss, loader, job.group, most, lambda: signals.received)
        if found is None:
            return None
        if not (math.isfinite(found["loss"]) or job.skips_nonfinite):
            raise RunError(
                f"After epoch {progress.epoch}, the loss on the {name} data is {found['loss']}. "
                "Look for NaN in it, or set nan_as_missing if targets are missing."
            )
        scores[name] = found
    loss = scores["train"]["loss"]
    first = progress.history[0]["train_loss"] if progress.history else loss
    return {
        "epoch": progress.epoch,
        "step": progress.step,
        "rows": progress.rows,
        "train_loss": loss,
        "rel_loss": loss / first if first else 0.0,
        **{f"valid_{name}": value for name, value in scores["valid"].items()},
        "lr": job.stepper.lr,
        "skipped": progress.skipped,
        "seconds": progress.seconds + perf_counter() - started,
        "rows_per_second": progress.rows / progress.seconds,
    }
