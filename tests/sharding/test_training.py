"""A sharded model trains, validates, resumes and predicts as plain PyTorch does with all of it."""

import copy
import random

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hpctrain import Compare, DistributedTrainer, load_model
from hpctrain.cli.main import main
from hpctrain.distributed.startup import join
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import assert_close, fit_here, flat, metrics, regression
from tests.workflows.test_combinations import copy_as_if_killed

HERE, EPOCHS, BATCH, RATE = "tests.sharding.test_training", 3, 6, 0.02
# On 2 and 3 ranks, the last batch of each set leaves a rank without rows.
X, Y = map(torch.tensor, regression(19))
VALID = tuple(map(torch.tensor, regression(7, seed=1)))


class Block(nn.Linear):
    recomputes = False

    def forward(self, x):
        def once(x):
            return x + nn.Linear.forward(self, x).tanh()

        return checkpoint(once, x, use_reentrant=False) if self.recomputes else once(x)


class Net(nn.Module):
    """Has a single number, a tied weight, an unused part and fewer rows than ranks in a weight."""

    def __init__(self, device="cpu", frozen=False, recomputes=False):
        super().__init__()
        with torch.device(device):
            self.gain = nn.Parameter(torch.empty((), dtype=torch.float64))
            self.first = nn.Linear(3, 5, dtype=torch.float64)
            self.blocks = nn.ModuleList(Block(5, 5, dtype=torch.float64) for _ in range(2))
            self.last = nn.Linear(5, 2, dtype=torch.float64)
            self.twin = nn.Linear(5, 2, bias=False, dtype=torch.float64)
        self.twin.weight = self.last.weight
        self.unused = nn.Parameter(torch.empty(4, dtype=torch.float64, device=device))
        self.reset_parameters()
        self.blocks[0].requires_grad_(not frozen)
        self.blocks[1].recomputes = recomputes

    def reset_parameters(self):
        nn.init.constant_(self.gain, 0.9)
        nn.init.ones_(self.unused)
        nn.init.normal_(self.last.weight, std=0.3)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.gain * self.last(x) + self.twin(x.square()) / 9


def two_terms(model, batch):
    twice = model(batch["x"]) + model(batch["x"] / 2)
    return {"fit": Compare(twice, batch["y"]), "small": twice[batch["y"] > 0].square()}


def with_slope(model, batch):
    x = batch["x"].requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return {"fit": Compare(output, batch["y"]), "flat": slope.square()}


JOBS = {
    "plain": {},
    "clipped": {"clip_grad": 0.1, "step_freq": 2, "model_args": ["recomputes=true"]},
    "averaged": {"ema": 0.6, "model_args": ["frozen=true"], "patience": 9, "lr": 0.5},
    "terms": {"objective": f"{HERE}:two_terms", "step_freq": 2},
    "slope": {"objective": f"{HERE}:with_slope"},
    "idle": {"parallel_processes": 1, "optimizer": ["sgd", "momentum=0.5"]},
    "meta": {"model_args": ["device=meta"]},
}


def settings_of(name, folder):
    return {
        "train": folder / "train.h5",
        "valid": folder / "valid.h5",
        "model": f"{HERE}:Net",
        "shard_model": "blocks" if name == "plain" else "Block",
        "batch_size": BATCH,
        "shuffle": False,
        "epochs": EPOCHS,
        "lr": RATE,
        "stall_timeout": "60s",
        "print_loss": False,
    } | JOBS[name]


def plain_loss(job, net, x, y):
    if "objective" not in job:
        return (net(x) - y).square().mean()
    function = two_terms if "two_terms" in job["objective"] else with_slope
    fit, other = function(net, {"x": x.clone(), "y": y}).values()
    return (fit.output - y).square().mean() + (other.mean() if other.numel() else 0)


def plainly_trained(name):
    """Return the model that the run should end with, and the validation loss of each epoch."""
    job = JOBS[name]
    torch.manual_seed(0)
    net = Net(frozen=name == "averaged")
    optimizer = torch.optim.Adam(net.parameters(), job.get("lr", RATE))
    if "optimizer" in job:
        optimizer = torch.optim.SGD(net.parameters(), RATE, momentum=0.5)
    average, decay, epochs = copy.deepcopy(net), job.get("ema", 0), []
    for _ in range(EPOCHS):
        for rows in torch.arange(len(X)).split(BATCH * job.get("step_freq", 1)):
            optimizer.zero_grad()
            plain_loss(job, net, X[rows], Y[rows]).backward()
            nn.utils.clip_grad_norm_(net.parameters(), job.get("clip_grad", np.inf))
            optimizer.step()
            for mean, now in zip(average.parameters(), net.parameters(), strict=True):
                mean.data = decay * mean.data + (1 - decay) * now.data
        epochs.append((plain_loss(job, average, *VALID).item(), copy.deepcopy(average)))
    final = min(epochs, key=lambda pair: pair[0]) if "patience" in job else epochs[-1]
    return final[1], [loss for loss, _ in epochs]


