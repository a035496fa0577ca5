"""No setting is replaced or ignored without a word."""

import re
from pathlib import Path

import pytest

from hpctrain.settings.checking import make_settings, overlaid
from hpctrain.settings.unused import warn_of_idle_settings
from hpctrain.settings.yaml_file import read_settings
from tests import support
from tests.sweeping import FATED, write_sweep

pytestmark = pytest.mark.usefixtures("project")
FIT = ("fit", "--train", "data.h5", "--epochs", 0, "--report", "false", "--out", "run")


def warnings_in(printed):
    return re.findall("hpctrain: warning: (.*)", printed)


def test_the_last_of_a_flag_wins_with_one_warning_if_they_differ(command):
    differing = ["--lr", 1, "--lr=2", "--lr", 3, "--hidden", 8, 8, "--hidden", 4]
    printed = command(*FIT, *differing, "--shuffle", "--shuffle", "true", "--seed=4", "--seed=4")
    assert warnings_in(printed) == [
        "--lr is given more than once. Only the last counts: '3', and not '1' or '2'.",
        "--hidden is given more than once. Only the last counts: '4', and not '8 8'.",
    ]
    saved = read_settings(Path("run/config.yaml"))
    assert (saved["lr"], saved["hidden"]) == (3, [4])


def test_keys_add_up_and_the_last_of_each_wins(command):
    words = ["--model", FATED, "--model_args", "width=3", "label=a", "--model_args", "{width: 5}"]
    printed = command(*FIT, *words, "--schedule", "cosine", "cooldown=5", "cooldown=9")
    assert warnings_in(printed) == [
        "width of --model_args is given more than once. Only the last counts: 5, and not 3.",
        "cooldown is given more than once in the schedule. Only the last counts: '9', and not '5'.",
    ]
    assert read_settings(Path("run/config.yaml"))["model_args"] == {"width": 5, "label": "a"}


def test_each_command_warns_of_a_repeat_and_flags_that_extend_do_not(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    Path("t.csv").write_text("a,b,c\n1,2,3\n")
    write_sweep({"lr": [0.1]}, slurm={"p": "cpu", "partition": "gpu"})
    command(*FIT)
    run = ("--run", "run", "--data", "data.h5")
    for words, repeated in {
        ("pack", "t.csv", "--inputs", "a", "--inputs", "b", "--out", 1, "--out", 2): ["--out"],
        ("inspect", "data.h5", "--memory_budget=1M", "--memory_budget=2M"): ["--memory_budget"],
        ("predict", "--data", "old.h5", *run, "--out", "p.h5"): ["--data"],
        ("export", *run, "--format=onnx", "--format=torchscript", "--out", "m.pt"): ["--format"],
        (
            *("sweep", "submit", "sweep.yaml", "--dry_run", "-t", 1, "--time=2"),
            *("--max_running=1", "--max_running=2"),
        ): ["--max_running", "--time", "partition"],
    }.items():
        assert re.findall(r"(\S+) is given more than once", command(*words)) == repeated


@pytest.mark.parametrize(
    ("settings", "idle", "remedy"),
    [
        ({"split_seed": 1}, "split_seed", {"valid_fraction": 0.1}),
        ({"activation": "tanh", "hidden": []}, "activation", {"hidden": [3]}),
        ({"batch_step": True, "warmup": 5}, "batch_step", {"schedule": "cosine"}),
        ({"keep_best": "disk"}, "keep_best", {"patience": 3}),
        ({"checkpoint_every": 5}, "checkpoint_every", {"out": "run"}),
        ({"lr": 0.1, "optimizer": "kalman"}, "lr", {"optimizer": "gathered_sgd"}),
        ({"lr": 0.1, "optimizer": "sgd lr=1"}, "lr", {"optimizer": "registered_later"}),
        ({"loss": "mae", "optimizer": "kalman"}, "loss", {"optimizer": "adam loss_function=mae"}),
    ],
)
def test_a_setting_without_effect_is_named(capsys, settings, idle, remedy):
    warn_of_idle_settings([make_settings(settings)])
    [warning] = warnings_in(capsys.readouterr().err)
    assert warning.startswith(f"{idle} has no effect ")
    warn_of_idle_settings([make_settings(settings | remedy)])
    assert capsys.readouterr().err == ""


def test_a_sweep_warns_once_of_a_setting_that_has_an_effect_in_no_trial(command):
    write_sweep({"schedule": [None, "cosine"], "keep_best": ["memory", "disk"]}, batch_step=True)
    printed = command("sweep", "status", "sweep.yaml")
    assert warnings_in(printed) == ["keep_best has no effect without patience."]


@pytest.mark.parametrize("zero", [0, 0.0, "0.00", ".0", "0e0", "none"])
def test_a_flag_that_turns_a_setting_off_leaves_its_alternative(zero):
    assert overlaid({"valid": "v.h5"}, {"valid_fraction": zero})["valid"] == "v.h5"
    assert "valid" not in overlaid({"valid": "v.h5"}, {"valid_fraction": "0.01"})


def test_many_ranks_warn_once(project):
    words = ["--lr", 1, "--lr", 2, "--keep_best", "disk", "--ranks", 2]
    done = support.hpctrain(*FIT, *words, ranks=3, cwd=project)
    assert [warning.split()[0] for warning in warnings_in(done.stderr)] == [
        "--lr",
        "keep_best",
        "ranks",
    ]
