"""A run that stops at any moment goes on as if it had not."""

import json
import os
import random
import shutil
import signal
import time

import numpy as np
import psutil
import pytest
import torch

from hpctrain import DistributedTrainer, InputError, Interrupted, RunError, load_model
from hpctrain.runs.lease import EXPIRY_SECONDS, Lease
from tests.ranks import on_ranks
from tests.support import PROGRAMS, ROOT, finish, hpctrain, kill_tree, python, python_on, start
from tests.trainer.test_trainer_on_ranks import Shuffling
from tests.training import (
    assert_close,
    fit_here,
    flags,
    flat,
    metrics,
    regression,
    saved_weights,
    small_net,
    summary,
    uneven_shards,
)


@pytest.fixture
def data(tmp_path):
    return uneven_shards(tmp_path / "data")


def results(run):
    return [{k: v for k, v in line.items() if "second" not in k} for line in metrics(run)]


def stop_after(steps):
    """A step callback that sends this process TERM, so that the run stops after that many."""
    remaining = iter(range(steps - 2, -(10**6), -1))
    return lambda *_: next(remaining) or os.kill(os.getpid(), signal.SIGTERM)


def rows_seen(data, out, stop=None, **settings):
    """The first input of the rows that this rank trains on, batch by batch."""
    seen = []

    def note(batch):
        seen.append(batch[0][0][:, 0].tolist())
        return batch

    trainer = DistributedTrainer(
        small_net(), transform=note, out=out, report=False, print_loss=False,
        step_callbacks=[stop_after(stop)] if stop else [], **settings,
    )  # fmt: skip
    try:
        trainer.fit(data)
    except Interrupted:
        assert stop
    return seen


@pytest.mark.parametrize("stop", [2, 4, 5, 7])
@pytest.mark.parametrize("kind", ["streamed", "dataset", "own batches"])
def test_exactly_the_untrained_rows_follow(tmp_path, kind, stop):
    settings = {"batch_size": 2, "epochs": 3, "memory_budget": 300}
    data = {
        "streamed": lambda: uneven_shards(tmp_path / "data", (6, 4)),
        "dataset": lambda: list(zip(*regression(10), strict=True)),
        "own batches": Shuffling,
    }[kind]()
    children = set(psutil.Process().children())
    before = rows_seen(data, tmp_path / "run", stop, workers=2, **settings)
    assert stop <= len(before) <= stop + torch.accelerator.is_available()  # a GPU reads ahead
    assert set(psutil.Process().children()) <= children
    after = rows_seen(data, tmp_path / "run", **settings)
    assert before[:stop] + after == rows_seen(data, tmp_path / "whole", **settings)
    assert results(tmp_path / "run") == results(tmp_path / "whole")


EVERYTHING = {
    "dtype": "float64", "batch_size": 4, "epochs": 5, "valid_fraction": 0.2, "patience": 9,
    "optimizer": "sgd momentum=0.9", "lr": 0.1, "schedule": "exponential gamma=0.5", "warmup": 3,
    "report": False, "print_loss": False,
}  # fmt: skip


def part_of_a_run(data, out, stop, settings):
    trainer = DistributedTrainer(out=out, step_callbacks=stop_after(stop), **EVERYTHING | settings)
    with pytest.raises(Interrupted):
        trainer.fit(data)


@pytest.mark.main_on_ranks
def test_a_run_resumes_on_other_ranks_workers_and_backends(data, tmp_path):
    run, whole = tmp_path / "run", tmp_path / "whole"
    on_ranks(2, part_of_a_run, data, run, 13, {"backend": "horovod"})
    on_ranks(3, part_of_a_run, data, run, 14, {"backend": "torch", "workers": 2})
    DistributedTrainer.restore(run).fit()
    DistributedTrainer(out=whole, **EVERYTHING).fit(data)
    assert_close(saved_weights(run), saved_weights(whole), 1e-9)
    assert_close(*([list(line.values()) for line in results(r)] for r in (run, whole)), 1e-9)
    attempts = [(a["ranks"], a["from_step"], a["ended"]) for a in summary(run)["attempts"]]
    assert attempts == [(2, 0, "interrupted"), (3, 13, "interrupted"), (1, 27, "finished")]


