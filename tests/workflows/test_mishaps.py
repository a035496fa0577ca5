"""Lost files, closed pipes, and signals and failures at awkward moments."""

import os
import shutil
import signal
import sys

import numpy as np
import pytest
from torch import nn

from hpctrain import DistributedTrainer, InputError, Interrupted, load_model
from hpctrain.cli.main import main
from hpctrain.runs.lease import Lease
from tests.support import PROGRAMS, ROOT, finish, python, start, wait_for
from tests.training import (
    fit_here,
    flags,
    flat,
    regression,
    saved_weights,
    summary,
    uneven_shards,
)
from tests.workflows.test_resume import results, stop_after

TORCHRUN = [
    "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2",
]  # fmt: skip


@pytest.fixture
def settings(tmp_path):
    return {"train": uneven_shards(tmp_path / "data"), "out": tmp_path / "run", "epochs": 3}


@pytest.mark.parametrize(
    "name", ["summary.json", "metrics.jsonl", "model.pt", "config.yaml", "damaged summary.json"]
)
def test_the_same_command_brings_back_a_lost_file(settings, name):
    fit_here(**settings)
    run = settings["out"]
    weights, epochs = saved_weights(run), results(run)
    (run / ".model.pt.0123.partial").touch()
    if name.startswith("damaged"):
        (run / "summary.json").write_text('{"format": 1, "sta')
        np.testing.assert_array_equal(flat(load_model(run)), weights)
    else:
        (run / name).unlink()
    fit_here(**settings)
    np.testing.assert_array_equal(saved_weights(run), weights)
    assert (results(run), summary(run)["status"]) == (epochs, "finished")
    assert sorted(path.name for path in run.iterdir()) == [
        "checkpoints", "config.yaml", "files.jsonl", "metrics.jsonl", "model.pt", "run.json",
        "summary.json",
    ]  # fmt: skip


def test_a_model_without_checkpoints_is_never_overwritten(settings, capsys):
    fit_here(**settings)
    run = settings["out"]
    weights = saved_weights(run)
    shutil.rmtree(run / "checkpoints")
    (run / "summary.json").unlink()
    fit_here(2, **settings | {"epochs": 1})
    assert "holds a trained model without a checkpoint" in capsys.readouterr().err
    assert main(["check", *flags(**settings)]) == 2
    np.testing.assert_array_equal(saved_weights(run), weights)


def test_a_run_that_has_lost_its_checkpoints_says_that_it_starts_afresh(settings, capsys):
    with pytest.raises(Interrupted):
        DistributedTrainer(step_callbacks=stop_after(2), **settings).fit()
    shutil.rmtree(settings["out"] / "checkpoints")
    fit_here(**settings)
    assert "no checkpoint left, so the run starts afresh" in capsys.readouterr().err


def test_a_lost_identity_is_named(settings, capsys):
    fit_here(**settings)
    (settings["out"] / "run.json").write_text("")
    fit_here(2, **settings)
    assert "run.json, which is damaged or cut short. Without it" in capsys.readouterr().err
    (settings["out"] / "run.json").unlink()
    fit_here(2, **settings)
    assert "run.json is missing. Without it" in capsys.readouterr().err


def test_a_refused_start_lets_the_folder_go(settings):
    fit_here(**settings)
    (settings["out"] / "summary.json").write_text('{"format": 99}')
    fit_here(2, **settings)
    assert not list(settings["out"].glob(".lease-*"))


def test_a_run_that_stopped_early_is_not_told_to_raise_epochs(settings, capsys):
    fit_here(**settings, rel_loss_tol=1)
    fit_here(**settings | {"epochs": 9}, rel_loss_tol=1, report=True)
    assert "has already finished. It was stopped by rel_loss_tol" in capsys.readouterr().out
    assert (settings["out"] / "report.html").exists()


def test_a_failed_resume_keeps_the_numbers_in_the_summary(settings):
    fit_here(**settings)
    loss = summary(settings["out"])["train_loss"]
    with pytest.raises(ZeroDivisionError):
        DistributedTrainer(step_callbacks=lambda *_: 1 / 0, **settings | {"epochs": 5}).fit()
    found = summary(settings["out"])
    assert [found[name] for name in ("status", "epochs", "train_loss")] == ["failed", 3, loss]


def test_a_model_that_cannot_be_saved_is_refused_before_training(tmp_path):
    class Attached(nn.Linear):
        def get_extra_state(self):
            return object()

    steps = []
    trainer = DistributedTrainer(
        Attached(3, 2), out=tmp_path, step_callbacks=lambda *numbers: steps.append(numbers)
    )
    with pytest.raises(InputError, match="cannot be saved without pickling"):
        trainer.fit(regression())
    assert steps == []


