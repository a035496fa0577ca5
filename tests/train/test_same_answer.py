"""The same run on any number of ranks and any backend."""

import sys

import numpy as np
import pytest
import torch

from hpctrain import DistributedTrainer
from hpctrain.data import ShardedDataset
from tests.ranks import on_ranks
from tests.training import assert_close, flat, plain_loop, regression, small_net, uneven_shards

BACKENDS = ("horovod", "mpi", "torch")
QUIET = {"dtype": "float64", "print_loss": False, "lr": 0.01, "epochs": 3, "seed": 5}
CASES = {
    "shuffled": {"batch_size": 8, "valid_fraction": 0.2},
    "more ranks than rows in a batch": {"batch_size": 2, "epochs": 1},
    "capped": {"batch_size": 8, "parallel_processes": 2},
    "streamed, read ahead": {"batch_size": 8, "memory_budget": 1500, "workers": 2},
    "filled": {"batch_size": 10, "allow_duplicates": True, "activation": "gelu"},
    "everything": {
        "batch_size": 4, "step_freq": 3, "clip_grad": 0.3, "warmup": 5, "weights": "w",
        "schedule": "exponential gamma=0.9", "patience": 2, "valid_fraction": 0.3, "epochs": 30,
        "lr": 0.1, "max_n": 20,
    },
}  # fmt: skip


def run_cases(shards, backends):
    results = {}
    for backend in backends:
        for name, settings in CASES.items():
            trainer = DistributedTrainer(hidden=[8, 8], backend=backend, **QUIET | settings)
            history = trainer.fit(shards)
            results[backend, name] = flat(trainer.model), history, trainer.predict(shards)
    return results


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    weights = np.random.default_rng(1).integers(0, 4, 47)
    return uneven_shards(tmp_path_factory.mktemp("shards"), w=weights)


@pytest.fixture(scope="module")
def alone(shards):
    return run_cases(shards, ["mpi"])


def assert_agreement(of_ranks, alone):
    for (backend, name), (weights, history, predictions) in of_ranks[0].items():
        expected_weights, expected_history, expected_predictions = alone["mpi", name]
        assert_close(weights, expected_weights, 1e-9)
        assert_close(predictions, expected_predictions, 1e-9)
        assert list(history) == list(expected_history)
        assert_close(list(history.values()), list(expected_history.values()), 1e-9)
        for other in of_ranks[1:]:
            np.testing.assert_array_equal(other[backend, name][0], weights)


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(5, marks=pytest.mark.long)])
def test_any_rank_count_and_backend_agree(shards, alone, ranks):
    assert_agreement(on_ranks(ranks, run_cases, shards, BACKENDS), alone)


@pytest.mark.main_on_ranks
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_two_gpus_agree_with_one(shards, alone):
    assert_agreement(on_ranks(2, run_cases, shards, ["auto"]), alone)


@pytest.mark.long
def test_sixteen_ranks_agree_over_tcp(shards, alone):
    tcp = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    assert_agreement(on_ranks(16, run_cases, shards, ["horovod"], env=tcp, timeout=400), alone)


def weights_of_a_wide_net(backends):
    trainers = [DistributedTrainer(hidden=[900, 700], backend=b, **QUIET) for b in backends]
    for trainer in trainers:
        trainer.fit(regression())
    return [flat(trainer.model) for trainer in trainers]


def test_gradients_that_are_summed_in_pieces_agree():
    (expected,) = weights_of_a_wide_net(["mpi"])
    for weights in on_ranks(2, weights_of_a_wide_net, BACKENDS)[1]:
        assert_close(weights, expected, 1e-9)


def test_ranks_of_torchrun_agree(shards, alone):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--master-addr=127.0.0.1", "--master-port=29731"]
    assert_agreement(on_ranks(2, run_cases, shards, ["auto"], launcher=torchrun + local), alone)


def test_the_cases_reach_what_they_are_for(alone):
    history = alone["mpi", "everything"][1]
    assert len(history["epoch"]) < 30
    assert alone["mpi", "shuffled"][1]["rows"] == [38] * 3
    assert alone["mpi", "filled"][1]["rows"] == [50] * 3


def test_a_shuffled_run_equals_plain_pytorch_on_the_readers_batches(shards):
    model, reference = small_net(), small_net()
    DistributedTrainer(model, batch_size=8, **QUIET).fit(shards)
    data = ShardedDataset(shards)
    batches = [(b["x"], b["y"]) for epoch in range(3) for b in data.batches(8, epoch, seed=5)]
    optimizer = torch.optim.Adam(reference.parameters(), lr=0.01)
    assert_close(flat(model), plain_loop(reference, optimizer, batches))


@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "linear"])
def test_the_written_out_gradients_equal_autograds(activation):
    found = []
    for loss in ("mse", torch.nn.MSELoss()):  # only the name takes the written-out path
        trainer = DistributedTrainer(loss=loss, activation=activation, batch_size=7, **QUIET)
        found.append([*trainer.fit(regression())["train_loss"], *flat(trainer.model)])
    assert_close(*found, 1e-12)


@pytest.mark.parametrize("onednn", [False, True])
def test_the_written_out_gradients_of_large_layers_equal_autograds(monkeypatch, onednn):
    """Large float32 products take another kernel on some processors."""
    monkeypatch.setattr("hpctrain.models.mlp_backward._onednn_is_faster", lambda: onednn)
    settings = {"hidden": [512, 384], "batch_size": 128, "optimizer": "sgd", "lr": 0.1, "epochs": 2}
    trainers = [DistributedTrainer(loss=loss, **settings) for loss in ("mse", torch.nn.MSELoss())]
    for trainer in trainers:
        trainer.fit(regression(300, inputs=70))
    assert_close(*(flat(trainer.model) for trainer in trainers), 1e-6)
