"""Running and ranking trials without SLURM."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from hpctrain.sweep.opening import open_sweep
from tests import support
from tests.support import wait_for
from tests.sweeping import FATED, assert_equals_lone_fit, column, results, write_sweep
from tests.training import summary

pytestmark = pytest.mark.usefixtures("project")
OWN_VALIDATION = {"valid": "valid.h5", "valid_fraction": None}


@pytest.fixture
def sweep(command):
    return lambda action, *words, **options: command(
        "sweep", action, "sweep.yaml", *words, **options
    )


def test_trials_equal_lone_fits_and_the_best_can_be_trained_again(sweep, command):
    write_sweep({"optimizer.momentum": [0, 0.9], "lr": [0.001, 0.05]}, optimizer="sgd")
    printed = sweep("run")
    lone = [
        assert_equals_lone_fit(f"out/trial-000{n}", optimizer=f"sgd momentum={momentum}", lr=lr)
        for n, (momentum, lr) in enumerate([(0, 0.001), (0, 0.05), (0.9, 0.001), (0.9, 0.05)])
    ]
    order = sorted(range(4), key=lambda n: lone[n]["valid_rmse"])
    assert [(n, row["rank"]) for n, row in results().items()] == list(
        zip(order, "1234", strict=True)
    )
    assert column("lr") == ["0.001", "0.05"] * 2
    table = printed[printed.index("Rank  Trial") :].splitlines()
    assert table[1].split()[:4] == [
        "1",
        str(order[0]),
        "finished",
        f"{lone[order[0]]['valid_rmse']:.6g}",
    ]
    assert not list(Path("out").rglob("report.html"))
    assert "Trial:" not in sweep("run")

    command("fit", "--config", "out/best.yaml")
    assert summary(f"out/best-000{order[0]}")["valid_rmse"] == lone[order[0]]["valid_rmse"]

    write_sweep({"optimizer.momentum": [0, 0.9], "lr": [0.001, 0.05]}, optimizer="sgd", metric="r2")
    sweep("status")
    assert list(results()) == sorted(range(4), key=lambda n: -lone[n]["valid_r2"])
    assert "valid_r2" in command("sweep", "status", "out")


def test_classifiers_are_ranked_by_accuracy(sweep):
    write_sweep({"lr": [0, 0.05]}, targets="sign", loss="cross_entropy")
    assert "valid_accuracy" in sweep("run")
    poor, good = (summary(f"out/trial-000{n}")["valid_accuracy"] for n in (0, 1))
    assert poor < good
    assert list(results()) == [1, 0]


def test_failures_leave_their_reasons_and_do_not_stop_the_rest(sweep):
    shutil.copy("data.h5", "valid.h5")
    space = {"train": ["absent.h5", "data.h5"], "model_args.width": [2, 3, 4]}
    write_sweep(space, model=FATED, **OWN_VALIDATION)
    Path("refuse-2").touch()
    Path("raise-3").touch()
    printed = sweep("run", status=1)
    assert column("state") == ["failed"] * 5 + ["finished"]
    assert column("rank") == [""] * 5 + ["1"]
    assert "Trials 1, 2: No file, folder or pattern matches" in printed
    reasons = column("reason")
    assert "no width 2 today" in reasons[3]
    assert reasons[4] == "ValueError: width 3 broke down"
    assert results()[4]["epochs_done"] == "1"

    sweep("run", "--index", 1, status=2)
    Path("raise-3").unlink()
    sweep("run", "--index", 4)
    sweep("status")
    assert column("state") == ["failed"] * 4 + ["finished"] * 2


def test_files_of_the_users_in_the_sweeps_folder_stay(sweep):
    write_sweep({"lr": [0.1, 0.2]}, epochs=1)
    sweep("run", "--index", 0)
    names = ("results.csv", "averages.csv", "best.yaml", "sweep.sbatch")
    for name in names:
        Path("out", name).write_text("my notes")
    assert sweep("status").count("is not the sweep's") == 2
    assert "sweep.sbatch is not the sweep's" in sweep("submit", "--dry_run", status=2)
    assert {Path("out", name).read_text() for name in names} == {"my notes"}


def test_formulas_stay_text_in_the_csv(sweep):
    labels = ["=1+1", "+1", "-1+2", "@SUM(A1)", " =1", "\tx", 'a,"b"\nc', -1, [1, "é"]]
    write_sweep({"model_args.label": labels}, model=FATED)
    sweep("run", "--index", 8)
    assert len(sweep("status").splitlines()) == 1 + len(labels) + 3
    expected = [*(f"'{label}" for label in labels[:6]), 'a,"b"\nc', "-1", '[1, "é"]']
    assert column("model_args.label") == expected


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({"lr": [0.2, 0.3]}, {}, "lr was 0.1 and is now 0.3"),
        ({"lr": [0.2]}, {}, "it is no longer in the sweep"),
        ({"lr": [0.2, 0.1]}, {"epochs": 2}, "epochs was 3 and is now 2"),
        ({"lr": [0.2, 0.1]}, {"train": "other.h5"}, 'train was "data.h5" and is now "other.h5"'),
        ({"lr": [0.2, 0.1], "seed": [0, 1]}, {}, "seed was unset and is now 1"),
    ],
)
def test_an_edit_that_changes_a_trained_trial_is_refused(sweep, space, settings, message):
    write_sweep({"lr": [0.2, 0.1]})
    sweep("run", "--index", 1)
    before = Path("out/sweep.json").read_bytes()
    write_sweep(space, **settings)
    for words in (["run"], ["status"], ["submit", "--dry_run"]):
        printed = sweep(*words, status=2)
        assert "trial-0001 started" in printed
        assert message in printed
    assert Path("out/sweep.json").read_bytes() == before
    shutil.rmtree("out/trial-0001")
    shutil.copy("data.h5", "other.h5")
    assert "Trial: 0" in sweep("run", "--index", 0)


def test_edits_that_leave_results_alone_are_taken(sweep):
    for name in ("b.h5", "c.h5", "valid.h5"):
        shutil.copy("data.h5", name)
    write_sweep({"train": ["data.h5", "typo.h5"]}, **OWN_VALIDATION)
    sweep("run", status=1)
    space = {"train": ["data.h5", "b.h5", "c.h5"]}
    write_sweep(space, print_loss=False, slurm={"ntasks": 8}, **OWN_VALIDATION)
    sweep("status")
    assert column("state") == ["finished", "pending", "pending"]
    assert sweep("run").count("Trial:") == 2
    assert column("state") == ["finished"] * 3


def test_edits_that_are_easy_to_miss(sweep, command, monkeypatch):
    settings = {"model": FATED, "optimizer_file": "input.nn", "out": str(Path("out").absolute())}
    space = {"model_args": [{"label": "a"}]}
    Path("input.nn").write_text("optimizer 1 sgd momentum=0.5\n")
    write_sweep(space, model_args={"width": 2}, **settings)
    sweep("run")
    write_sweep(space, model_args={"width": 3}, **settings)
    assert "model_args was" in sweep("run", status=2)
    write_sweep(space, model_args={"width": 2}, **settings)
    Path("elsewhere").mkdir()
    shutil.copy("input.nn", "elsewhere")
    Path("input.nn").write_text("optimizer 1 sgd momentum=0.6\n")
    assert "momentum=0.6" in sweep("run", status=2)
    monkeypatch.chdir("elsewhere")
    assert "the working directory" in command("sweep", "run", "../sweep.yaml", status=2)


def test_a_project_may_move(sweep, project, monkeypatch):
    write_sweep({"seed": [0, 1]})
    sweep("run", "--index", 0)
    monkeypatch.chdir(project.rename(project.with_name(f"{project.name}-moved")))
    assert sweep("run").count("Trial:") == 1
    assert column("state") == ["finished"] * 2


def test_a_folder_from_someone_else_runs_nothing_unasked(sweep, command, project):
    write_sweep({"lr": [0.1]}, epochs=1)
    open_sweep(Path("sweep.yaml"), to_train=True)
    shutil.copytree("out", "mine")
    assert "Trial: 0" in command("sweep", "run", "mine")

    Path("theirs.py").write_text("open('ran', 'w').close()")
    stored = json.loads(Path("out/sweep.json").read_text())
    stored["settings"]["model"], stored["directory"] = "theirs.py:make", str(project / "elsewhere")
    Path("out/sweep.json").write_text(json.dumps(stored))
    write_sweep({"lr": [0.1]}, "other.yaml", epochs=1, metric="mae")
    command("sweep", "status", "other.yaml")
    command("report", "out")
    for words in (["run", "out"], ["submit", "out", "--dry_run"]):
        assert "not signed as your own sweep" in command("sweep", *words, status=2)
    sweep("run")
    assert column("state") == ["finished"] and not Path("ran").exists()

    stored = json.loads(Path("out/sweep.json").read_text())
    del stored["signature"]  # as earlier releases stored it
    Path("out/sweep.json").write_text(json.dumps(stored | {"format": 2}))
    assert "already finished" in command("sweep", "run", "out", "--index", 0)


def test_results_that_are_not_the_trials_own_never_count(sweep, command):
    write_sweep({"seed": [0, 1, 2, 3]})
    sweep("run", "--index", 0)
    shutil.copytree("out/trial-0000", "out/trial-0001")
    shutil.copytree("out/trial-0000", "out/trial-0002", ignore=lambda *_: ["trial.json"])
    shutil.copytree("out/trial-0000", "out/trial-0003")
    Path("out/trial-0003/summary.json").write_text("{")
    sweep("run", status=1)
    assert column("state") == ["finished", "failed", "failed", "failed"]
    words = ("seed was 0 and is now 1", "the sweep did not start it", "Cannot read")
    assert all(word in reason for word, reason in zip(words, column("reason")[1:], strict=True))

    write_sweep({"seed": [0]}, out="out/trial-0000")
    assert "holds summary.json from something else" in sweep("run", status=2)
    Path("out/sweep.json").write_text(json.dumps({"format": 99}))
    assert "newer hpctrain" in command("sweep", "status", "out", status=2)


@pytest.mark.parametrize(
    ("number", "status", "state"),
    [(signal.SIGKILL, -9, "failed"), (signal.SIGTERM, 75, "interrupted")],
)
def test_a_trial_is_running_only_while_its_process_lives(sweep, number, status, state):
    write_sweep({"model_args.width": [2, 3]}, model=FATED)
    Path("hold-2").touch()
    process = support.start(
        *support.python_on(None), "-m", "hpctrain", "sweep", "run", "sweep.yaml"
    )
    try:
        wait_for(Path("held-2").exists)
        assert "in the hands of another process" in sweep("run", "--index", 0)
        sweep("status")
        assert (column("state"), column("epochs_done")) == (["running", "pending"], ["1", ""])
        os.kill(process.pid, number)
        support.finish(process, status)
    finally:
        support.kill_tree(process)
    sweep("status")
    assert column("state") == [state, "pending"]
    assert ("Its process died" in results()[0]["reason"]) == (state == "failed")
    Path("hold-2").unlink()
    printed = sweep("run")
    assert (printed.index("Trial: 1") < printed.index("Trial: 0")) == (state == "failed")
    assert_equals_lone_fit("out/trial-0000", model=FATED, model_args={"width": 2})


def test_all_trials_in_turn_under_mpirun():
    write_sweep({"model_args.width": [2, 3, 4, 5]}, model=FATED)
    Path("refuse-2").touch()
    Path("raise-4").touch()
    done = support.hpctrain("sweep", "run", "sweep.yaml", ranks=2, status=1)
    assert column("state") == ["failed", "finished"] * 2
    assert done.stdout.count("Trial:") == 4
    assert done.stderr.count("hpctrain: error:") == 2
    assert summary("out/trial-0003")["ranks"] == 2
    assert_equals_lone_fit("out/trial-0003", model=FATED, model_args={"width": 5})


def test_with_local_ranks_even_a_crash_ends_only_its_trial(sweep):
    write_sweep({"model_args.width": [2, 3]}, model=FATED, ranks=2)
    Path("die-2").touch()
    sweep("run", status=1)
    assert column("state") == ["failed", "finished"]
    assert results()[0]["reason"] == "The ranks died with status 137."
    assert summary("out/trial-0001")["ranks"] == 2


def test_status_imports_nothing_heavy(sweep):
    write_sweep({"lr": {"log": [0.001, 0.1]}}, samples=2, sampler="sobol")
    sweep("run", "--index", 0)
    done = support.python("-X", "importtime", "-m", "hpctrain", "sweep", "status", "sweep.yaml")
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "1 finished, 1 pending" in done.stdout
    assert "hpctrain.sweep.states" in imported
    assert not imported & {"torch", "numpy", "scipy", "pydantic", "matplotlib", "mpi4py"}


@pytest.mark.slow
def test_the_example(command):
    examples = support.ROOT / "docs" / "examples"
    command("pack", examples / "power-plant" / "data.csv", "--out", "runs/plant", "--targets", "PE")
    command("sweep", "run", examples / "sweep.yaml")
    assert column("state", "runs/plant-sweep") == ["finished"] * 16
    table = np.loadtxt(examples / "power-plant" / "data.csv", delimiter=",", skiprows=1)
    _, squares, *_ = np.linalg.lstsq(np.c_[table[:, :4], np.ones(len(table))], table[:, 4])
    linear_rmse = np.sqrt(squares[0] / len(table))
    assert min(map(float, column("valid_rmse", "runs/plant-sweep"))) < linear_rmse
