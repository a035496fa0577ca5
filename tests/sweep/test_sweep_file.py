"""What a sweep file means, and what is refused. Nothing here trains."""

import hashlib
import math
import re
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from scipy import stats

from hpctrain.sweep.opening import open_sweep
from hpctrain.sweep.resources import Resources
from hpctrain.sweep.trials import settings_of
from tests import support
from tests.sweeping import FATED, write_sweep

pytestmark = pytest.mark.usefixtures("project")


def trials(space, **settings):
    sweep = open_sweep(Path(write_sweep(space, **settings)), to_train=False)
    return [settings_of(sweep, number) for number in range(sweep.count)]


def test_a_grid_counts_like_nested_loops():
    space = {"lr": [0.1, 0.01], "hidden": [[8, 8], 4, []], "Activation": ["tanh", "elu"]}
    found = trials(space)
    expected = product([0.1, 0.01], [[8, 8], [4], []], ["tanh", "elu"])
    assert [(t.lr, t.hidden, t.activation) for t in found] == list(expected)
    assert found[11].out == str(Path("out/trial-0011").absolute())
    assert not found[0].report
    assert trials(space, report=True)[0].report


def test_a_swept_setting_replaces_its_alternative():
    [trial] = trials({"num_batches": [5]})
    assert (trial.num_batches, trial.batch_size) == (5, None)


def test_keys_of_the_model_and_of_optimizers():
    [trial] = trials(
        {"model_args.Width": [9], "optimizer.2.lr": [0.5], "optimizer.lr": [0.25]},
        model=FATED, model_args={"Width": 1, "label": "kept"},
        optimizer=["optimizer 1 adam", "optimizer 2 sgd momentum=0.9", "optimizer 3 kalman"],
    )  # fmt: skip
    assert trial.model_args == {"Width": 9, "label": "kept"}
    assert trial.optimizer == [
        "optimizer 1 adam lr=0.25", "optimizer 2 sgd momentum=0.9 lr=0.5", "optimizer 3 kalman",
    ]  # fmt: skip


def test_an_optimizer_that_the_models_file_registers(project):
    Path("mine.py").write_text(
        "from hpctrain.optim import GatheredSGD, register_optimizer\n"
        "@register_optimizer('swept_sgd')\nclass Mine(GatheredSGD): pass\nmake = print\n"
        "open('imported', 'w').close()\n"
    )
    write_sweep({"optimizer.lr": [0.5]}, model="mine.py:make", optimizer="swept_sgd")
    assert "1 pending" in support.hpctrain("sweep", "status", "sweep.yaml", cwd=project).stdout
    assert not Path("imported").exists()
    support.hpctrain("sweep", "run", "sweep.yaml", "--index", "1", cwd=project, status=2)
    assert Path("imported").exists()


def test_random_samples_follow_the_documented_rule():
    found = trials({"lr": {"log": [1e-4, 1e-1]}}, samples=5, sample_seed=7)
    for sample, trial in enumerate(found):
        share = int(hashlib.sha256(f"7/lr/{sample}".encode()).hexdigest()[:8], 16) / 2**32
        assert trial.lr == pytest.approx(10 ** (-4 + 3 * share), rel=1e-5)


def test_random_samples_have_their_ranges_distribution():
    space = {
        "lr": {"log": [1e-5, 1]}, "clip_grad": {"linear": [2, 6]}, "seed": {"integer": [3, 6]},
        "batch_size": {"log_integer": [1, 1023]}, "activation": {"choice": ["tanh", "elu"]},
    }  # fmt: skip
    found = trials({**space, "samples": 1000})
    assert stats.kstest([t.lr for t in found], stats.loguniform(1e-5, 1).cdf).pvalue > 0.01
    assert stats.kstest([t.clip_grad for t in found], stats.uniform(2, 4).cdf).pvalue > 0.01
    for values, expected in (
        ([t.seed for t in found], {3, 4, 5, 6}),
        ([t.batch_size.bit_length() for t in found], set(range(1, 11))),
        ([t.activation for t in found], {"tanh", "elu"}),
    ):
        assert set(values) == expected
        assert stats.chisquare(list(Counter(values).values())).pvalue > 0.01


@pytest.mark.parametrize("seed", [0, 1])
def test_sobol_samples_put_one_point_in_each_cell(seed):
    space = {"clip_grad": {"linear": [1, 2]}, "lr": {"log": [1e-4, 1]}}
    found = trials(space, samples=64, sampler="sobol", sample_seed=seed)
    for across, down in ((64, 1), (8, 8), (2, 32)):
        cells = {
            (int((t.clip_grad - 1) * across), int(-math.log10(t.lr) / 4 * down)) for t in found
        }
        assert len(cells) == 64


@pytest.mark.parametrize("sampler", ["random", "sobol"])
def test_more_samples_only_add_trials_and_another_seed_changes_them(sampler):
    space = {"seed": [0, 1], "lr": {"linear": [0.9999990, 0.9999999]}}
    few, many = (trials(space, samples=samples, sampler=sampler) for samples in (3, 10))
    assert (len(few), len(many), many[:6]) == (6, 20, few)
    assert len({trial.lr for trial in many}) == 10
    assert few[0].lr != trials(space, samples=3, sampler=sampler, sample_seed=1)[0].lr


