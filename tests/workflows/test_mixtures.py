"""Any mixture of the ways to call a model equals a plain PyTorch loop, in weights and forecasts."""

import copy
import random

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import Compare, load_model
from hpctrain.cli.main import main
from hpctrain.distributed.startup import join
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import assert_close, fit_here, flat, metrics, saved_weights
from tests.workflows.test_combinations import copy_as_if_killed

SEEDS, HERE = range(20), "tests.workflows.test_mixtures"
STEPS, SIDES, BATCH, EPOCHS, RATE, DECAY = 13, (3, 4), 4, 3, 0.05, 0.7
DRAWS = np.random.default_rng(0)
U = torch.tensor(2 + DRAWS.normal(size=(STEPS, *SIDES)).cumsum(0) / 2)
FORCING = torch.tensor(DRAWS.normal(1, 3, size=(STEPS, *SIDES)))


class Packed(nn.Module):
    """Its members differ by their place in the batch, which random numbers would not keep."""

    def __init__(self, members, named):
        super().__init__()
        self.members, self.named = members, named
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(3, 1, 3, padding=1).double()

    def forward(self, x):
        noise = torch.arange(len(x), device=x.device) % self.members * self.training
        x = torch.cat([x, noise.view(-1, 1, 1, 1).expand_as(x[:, :1])], 1)
        output = self.convolution(x).tanh()
        return {"hidden": x, "u": output} if self.named else output


class Apart(Packed):
    def forward(self, forcing, u):  # in another order than the inputs
        return super().forward(torch.cat([u, forcing], 1))


def not_below_forcing(outputs, inputs):
    return {"u": torch.maximum(outputs["u"], inputs["forcing"] / 4)}


def growing(model, batch, rollout, epoch):
    u = rollout(min(epoch, batch["u (next)"].shape[1]))["u"]
    return Compare(u, batch["u (next)"][:, : u.shape[1]])


def mixture(seed):
    draw = random.Random(seed)
    choices = {
        "objective": f"{HERE}:growing",
        "grid_axes": [0, 1],
        "residual": True,
        "rollout": 3,
        "valid_rollout": 2,
        "members": 3,
        "constraint": f"{HERE}:not_below_forcing",
        "step_freq": 2,
        "ema": DECAY,
    }
    job = {name: value for name, value in choices.items() if draw.random() < 0.5}
    job |= {"standardize": draw.random() < 0.5}
    if "members" in job and draw.random() < 0.7:
        job["loss"] = "crps"
    return job, draw.random() < 0.5


def settings_of(seed, folder):
    job, named = mixture(seed)
    return job | {
        "train": folder / "data.h5",
        "valid": folder / "valid.h5",
        "inputs": ["u", "forcing"],
        "targets": "u",
        "window": [1, 1],
        "model": f"{HERE}:{'Packed' if 'grid_axes' in job else 'Apart'}",
        "model_args": [f"members={job.get('members', 1)}", f"named={str(named).lower()}"],
        "optimizer": "sgd",
        "lr": RATE,
        "batch_size": BATCH,
        "shuffle": False,
        "epochs": EPOCHS,
        "print_loss": False,
    }


