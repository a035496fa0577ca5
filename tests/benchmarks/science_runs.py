"""Whole runs on the science jobs, by each contender. Run as a program, one rank of them.

Every run warms up over 5% of its steps, and then follows a cosine to its end.
"""

import csv
import json
import math
import os
import runpy
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from hpctrain.base.errors import RunError
from hpctrain.optim.factors import LinearCosine
from tests.support import shared

JOBS = ("surrogate", "physics_informed", "forecast", "operator", "potential")
OWN_JOBS = ("power_plant", "particles")  # which had no part in choosing the defaults of soap
SEEDS = (0, 1, 2)
_STRETCH = 1.1  # between two lengths of a run
# One setting that was tuned on the five jobs, as that of soap was.
LIBRARY_SOAP = {"lr": 0.02, "weight_decay": 0.0, "max_precondition_dim": 256}
RANK, RANKS = int(os.environ.get("SLURM_PROCID", 0)), int(os.environ.get("SLURM_NTASKS", 1))


class Run(NamedTuple):
    job: str
    contender: str
    epochs: int
    seed: int
    lr: float | None = None  # Only Adam is tuned for each job.
    beta2: float | None = None


def longer(epochs):
    return math.ceil(_STRETCH * epochs)


def shorter(epochs):
    return math.floor(epochs / _STRETCH)


@cache
def tools():
    return runpy.run_path(str(shared("tools/science_tasks.py")))


def power_plant():
    """A power plant's measured output, from four readings of the weather. Noise sets the error."""
    with shared("data/uci/power-plant/data.csv").open() as file:
        table = torch.tensor([list(map(float, row)) for row in list(csv.reader(file))[1:]])
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    x, y = ((table - table.mean(0)) / table.std(0)).split(4, 1)
    return tools()["supervised"](lambda: tools()["dense"](4, 64, 64, 1), x, y, 1_376, 128, 40)


def particles():
    """A transformer for the softened pull that six bodies have on each other."""
    x = torch.randn(4_608, 6, 2, generator=torch.Generator().manual_seed(0))
    apart = x[:, None] - x[:, :, None]
    y = (apart / (apart.square().sum(-1, keepdim=True) + 1) ** 1.5).sum(2)

    def model():
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(32, 4, 64, **options) for _ in range(2)]
        return nn.Sequential(nn.Linear(2, 32), *layers, nn.Linear(32, 2))

    return tools()["supervised"](model, x, y / y.std(), 512, 64, 20)


@cache
def task_of(job):
    return (tools()["TASKS"] | {"power_plant": power_plant, "particles": particles})[job]()


def steps_of(task, epochs):
    """Return the steps of the warm-up, and those after it."""
    steps = epochs * math.ceil(len(task.train["x"]) / task.batch_size)
    return steps // 20, steps - steps // 20


def ours(task, model, run, optimizer):
    from hpctrain import DistributedTrainer

    DistributedTrainer(
        model, objective=lambda model, batch: task.loss(model, batch), inputs=list(task.train),
        targets=[], optimizer=optimizer, batch_size=task.batch_size, epochs=run.epochs,
        seed=run.seed, warmup=steps_of(task, run.epochs)[0], schedule="cosine cooldown=all",
        batch_step=True, threads=1, print_loss=False,
    ).fit(task.train)  # fmt: skip


def adam(task, model, run):
    ours(task, model, run, f"adam lr={run.lr} beta2={run.beta2}")


def soap(task, model, run):
    ours(task, model, run, "soap")


@cache
def start_gloo():
    address = f"tcp://{'n1' if RANKS > 1 else '127.0.0.1'}:29734"
    torch.distributed.init_process_group("gloo", address, rank=RANK, world_size=RANKS)


class _Loss(nn.Module):
    """DistributedDataParallel wants one call for each backward pass, derivatives included."""

    def __init__(self, task, model):
        super().__init__()
        self.loss, self.model = task.loss, model

    def forward(self, batch):
        return self.loss(self.model, batch).mean()


def ddp(task, model, run, optimizer):
    start_gloo()
    # A potential's last bias has no part in its forces, which a static graph allows at no cost.
    options = {"gradient_as_bucket_view": True, "static_graph": True}
    loss = nn.parallel.DistributedDataParallel(_Loss(task, model), **options)
    factor = LinearCosine(*steps_of(task, run.epochs))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    generator = torch.Generator().manual_seed(run.seed)
    for _ in range(run.epochs):
        order = torch.randperm(len(task.train["x"]), generator=generator)
        for rows in order.split(task.batch_size):
            optimizer.zero_grad()
            loss({name: field[rows[RANK::RANKS]] for name, field in task.train.items()}).backward()
            optimizer.step()
            schedule.step()


def ddp_adam(task, model, run):
    options = {"lr": run.lr, "betas": (0.9, run.beta2), "fused": True}
    ddp(task, model, run, torch.optim.Adam(model.parameters(), **options))


def ddp_soap(task, model, run):
    from pytorch_optimizer import SOAP

    ddp(task, model, run, SOAP(model.parameters(), **LIBRARY_SOAP))


def measure(run):
    """Return the seconds of the whole call, and the error on rows that were not trained on."""
    task = task_of(run.job)
    torch.manual_seed(run.seed)
    model, started = task.model(), time.perf_counter()
    try:
        globals()[run.contender](task, model, run)
    except RunError:  # It has diverged.
        return math.inf, math.inf
    seconds, error = time.perf_counter() - started, task.error(model)
    return seconds, error if math.isfinite(error) else math.inf


if __name__ == "__main__":
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[RANK % len(cores)]])
    torch.set_num_threads(1)
    runs = [Run(*words) for words in json.loads(sys.argv[2])]
    for first in {run.contender: run for run in runs}.values():  # which pays for the imports
        measure(first._replace(job="potential", epochs=1))
    results = list(map(measure, runs))
    if RANK == 0:
        Path(sys.argv[1]).write_text(json.dumps(results))
    if torch.distributed.is_initialized():  # Gloo's threads may abort a process that exits
        torch.distributed.barrier()
        os._exit(0)
