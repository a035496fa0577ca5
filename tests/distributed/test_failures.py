"""No hang and no silent serial run, whatever happens to one rank."""

import io
import os
import re
import sys
from contextlib import redirect_stdout

import numpy as np
import psutil
import pytest
import torch

from hpctrain import DistributedTrainer
from hpctrain.cluster.launcher import find_launcher
from hpctrain.distributed.cores import fair_share
from tests.ranks import on_ranks
from tests.support import PROGRAMS, ROOT, finish, hpctrain, python, start, write_h5
from tests.training import flags, flat, regression, small_net, summary, uneven_shards


@pytest.fixture
def words(tmp_path):
    model = f"{PROGRAMS}/models.py:eventful"
    return flags(
        train=uneven_shards(tmp_path / "data"), out=tmp_path / "run", model=model, report=False
    )


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ("0:build:1:raise", "on rank 0: ValueError: the model broke"),
        ("0:build:1:exit", r"on rank 0: exit\(1\) was called"),
        ("1:train:3:raise", "on rank 1: ValueError: the model broke"),
    ],
)
def test_an_error_on_one_rank_ends_all_and_names_it(words, event, reason):
    done = hpctrain("fit", *words, ranks=2, env={"EVENTS": event}, status=1, timeout=60)
    assert len(re.findall(f"hpctrain: error: {reason}", done.stderr)) == 1
    assert done.stderr.count("Traceback") == 1


@pytest.mark.parametrize(("frozen", "backend"), [(0, "horovod"), (2, "mpi")])
def test_a_frozen_rank_ends_the_job_and_is_named(words, tmp_path, frozen, backend):
    words += flags(stall_timeout="8s", backend=backend)
    env = {"EVENTS": f"{frozen}:train:3:STOP"}
    done = hpctrain("fit", *words, ranks=3, env=env, status=None, timeout=90)
    (reason,) = re.findall("hpctrain: error: (.*)", done.stderr)
    assert re.match(rf"rank {frozen} on \S+ stopped answering for 8 s", reason)
    assert reason.endswith("2 ranks wait in the gradient exchange during training in epoch 3.")
    assert (summary(tmp_path / "run")["status"], summary(tmp_path / "run")["error"]) == (
        "failed",
        reason,
    )


OWN_LOOP = """
import sys, torch
from hpctrain.optim import DistributedOptimizer
weight = torch.nn.Parameter(torch.zeros(1))
optimizer = DistributedOptimizer(torch.optim.SGD([weight]))
for step in range(3):
    if (optimizer.rank, step) == (0, 1):
        {deed}
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step(count=1)
"""


@pytest.mark.parametrize(
    ("deed", "reason"),
    [("sys.exit(1)", "rank 0 has exited"), ("1 / 0", "on rank 0: ZeroDivisionError")],
)
def test_a_rank_that_leaves_the_users_own_loop_ends_the_job(deed, reason):
    done = python("-c", OWN_LOOP.format(deed=deed), ranks=2, status=1, timeout=60)
    assert f"hpctrain: error: {reason}" in done.stderr


def test_a_host_program_may_end_mpi_itself():
    script = (
        f"from mpi4py import MPI\n{OWN_LOOP.format(deed='pass')}\nMPI.Finalize()\nprint(weight)"
    )
    done = python("-c", script, ranks=2, timeout=60)
    assert (done.stdout.count("-0.003"), done.stderr) == (2, "")


def test_a_launcher_of_another_mpi_is_refused(words, tmp_path):
    # These are what MPICH's mpirun tells its tasks. Open MPI does not know them, and starts alone.
    env = {"MPI_LOCALNRANKS": "4", "PMI_SIZE": "4", "PMI_RANK": "0"}
    done = hpctrain("fit", *words, env=env, status=2)
    assert "mpirun started 4 tasks, but MPI sees a world of size 1" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", ["fit", "check"])
