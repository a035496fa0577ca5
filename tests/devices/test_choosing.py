"""Which device and which backend each rank takes, on simulated GPUs."""

import pytest
import torch

from hpctrain import DistributedTrainer
from hpctrain.base.errors import InputError
from hpctrain.builders.runtime import running
from hpctrain.cluster.launcher import rank_on_node
from hpctrain.distributed.startup import join
from hpctrain.settings.checking import make_settings
from tests.simulation import NAMES, on_device

X = torch.linspace(-1, 1, 24).reshape(8, 3)


def taken(comm=None, **settings):
    with running(make_settings(settings), join(comm)) as runtime:
        return runtime.device.type, torch.accelerator.current_device_index(), runtime.backend().name


def choices_of_a_rank():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    found = {
        "auto": taken(),
        "shared": taken(device=f"{torch.accelerator.current_accelerator().type}:1"),
        "split": taken(world.Split(world.rank))[1],
        "borrowed": taken(world)[2],
    }
    torch.accelerator.set_device_index(1 - world.rank)
    found["caller's"] = taken()[1]
    if world.rank:
        torch.accelerator.is_available = lambda: False
    with pytest.raises(InputError, match=r"differ in their device: \w+ for rank 0 on .+ cpu for"):
        taken()
    return found


@pytest.mark.parametrize("name", NAMES)
def test_ranks_take_a_gpu_each_and_a_backend_that_reaches_it(name):
    assert on_device(choices_of_a_rank, name=name, ranks=2, gpus=2) == [
        {
            "auto": (name, rank, "torch"),  # a Horovod that was built for CPUs is passed over
            "shared": (name, 1, "mpi"),
            "split": rank,
            "borrowed": "torch",
            "caller's": 1 - rank,
        }
        for rank in (0, 1)
    ]


def choices_of_one_process():
    for device, words in ("xpu:2", "the last GPU that torch sees is xpu:1"), ("cuda", "no GPU"):
        with pytest.raises(InputError, match=words):
            taken(device=device)
    cases = (
        {"model": "hdnnp"},
        {"optimizer": "kalman"},
        {"model": "hdnnp", "device": "xpu"},
        {"model": "own.py:net", "optimizer": "kalman"},
        {"optimizer": "adam"},
    )
    return [taken(**settings)[0] for settings in cases]


def test_auto_leaves_the_gpu_where_the_cpu_does_the_work():
    found = on_device(choices_of_one_process, name="xpu", gpus=2)
    assert found == ["cpu", "cpu", "xpu", "xpu", "xpu"]


def draws_around_fits():
    trainer, found = DistributedTrainer(torch.nn.Linear(3, 1), epochs=1), []
    for between in (lambda: None, lambda: trainer.fit((X, X[:, :1]))):
        torch.manual_seed(1)
        between()
        found.append(torch.rand(4, device="xpu").tolist())
    return found


def test_the_gpus_generator_is_put_back():
    plain, after_fit = on_device(draws_around_fits, name="xpu")
    assert after_fit == plain


def test_the_setting_takes_torchs_devices():
    for given in (torch.device("cuda", 1), " CUDA:1"):
        assert make_settings({"device": given}).device == "cuda:1"
    for wrong in ("gpu", "cuda:", "cuda:-1", "auto:0"):
        with pytest.raises(InputError, match="cannot be"):
            make_settings({"device": wrong})
    for usual in ("GPU", "rocm", 1):
        with pytest.raises(InputError, match="cuda for NVIDIA's and AMD's"):
            make_settings({"device": usual})


def test_the_innermost_launcher_gives_the_rank_on_the_node():
    srun = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "3"}
    mpirun = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
    assert list(map(rank_on_node, (srun, srun | mpirun, {"SLURM_LOCALID": "0"}))) == [3, 1, None]