def test_ten_kills_end_bit_for_bit_like_none(data, tmp_path):
    run, moments, torn = tmp_path / "run", random.Random(0), 0
    words = flags(
        train=data, model=f"{PROGRAMS}/models.py:net", model_args=["dropout=0.2", "width=20000"],
        schedule="cosine cooldown=30", warmup=7, batch_size=4, epochs=30, valid_fraction=0.2,
        checkpoint_every=3, report=False, lr=1e-4,
    )  # fmt: skip
    for number in range(10):
        goal = 30 * number + moments.randrange(3, 27, 3)
        job = start(*python_on(2), "-m", "hpctrain.fit", *words, "--out", run)
        # Every other kill waits for the file of a save to appear, and the others for its end.
        pattern = f"step-{goal:09}.pt" if number % 2 else f".step-{goal:09}.pt*"
        deadline, folder = time.monotonic() + 120, run / "checkpoints"
        while not (
            any(folder.glob(pattern))
            or max(folder.glob("step-*"), default=folder).name > f"step-{goal:09}.pt"
        ):
            assert job.poll() is None and time.monotonic() < deadline, job.communicate()
        time.sleep(number % 2 * moments.uniform(0, 0.02))
        kill_tree(job)
        finish(job, status=None)
        torn += any(folder.glob(".*.partial"))
    hpctrain("fit", *words, "--out", run, ranks=2)
    hpctrain("fit", *words, "--out", tmp_path / "whole", ranks=2)
    assert torn and len(summary(run)["attempts"]) == 11
    np.testing.assert_array_equal(saved_weights(run), saved_weights(tmp_path / "whole"))
    assert results(run) == results(tmp_path / "whole")
    assert len(list(folder.iterdir())) == 3


def test_raising_epochs_extends_a_run_and_the_same_command_changes_nothing(data, tmp_path, capsys):
    run, settings = tmp_path / "run", EVERYTHING | {"train": data}
    for epochs in (2, 5):
        fit_here(**settings | {"epochs": epochs}, out=run)
    fit_here(**settings, out=tmp_path / "whole")
    assert results(run) == results(tmp_path / "whole")
    files = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    fit_here(**settings | {"train": shutil.move(data, tmp_path / "moved")}, out=run)
    assert "has already finished" in capsys.readouterr().out
    fit_here(2, **settings | {"train": tmp_path / "moved", "epochs": 3}, out=run)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == files


def test_another_runs_settings_or_data_are_refused_by_name(data, tmp_path, capsys):
    run = tmp_path / "run"
    fit_here(train=data, out=run, epochs=1)
    fit_here(2, train=data, out=run, lr=0.5, hidden=8)
    assert (
        "hidden was [64, 64] and is now [8]; lr was 0.001 and is now 0.5" in capsys.readouterr().err
    )
    uneven_shards(data, y=np.zeros((47, 2)))
    fit_here(2, train=data, out=run)
    assert f"run: the training data in {data} has changed (other values in y). Put" in (
        capsys.readouterr().err
    )
    (tmp_path / "model.pt").write_text("someone's")
    fit_here(2, train=data, out=tmp_path)
    assert (tmp_path / "model.pt").read_text() == "someone's"


def test_a_start_that_failed_without_results_does_not_block_the_corrected_command(data, tmp_path):
    fit_here(1, train=data, out=tmp_path / "run", lr=1e30, optimizer="sgd", batch_size=4)
    assert "At step 2" in summary(tmp_path / "run")["error"]
    fit_here(train=data, out=tmp_path / "run", epochs=1)


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:9000] + b"?" * 9 + b[9009:]]
)
def test_a_damaged_checkpoint_is_passed_over(data, tmp_path, capsys, damage):
    run, settings = tmp_path / "run", {"train": data, "checkpoint_every": 1}
    fit_here(**settings, out=run, epochs=2)
    newest = run / "checkpoints" / "step-000000002.pt"
    newest.write_bytes(damage(newest.read_bytes()))
    fit_here(**settings, out=run, epochs=4)
    assert f"warning: {newest} is damaged" in capsys.readouterr().err
    fit_here(**settings, out=tmp_path / "whole", epochs=4)
    assert results(run) == results(tmp_path / "whole")