def test_srun_without_pmi_is_refused_once(words, tmp_path, slurm, command):
    srun = ["srun", "--mpi=none", "-n", 2, sys.executable, "-m", "hpctrain", command]
    done = finish(start(*srun, *words, env=slurm.env), status=2)
    assert done.stderr.count("srun started 2 tasks, but MPI sees a world of size 1") == 1
    assert "srun --mpi=list" in done.stderr
    assert not (tmp_path / "run").exists()


def test_a_broken_horovod_is_an_error_and_no_fallback(words, tmp_path):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod" / "__init__.py").write_text("raise ImportError('undefined symbol')")
    done = hpctrain("fit", *words, ranks=2, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}, status=2)
    assert done.stderr.count("Horovod is installed but does not load: undefined symbol") == 1


def test_a_batch_shell_is_one_rank_and_the_innermost_launcher_counts():
    shell = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
    assert find_launcher(shell).tasks == 1
    assert find_launcher(shell | {"SLURM_STEP_NUM_TASKS": "4"}) == ("srun", 4, 0)
    inner = {"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "5"}
    assert find_launcher(shell | inner) == ("mpirun", 8, 5)


def test_each_rank_takes_its_share_of_the_cores():
    assert fair_share([list(range(8))] * 4, 3) == 2
    assert fair_share([[0, 1, 2], [0, 1, 2], [0, 1, 2], [3, 4, 5]], 3) == 3
    assert fair_share([[0, 1]] * 3, 0) == 0


def threads_in_training():
    torch.set_num_threads(os.cpu_count() + 1)  # On two cores, torch's own choice would pass too.
    model, seen = small_net(), set()

    def note(*_):
        seen.add(torch.get_num_threads())

    def noting(batch):  # Callbacks run only on rank 0.
        note()
        return batch

    with redirect_stdout(io.StringIO()) as printed:
        DistributedTrainer(model, epochs=1, step_callbacks=note, transform=noting).fit(regression())
    return seen, printed.getvalue()


def test_ranks_use_and_report_their_share_of_the_cores_by_default(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMPI_MCA_hwloc_base_binding_policy", "none")  # or each gets one core
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    share = max(cores // 2, 1)
    (first, printed), (second, _) = on_ranks(2, threads_in_training, timeout=120)
    assert first == second == {share}
    assert f"Threads: {share} per rank" in printed


def test_the_users_own_thread_count_wins(words):
    done = hpctrain("fit", *words, "--epochs", 1, ranks=2, env={"OMP_NUM_THREADS": "3"})
    assert "Threads: 3 per rank" in done.stdout


def test_an_infinite_loss_on_one_rank_is_skipped_by_all_and_reaches_no_checkpoint(tmp_path):
    x, y = regression(12)
    y[5] = np.inf  # rank 2's row of step 2
    settings = flags(
        train=write_h5(tmp_path / "data.h5", x=x, y=y), standardize=False, batch_size=3,
        shuffle=False, optimizer="adam", on_nonfinite="skip", epochs=1, checkpoint_every=1,
        keep_checkpoints=9, report=False, out=tmp_path / "run",
    )  # fmt: skip
    done = hpctrain("fit", *settings, ranks=3, timeout=120)
    (warning,) = done.stderr.splitlines()
    assert "At step 2, in epoch 1, the loss is inf on rank 2" in warning
    assert warning.endswith("All ranks skip this step.")

    states, updates = [], []
    for step in range(1, 5):
        saved = torch.load(tmp_path / f"run/checkpoints/step-{step:09}.pt")
        adam = saved["optimizers"][0]["state"].values()
        states.append(np.concatenate([flat(saved["model"]["weights"]), *map(flat, adam)]))
        updates.append({int(moments["step"]) for moments in adam})
    assert np.isfinite(states).all()
    assert updates == [{1}, {1}, {2}, {3}]
    assert np.array_equal(states[0], states[1])
