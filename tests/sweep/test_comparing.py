"""Trials are ranked only by one yardstick, and on the same data and code."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from hpctrain.base.errors import InputError
from hpctrain.sweep.opening import open_sweep
from tests.support import hpctrain, write_h5
from tests.sweeping import FATED, column, write_sweep
from tests.training import summary

pytestmark = pytest.mark.usefixtures("project")
WINDOWS = {"inputs": "x", "targets": "x", "window": [2, 1], "series": True}
LOSS, OWN = {"metric": "loss"}, {"metrics": ["own.py:score"]}
FOLDS = {"folds": 2, "valid_fraction": None}


def opened(space, **settings):
    return open_sweep(Path(write_sweep(space, **settings)), to_train=False)


@pytest.mark.parametrize(
    ("space", "settings", "advice"),
    [
        ({"valid_fraction": [0.1, 0.2]}, {}, "name it in average_over"),
        ({"valid": ["a.h5", "b.h5"]}, {}, "name it in average_over"),
        ({"split_by": [None, "file"]}, {}, "name it in average_over"),
        ({"weights": [None, "w"]}, {}, "name it in average_over"),
        ({"train": ["a.h5", "b.h5"]}, {}, "Set valid,"),
        ({"period": ["2019 2019", "2019 2020"]}, {}, "Set valid_period"),
        ({"valid_period": ["2019 2019", "2020 2020"]}, {"valid_fraction": None}, "of its own"),
        ({"targets": ["y", "sign"]}, {}, "one target"),
        ({"objective": ["a.py:f", "a.py:g"]}, {}, "one term"),
        ({"rollout": [1, 4]}, WINDOWS, "Set valid_rollout"),
        ({"valid_rollout": [1, 4]}, WINDOWS, "a sweep of its own"),
        ({"window": [[2, 1], [2, 2]]}, WINDOWS, "a sweep of its own"),
        ({"stride": [1, 2]}, WINDOWS, "a sweep of its own"),
        ({"loss": ["mse", "mae"]}, LOSS, "valid_rmse"),
        ({"loss": ["mse", "mae"]}, {"monitor": "loss"}, "valid_rmse"),
        ({"standardize": [True, False]}, LOSS, "valid_rmse"),
        ({"model": ["mlp", FATED]}, LOSS, "valid_rmse"),
        ({"loss_weights.y": [1, 2]}, LOSS, "valid_loss/NAME"),
        ({"optimizer": ["adam", "adam loss_function=mae"]}, LOSS, "valid_rmse"),
        ({"grid_axes": [[-1], [-2, -1]]}, {"metric": "r2"}, "error of one target"),
        ({"members": [2, 8]}, {}, "valid_crps"),
        ({"members": [2, 8]}, LOSS, "valid_crps"),
        ({"max_n": [5, 50]}, {"metric": "train_loss"}, "valid_rmse"),
        ({"fold": {"integer": [0, 1]}, "lr": {"log": [0.1, 1]}}, FOLDS | {"samples": 8}, "a list"),
    ],
)
def test_a_setting_that_changes_the_yardstick_cannot_be_swept(space, settings, advice):
    with pytest.raises(InputError, match=f"differ in {next(iter(space))} cannot be.*{advice}"):
        opened(space, **settings)


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        ({"inputs": ["x", "sign"], "loss": ["mse", "mae"], "standardize": [True, False]}, {}),
        ({"train": ["a.h5", "b.h5"]}, {"valid": "c.h5", "valid_fraction": None}),
        ({"rollout": [1, 4]}, WINDOWS | {"valid_rollout": 4}),
        ({"valid_fraction": [0.1, 0.2]}, {"average_over": "valid_fraction"}),
        ({"valid_fraction": [0.1, 0.2]}, {"metric": "train_seconds"}),
        ({"valid_fraction": [0.1]}, {}),
        (
            {"period": [[2018, 2019], [2019, 2019]]},
            {"valid_period": [2020, 2020], "valid_fraction": 0},
        ),
        ({"optimizer": ["adam", "sgd"], "loss_weights.y": [1, 2]}, {"metric": "loss/y"}),
        ({"members": [2, 8]}, {"metric": "CRPS"}),
        ({"constraint": [None, "own.py:positive"]}, LOSS),
        ({"lr": [0.1]}, {"members": 2, "monitor": "spread", "monitor_mode": "max"}),
        ({"lr": [0.1]}, OWN | {"monitor": "score", "monitor_mode": "max"}),
    ],
)
def test_other_sweeps_are_taken(space, settings):
    assert opened(space, **settings).keys == list(space)


def test_folds_are_averaged_unasked():
    assert opened({"lr": [0.1, 0.2], "fold": [0, 1]}, **FOLDS).groups == [[0, 1], [2, 3]]


def test_a_metric_of_ones_own_needs_its_direction():
    with pytest.raises(InputError, match="monitor_mode"):
        opened({"lr": [0.1]}, metric="score", **OWN)


def test_spread_needs_its_direction_and_crps_needs_members():
    with pytest.raises(InputError, match="valid_spread, say which way"):
        opened({"lr": [0.1]}, metric="spread", members=2)
    with pytest.raises(InputError, match=r"members=1.*Set members to 2"):
        opened({"members": [1, 2]}, metric="crps")


def test_ensembles_are_ranked_by_their_crps_unless_it_pools_units():
    sweep = opened({"lr": [0.1]}, members=2)
    keys = ["valid_rmse", "valid_crps", "valid_spread"]
    assert sweep.metric_among(keys) == "valid_crps"
    assert sweep.metric_among([*keys, "valid_crps/t", "valid_crps/z"]) == "valid_r2"


def test_a_stored_sweep_of_two_yardsticks_goes_on_without_ranks(command):
    space = {"valid_fraction": [0.2, 0.5]}
    open_sweep(Path(write_sweep(space, metric="train_seconds")), to_train=True)
    stored = json.loads(Path("out/sweep.json").read_text())
    Path("out/sweep.json").write_text(json.dumps(stored | {"format": 2, "metric": None}))
    said = command("sweep", "run", write_sweep(space, prune={"min_epochs": 1}))
    assert "No trial has a rank. Trials that differ in valid_fraction" in said
    assert (column("state"), column("rank")) == (["finished"] * 2, ["", ""])
    assert not Path("out/best.yaml").exists()


@pytest.mark.parametrize("is_old", [False, True])
def test_no_target_outweighs_another_by_its_unit(is_old, command):
    """The input `a` explains a fifth of the pressure, and `b` all of the humidity."""
    a, b, noise = np.random.default_rng(0).normal(size=(3, 400, 1))
    write_h5(Path("two.h5"), a=a, b=b, pressure=1000 * (a + 2 * noise), humidity=b / 1000)
    settings = {"train": "two.h5", "targets": ["pressure", "humidity"], "hidden": 4, "lr": 0.05}
    settings |= {"epochs": 2, "prune": {"min_epochs": 1, "factor": 2}}
    open_sweep(Path(write_sweep({"inputs": ["a", "b"]}, **settings)), to_train=True)
    if is_old:
        stored = json.loads(Path("out/sweep.json").read_text())
        del stored["has_former_ranking"]
        Path("out/sweep.json").write_text(json.dumps(stored | {"format": 2}))
    said = command("sweep", "run", write_sweep({"inputs": ["a", "b"]}, **settings, report=False))
    assert f" {'valid_rmse' if is_old else 'valid_r2'} " in said
    assert column("state") == ["finished", "pruned" if is_old else "finished"]
    assert column("rank") == (["1", ""] if is_old else ["2", "1"])


def change_a_target():
    with h5py.File("data.h5", "a") as file:
        file["y"][50] += 1


def test_trials_that_ran_side_by_side_on_other_data_have_no_rank(command):
    write_sweep({"lr": [0.1, 0.2]}, epochs=1)
    command("sweep", "run", "sweep.yaml", "--index", 0)
    shutil.move("out/trial-0000", "unseen")
    change_a_target()
    command("sweep", "run", "sweep.yaml", "--index", 1)
    shutil.move("unseen", "out/trial-0000")
    assert "Trials 0 and 1 differ in the" in command("sweep", "status", "out")
    assert column("rank") == ["", ""] and not Path("out/best.yaml").exists()
    command("report", "out")
    assert "No trial has a rank" in Path("out/report.html").read_text()


@pytest.mark.parametrize("space", [{"lr": [0.1, 0.2]}, {"inputs": ["x", "y"]}])
def test_a_trial_on_changed_data_is_refused_until_that_is_undone(command, space):
    command("sweep", "run", write_sweep(space, epochs=1), "--index", 0)
    shutil.copy("data.h5", "before.h5")
    change_a_target()
    assert "data has changed" in command("sweep", "run", "sweep.yaml", status=1)
    shutil.copy("before.h5", "data.h5")
    command("sweep", "run", "sweep.yaml")
    assert sorted(column("rank")) == ["1", "2"]


def write_model(path, width):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(
        "from torch.nn import Linear, Sequential\n"
        f"def make(): return Sequential(Linear(2, {width}), Linear({width}, 1))\n"
    )


def test_trials_have_their_own_models_and_refuse_an_edit(command):
    write_model("a/net.py", 2)
    write_model("b/net.py", 3)
    write_sweep({"seed": [0, 1], "model": ["a/net.py:make", "b/net.py:make"]}, epochs=1)
    for number in (0, 1):
        command("sweep", "run", "sweep.yaml", "--index", number)
    write_model("b/net.py", 4)
    assert "the code in net.py has changed" in command("sweep", "run", "out", status=1)
    assert column("state") == ["finished"] * 3 + ["failed"]
    assert [summary(f"out/trial-000{n}")["parameters"] for n in range(3)] == [9, 13, 9]


def test_settings_of_reading_and_of_training_windows_change_no_data(command):
    steps = np.random.default_rng(0).normal(size=(600, 64)).astype("f4")
    write_h5(Path("data.h5"), x=steps)
    space = {"memory_budget": ["128KiB", "64MiB"], "rollout": [1, 3]}
    write_sweep(space, **WINDOWS, valid_rollout=3, grid_axes=[0], hidden=[2], epochs=1, lr=0)
    command("sweep", "run", "sweep.yaml")
    assert sorted(column("rank")) == ["1", "2", "3", "4"]
    runs = [json.loads(Path(f"out/trial-000{n}/run.json").read_text()) for n in (0, 2)]
    assert [run["identity"]["blocks (training data)"] == "in memory" for run in runs] == [0, 1]


@pytest.mark.parametrize("action", [["run"], ["submit", "--dry_run"]])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_finished_sweep_refuses_changed_data_or_code_and_stays_as_it_was(command, action, epochs):
    Path("own.py").write_text(loss := "def loss(out, y): return (out - y) ** 2\n")
    command("sweep", "run", write_sweep({"lr": [0.1, 0.2]}, epochs=1, loss="own.py:loss"))
    files = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    words = ["sweep", *action, write_sweep({"lr": [0.1, 0.2]}, epochs=epochs, loss="own.py:loss")]
    Path("own.py").write_text(loss.replace("2", "4"))
    assert "own.py" in command(*words, status=2)
    Path("own.py").write_text(loss)
    change_a_target()
    assert "has changed" in command(*words, status=2)
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == files


def test_an_extension_that_a_task_has_refused_can_be_taken_back(command):
    command("sweep", "run", write_sweep({"lr": [0.1, 0.2]}, epochs=1))
    best = Path("out/best.yaml").read_text()
    change_a_target()
    for _ in range(2):
        command("sweep", "run", write_sweep({"lr": [0.1, 0.2]}, epochs=2), "--index", 0, status=2)
    command("sweep", "status", write_sweep({"lr": [0.1, 0.2]}, epochs=1))
    assert column("state") == ["finished"] * 2 and Path("out/best.yaml").read_text() == best


def test_a_new_comment_does_not_split_the_trials(command):
    write_model("net.py", 2)
    command("sweep", "run", write_sweep({"lr": [0.1, 0.2]}, epochs=1, model="net.py:make"))
    Path("net.py").write_text(f'"""A network."""\n{Path("net.py").read_text()}# Two layers.\n')
    for epochs in (1, 2):
        write_sweep({"lr": [0.1, 0.2, 0.3]}, epochs=epochs, model="net.py:make")
        command("sweep", "run", "sweep.yaml")
        assert sorted(column("rank")) == ["1", "2", "3"]


def test_ranks_recheck_a_sweep_together_and_extend_it(command):
    command("sweep", "run", write_sweep({"lr": [0.1]}, epochs=1))
    hpctrain("sweep", "run", write_sweep({"lr": [0.1]}, epochs=2), ranks=2)
    assert [summary("out/trial-0000")[key] for key in ("epochs", "ranks")] == [2, 2]


def test_a_finished_sweep_refuses_an_edit_of_a_file_that_its_code_reads(command):
    Path("power.txt").write_text("2")
    Path("own.py").write_text(
        "from pathlib import Path\nPOWER = int(Path('power.txt').read_text())\n"
        "def loss(out, y): return (out - y) ** POWER\n"
    )
    command("sweep", "run", write_sweep({"lr": [0.1]}, epochs=1, loss="own.py:loss"))
    Path("power.txt").write_text("4")
    assert "power.txt" in command("sweep", "run", "sweep.yaml", status=2)
