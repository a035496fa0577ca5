"""What launchers and sites leave in the environment."""

import os
import subprocess

import pytest

from hpctrain.cluster.launcher import find_launcher, local_environment
from hpctrain.cluster.time_limit import Pace
from tests.support import ROOT, hpctrain, python
from tests.training import flags, uneven_shards


def test_variables_left_for_ddp_are_no_launcher():
    left = {"MASTER_ADDR": "n1", "WORLD_SIZE": "4"}
    assert find_launcher(left) == ("none", 1, 0)
    assert find_launcher(left | {"RANK": "2"}) == ("torchrun", 4, 2)


@pytest.mark.parametrize("variable", ["PALS_RANKID", "ALPS_APP_PE", "PMI_ID"])
def test_a_task_that_mpi_cannot_join_never_trains_alone(variable, tmp_path):
    words = flags(train=uneven_shards(tmp_path / "data"), out=tmp_path / "run")
    done = hpctrain("fit", *words, env={variable: "1"}, status=2)
    assert "at least 2 tasks, but MPI sees a world of size 1" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("words", "tasks"), [(["-l"], 1), (["-c", "read line"], 4)])
def test_a_script_that_srun_runs_from_an_interactive_shell_is_a_task(words, tasks):
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}
    with subprocess.Popen(["sh", *words], stdin=subprocess.PIPE) as task:
        assert find_launcher(step | {"SLURM_TASK_PID": str(task.pid)}).tasks == tasks
    assert find_launcher(step | {"SLURM_TASK_PID": str(os.getpid())}).tasks == 4


def test_local_ranks_are_not_started_through_srun(monkeypatch):
    names = (
        "HYDRA_BOOTSTRAP",
        "HYDRA_LAUNCHER_EXTRA_ARGS",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS",
    )
    for name in names:
        monkeypatch.setenv(name, "slurm")
    assert local_environment().keys().isdisjoint(names)


TWO_FITS = """
from hpctrain import DistributedTrainer
from tests.training import regression
for _ in range(2):
    DistributedTrainer(epochs=1, backend="horovod").fit(regression())
"""


@pytest.mark.parametrize("more", [{}, {"HOROVOD_CYCLE_TIME": "0.5"}])
def test_horovods_own_variables_may_be_set(more):
    done = python(
        "-c", TWO_FITS, ranks=2, cwd=ROOT, env={"HOROVOD_FUSION_THRESHOLD": "1024"} | more
    )
    assert done.stdout.count("Backend: horovod") == 2


NO_MAIN_GUARD = """
import multiprocessing
from hpctrain import DistributedTrainer
from tests.training import regression
multiprocessing.set_start_method("forkserver")
DistributedTrainer(workers=1, epochs=1).fit(list(zip(*regression())))
"""


def test_workers_do_not_run_the_script_again(tmp_path):
    (script := tmp_path / "script.py").write_text(NO_MAIN_GUARD)
    assert python(script, env={"PYTHONPATH": str(ROOT)}).stdout.count("Ranks: 1") == 1


def test_slow_steps_and_saves_bring_the_stop_forward():
    pace = Pace()
    pace.expect_save(10**10)
    guessed = pace.seconds_needed()
    pace.note_save(20)
    for now in (1000, 1001, 1061, 1062):
        pace.look(now)
    assert guessed > pace.seconds_needed() > 60 + 20 + 20