def test_checkpoints_under_other_names_are_neither_resumed_nor_removed(data, tmp_path):
    run, settings = tmp_path / "run", {"train": data, "checkpoint_every": 1}
    fit_here(**settings, out=run, epochs=1)
    kept = {"step-000000001-paper.pt", "step-1.pt", "step-0000000001.pt", "step-best.pt"}
    for name in kept:
        shutil.copy(run / "checkpoints/step-000000001.pt", run / "checkpoints" / name)
    for epochs in (4, 5):
        fit_here(**settings, out=run, epochs=epochs)
    assert kept <= {path.name for path in (run / "checkpoints").iterdir()}
    assert [attempt["from_step"] for attempt in summary(run)["attempts"]] == [0, 1, 4]


def test_a_checkpoint_never_runs_code(data, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    fit_here(train=data, out=tmp_path / "run", epochs=1)
    torch.save(
        {"format": 1, "model": Trap()}, tmp_path / "run" / "checkpoints" / "step-000000009.pt"
    )
    fit_here(2, train=data, out=tmp_path / "run", epochs=2)
    assert not (tmp_path / "sprung").exists()


def test_a_full_disk_leaves_the_last_checkpoint_and_says_so(data, tmp_path):
    run, settings = tmp_path / "run", {"train": data, "checkpoint_every": 2, "report": False}
    fit_here(**settings, out=run, epochs=1)
    limited = "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (30000, 30000))"
    script = f"{limited}; runpy.run_module('hpctrain.fit', run_name='__main__')"
    done = python("-c", script, *flags(**settings, out=run, epochs=3), status=1)
    for kind in ("warning", "error"):
        assert f"{kind}: Cannot write a checkpoint in {run}" in done.stderr
    assert "File too large. The last good one, step-000000001.pt, is intact" in done.stderr
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000000001.pt"]
    fit_here(**settings, out=run, epochs=3)
    assert [line["epoch"] for line in metrics(run)] == [1, 2, 3]


def test_a_run_of_format_1_opens_and_resumes(tmp_path):
    """The folder was interrupted after step 13, and expected.json holds how it went on."""
    kept = shutil.copytree(ROOT / "tests" / "formats" / "1", tmp_path / "kept")
    expected = json.loads((kept / "expected.json").read_text())
    predicted = load_model(kept / "finished")(torch.ones(1, 3, dtype=torch.float64))
    assert_close(predicted.detach(), expected["prediction"])
    trainer = DistributedTrainer.restore(kept / "interrupted", train=kept / "shards")
    assert_close(trainer.fit()["valid_loss"], expected["valid_loss"])
    assert_close(flat(trainer.model), saved_weights(kept / "finished"))


def test_a_run_of_format_2_opens_and_resumes(tmp_path):
    """It has two terms and an average, and was interrupted after step 13."""
    kept = shutil.copytree(ROOT / "tests" / "formats" / "2", tmp_path / "kept")
    expected = json.loads((kept / "expected.json").read_text())
    predicted = load_model(kept / "finished")(torch.ones(1, 3, dtype=torch.float64))
    assert_close(predicted.detach(), expected["prediction"])
    trainer = DistributedTrainer.restore(
        kept / "interrupted",
        train=ROOT / "tests/formats/1/shards",
        objective="tests.programs.objectives:terms",
    )
    assert_close(trainer.fit()["train_loss/calm"], expected["train_loss/calm"])
    assert_close(flat(trainer.model), saved_weights(kept / "finished"))


def test_an_older_run_had_the_defaults_of_newer_settings(tmp_path):
    kept = shutil.copytree(ROOT / "tests" / "formats" / "1", tmp_path / "kept")
    trainer = DistributedTrainer.restore(kept / "interrupted", train=kept / "shards", ema=0.9)
    with pytest.raises(InputError, match=r"ema was null and is now 0\.9"):
        trainer.fit()


def test_a_loaded_model_keeps_the_name_that_runs_have_stored(data, tmp_path):
    loaded = load_model(ROOT / "tests" / "formats" / "1" / "finished")
    DistributedTrainer(loaded, out=tmp_path, epochs=1, report=False).fit(data)
    assert json.loads((tmp_path / "run.json").read_text())["identity"]["model"] == "<Network>"


@pytest.fixture(autouse=True)
def brief_watch(monkeypatch):
    """A lease that looks expired is watched for a renewal before it is taken."""
    monkeypatch.setattr("hpctrain.runs.lease._WATCH_SECONDS", 0.05)


def as_if_from_elsewhere(folder, age=0, **changes):
    (path,) = folder.glob(".lease-*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "node7"} | changes))
    os.utime(path, (time.time() - age,) * 2)


def test_two_live_jobs_cannot_share_a_folder(data, tmp_path, capsys):
    (run := tmp_path / "run").mkdir()
    first = Lease(run)
    fit_here(2, train=data, out=run)
    assert f"is in use by process {os.getpid()}" in capsys.readouterr().err
    first.release()
    fit_here(train=data, out=run, epochs=1)


def test_a_lease_passes_on_when_it_expires_or_its_job_has_restarted(tmp_path, monkeypatch):
    Lease(tmp_path)
    as_if_from_elsewhere(tmp_path, EXPIRY_SECONDS - 20)
    with pytest.raises(InputError, match=r"on node7.*ends in [12]. s"):
        Lease(tmp_path)
    as_if_from_elsewhere(tmp_path, EXPIRY_SECONDS + 1)
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.setenv("PATH", "")  # no SLURM is asked
    second = Lease(tmp_path)
    as_if_from_elsewhere(tmp_path)
    with pytest.raises(InputError, match="in use by SLURM job 41"):  # another step of it
        Lease(tmp_path)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert Lease(tmp_path).is_held() and not second.is_held()


@pytest.mark.parametrize("clock_error", [-3600, -EXPIRY_SECONDS - 1, 3600])
def test_a_wrong_clock_neither_loses_a_live_lease_nor_keeps_a_dead_one(
    tmp_path, monkeypatch, clock_error
):
    owner = Lease(tmp_path)
    owner._released.set()  # its renewals are made below, as on Lustre, by its own clock
    as_if_from_elsewhere(tmp_path, -clock_error)
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda _: as_if_from_elsewhere(tmp_path, -clock_error))
        with pytest.raises(InputError, match=r"is in use by process .* on node7"):
            Lease(tmp_path)
    assert Lease(tmp_path).is_held()


def test_a_lease_passes_on_when_slurm_says_that_its_job_has_ended(tmp_path, monkeypatch, slurm):
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    job = slurm.sbatch("--hold", "--output=/dev/null", "--wrap=true")
    Lease(tmp_path)
    as_if_from_elsewhere(tmp_path, job=str(job))
    with pytest.raises(InputError, match=f"in use by SLURM job {job}"):
        Lease(tmp_path)
    slurm.run("scancel", job)
    as_if_from_elsewhere(tmp_path, cluster="another")
    with pytest.raises(InputError, match=f"in use by SLURM job {job}"):
        Lease(tmp_path)
    as_if_from_elsewhere(tmp_path, cluster="sandbox")
    assert Lease(tmp_path).is_held()


def test_a_job_that_has_lost_its_lease_stops_writing(data, tmp_path):
    def take_over(*_):
        as_if_from_elsewhere(tmp_path / "run", EXPIRY_SECONDS + 1)
        Lease(tmp_path / "run")

    with pytest.raises(RunError, match="taken over"):
        DistributedTrainer(out=tmp_path / "run", epoch_callbacks=take_over).fit(data)
    assert (len(metrics(tmp_path / "run")), summary(tmp_path / "run")["status"]) == (1, "running")
