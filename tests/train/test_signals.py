"""Signals, time limits and requeues, with and without a real SLURM."""

import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

from tests.support import PROGRAMS, ROOT, finish, hpctrain, start, wait_for
from tests.training import fit_here, flags, metrics, saved_weights, summary, uneven_shards


@pytest.fixture
def settings(tmp_path):
    return {
        "train": uneven_shards(tmp_path / "data"), "out": tmp_path / "run", "batch_size": 8,
        "model": f"{PROGRAMS}/models.py:eventful", "valid_fraction": 0.4, "report": False,
    }  # fmt: skip


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def has_epochs(run, count=1):
    return lambda: (
        (run / "metrics.jsonl").exists()
        and (run / "metrics.jsonl").read_text().count("\n") >= count
    )


def test_ranks_that_get_term_a_step_apart_save_once(settings):
    env = {"EVENTS": "0:train:3:TERM 1:train:2:TERM"}
    done = hpctrain("fit", *flags(**settings), ranks=2, env=env, status=75)
    assert "Interrupted after step 2" in done.stdout
    assert checkpoints(settings["out"]) == ["step-000000002.pt"]


@pytest.mark.parametrize(
    ("events", "step", "epochs"),
    [
        ("0:build:1:TERM", 1, 0),
        ("0:train:2:INT", 2, 0),
        ("0:train:6:USR2", 6, 1),
        ("0:build:1:steal 0:train:3:USR1", 3, 0),
        ("0:valid:4:TERM", 8, 1),
    ],
)
def test_a_signal_at_any_time_saves_and_the_run_resumes(
    settings, tmp_path, monkeypatch, events, step, epochs
):
    from hpctrain.cluster import signals

    run, settings = settings["out"], settings | {"epochs": 3}
    monkeypatch.setenv("EVENTS", events)
    fit_here(75, **settings)
    assert [summary(run)[name] for name in ("status", "step", "epochs")] == [
        "interrupted",
        step,
        epochs,
    ]
    monkeypatch.delenv("EVENTS")
    signals.received.clear()
    fit_here(**settings)
    fit_here(**settings | {"out": tmp_path / "whole"})
    np.testing.assert_array_equal(saved_weights(run), saved_weights(tmp_path / "whole"))


def test_the_local_launcher_passes_signals_on_and_its_ranks_die_with_it(settings):
    words, run = flags(**settings, ranks=2, epochs=10**6, print_loss=False), settings["out"]
    job = start(sys.executable, "-m", "hpctrain", "fit", *words)
    wait_for(has_epochs(run))
    job.send_signal(signal.SIGTERM)
    assert finish(job, status=75).stderr == ""
    assert checkpoints(run) == [f"step-{summary(run)['step']:09}.pt"]

    job = start(sys.executable, "-m", "hpctrain", "fit", *words)
    wait_for(has_epochs(run, len(metrics(run)) + 2))
    below = psutil.Process(job.pid).children(recursive=True)
    job.kill()
    finish(job, status=-9, timeout=30)
    assert len(below) == 3
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in below), 30)


WITH_WORKERS = """
import sys
from hpctrain import DistributedTrainer
from tests.training import regression
DistributedTrainer(workers=2, batch_size=1, out=sys.argv[1]).fit(list(zip(*regression(10**5))))
"""


def test_term_to_a_rank_and_its_workers_still_saves(tmp_path):
    job = start(sys.executable, "-c", WITH_WORKERS, tmp_path, cwd=ROOT)
    wait_for((tmp_path / "summary.json").exists)
    wait_for(lambda: len(psutil.Process(job.pid).children()) == 2)
    time.sleep(0.5)
    workers = psutil.Process(job.pid).children()
    for process in (*workers, job):
        os.kill(process.pid, signal.SIGTERM)
    finish(job, status=75)
    assert len(checkpoints(tmp_path)) == 1
    assert not any(worker.is_running() for worker in workers)


def submit(slurm, settings, *options, events="", script="cpu.sbatch"):
    log = f"--output={settings['out'].parent}/log"
    words = ["--ntasks-per-node=3", log, *options, ROOT / "slurm" / script, *flags(**settings)]
    return slurm.sbatch(*words, env={"EVENTS": events})


def test_a_warned_job_saves_requeues_itself_and_finishes_like_any_other(settings, slurm, tmp_path):
    run, settings = settings["out"], settings | {"epochs": 60, "model_args": "dropout=0.2"}
    job = submit(slurm, settings, events="0:train:*:dawdle")
    wait_for(has_epochs(run))
    slurm.run("scancel", "--signal=USR1", job)
    wait_for(lambda: summary(run)["status"] != "running")
    wait_for(
        lambda: (
            "PENDING" in slurm.run("squeue", "-h", "-j", job, "-o", "%T")
            or len(summary(run)["attempts"]) > 1
        )
    )
    assert slurm.wait(job, 240) == "COMPLETED"
    assert [(a["job"], a["ended"]) for a in summary(run)["attempts"]] == [
        (str(job), "requeued"),
        (str(job), "finished"),
    ]
    assert (tmp_path / "log").read_text().count("Ranks: 3 | Backend: horovod") == 2
    hpctrain("fit", *flags(**settings | {"out": tmp_path / "whole"}), ranks=3)
    np.testing.assert_array_equal(saved_weights(run), saved_weights(tmp_path / "whole"))
    assert [line["epoch"] for line in metrics(run)] == list(range(1, 61))
