"""The pages that go on from the tutorial's data folder and settings file."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.manual.pages import blocks, commands, shown
from tests.sweeping import column
from tests.training import metrics, summary

SHORT = "epochs: 1\nbatch_size: 2048\nreport: false\n"


@pytest.fixture(autouse=True)
def _tutorial(run_here):
    run_here("tutorial.md", "hpctrain pack|cat >")


def assert_errors_as_shown(page, printed):
    """Other processors round differently, so the last digits may differ."""
    (line,) = shown(page, "Validation RMSE")
    pattern = r"Validation RMSE: (\S+) \| Validation MAE: (\S+) \| Validation R2: (\S+)"
    found, expected = ([*map(float, re.search(pattern, text).groups())] for text in (printed, line))
    assert found == pytest.approx(expected, rel=0.01)


def test_the_kalman_filter_reaches_the_errors_shown(run_here):
    assert_errors_as_shown("kalman.md", run_here("kalman.md", "hpctrain fit"))


def test_sgd_reaches_the_errors_shown_and_lbfgs_lowers_them(run_here):
    assert_errors_as_shown("optimizers.md", run_here("optimizers.md", "--out a "))
    run_here("optimizers.md", "--init_from a ", {"--epochs 10": "--epochs 2"})
    assert metrics(Path("finished"))[0]["train_loss"] < metrics(Path("a"))[0]["train_loss"]
    assert summary("finished")["valid_rmse"] < summary("a")["valid_rmse"]


def newest_optimizers(run):
    return torch.load(max(Path(run, "checkpoints").glob("step-*.pt")))["optimizers"]


def test_an_optimizer_by_name_gets_its_keywords(run_here):
    run_here("optimizers.md", "NAdam", {"--out b": "--out b --epochs 1 --report false"})
    (group,) = newest_optimizers("b")[0]["param_groups"]
    assert (group["lr"], tuple(group["betas"])) == (0.002, (0.9, 0.99))
    assert "momentum_decay" in group  # which only NAdam has


def test_optimizer_lines_in_yaml_train_a_filter_beside_adam(command):
    (lines,) = blocks("optimizers.md", "yaml")
    Path("lines.yaml").write_text(lines)
    printed = command(
        "fit", "--config", "lines.yaml", "--train", "runs/tutorial/data", "--valid_fraction", 0.1,
        "--hidden", 8, "--optimizer_of", "layers.0=1", "*=2", "--epochs", 1, "--report", "false",
        "--out", "run",
    )  # fmt: skip
    assert "kalman" in printed.lower()
    assert newest_optimizers("run")[1]["param_groups"][0]["lr"] == 0.01
    assert summary("run")["valid_r2"] > 0.9


def test_soap_beats_the_tutorials_error_in_a_quarter_of_its_epochs(run_here):
    run_here("time-to-error.md", "hpctrain fit")
    adam = re.search(r"RMSE: (\S+)", shown("tutorial.md")[-1])[1]
    assert summary("soap")["valid_rmse"] < float(adam)


def test_slices_give_one_digest_on_one_rank_and_on_two(run_here):
    run_here("reproducibility.md", "hpctrain fit", {"--out": "--epochs 2 --report false --out"})
    one, two = summary("one"), summary("two")
    assert (one["ranks"], two["ranks"]) == (1, 2)
    assert one["weights_digest"] and one["weights_digest"] == two["weights_digest"]


def test_a_job_is_checked_and_submitted(slurm, tmp_path):
    Path("run.yaml").write_text(Path("runs/tutorial/plant.yaml").read_text())
    changes = {
        "module load openmpi && . ~/venvs/hpctrain/bin/activate\n": "",
        "-n 8": "-n 2",
        "--nodes=2": "--ntasks-per-node=2",  # The sandbox has one node.
        "run.yaml": "run.yaml --epochs 1 --report false",
    }
    checked, submitted = (
        slurm.run("timeout", 200, *shlex.split(line), cwd=tmp_path)
        for line in commands("clusters.md", changes=changes).splitlines()
    )
    assert "ok   Launcher and MPI: srun started 2 tasks" in checked
    assert "Ask for --mem=" in checked and "ask for --time=" in checked
    assert slurm.wait(submitted.split()[-1], 120) == "COMPLETED"
    found = summary("runs/tutorial/run")
    assert found["ranks"] == 2 and found["valid_r2"] > 0.9


@pytest.fixture
def sweep_file(monkeypatch):
    """The first file of the page on sweeps, with short trials."""
    # The commands ask SLURM about its limits and queue, and must not reach a real one.
    monkeypatch.setenv("PATH", "")
    Path("shards").symlink_to("runs/tutorial/data")
    Path("sweep.yaml").write_text(blocks("sweeps.md", "yaml")[0] + SHORT)
    return Path("sweep.yaml")


def test_a_sweep_is_submitted_ranked_and_reported(run_here, sweep_file):
    # In place of the array, its first task runs here.
    first_task = "submit sweep.yaml --dry_run; hpctrain sweep run sweep.yaml --index 0"
    printed = run_here("sweeps.md", changes={"submit sweep.yaml": first_task})
    options = re.findall("#SBATCH --(.*)", Path("runs/sweep/sweep.sbatch").read_text())
    assert {"array=0-15", "ntasks=4", "time=02:00:00"} <= set(options)
    assert "1 finished, 15 pending" in printed
    rates = column("lr", "runs/sweep")
    assert len(set(rates)) == 8 and all(0.0001 <= float(rate) <= 0.01 for rate in rates)
    assert f"lr: {rates[0]}" in Path("runs/sweep/best.yaml").read_text()
    assert "state finished" in Path("runs/sweep/report.html").read_text()


def test_two_rates_are_ranked_by_their_means_over_folds_and_seeds(command, sweep_file):
    sweep_file.write_text("train: shards\nout: out\n" + SHORT + blocks("sweeps.md", "yaml")[1])
    command("sweep", "run", sweep_file)
    command("sweep", "status", sweep_file)
    errors = np.array(column("valid_rmse"), float).reshape(2, 10)
    with Path("out/averages.csv").open() as file:
        means = {row["lr"]: float(row["valid_rmse"]) for row in csv.DictReader(file)}
    assert means == pytest.approx({"0.001": errors[0].mean(), "0.01": errors[1].mean()})
