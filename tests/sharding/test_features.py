"""What a user adds to a run gives the same with a sharded model as with a whole one."""

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, load_model
from hpctrain.callbacks import TensorBoard
from hpctrain.cli.main import main
from hpctrain.distributed.startup import join
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import assert_close, flat, plain_loop, regression, small_net

# On 2 ranks, the last batch leaves a rank without rows.
X, Y = regression(13)
USUAL = {"batch_size": 6, "epochs": 2, "lr": 0.02, "stall_timeout": "20s", "print_loss": False}


def results(model=small_net, train=(X, Y), valid=(X[:7], Y[:7]), fits=1, predict=None, **settings):
    trainer = DistributedTrainer(model, **USUAL | settings)
    histories = [trainer.fit(train, valid) for _ in range(fits)]
    predicted = trainer.predict(**predict or {"data": X})
    losses = [one[name] for one in histories for name in ("train_loss", "valid_loss")]
    return np.concatenate([np.ravel(getattr(predicted, "members", predicted)), *losses])


class Noisy(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) + torch.randn_like(x) / 9


def noisy_grid():
    return nn.Sequential(nn.Conv2d(1, 1, 1), Noisy(1, 1, 3, padding=1)).double()


def not_negative(outputs, inputs):
    return {name: values.abs() for name, values in outputs.items()}


def forecast(folder, parts):
    series = {"inputs": "z", "targets": "z", "window": [1, 1], "series": True, "grid_axes": [0, 1]}
    ensemble = {"rollout": 2, "members": 2, "loss": "crps", "constraint": not_negative}
    data = str(folder / "series.h5")
    predict = {"data": data, "rollout": 3, "members": 2}
    return results(noisy_grid, data, data, predict=predict, **series, **ensemble, **parts)


def with_callbacks(folder, parts):
    optimizer = torch.optim.Adam((net := small_net()).parameters(), 0.02)

    def steer(epoch, train_loss, test_loss, learning_rate, model, data):
        optimizer.param_groups[0]["lr"] /= 2
        if epoch == 2:
            raise StopIteration

    callbacks = [steer, TensorBoard(folder / "board")]
    return results(net, optimizer=optimizer, lr=None, epochs=5, epoch_callbacks=callbacks, **parts)


def clamp(model):
    for parameter in model.parameters():
        parameter.detach().clamp_(-0.3, 0.3)


def normed():
    layers = nn.Linear(3, 4), nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2)).double()


def in_place():
    """On rows of two axes, a linear layer returns a view, which the next layer changes."""
    layers = nn.Linear(3, 4), nn.Unflatten(1, (2, 2)), nn.Linear(2, 3), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(6, 2)).double()


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 2)).double()


def own_rows(_, parts):
    rows = slice(0, 10) if join().rank else slice(10, None)
    return results(train=(X[rows], Y[rows]), per_rank=True, **parts)


def with_a_bad_batch(_, parts):
    """The first stand-in is not finite, and must not spoil the later steps."""
    y = Y.copy()
    y[0] = 1e308
    return results(train=(X, y), parallel_processes=1, on_nonfinite="skip", shuffle=False, **parts)


def single(precision):
    data = X.astype("f4"), Y.astype("f4")
    return lambda _, parts: results(
        small_net().float(), data, data, predict={"data": data[0]}, precision=precision, **parts
    )


FEATURES = {
    "forecast": forecast,
    "bfloat16": single("bfloat16"),
    "float16": single("float16"),
    "batch norm": lambda _, parts: results(normed, **parts),
    "mlp": lambda folder, parts: results(
        "mlp", hidden=[5], dtype="float64", out=folder / f"mlp{len(parts)}", **parts
    ),
    "callbacks": with_callbacks,
    "after_update": lambda _, parts: results(after_update=clamp, **parts),
    "second fit": lambda _, parts: results(fits=2, standardize=True, **parts),
    "per_rank": own_rows,
    "lazy": lambda _, parts: results(lazy, **parts),
    "in place": lambda _, parts: results(in_place, **parts),
    "bad batch": with_a_bad_batch,
}


def whole_and_sharded(folder):
    return {
        name: [
            run(folder, parts)
            for parts in ({}, {"shard_model": "Noisy" if name == "forecast" else "Linear"})
        ]
        for name, run in FEATURES.items()
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    write_h5(folder / "series.h5", z=np.random.default_rng(0).normal(size=(9, 3, 4)))
    return folder, on_ranks(2, whole_and_sharded, folder)


@pytest.mark.parametrize("name", FEATURES)
def test_sharding_changes_no_result(found, name):
    for whole, sharded in (of_rank[name] for of_rank in found[1]):
        assert np.isfinite(whole).all()
        assert_close(sharded, whole, 1e-2 if "16" in name else 1e-9)


def test_a_sharded_run_opens_whole_in_one_process(found):
    folder, _ = found
    x, whole, sharded = torch.tensor(X), folder / "mlp0", folder / "mlp1"
    expected = load_model(whole)(x).detach()
    assert_close(load_model(sharded)(x).detach(), expected, 1e-9)
    words = "--run", sharded, "--format", "torchscript", "--out", folder / "model.ts"
    assert main(["export", *map(str, words)]) == 0
    assert_close(torch.jit.load(folder / "model.ts")(x).detach(), expected, 1e-9)
    assert (sharded / "report.html").exists()


def test_local_ranks_take_and_give_back_an_optimizers_state():
    def of_fit(**settings):
        optimizer = torch.optim.Adam((net := small_net()).parameters(), 0.02)
        plain_loop(net, optimizer, [(X, Y)])
        found = results(net, optimizer=optimizer, lr=None, **settings)
        return [*found, *flat({p: optimizer.state[p]["exp_avg"] for p in net.parameters()})]

    assert_close(of_fit(ranks=2, shard_model="Linear"), of_fit(), 1e-9)
