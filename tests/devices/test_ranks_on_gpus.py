"""Collectives, optimizer state and stalls, on simulated GPUs."""

import copy

import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer
from hpctrain.optim import DistributedOptimizer
from hpctrain.parallel import buffer
from tests import simulation
from tests.simulation import counting, on_device, simulator

X = torch.linspace(-1, 1, 48).reshape(16, 3)
Y = X.sum(1, keepdim=True).sin()


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 200), nn.Tanh(), nn.Linear(200, 1))


def plainly_trained(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(X), Y).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def sharded_on_gpus():
    scattered = []

    def reduce_scatter(ranks, share, whole):
        """The simulation lacks this one. As in NCCL, only the rank's own share gets its sums."""
        work = ranks.allreduce([summed := whole.clone()])
        work.wait()
        start = share.storage_offset() - whole.storage_offset()
        share.copy_(summed[start : start + len(share)])
        scattered.append(len(whole) // len(share))
        return work

    simulator()._ProcessGroup._reduce_scatter_base = reduce_scatter
    model, settings = net(), {"batch_size": 16, "epochs": 3, "optimizer": "sgd", "lr": 0.01}
    with counting() as counts:
        DistributedTrainer(model, shard_optimizer=True, bucket_size="1KiB", **settings).fit((X, Y))
    return weights_of(model), set(scattered), counts.of("to host", "backends.py")


def test_sharding_scatters_sums_and_nothing_crosses_the_host():
    plain = net()
    expected = plainly_trained(plain, torch.optim.SGD(plain.parameters(), lr=0.01), 3)
    for weights, shares, staged in on_device(sharded_on_gpus, name="xpu", ranks=2, gpus=2):
        torch.testing.assert_close(weights, expected)
        assert (shares, staged) == ({2}, 0)


def trained_further(model, optimizer):
    DistributedTrainer(model, optimizer=optimizer, batch_size=16, epochs=2).fit((X, Y))
    return weights_of(model), model[0].weight.device.type


def test_the_state_of_an_optimizer_follows_its_model_to_the_gpu():
    model = net()
    plainly_trained(model, optimizer := torch.optim.Adam(model.parameters()), 1)
    weights, device = on_device(trained_further, *copy.deepcopy((model, optimizer)))
    assert device == "cuda"
    torch.testing.assert_close(weights, plainly_trained(model, optimizer, 2))


def state_from_rank_0():
    from mpi4py import MPI

    model = nn.Conv2d(50, 50, 3).to("cuda", memory_format=torch.channels_last)
    adam = torch.optim.Adam(model.parameters())
    if MPI.COMM_WORLD.rank == 0:
        model(torch.ones(1, 50, 3, 3, device="cuda")).sum().backward()
        adam.step()
    with counting() as counts:
        DistributedOptimizer(adam, model)
    mean = adam.state[model.weight]["exp_avg"]
    assert mean.stride() == model.weight.stride()
    return counts.of("unpickled"), mean.device.type, mean.unique().tolist()


def test_no_tensor_of_a_gpu_is_pickled_to_another_rank():
    assert on_device(state_from_rank_0, ranks=2, gpus=2) == [(0, "cuda", [pytest.approx(0.1)])] * 2


STALLING = """
import threading, simulated_device, torch
from hpctrain import Compare, DistributedTrainer

def objective(model, batch, step):
    if step == 3:
        simulated_device.patience = 0.2
        if trainer.rank == 1:
            threading.Event().wait()
    output = model(batch["x"])
    return {"data": Compare(output, batch["y"]), "edge": output[batch["x"][:, 0] > 0].square()}

x = torch.linspace(-1, 1, 96).reshape(32, 3)
trainer = DistributedTrainer(
    torch.nn.Linear(3, 1), objective=objective, batch_size=8, epochs=1, stall_timeout="8s"
)
trainer.fit((x, x.sum(1, keepdim=True)))
"""


def test_the_watchdog_sees_a_collective_that_only_the_gpu_waits_for(tmp_path):
    """The host then blocks in the backward pass of the mask, outside every collective."""
    (tmp_path / "train.py").write_text(STALLING)
    done = simulation.python("train.py", gpus=2, ranks=2, cwd=tmp_path, status=None, timeout=90)
    assert "rank 1 on" in done.stderr and "stopped answering" in done.stderr


FUNNELED = """
import mpi4py
mpi4py.rc.thread_level = "funneled"
import torch
from hpctrain import DistributedTrainer

x = torch.linspace(-1, 1, 48).reshape(16, 3)
settings = {"backend": "mpi", "bucket_size": "1KiB", "epochs": 1}
DistributedTrainer(torch.nn.Linear(3, 300), **settings).fit((x, x.repeat(1, 100)))
"""


def test_an_mpi_for_one_thread_is_not_called_from_the_backward_pass(tmp_path):
    (tmp_path / "train.py").write_text(FUNNELED)
    output = simulation.python("train.py", gpus=2, ranks=2, cwd=tmp_path).stdout
    assert "Device: cuda" in output and "overlapped" not in output


def test_squares_are_summed_in_pieces_that_cublas_can_count(monkeypatch):
    monkeypatch.setattr(buffer, "_LONGEST_DOT", 3)
    buffer.sum_squares(torch.arange(8.0), squares := torch.zeros(()))
    assert squares == 140
