"""The numbers of the header, the close and `summary.json`."""

import platform
import socket
import sys
from dataclasses import asdict

from hpctrain.base.version import __version__
from hpctrain.builders.jobs import JobBuilder
from hpctrain.models.scaled import State
from hpctrain.settings.definitions import Settings
from hpctrain.train.job import Job


def facts_of(job: Job, builder: JobBuilder) -> State:
    """Return what is known of a run before its first step. Collective."""
    rows = [(job.train.rows, job.valid.rows if job.valid else 0)]
    if job.train.batching.per_rank:
        rows = job.group.allgather(rows[0])
    is_full_batch = not (builder.spec.settings.batch_size or builder.spec.settings.num_batches)
    return {
        "ranks": job.group.size,
        "working": builder.runtime.working,
        "slices": job.train.batching.slices,
        "idle_share": job.train.batching.idle_share(job.group.size),
        "backend": builder.backend.name,
        "exchange": job.parallel.description,
        "threads": builder.runtime.threads,
        "device": builder.runtime.device.type,
        "train_rows": sum(train for train, _ in rows),
        "valid_rows": sum(valid for _, valid in rows),
        "batch_size": job.train.rows if is_full_batch else job.train.batching.size,
        "parameters": sum(parameter.numel() for parameter in job.scaled.parameters()),
        "layout": job.scaled.layout.summary() if job.scaled.layout else [],
        "leads": _leads(builder.spec.settings) if job.valid else None,
        "optimizers": job.optimizer_names,
        "versions": versions(),
    }


def _leads(settings: Settings) -> dict[str, int] | None:
    """Return how many leads each loss covers, unless an objective decides that."""
    if not settings.window or settings.objective:
        return None
    return {
        "training": settings.window[1] * settings.rollout,
        "validation": settings.window[1] * (settings.valid_rollout or settings.rollout),
    }


def standing(job: Job) -> State:
    """Return how far the run is, with the losses of the epoch whose weights it ends with.

    Collective, and complete on rank 0.
    """
    progress, done = job.progress, len(job.progress.history)
    kept = progress.best_epoch if job.best and progress.best_epoch else done
    record = progress.history[kept - 1] if done else {"train_loss": None, "valid_loss": None}
    scores = {k: v for k, v in record.items() if k.startswith(("train_", "valid_"))}
    scores.pop("valid_rows", None)  # the facts have it
    if job.supply.may_grow:
        scores |= {"train_rows": job.train.rows, "valid_rows": job.valid.rows if job.valid else 0}
    seconds = sum(epoch["seconds"] for epoch in progress.history) + progress.seconds
    rows = sum(epoch["rows"] for epoch in progress.history) + progress.rows
    return {
        "epochs": done,
        "step": progress.step,
        "stopped_by": job.stopping.reached(progress),
        "kept_epoch": kept,
        **scores,
        "best_epoch": progress.best_epoch,
        "monitor": job.monitor.key,
        "best_loss": progress.best_loss,
        "train_seconds": seconds,
        "rows_per_second": rows / seconds if seconds else None,
        "hidden_exchange": job.stepper.hidden_share(),
        "rank_seconds": job.group.gather(
            {"host": socket.gethostname(), **asdict(job.stepper.times)}
        ),
    }


def versions() -> dict[str, str]:
    loaded = (sys.modules.get(name) for name in ("torch", "numpy", "h5py", "mpi4py", "horovod"))
    found = {"hpctrain": __version__, "python": platform.python_version()}
    found |= {module.__name__: str(module.__version__) for module in loaded if module}
    if mpi := sys.modules.get("mpi4py.MPI"):
        vendor, numbers = mpi.get_vendor()
        found[vendor] = ".".join(map(str, numbers))
    return found
