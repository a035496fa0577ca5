"""Pruning, groups, and sweeps that go on."""

import csv
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hpctrain.runs.folder import RunFolder
from hpctrain.settings.yaml_file import read_settings
from hpctrain.sweep.opening import open_sweep
from hpctrain.sweep.pruning import Judge, goes_on
from tests import hosts
from tests.support import ROOT, wait_for
from tests.sweeping import FATED, assert_equals_lone_fit, column, results, write_sweep
from tests.training import metrics, summary

pytestmark = pytest.mark.usefixtures("project")
PRUNE = {"min_epochs": 3, "factor": 3}
GOOD_FIRST = {"lr": [0.01, 1e-5, 1e-6]}


def averages():
    with Path("out/averages.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def epochs_done(out="out"):
    return list(map(int, column("epochs_done", out)))


def planned(space, **options):
    return open_sweep(Path(write_sweep(space, epochs=9, prune=PRUNE, **options)), to_train=True)


def note_curve(number, errors):
    """Gives the last epoch's record."""
    run = RunFolder(f"out/trial-{number:04}")
    run.path.mkdir(exist_ok=True)
    records = [{"epoch": epoch, "valid_rmse": error} for epoch, error in enumerate(errors, 1)]
    run.write_metrics(records)
    return records[-1]


@pytest.mark.slow
def test_pruning_halves_the_epochs_and_finds_as_good_a_trial(command):
    command(
        "pack", ROOT / "docs/examples/power-plant/data.csv", "--out", "plant", "--targets", "PE"
    )
    settings = {"train": "plant", "batch_size": 512, "epochs": 27}
    space = {"lr": {"log": [1e-5, 0.1]}, "hidden": {"choice": [[4], [16], [32, 32]]}, "samples": 27}
    command("sweep", "run", write_sweep(space, **settings, out="full"))
    said = command("sweep", "run", write_sweep(space, **settings, prune=PRUNE))
    assert sum(epochs_done("full")) == 27 * 27 >= 2 * sum(epochs_done())
    full, pruned = (
        float(next(iter(results(out).values()))["valid_rmse"]) for out in ("full", "out")
    )
    assert pruned <= 1.1 * full
    assert f"{column('state').count('pruned')} pruned" in said

    seen, expected = {3: [], 9: []}, []
    for number in range(27):  # the rule, applied to the curves of the full sweep
        curve = metrics(Path(f"full/trial-{number:04}"))
        for epoch, values in seen.items():
            values.append(value := curve[epoch - 1]["valid_rmse"])
            if sorted(values).index(value) >= max(1, len(values) // 3):
                break
        else:
            epoch = 27
        expected.append(epoch)
    assert epochs_done() == expected
    assert column("state") == ["finished" if epoch == 27 else "pruned" for epoch in expected]


def test_more_epochs_extend_those_that_were_not_pruned(command):
    command("sweep", "run", write_sweep(GOOD_FIRST, epochs=4, prune=PRUNE))
    assert epochs_done() == [4, 3, 3]
    assert "has been pruned" in command("sweep", "run", "out", "--index", 1)
    said = command("sweep", "status", write_sweep(GOOD_FIRST, epochs=6, prune=PRUNE))
    assert "2 pruned, 1 pending" in said and "Trial 0: It has more epochs to go." in said
    command("sweep", "run", "sweep.yaml")
    assert epochs_done() == [6, 3, 3]
    assert_equals_lone_fit("out/trial-0000", lr=0.01, epochs=6)
    assert "epochs was 6 and is now 5" in command(
        "sweep", "run", write_sweep(GOOD_FIRST, epochs=5), status=2
    )
    command("sweep", "run", write_sweep(GOOD_FIRST, epochs=6))
    assert epochs_done() == [6, 6, 6]


def test_a_decision_holds_after_a_kill_and_ignores_half_a_line(command):
    write_sweep(
        {"lr": [1e-5, 0.01, 1e-6]}, epochs=4, prune=PRUNE, checkpoint_every=6, keep_checkpoints=9
    )
    command("sweep", "run", "sweep.yaml", "--index", 0)
    command("sweep", "run", "sweep.yaml", "--index", 1)
    first = RunFolder("out/trial-0000")
    for path in (first.summary, first.model, *sorted(first.checkpoints.iterdir())[1:]):
        path.unlink()  # as if it had been killed in epoch 4, with a checkpoint from epoch 2
    command("sweep", "run", "sweep.yaml", "--index", 0)
    assert summary(first.path)["epochs"] == 4
    for path in Path("out").glob("trial-*/metrics.jsonl"):
        path.write_text("\n".join(path.read_text().splitlines()[:3]))
    command("sweep", "run", "sweep.yaml", "--index", 2)
    (decision,) = Path("out/trial-0002/decisions").glob("epoch-3-*/decision.json")
    assert json.loads(decision.read_text()).items() >= {"of": 1, "goes_on": True}.items()


def test_members_that_arrive_together_get_one_decision():
    space = {"lr": [0.01, 0.02], "seed": list(range(16))}
    sweep = planned(space, average_over="seed")
    for number in range(32):
        note_curve(number, [1.0] * 3)

    def arrive(number):  # Each would decide otherwise than its neighbour.
        judge = Judge(sweep, "valid_rmse")
        judge.take_in(number, {"epoch": 3, "valid_rmse": 100.0 * (number % 2)})
        return judge.decide(sweep.group_of[number], 3)["goes_on"]

    with ThreadPoolExecutor(16) as threads:
        assert len(set(threads.map(arrive, range(16, 32)))) == 1
    assert len(list(Path("out/trial-0016/decisions").iterdir())) == 1


def test_a_group_is_judged_by_its_mean_once_all_its_trials_are_there():
    sweep = planned({"lr": [0.1, 0.2, 0.3], "seed": [0, 1]}, average_over="seed")

    def arrive(number, *curve, coming=()):
        return goes_on(sweep, number, coming, note_curve(number, curve))

    assert arrive(0, 9, 9, 1.0) and arrive(1, 9, 9, 1.0)
    assert arrive(2, 9, 9, 1.5) and arrive(3, 9, 9, 0.1)  # a poor first seed, and a mean of 0.8
    assert not arrive(4, 9, 9, 0.2, coming=[5])  # It waits for a trial of this process.
    assert arrive(4, 9, 9, 0.2) and arrive(4, 9, 9, 0.2, 0.1)  # It never waits for another's.
    assert not arrive(5, 9, 9, 1.6)  # a good first seed, and a mean of 0.9
    assert not arrive(4, 9, 9, 0.2, 0.1, 0.1)


def test_a_trial_stays_pruned_only_while_a_better_one_is_there(command):
    def states(*words, **options):
        command(
            "sweep", *words, write_sweep({"lr": [0.01, 1e-5]}, epochs=4, prune=PRUNE, **options)
        )
        return column("state")

    assert states("run") == ["finished", "pruned"]
    assert states("status", metric="mae") == ["finished", "pruned"]
    shutil.rmtree("out/trial-0000")
    assert states("status") == ["pending", "pending"]
    command("sweep", "run", "sweep.yaml", "--index", 1)
    assert states("status") == ["pending", "finished"]
    shutil.rmtree("out/trial-0001")
    command("sweep", "run", "sweep.yaml", "--index", 1)
    assert states("run") == ["finished", "finished"]


def test_a_decision_that_cannot_be_written_costs_no_trial():
    sweep = planned({"lr": [0.1]})
    record = note_curve(0, [3.0, 2.0, 1.0])
    Path("out/trial-0000/decisions").touch()
    assert goes_on(sweep, 0, (), record)


def test_groups_are_ranked_by_their_mean_and_stop_as_one(command, browser):
    space = {"fold": [0, 1], "lr": [0.001, 0.004, 1e-5], "seed": [0, 1]}
    settings = {"valid_fraction": None, "folds": 2, "epochs": 5, "average_over": ["seed", "fold"]}
    said = command("sweep", "run", write_sweep(space, prune=PRUNE, **settings))
    assert "Averaged over seed, fold:" in said and "averages.csv and best.yaml" in said
    rows = averages()
    assert [(row["rank"], row["lr"], row["state"]) for row in rows] == [
        ("1", "0.004", "finished"),
        ("2", "0.001", "finished"),
        ("", "1e-05", "pruned"),
    ]
    assert epochs_done() == [5, 5, 5, 5, 3, 3] * 2 and column("rank")[:6] == [
        "2",
        "2",
        "1",
        "1",
        "",
        "",
    ]
    for row in rows:
        values = [summary(f"out/trial-{int(n):04}")["valid_rmse"] for n in row["trials"].split()]
        assert len(values) == 4
        assert float(row["valid_rmse"]) == pytest.approx(np.mean(values), rel=1e-12)
        assert float(row["deviation"]) == pytest.approx(np.std(values, ddof=1), rel=1e-12)
    assert_equals_lone_fit("out/trial-0002", lr=0.004, valid_fraction=None, folds=2, epochs=5)
    assert read_settings(Path("out/best.yaml"))["lr"] == 0.004
    assert "trials 2, 3, 8, 9, whose mean" in Path("out/best.yaml").read_text()

    command("report", "out")
    browser.open(Path("out/report.html").absolute())
    for cells, row in zip(browser.rows("#groups tbody tr"), rows, strict=True):
        assert cells[2:5] == [
            row["state"],
            *(f"{float(row[n]):.4g}" for n in ("valid_rmse", "deviation")),
        ]
    assert "Rank" in browser.texts("#groups svg text") and "Pruned" in browser.texts("#curves text")
    dashes = "getComputedStyle(document.querySelector('#curve-{} path')).strokeDasharray"
    assert browser.evaluate(dashes.format(4)) != "none" == browser.evaluate(dashes.format(2))
    pruned = [summary(f"out/trial-{n:04}") for n in (4, 5, 10, 11)]
    hours = sum(one["train_seconds"] for one in pruned) * 2 / 3 / 3600
    assert f"about {float(f'{hours:.2g}'):g}" in browser.evaluate("document.body.innerText")


def test_a_group_with_a_failed_member_is_marked(command):
    Path("refuse-2").touch()
    space = {"lr": [0.01], "model_args.width": [3, 2]}
    said = command(
        "sweep", "run", write_sweep(space, model=FATED, average_over="model_args.width"), status=1
    )
    (row,) = averages()
    assert (row["rank"], row["state"], row["valid_rmse"]) == ("", "failed", "")
    assert "No mean, for want of trial 1." in said and not Path("out/best.yaml").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prune": True}, "prune must be a mapping"),
        ({"prune": {"factor": 1}}, "factor of prune must be"),
        ({"prune": {"min_epoch": 1}}, "Did you mean min_epochs?"),
        ({"prune": PRUNE, "metric": "train_seconds"}, "a loss or a metric of each epoch"),
        ({"average_over": ["seed"]}, "names seed, which is not swept"),
    ],
)
def test_mistakes(command, options, words):
    assert words in command("sweep", "run", write_sweep(GOOD_FIRST, **options), status=2)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_sweep_goes_on(command, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "formats" / f"sweep-{version}", "kept"))
    assert json.loads(Path("out/sweep.json").read_text())["format"] == version
    assert "1 finished" in command("sweep", "status", "out")
    Path("sweep.yaml").write_text(Path("sweep.yaml").read_text().replace("epochs: 4", "epochs: 5"))
    assert "Resuming after step" in command("sweep", "run", "sweep.yaml")
    assert epochs_done() == ([5, 5] if version == 1 else [5, 3])