class PlainForecaster:
    """The whole run by hand. The scales are the run's, and have tests of their own."""

    def __init__(self, seed, run):
        self.job, _ = mixture(seed)
        self.members = self.job.get("members", 1)
        self.net = Packed(self.members, named=False)
        saved = torch.load(run / "model.pt", weights_only=True)
        scales = [
            (s["mean"], s["deviation"]) for s in saved["input_scales"] + saved["target_scales"]
        ]
        assert bool(scales) == self.job["standardize"]
        self.of_u, self.of_forcing, self.of_target = scales or [(0, 1)] * 3

    def forecast(self, net, starts, steps):
        u, frames = U[starts, None], []
        for step in range(steps):
            forcing = FORCING[starts + step, None]
            pairs = (u, self.of_u), (forcing, self.of_forcing)
            output = net(torch.cat([(v - mean) / deviation for v, (mean, deviation) in pairs], 1))
            u = (u if "residual" in self.job else self.of_target[0]) + output * self.of_target[1]
            u = u.maximum(forcing / 4) if "constraint" in self.job else u
            frames.append(u)
        return torch.cat(frames, 1)

    def loss(self, starts, epoch):
        steps, count = self.job.get("rollout", 1), self.members
        steps, unit = (
            (min(epoch, steps), 1) if "objective" in self.job else (steps, self.of_target[1])
        )
        x = self.forecast(self.net, starts.repeat_interleave(count), steps) / unit
        x, y = x.unflatten(0, (-1, count)), U[starts[:, None] + 1 + torch.arange(steps)] / unit
        if "loss" not in self.job:
            return (x - y[:, None]).square().mean()
        apart = (x[:, None] - x[:, :, None]).abs().sum((1, 2)) / (2 * count * (count - 1))
        return ((x - y[:, None]).abs().mean(1) - apart).mean()

    def trained(self):
        optimizer, average = torch.optim.SGD(self.net.parameters(), RATE), copy.deepcopy(self.net)
        decay, rows = self.job.get("ema", 0), BATCH * self.job.get("step_freq", 1)
        for epoch in range(1, EPOCHS + 1):
            for starts in torch.arange(STEPS - self.job.get("rollout", 1)).split(rows):
                optimizer.zero_grad()
                self.loss(starts, epoch).backward()
                optimizer.step()
                for mean, now in zip(average.parameters(), self.net.parameters(), strict=True):
                    mean.data = decay * mean.data + (1 - decay) * now.data
        return average.eval().requires_grad_(False)


def fit_on_three(folder):
    for seed in SEEDS[::2]:
        run = folder / f"whole-{seed}"
        fit_here(**settings_of(seed, folder), checkpoint_every=1, keep_checkpoints=99, out=run)
        if join().rank == 0:
            copy_as_if_killed(run, folder / f"run-{seed}", random.Random(seed))


def resume_on_two(folder):
    for seed in SEEDS[::2]:
        fit_here(**settings_of(seed, folder), out=folder / f"run-{seed}")
        predict(folder, seed)


def predict(folder, seed):
    words = "--run", folder / f"run-{seed}", "--data", folder / "data.h5", "--rollout", 4
    assert main(["predict", *map(str, words), "--out", str(folder / f"{seed}.h5")]) == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    write_h5(folder / "data.h5", u=U, forcing=FORCING)
    write_h5(folder / "valid.h5", u=U[:7], forcing=FORCING[:7])
    return folder


@pytest.fixture(scope="module")
def trained_on_ranks(folder):
    on_ranks(3, fit_on_three, folder, timeout=400)
    on_ranks(2, resume_on_two, folder, timeout=400)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", SEEDS)
def test_each_mixture_equals_a_plain_loop(request, folder, seed):
    run = folder / f"run-{seed}"
    if seed in SEEDS[::2]:
        request.getfixturevalue("trained_on_ranks")
    else:
        fit_here(**settings_of(seed, folder), out=run)
        predict(folder, seed)
    plain = PlainForecaster(seed, run)
    net = plain.trained()
    assert_close(saved_weights(run), flat(net), 1e-9)

    with h5py.File(folder / f"{seed}.h5") as file:
        found = file["prediction" if "prediction" in file else "u"]
        found = (found["u"] if isinstance(found, h5py.Group) else found)[:]
    assert_close(found, plain.forecast(net, torch.arange(STEPS - 3), 4), 1e-9)

    loaded = load_model(run)
    inputs = {"u": U[:5, None], "forcing": FORCING[:5, None]}
    once = loaded(*inputs.values()) if "grid_axes" in plain.job else loaded(**inputs)
    once = once["u"] if isinstance(once, dict) else once
    assert_close(once.detach(), plain.forecast(net, torch.arange(5), 1), 1e-9)

    if {"grid_axes", "residual", "rollout", "valid_rollout"} & plain.job.keys():
        leads = plain.job.get("valid_rollout", plain.job.get("rollout", 1))
        starts = torch.arange(7 - leads)
        errors = plain.forecast(net, starts, leads) - U[starts[:, None] + 1 + torch.arange(leads)]
        by_lead = metrics(run)[-1]["valid_rmse_by_lead/u"]
        assert_close(by_lead, errors.square().mean((0, 2, 3)).sqrt(), 1e-9)
