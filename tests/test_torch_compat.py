"""Without torch's private names, the public ways give the same run."""

import pytest
import torch

from hpctrain import DistributedTrainer
from hpctrain.optim.builtin import FusedAdam, make_averaged
from tests.ranks import on_ranks
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net

SETTINGS = {"batch_size": 8, "shuffle": False, "epochs": 2, "lr": 0.01, "print_loss": False}


def trained(**settings):
    model = small_net()
    DistributedTrainer(model, **SETTINGS | settings).fit(regression())
    return flat(model)


def expected(optimizer):
    model = small_net()
    return plain_loop(model, optimizer(model.parameters(), lr=0.01), in_order(regression(), 8, 2))


@pytest.mark.parametrize(
    ("name", "optimizer"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
def test_a_torch_without_the_private_kernels_trains_alike(monkeypatch, name, optimizer):
    weights = expected(optimizer)
    assert isinstance(make_averaged(name, list(small_net().parameters()), {}), FusedAdam)
    assert_close(trained(optimizer=name), weights)
    for private in (f"_fused_{name}_", "_foreach_copy_"):
        monkeypatch.delattr(torch, private)
    assert type(make_averaged(name, list(small_net().parameters()), {})) is optimizer
    assert_close(trained(optimizer=name), weights)


def trained_through_horovods_public_wait():
    from hpctrain.distributed import horovod_backend

    horovod_backend.start_horovod_sum = lambda *_: None
    return trained(backend="horovod")


def test_horovod_sums_without_its_private_hook():
    for weights in on_ranks(2, trained_through_horovods_public_wait):
        assert_close(weights, expected(torch.optim.Adam))
