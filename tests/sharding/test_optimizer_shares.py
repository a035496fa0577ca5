"""With shard_optimizer each rank saves its share of a large state, which resumes on any ranks."""

import os
import shutil

import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, load_model
from hpctrain.distributed.startup import join
from hpctrain.runs import checkpoints
from hpctrain.workflows import fitting
from tests.ranks import on_ranks

BATCH, EPOCHS, RATE = 4, 3, 0.02
X, Y = torch.randn(2, 8, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
RESUMES = {
    "sharded": {"shard_optimizer": True, "bucket_size": 512},
    "whole": {"shard_optimizer": False},
    "model": {"shard_model": "Conv2d"},
}


def made(layout=torch.contiguous_format):
    """Has a frozen weight, and a bias of which rank 0 has no piece."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.Tanh(), nn.Conv2d(5, 3, 3, padding=1))
    net[0].bias.requires_grad_(False)
    return net.double().to(memory_format=layout)


def fit(out, epochs, layout=torch.contiguous_format, **settings):
    net = made(layout)
    optimizer = torch.optim.NAdam(net.parameters(), RATE)
    settings |= {"batch_size": BATCH, "shuffle": False, "report": False, "print_loss": False}
    DistributedTrainer(net, optimizer=optimizer, epochs=epochs, out=out, **settings).fit((X, Y))
    return optimizer


def begin(folder):
    fit(folder / "small", 1, shard_optimizer=True)
    fitting.LARGE_BYTES = 0
    optimizer = fit(
        folder / "run", 1, torch.channels_last, shard_optimizer=True, checkpoint_every=1
    )
    os.chdir(folder / f"node-{min(join().rank, 1)}")
    fit("run", 1, shard_optimizer=True)
    return optimizer.state_dict()["state"]


def resume(folder):
    fitting.LARGE_BYTES = 0
    for name, settings in RESUMES.items():
        fit(folder / name, EPOCHS - 1, **settings)
        fit(folder / name, EPOCHS, shard_optimizer=True)
    os.chdir(folder / f"node-{join().rank}")
    fit("moved", EPOCHS, shard_optimizer=True)


def plainly_trained(epochs):
    optimizer = torch.optim.NAdam((net := made()).parameters(), RATE)
    for rows in torch.arange(len(X)).split(BATCH) * epochs:
        optimizer.zero_grad()
        nn.functional.mse_loss(net(X[rows]), Y[rows]).backward()
        optimizer.step()
    return net, optimizer.state_dict()["state"]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9, check_device=False)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shares")
    for node in ("node-0", "node-1/run"):
        (folder / node).mkdir(parents=True)
    return folder, on_ranks(3, begin, folder)


def test_only_a_large_state_in_a_shared_folder_is_saved_by_shares(begun):
    folder, own_states = begun
    _, expected = plainly_trained(1)
    for run, files in {"run": 3, "small": 0, "node-0/run": 0}.items():
        assert len(list((folder / run).glob("shares/*"))) in (files, 2 * files)  # for each save
        saved = checkpoints.read(max((folder / run / "checkpoints").glob("step-*.pt")))
        assert_same(saved["optimizers"][0]["state"], expected)
    for state in own_states:
        assert_same(state, expected)


def test_shares_resume_on_other_ranks_sharded_or_not(begun):
    folder, _ = begun
    runs = [folder / name for name in (*RESUMES, "node-0/moved", "alone")]
    for run in runs:
        shutil.copytree(folder / "run", run)
    on_ranks(2, resume, folder)
    fit(folder / "alone", EPOCHS)
    for run in runs:
        assert_same(load_model(run, model=made())(X), plainly_trained(EPOCHS)[0](X))
