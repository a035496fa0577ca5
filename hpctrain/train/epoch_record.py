"""Measures the losses and metrics of an epoch. All functions here are collective."""

import math
from time import perf_counter

from hpctrain.base.errors import InputError, Interrupted, RunError, near_choices
from hpctrain.base.scores import METRICS, OF_ENSEMBLES, USUAL_METRICS, is_score, metric_of
from hpctrain.loaders.loader import Loader
from hpctrain.tasks.tally import Metrics
from hpctrain.train.evaluation import evaluate, has_targets
from hpctrain.train.job import Job
from hpctrain.train.progress import Record

_REHEARSED_ROWS = 64


def measure(job: Job) -> Record | None:
    """Return the record of the epoch that has just ended, or None if a signal came first."""
    progress, started = job.progress, perf_counter()
    train, valid = job.task.weighting.values(progress.terms), {"loss": math.nan}
    if job.max_n:
        if (scores := _score(job, "train", job.train, (), job.max_n)) is None:
            return None
        train = {name: value for name, value in scores.items() if metric_of(name) == "loss"}
    if job.valid:
        if (scores := _score(job, "valid", job.valid, job.metrics, None)) is None:
            return None
        valid = scores
    loss = train.pop("loss")
    first = progress.history[0]["train_loss"] if progress.history else loss
    record = {
        "epoch": progress.epoch,
        "step": progress.step,
        "rows": progress.rows,
        "train_loss": loss,
        "rel_loss": loss / first if first else 0.0,
        **{f"train_{name}": value for name, value in train.items()},
        **{f"valid_{name}": value for name, value in valid.items()},
        "lr": job.stepper.lr,
        "skipped": progress.skipped,
        "seconds": progress.seconds + perf_counter() - started,
        "rows_per_second": progress.rows / progress.seconds,
    }
    if job.supply.may_grow:
        record["train_rows"] = job.train.rows
    record.setdefault(job.monitor.key, math.nan)  # as for a term, if every step was skipped
    return record


def has_other_rows(job: Job, record: Record) -> bool:
    """Return whether the monitored number is of other rows than it was in the last epoch."""
    key = "valid_rows" if job.monitor.key.startswith("valid_") else "train_rows"
    history = job.progress.history
    return job.supply.may_grow and bool(history) and history[-1].get(key) != record.get(key)


def measure_best_again(job: Job) -> bool:
    """Make the best number so far one of the present rows. Return False if a signal came first.

    Where the best weights are kept, they are validated again. Otherwise the contest starts anew.
    """
    progress, key = job.progress, job.monitor.key
    if job.best and job.valid and progress.best_epoch and key.startswith("valid_"):
        with job.best_weights_in_use():
            if (scores := _score(job, "valid", job.valid, job.metrics, None)) is None:
                return False
        progress.best_loss = scores.get(key.removeprefix("valid_"), math.nan)
        if math.isnan(progress.best_loss):
            progress.best_epoch = 0
    else:
        progress.best_epoch = 0
    job.schedule.forget_scores()
    return True


def try_rows(job: Job, rows: Loader) -> None:
    """Refuse rows on which the task fails, or gives a loss that is not finite. See `Trial`."""
    task, group, moment = job.task, job.group, job.progress.reached
    with job.parallel.whole_weights(), job.probe.without_trace():
        scores = evaluate(
            task, rows, group, moment, (), None, job.interrupts.is_signalled, job.seed
        )
        if scores is None:
            raise Interrupted
        if not math.isfinite(scores["loss"]) and has_targets(task, rows, group, moment, None):
            raise InputError(f"The loss of its rows is {scores['loss']}.")


def final_scores(job: Job) -> Record:
    """Validate the final weights, if validation has grown since their epoch."""
    history, best = job.progress.history, job.progress.best_epoch
    if (
        not (job.best and job.valid and best)
        or history[best - 1]["valid_rows"] == history[-1]["valid_rows"]
    ):
        return {}
    scores = evaluate(
        job.task, job.valid, job.group, job.progress.reached, job.metrics, seed=job.seed
    )
    return {f"valid_{name}": value for name, value in (scores or {}).items() if name != "rows"}


def rehearse_validation(job: Job) -> None:
    """Validate a few rows after the first step, so that a wrong metric or monitor fails early."""
    if not (job.metrics or job.monitor.is_chosen):
        return
    terms = (f"train_loss/{name}" for name in job.stepper.term_weights.names if name)
    keys = ["train_loss", "rel_loss", *terms]
    if job.valid:
        scores = evaluate(
            job.task, job.valid, job.group, job.progress.reached, job.metrics, _REHEARSED_ROWS
        )
        keys += filter(is_score, (f"valid_{name}" for name in scores or ()))
    if (key := job.monitor.key) in keys:
        return
    metric = metric_of(key)
    is_absent = metric not in map(metric_of, keys)
    if key.startswith("valid_") and not job.valid:
        hint = "Set valid or valid_fraction."
    elif is_absent and metric in set(METRICS) - set(USUAL_METRICS):
        hint = f"Add {metric} to metrics, if it suits the loss."
    elif is_absent and metric in OF_ENSEMBLES:
        hint = "It needs members of 2 or more, and outputs that are values."
    else:
        hint = near_choices(key, keys)
    raise InputError(f"monitor names {key!r}, which this run does not measure. {hint}")


def _score(
    job: Job, name: str, loader: Loader, metrics: Metrics, most: int | None
) -> dict[str, float] | None:
    moment = job.progress.reached
    scores = evaluate(
        job.task, loader, job.group, moment, metrics, most, job.interrupts.is_signalled, job.seed
    )
    if scores and not (math.isfinite(scores["loss"]) or job.skips_nonfinite):
        if not has_targets(job.task, loader, job.group, moment, most):
            advice = "All targets in it are missing or have the weight 0, so choose other rows."
        elif loader.batching.conversion.nan_as_missing:
            advice = "Look for NaN in its inputs, since nan_as_missing leaves out only targets."
        else:
            advice = "Look for NaN in it, or set nan_as_missing if targets are missing."
        raise RunError(
            f"After epoch {job.progress.epoch}, the loss on the {name} data is {scores['loss']}. "
            f"{advice}"
        )
    return scores
