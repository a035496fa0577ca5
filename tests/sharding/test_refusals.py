"""What cannot work with a sharded model ends with its cause, and leaves the weights alone."""

from functools import partial

import torch
from torch import nn

from hpctrain import DistributedTrainer
from hpctrain.base.torch_compat import is_sharded
from hpctrain.distributed.startup import join
from tests.ranks import caught, on_ranks
from tests.sharding.test_features import USUAL, X, Y
from tests.training import flat, small_net


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2)).double()
    net[1].weight = net[0].weight
    return net


def hooked():
    (net := small_net())[0].weight.register_hook(torch.sign)
    return net


def transposed():
    (net := small_net())[0].weight = nn.Parameter(torch.ones(3, 8).double().T)
    return net


class SelfCentring(nn.Linear):
    def forward(self, x):
        self.bias.data -= super().forward(x).detach().mean(0)
        return super().forward(x)


class Branching(nn.Module):
    def __init__(self, of_rank_1):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(3, size).double() for size in (2, 9))
        self.chosen = of_rank_1 if join().rank else [0]

    def forward(self, x):
        return sum(self.parts[number](x)[:, :2] for number in self.chosen)


def penalised(model, batch):
    error = (model(batch["x"]) - batch["y"]).square().mean()
    return error + sum(one.square().sum() for one in model.parameters())


REFUSALS = {
    "slices": (small_net, {"slices": 2}),
    "compile": (small_net, {"compile": True}),
    "Kalman": (small_net, {"optimizer": "kalman"}),
    "'Liner', which is no part": (small_net, {"shard_model": "Liner"}),
    "0.weight and 1.weight are one weight": (tied, {}),
    "gradient hooks": (hooked, {}),
    "SyncBatchNorm": (lambda: small_net().append(nn.SyncBatchNorm(2).double()), {}),
    "0.weight, which is not contiguous": (transposed, {}),
}


def fit(net, **settings):
    DistributedTrainer(net, **USUAL | {"shard_model": "Linear", "lr": None} | settings).fit((X, Y))


def refusals():
    found = {}
    for words, (make, settings) in REFUSALS.items():
        before = flat(net := make())
        found[words] = caught(partial(fit, net, **settings))
        assert not any(map(is_sharded, net.parameters())) and (flat(net) == before).all()
    net = small_net().to("meta")
    net.shift = nn.Parameter(torch.empty(2, device="meta", dtype=torch.float64))
    found["nothing gives shift a value"] = caught(lambda: fit(net))
    found["SelfCentring changes its bias"] = caught(
        partial(fit, SelfCentring(3, 2).double(), shard_model="SelfCentring")
    )
    found["loss uses sharded weights"] = caught(partial(fit, small_net(), objective=penalised))
    adafactor = partial(fit, small_net(), optimizer=torch.optim.Adafactor)
    found["use adam, adamw or sgd"] = caught(adafactor)
    return found, [caught(partial(fit, Branching(parts))) for parts in ([1], [0, 1])]


def test_each_conflict_is_refused_on_all_ranks():
    for found, of_branches in on_ranks(2, refusals):
        for message in of_branches:
            assert "all ranks must call the same parts" in message
        for words, message in found.items():
            assert message.startswith("InputError") and words in message
