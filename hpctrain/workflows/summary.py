"""The numbers of the header, the close and `summary.json`."""

import platform
import socket
import sys
from dataclasses import asdict
from typing import Any

import hpctrain
from hpctrain.builders.jobs import Ingredients
from hpctrain.train.job import Job


def facts_of(parts: Ingredients, job: Job, optimizers: list[str]) -> dict[str, Any]:
    """What is known before the first step. Collective."""
    group, device, threads, working = parts.runtime
    rows = [(parts.train.rows, parts.valid.rows if parts.valid else 0)]
    if parts.spec.settings.per_rank:
        rows = group.allgather(rows[0])
    return {
        "ranks": group.size,
        "working": working,
        "backend": parts.backend.name,
        "threads": threads,
        "device": device.type,
        "train_rows": sum(train for train, _ in rows),
        "valid_rows": sum(valid for _, valid in rows),
        "batch_size": parts.train.batching.size,
        "parameters": sum(parameter.numel() for parameter in job.network.parameters()),
        "optimizers": optimizers,
        "versions": versions(),
    }


def standing(job: Job) -> dict[str, Any]:
    """How far the run is. The losses are those of the epoch whose weights it ends with.

    Collective, and complete on rank 0.
    """
    progress, done = job.progress, len(job.progress.history)
    kept = progress.best_epoch if job.best and progress.best_epoch else done
    record = progress.history[kept - 1] if done else {"train_loss": None, "valid_loss": None}
    seconds = sum(epoch["seconds"] for epoch in progress.history) + progress.seconds
    rows = sum(epoch["rows"] for epoch in progress.history) + progress.rows
    return {
        "epochs": done,
        "step": progress.step,
        "stopped_by": job.stopping.reached(progress),
        "kept_epoch": kept,
        **{
            k: v
            for k, v in record.items()
            if k.startswith(("train_", "valid_")) and k != "valid_rows"
        },
        "best_epoch": progress.best_epoch,
        "best_loss": progress.best_loss,
        "train_seconds": seconds,
        "rows_per_second": rows / seconds if seconds else None,
        "rank_seconds": job.group.gather(
            {"host": socket.gethostname(), **asdict(job.stepper.clock)}
        ),
    }


def versions() -> dict[str, str]:
    loaded = (sys.modules.get(name) for name in ("torch", "numpy", "h5py", "mpi4py", "horovod"))
    found = {"hpctrain": hpctrain.__version__, "python": platform.python_version()}
    found |= {module.__name__: str(module.__version__) for module in loaded if module}
    if mpi := sys.modules.get("mpi4py.MPI"):
        vendor, numbers = mpi.get_vendor()
        found[vendor] = ".".join(map(str, numbers))
    return found
