"""Runs with slices, whose bits must not depend on the ranks. Each gives all that it has found."""

import numpy as np
import torch
from torch import nn

from hpctrain import Compare, DistributedTrainer, TrainDataBase
from hpctrain.data import ShardWriter
from hpctrain.distributed.broadcast import digest_of_all
from tests.support import write_h5
from tests.training import regression, uneven_shards

TIMINGS = ("seconds", "rows_per_second")
USUAL = {"slices": 6, "batch_size": 24, "epochs": 2, "print_loss": False, "lr": 0.01}


def noisy_net(width=70, norm=nn.BatchNorm1d):
    torch.manual_seed(0)
    hidden = nn.utils.parametrizations.spectral_norm(nn.Linear(width, width))
    layers = nn.Linear(3, width), norm(width), nn.ReLU(), nn.Dropout(0.3), hidden, nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, 2))


def jittered(batch):
    (x,), y = batch
    return (x + 0.1 * torch.randn_like(x) + 0.01 * np.random.rand(),), y


class NoisyItems(torch.utils.data.Dataset):
    def __init__(self):
        self.x, self.y = regression(80)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + np.random.normal(0, 0.1, 3), self.y[row]


class OwnBatches(TrainDataBase):
    n = 72

    def __call__(self, batch_size, step_freq=1, epoch=1):
        return 3, (((x := torch.randn(batch_size, 3),), x[:, :2].sin()) for _ in range(3))

    def sample(self, batch_size, max_n=None):
        return self(batch_size)[1]


class Gated(nn.Module):
    """Some slices leave a layer unused."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.usual, self.rare = nn.Linear(3, 2), nn.Linear(3, 2)

    def forward(self, x):
        return self.usual(x) + (self.rare(x) if x[0, 0] > 1 else 0)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.each = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, rows):
        each = self.each(x)[:, 0]
        return each.new_zeros(int(rows[-1]) + 1).index_add(0, rows, each), each


def two_terms(model, batch):
    output = model(batch["x"] + 0.1 * torch.randn_like(batch["x"]))
    is_drawn = torch.rand(len(output)) < 0.5
    return {"data": Compare(output, batch["y"]), "size": output[is_drawn].square()}


def ragged_rows(count=60):
    random = np.random.default_rng(0)
    x = [random.normal(size=(length, 3)) for length in random.integers(1, 30, count)]
    each = [np.sin(one).sum(1) for one in x]
    return {"x": x, "total": np.array([one.sum() for one in each]), "each": each}


def write_data(folder):
    uneven_shards(folder / "table", (50, 0, 19, 41))
    with ShardWriter(folder / "ragged", ragged=["x", "each"], shard_rows=100) as writer:
        writer.append(**ragged_rows(400))
    write_h5(folder / "field.h5", u=np.random.default_rng(0).normal(size=(70, 6, 5)).cumsum(0))


def cases(folder):
    """The model, the data and the settings."""
    table, arrays, net = folder / "table", regression(120), noisy_net
    held_out = {"valid_fraction": 0.2, "transform": jittered}
    ragged = {"inputs": ["x", "x:rows"], "targets": ["total", "each"], "concatenate": ["x", "each"]}
    field = {"inputs": "u", "targets": "u", "window": [2, 1], "grid_axes": [0, 1], "rollout": 2}
    field["series"] = True
    buckets, sharded = {"bucket_size": "8KiB"}, {"shard_optimizer": True}
    return {
        "plain": (net(), arrays, held_out),
        "overlapped": (net(), arrays, held_out | buckets),
        "sharded": (net(), arrays, held_out | sharded | buckets | {"clip_grad": 0.1, "ema": 0.9}),
        "sharded rmsprop": (net(), arrays, sharded | {"optimizer": "rmsprop momentum=0.9"}),
        "accumulated": (net(), arrays, held_out | {"step_freq": 2, "clip_grad": 0.1}),
        "one slice": (net(), arrays, {"slices": 1}),
        "files": ("mlp", table, {"valid_fraction": 0.2, "metrics": "nrmse", "max_n": 50}),
        "items": (
            net(norm=nn.LayerNorm),
            NoisyItems(),
            {"valid_fraction": 0.2, "standardize": True},
        ),
        "own batches": (net(), OwnBatches(), {"step_freq": 2}),
        "unused layers": (Gated(), arrays, buckets | {"optimizer": "adamw"}),
        "objective": (net(), arrays, {"objective": two_terms, "valid_fraction": 0.2}),
        "ragged": (Pooling(), ragged_rows(), ragged | {"loss_weights": {"each": 2}, "folds": 3}),
        "ragged files": (Pooling(), folder / "ragged", ragged | {"epochs": 1}),
        "streamed": (
            Pooling(),
            folder / "ragged",
            ragged | {"epochs": 1, "memory_budget": "128KiB"},
        ),
        "kalman": ("mlp", table, {"optimizer": "kalman", "hidden": [30, 20], "epochs": 1}),
        "ragged kalman": (
            Pooling(),
            ragged_rows(),
            ragged | {"optimizer": "kalman", "loss_shares": {"each": 0.3}, "epochs": 1},
        ),
        "rollout": ("mlp", folder / "field.h5", field | {"residual": True, "valid_fraction": 0.2}),
    }


def outcomes(folder, backend, names=None):
    found = {}
    for name, (model, data, settings) in cases(folder).items():
        if names is None or name in names:
            trainer = DistributedTrainer(model, **USUAL | settings, backend=backend)
            history = {k: repr(v) for k, v in trainer.fit(data).items() if k not in TIMINGS}
            found[name] = digest_of_all(trainer.model.state_dict()), history
    return found


def on_each_backend(folder, backends, names=None):
    return {backend: outcomes(folder, backend, names) for backend in backends}
