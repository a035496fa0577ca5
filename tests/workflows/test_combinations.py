"""Seeded mixtures of settings give one result on one rank, on three, and across a resume."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import Compare
from hpctrain.distributed.startup import join
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import assert_close, fit_here, metrics, saved_weights, summary

SEEDS = range(24)


def convolutions(inputs, outputs, is_random):
    between = [nn.BatchNorm2d(4), nn.Dropout(0.2)] if is_random else []
    return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), *between, nn.Conv2d(4, outputs, 1))


class TwoOutputs(nn.Sequential):
    def __init__(self, is_random):
        super().__init__(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(0.2 * is_random), nn.Linear(6, 3))

    def forward(self, x):
        return super().forward(x).split([2, 1], 1)


def terms_of_a_table(model, batch):
    x = batch["x"]
    y, z = model(x)
    return {"y": Compare(y, batch["y"]), "z": Compare(z, batch["z"], x[:, 0] > 0)}


def terms_of_ragged_rows(model, batch):
    y, z = model(batch["points"])
    sums = torch.zeros_like(batch["z"]).index_add(0, batch["points:rows"], z)
    return {"y": Compare(y, batch["values"]), "z": Compare(sums, batch["z"])}


def write_data(folder):
    draw = np.random.default_rng(0)
    for number, (rows, steps) in enumerate([(21, 14), (9, 9), (12, 12), (17, 11)]):
        x, counts = draw.normal(size=(rows, 3)), draw.integers(1, 9, rows)
        y, points = 50 + np.tanh(x[:, :2]), draw.normal(size=(counts.sum(), 3))
        write_h5(
            folder / "rows" / f"{number}.h5", x=x, y=y, z=x.sum(1, keepdims=True),
            gaps=np.where(draw.random(y.shape) < 0.2, np.nan, y), w=draw.random(rows),
            points=points, values=np.sin(points[:, :2]), counts=counts,
        )  # fmt: skip
        u, s = draw.normal(size=(2, steps, 6, 8))
        v, land = draw.normal(size=(steps, 6, 8, 2)), np.linspace(0.2, 1, 48).reshape(6, 8)
        write_h5(folder / "fields" / f"{number}.h5", u=280 + u.cumsum(0), v=v, s=s, land=land)


def some_of(draw, **settings):
    return {name: value for name, value in settings.items() if draw.random() < 0.4}


def table(draw, _):
    job = {"train": "rows", "hidden": 5, "targets": ["gaps", "z"], "nan_as_missing": True}
    return job | some_of(draw, weights="w", loss_weights="z=3", memory_budget="2KiB")


def objective(draw, is_random):
    job = {"train": "rows", "targets": ["y", "z"], "objective": f"{__name__}:terms_of_a_table"}
    job |= {"model": f"{__name__}:TwoOutputs", "model_args": f"is_random={is_random}"}
    return job | some_of(draw, standardize=True, loss_weights="z=3", memory_budget="2KiB")


def ragged(draw, is_random):
    return objective(draw, is_random) | {
        "inputs": ["points", "points:rows"], "targets": ["values", "z"], "standardize": False,
        "lengths": ["points=counts", "values=counts"], "concatenate": ["points", "values"],
        "objective": f"{__name__}:terms_of_ragged_rows", "memory_budget": "6KiB",
    }  # fmt: skip


def fields(draw, is_random):
    steps_in, steps_out = draw.choice([(1, 1), (2, 1), (2, 2)])
    sizes = [f"inputs={4 * steps_in + 1}", f"outputs={3 * steps_out}", f"is_random={is_random}"]
    return {
        "train": "fields", "inputs": ["u", "v", "s", "land"], "targets": ["u", "v"],
        "constants": "land", "window": [steps_in, steps_out], "grid_axes": [0, 1],
        "model": f"{__name__}:convolutions", "model_args": sizes,
    } | some_of(
        draw, residual=True, series=True, rollout=2, crop=[4, 4], stride=2, weights="land",
        loss_weights="v=2", memory_budget="24KiB",
    )  # fmt: skip


def job_of(seed, folder):
    draw = random.Random(seed)
    job = {"epochs": 2, "dtype": "float64", "batch_size": draw.choice([5, 7, 12]), "lr": 0.01}
    job |= some_of(draw, slices=draw.choice([2, 3, 5]), ema=0.8, step_freq=2, allow_duplicates=True)
    kind = [table, objective, ragged, fields, fields, fields][seed % 6]
    job |= kind(draw, "slices" in job) | draw.choice([{"valid_fraction": 0.3}, {"folds": 3}])
    if kind is not fields and draw.random() < 0.3:
        job |= {"optimizer": "kalman"}
    else:
        job |= some_of(draw, optimizer=["sgd", "momentum=0.5"], clip_grad=0.3, schedule="plateau")
    return job | {"train": folder / job["train"], "metrics": "nrmse", "print_loss": False}


def exchange_for(job, draw):
    shards = {} if job.get("optimizer") == "kalman" else {"shard_optimizer": True}
    backend = draw.choice(["horovod", "mpi", "torch"])
    return some_of(draw, bucket_size=256, workers=1, **shards) | {"backend": backend}


def copy_as_if_killed(run, copy, draw):
    shutil.copytree(run, copy)
    checkpoints = sorted((copy / "checkpoints").iterdir())
    for path in [copy / "model.pt", *checkpoints[draw.randrange(1, len(checkpoints)) :]]:
        path.unlink()
    (copy / "summary.json").write_text(json.dumps(summary(run) | {"status": "running"}))


def fit_all(folder):
    saves = {"checkpoint_every": 1, "keep_checkpoints": 99}
    for seed in SEEDS:
        job, draw, run = job_of(seed, folder), random.Random(-seed), folder / f"three-{seed}"
        fit_here(**job | exchange_for(job, draw) | saves, out=run)
        if join().rank == 0:
            copy_as_if_killed(run, folder / f"resumed-{seed}", draw)


def resume_all(folder):
    for seed in SEEDS:
        job = job_of(seed, folder)
        fit_here(**job | exchange_for(job, random.Random(seed)), out=folder / f"resumed-{seed}")


def numbers(run):
    scores = [v for line in metrics(run) for k, v in line.items() if "train_l" in k or "valid" in k]
    return np.hstack([saved_weights(run), *scores])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("combinations"))
    on_ranks(3, fit_all, folder, timeout=400)
    on_ranks(2, resume_all, folder, timeout=400)
    return folder


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", SEEDS)
def test_neither_the_ranks_nor_a_resume_change_the_result(folder, seed):
    job, alone = job_of(seed, folder), folder / f"alone-{seed}"
    fit_here(**job, out=alone)
    assert summary(folder / f"resumed-{seed}")["attempts"][-1]["from_step"] < summary(alone)["step"]
    for run in (folder / f"three-{seed}", folder / f"resumed-{seed}"):
        assert_close(numbers(run), numbers(alone), 0 if "slices" in job else 1e-7)