def test_a_signal_after_the_last_step_of_a_fit_is_not_lost(settings, tmp_path):
    def fit(name, number=None):
        late = [lambda *_: os.kill(os.getpid(), number)] if number else []
        changes = {"out": tmp_path / name, "report": False}
        DistributedTrainer(train_callbacks=late, **settings | changes).fit()

    with pytest.raises(KeyboardInterrupt):
        fit("first", signal.SIGINT)
    fit("second", signal.SIGUSR1)
    with pytest.raises(Interrupted):
        fit("third")
    fit("fourth")
    found = [summary(tmp_path / name)["status"] for name in ("first", "second", "third", "fourth")]
    assert found == ["finished", "finished", "interrupted", "finished"]


def until_the_first_epoch(*words):
    job = start(sys.executable, "-m", "hpctrain", *words)
    while not (line := job.stdout.readline()).startswith("Epoch"):
        assert line, job.stderr.read()
    return job


def without_a_reader(job):
    """Close the pipe, as `head` does, or `tee` on Ctrl-C."""
    job.stdout.close()
    job.stdout = None
    return job


def test_local_ranks_end_quietly_on_a_closed_pipe(settings):
    job = until_the_first_epoch("fit", *flags(**settings | {"epochs": 10**6}, ranks=2))
    assert finish(without_a_reader(job), status=128 + signal.SIGPIPE).stderr == ""


def test_ctrl_c_saves_though_it_ends_the_reader_of_the_output(settings):
    words = flags(**settings | {"epochs": 10**6}, print_epoch_loss=10**6)
    job = without_a_reader(until_the_first_epoch("fit", *words))
    job.send_signal(signal.SIGINT)
    assert finish(job, status=75).stderr == ""
    assert summary(settings["out"])["status"] == "interrupted"


def test_term_ends_a_command_on_local_ranks_that_has_nothing_to_save(settings, tmp_path):
    model = f"{PROGRAMS}/models.py:eventful"
    words = flags(**settings, ranks=2, model=model, backend="mpi")
    job = start(
        sys.executable, "-m", "hpctrain", "check", *words, env={"EVENTS": "*:train:*:dawdle"}
    )
    assert job.stdout.readline().startswith("ok")
    job.terminate()
    assert "Time" not in finish(job, status=-signal.SIGTERM).stdout


EXITS = """
import sys
from hpctrain import DistributedTrainer
from tests.training import regression
trainer = DistributedTrainer(backend="mpi", transform=lambda b: b if trainer.rank else sys.exit(0))
trainer.fit(regression())
"""


def test_an_exit_in_rank_0s_data_is_named_in_a_script_too():
    done = python("-c", EXITS, ranks=2, status=1, cwd=ROOT, timeout=60)
    assert done.stderr.count("hpctrain: error: on rank 0: exit(0) was called") == 1


def test_ranks_that_have_lost_the_folder_leave_the_new_owners_summary(settings):
    run = settings["out"]
    words = flags(**settings | {"epochs": 10**6}, print_loss=False, backend="mpi")
    job = start(sys.executable, "-m", "hpctrain", "fit", *words, "--ranks", 2)
    wait_for((run / "summary.json").exists)
    next(run.glob(".lease-*")).unlink()
    lease = Lease(run)
    assert "Another job has taken over" in finish(job, status=1).stderr
    lease.release()
    assert summary(run)["status"] == "running"


def test_the_survivor_of_a_killed_rank_is_not_blamed_under_torchrun(settings):
    words = flags(**settings, model=f"{PROGRAMS}/models.py:eventful")
    env = {"EVENTS": "1:train:2:KILL"}
    done = python(*TORCHRUN, "-m", "hpctrain.fit", *words, env=env, status=1)
    assert "hpctrain: error: another rank has died" in done.stderr
    assert summary(settings["out"])["error"].endswith("during training in epoch 2.")


ENDS_WITH_A_COLLECTIVE = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import torch
from hpctrain.distributed.select_backend import start_backend
from hpctrain.distributed.startup import join
group = join()
start_backend("torch", group).all_reduce(torch.zeros(5))()
sys.setswitchinterval(1)  # with one core, this keeps Gloo's threads waiting until the exit
group.allgather(None)
"""


def test_gloos_threads_do_not_spoil_the_exit(tmp_path):
    (script := tmp_path / "script.py").write_text(ENDS_WITH_A_COLLECTIVE)
    python(*TORCHRUN, script, timeout=60)