def on_three(folder):
    for name in JOBS:
        run = folder / f"three-{name}"
        fit_here(**settings_of(name, folder), checkpoint_every=1, keep_checkpoints=99, out=run)
        for kind in ("two", "one") if join().rank == 0 else ():
            copy_as_if_killed(run, folder / f"{kind}-{name}", random.Random(name))
    words = "--run", folder / "three-meta", "--data", folder / "train.h5", "--batch_size", BATCH
    assert main(["predict", *map(str, words), "--out", str(folder / "predicted.h5")]) == 0


def on_two(folder):
    from torch.distributed.fsdp import fully_shard

    for name in JOBS:
        fit_here(**settings_of(name, folder), out=folder / f"two-{name}")
    fit_here(**settings_of("averaged", folder), out=folder / "unsharded-first")
    settings = {"batch_size": BATCH, "shuffle": False, "epochs": EPOCHS, "print_loss": False}
    found = {}

    torch.manual_seed(0)
    fully_shard(net := Net().requires_grad_(True), ignored_params={net.gain})
    trainer = DistributedTrainer(net, lr=RATE, **settings)
    trainer.fit((X, Y))
    found["sharded by the user"] = trainer.predict(X), trainer.evaluate(VALID)["loss"]

    torch.manual_seed(0)
    optimizer = torch.optim.Adam((net := Net()).parameters(), RATE)
    trainer = DistributedTrainer(net, optimizer=optimizer, shard_model="Block", **settings)
    trainer.fit((X, Y))
    found["with an optimizer object"] = trainer.predict(X), trainer.evaluate(VALID)["loss"]

    trainer = DistributedTrainer.restore(folder / "three-plain")
    found["restored"] = trainer.predict(X), trainer.evaluate(VALID)["loss"]

    for source in ("three-plain", "three-plain/model.pt", "weights.safetensors"):
        start = {"init_from": folder / source, "shard_model": "Block", "epochs": 0}
        trainer = DistributedTrainer(Net("meta"), **settings | start)
        trainer.fit((X, Y))
        found[source] = trainer.predict(X), trainer.evaluate(VALID)["loss"]
        assert trainer.model.first.weight.to_local().shape[0] < 5
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    from safetensors.torch import save_model

    folder = tmp_path_factory.mktemp("sharded")
    write_h5(folder / "train.h5", x=X, y=Y)
    write_h5(folder / "valid.h5", x=VALID[0], y=VALID[1])
    save_model(plainly_trained("plain")[0], folder / "weights.safetensors")
    on_ranks(3, on_three, folder, timeout=200)
    whole = folder / "whole"
    saves = {"checkpoint_every": 1, "keep_checkpoints": 99, "shard_model": "none"}
    fit_here(**settings_of("averaged", folder) | saves, out=whole)
    copy_as_if_killed(whole, folder / "unsharded-first", random.Random(1))
    return folder, on_ranks(2, on_two, folder, timeout=200)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", JOBS)
def test_a_run_on_three_ranks_and_its_resumes_equal_plain_pytorch(trained, name):
    folder, _ = trained
    fit_here(**settings_of(name, folder) | {"shard_model": "none"}, out=folder / f"one-{name}")
    expected, losses = plainly_trained(name)
    others = ["unsharded-first"] if name == "averaged" else []
    for run in (f"three-{name}", f"two-{name}", f"one-{name}", *others):
        assert_close(flat(load_model(folder / run)), flat(expected), 1e-9)
        assert_close([line["valid_loss"] for line in metrics(folder / run)], losses, 1e-9)
    assert name != "averaged" or min(losses) < losses[-1]


@pytest.mark.timeout(900)
def test_sharded_models_predict_and_evaluate(trained):
    folder, of_ranks = trained
    net, losses = plainly_trained("plain")
    for found in of_ranks:
        for predicted, loss in found.values():
            assert_close(predicted, net(X).detach(), 1e-9)
            assert_close(loss, losses[-1], 1e-9)
    with h5py.File(folder / "predicted.h5") as file:
        assert_close(file["prediction"][:], net(X).detach(), 1e-9)