@pytest.mark.timeout(600)
@pytest.mark.long
def test_an_array_on_two_hosts_prunes_and_outlives_a_requeue():
    slurm = {"nodes": 2, "ntasks": 2, "hold": True}
    space = {"model_args.width": [3], "lr": [0.01, 1e-5]}
    write_sweep(space, model=FATED, epochs=4, prune=PRUNE, slurm=slurm, backend="mpi")
    Path("hold-3").touch()
    with hosts.cluster() as cluster:
        said = cluster.run(sys.executable, "-m", "hpctrain", "sweep", "submit", "sweep.yaml")
        array = re.search(r"Submitted array (\d+)", said)[1]
        cluster.run("scontrol", "release", f"{array}_0")
        wait_for(Path("held-3").exists)
        cluster.run("scancel", "--signal=USR1", f"{array}_0")
        wait_for(lambda: summary("out/trial-0000")["attempts"][0]["ended"] == "requeued")
        Path("hold-3").unlink()
        wait_for(lambda: summary("out/trial-0000")["status"] == "finished")
        cluster.run("scontrol", "release", f"{array}_1")
        assert cluster.wait(array, 300) == "COMPLETED"
    first, second = (summary(f"out/trial-000{number}") for number in (0, 1))
    assert [attempt["ended"] for attempt in first["attempts"]] == ["requeued", "finished"]
    assert (first["epochs"], second["epochs"], second["stopped_by"]) == (4, 3, "prune")
    assert {rank["host"] for rank in second["rank_seconds"]} == {"n1", "n2"}
