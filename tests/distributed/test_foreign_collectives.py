"""Wrappers and collectives that a user brings along from other ways to train in parallel."""

import re

import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError
from hpctrain.distributed.startup import join
from tests.ranks import caught, on_ranks
from tests.support import python
from tests.training import assert_close, flat, plain_loop, regression

X, Y = regression(19)  # The last batch leaves a rank without rows.
SETTINGS = {"optimizer": "sgd lr=0.1", "batch_size": 6, "epochs": 1, "shuffle": False}


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 2, dtype=torch.float64)


def fit_wrapped(folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=join().rank, world_size=2
    )
    wrapped = nn.parallel.DistributedDataParallel(linear())
    trainer = DistributedTrainer(wrapped, backend="mpi", **SETTINGS)
    trainer.fit((X, Y))
    assert trainer.model is wrapped.module
    refusal = caught(lambda: DistributedTrainer(nn.Sequential(nn.Identity(), wrapped)))
    torch.distributed.destroy_process_group()
    return flat(wrapped), refusal


def plainly_trained():
    batches = [(X[n : n + 6], Y[n : n + 6]) for n in range(0, 19, 6)]
    plain_loop(model := linear(), torch.optim.SGD(model.parameters(), 0.1), batches)
    return flat(model)


def test_distributed_data_parallel_is_unwrapped_or_refused(tmp_path):
    for weights, refusal in on_ranks(2, fit_wrapped, tmp_path, timeout=90):
        assert_close(weights, plainly_trained())
        assert refusal.startswith("InputError: 1 is wrapped in DistributedDataParallel")


def test_what_a_factory_wraps_is_unwrapped_or_refused():
    trainer = DistributedTrainer(lambda: nn.DataParallel(linear()), standardize=False, **SETTINGS)
    trainer.fit((X, Y))
    assert type(trainer.model) is nn.Linear
    assert_close(flat(trainer.model), plainly_trained())
    with pytest.raises(InputError, match="wrapped in DataParallel"):
        DistributedTrainer(lambda: nn.Sequential(nn.DataParallel(linear()))).fit((X, Y))


CALLS_A_COLLECTIVE = """
import torch
from mpi4py import MPI
from hpctrain import DistributedTrainer
from hpctrain.distributed.startup import join
world = MPI.COMM_WORLD
{start}
class Net(torch.nn.Linear):
    def forward(self, x):
        if x[0, 0] == 4:  # the last row, which only one rank has
            join().come_back = lambda hosts: print("would requeue", flush=True)
            {call}
        return super().forward(x)
x = torch.arange(5.0)[:, None]
settings = dict(batch_size=2, shuffle=False, stall_timeout="6s", backend="{backend}")
DistributedTrainer(Net(1, 1), **settings).fit((x, x))
"""
GLOO = "torch.distributed.init_process_group('gloo', 'file://{}/s', rank=world.rank, world_size=2)"


@pytest.mark.parametrize(
    ("start", "call", "backend"),
    [
        ("", "world.allreduce(x.sum().item())", "mpi"),
        (GLOO, "torch.distributed.all_reduce(x.sum())", "mpi"),
        ("import horovod.torch as hvd", "hvd.allreduce(x.sum())", "horovod"),
    ],
    ids=["mpi4py", "torch", "horovod"],
)
def test_a_collective_that_a_rank_misses_is_the_cause(start, call, backend, tmp_path):
    script = CALLS_A_COLLECTIVE.format(start=start.format(tmp_path), call=call, backend=backend)
    done = python("-c", script, ranks=2, status=None, timeout=90, cwd=tmp_path)
    (reason,) = re.findall("hpctrain: error: (.*)", done.stderr)
    assert re.search(r"1 rank waits in your code's all_?reduce, called at <string>:12", reason)
    assert "a rank without rows" in reason and "stopped answering" not in reason
    assert done.returncode and "would requeue" not in done.stdout