LR, RANGE = {"lr": [0.1]}, {"lr": {"log": [0.1, 1]}}


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({"bach_size": [1]}, {}, "no setting 'bach_size' to sweep. Did you mean batch_size"),
        (LR, {"sampels": 3}, "no setting 'sampels'. Did you mean samples"),
        ({"lr": []}, {}, "The list of lr is empty"),
        ({"lr": 0.1}, {}, "must be a list or a range"),
        ({}, {}, "sweep must map settings"),
        (None, {}, "has no key sweep"),
        (LR, {"out": None}, "Set out"),
        (LR, {"train": None}, "Set train"),
        ({"out": ["a"]}, {}, "out cannot be swept"),
        ({"lr.x": [1]}, {}, "A key with a dot"),
        ({"valid_fraction": [0.1, 0]}, {}, "trial 1 (valid_fraction=0): There is no validation"),
        ({"batch_size": [8, 0]}, {}, "In trial 1 (batch_size=0): batch_size must be"),
        ({"optimizer": ["adam", "sdg"]}, {}, "no optimizer type 'sdg'"),
        ({"optimizer.momentum": [0.9]}, {}, "momentum"),
        ({"optimizer.2.lr": [0.9]}, {}, "There is no optimizer 2"),
        ({"model_args.width": [1]}, {}, "model_args has no effect on the model mlp"),
        ({"model_args": {"width": [1]}}, {}, "write model_args.KEY"),
        (LR, {"optimizer": "sgd lr=0.5"}, "Sweeping lr has no effect"),
        ({name: list(range(1, 48)) for name in ("seed", "epochs", "warmup")}, {}, "103,823 trials"),
        (RANGE, {"samples": 10**30}, "100,000 is the most"),
        (RANGE, {}, "set samples"),
        (RANGE, {"samples": 0}, "samples must be a whole number of at least 1"),
        (RANGE, {"samples": 2, "sampler": "sobel"}, "Did you mean sobol"),
        ({**RANGE, "samples": 2}, {"samples": 2}, "both inside sweep and beside it"),
        (LR, {"samples": 2}, "samples applies to ranges"),
        ({"lr": {"log": [0, 1]}}, {}, "must start above 0"),
        ({"lr": {"linear": [1, 1]}}, {}, "must rise"),
        ({"seed": {"integer": [0, 1.5]}}, {}, "two whole numbers"),
        (LR, {"metric": "valid_rsme"}, "Did you mean valid_rmse"),
        (LR, {"metric": "accuracy"}, "The loss mse gives no accuracy"),
        (LR, {"slurm": ["-n 2"]}, "slurm must map"),
        (LR, {"slurm": {"array": "0-9"}}, "set max_running"),
        (LR, {"slurm": {"max_running": 0}}, "max_running must be a whole number"),
        (LR, {"slurm": {"comment": "a\ntouch ran"}}, "must be one line"),
        (LR, {"slurm": {"a b": 1}}, "not an option of sbatch"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(command, space, settings, message):
    write_sweep(space, **settings)
    for action in (["submit", "--dry_run"], ["run"], ["status"]):
        printed = command("sweep", action[0], "sweep.yaml", *action[1:], status=2)
        assert printed.startswith("hpctrain: error: sweep.yaml")
        assert message in printed
        assert printed.count("\n") == 1
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "sweep.yaml", "--index", "1"], "There is no trial 1"),
        (["run", "sweep.yaml", "--lr", "1"], "does not take --lr"),
        (["status", "."], "holds no sweep"),
        (["submit", "sweep.yaml", "--wait"], "cannot take sbatch's option wait"),
        (["submit", "sweep.yaml", "other.yaml"], "Cannot pass 'other.yaml' to sbatch"),
        (["submit", "sweep.yaml"], "Without SLURM, use `hpctrain sweep run`"),
    ],
)
def test_a_bad_command_is_refused(command, monkeypatch, words, message):
    monkeypatch.setenv("PATH", "")
    write_sweep(LR)
    assert message in command("sweep", *words, status=2)


def test_a_dry_run_needs_no_slurm(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    slurm = {"time": "04:00", "exclusive": True, "contiguous": False, "mail_type": ["END", "FAIL"]}
    write_sweep(
        {"train": ["data.h5", "later.h5"]}, valid="data.h5", valid_fraction=None, ranks=4,
        slurm=slurm | {"srun": "--mpi=pmix"},
    )  # fmt: skip
    printed = command("sweep", "submit", "sweep.yaml", "--dry_run", "--max_running=1", "-p", "gpu")
    script = Path("out/sweep.sbatch").read_text()
    assert script in printed
    assert "warning: No file, folder or pattern matches later.h5" in printed
    assert set(re.findall("#SBATCH --(.*)", script)) == {
        "job-name=out", "array=0-1%1", f"output={Path.cwd()}/out/logs/%A_%a.log", "requeue",
        "open-mode=append", "signal=USR1@60", "ntasks=4", "cpus-per-task=1", "time=04:00",
        "exclusive", "mail-type=END,FAIL", "partition=gpu",
    }  # fmt: skip
    assert " srun --kill-on-bad-exit=1 --mpi=pmix " in script


def test_time_limits_in_each_form_of_sbatchs_manual():
    minutes = {90: 90, "2:30": 2.5, "2:30:00": 150, "1-2": 1560, "1-2:30": 1590, "1-0:1:30": 1441.5}
    for text, expected in minutes.items():
        assert Resources.of({"time": text}).time_limit() == 60 * expected
    assert Resources.of({"time": "UNLIMITED"}).time_limit() is None
