"""A run stays the model that was trained, and runs no code of a stranger's."""

import enum
import json
import shutil
import stat
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError, Interrupted, load_model
from hpctrain.cli.main import main
from hpctrain.runs import saving, signing
from hpctrain.runs.checkpoints import Snapshots
from tests.support import write_h5
from tests.training import (
    assert_close,
    fit_here,
    flags,
    metrics,
    regression,
    saved_weights,
    small_net,
)

X, Y = regression()
QUIET = {"print_loss": False, "report": False}
NET = """
import importlib
import torch
from parts.first import act

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2, dtype=torch.float64)

    def forward(self, x):
        import late
        return act(super().forward(x)) * late.GAIN + importlib.import_module("later").SHIFT

def loss(output, target):
    return (output - target).square()

def clamp(model):
    model.bias.data.clamp_(-1, 1)
"""
OWN = {"model": "net.py:Net", "loss": "net.py:loss", "train": "data.h5", "out": "run"}


def write_project(folder=".", act="tanh", gain=2, shift=0.5):
    Path(folder, "parts").mkdir(parents=True, exist_ok=True)
    Path(folder, "net.py").write_text(NET)
    Path(folder, "parts/first.py").write_text(f"from torch import {act} as act\n")
    Path(folder, "late.py").write_text(f"GAIN = {gain}\n")
    Path(folder, "later.py").write_text(f"SHIFT = {shift}\n")
    Path(folder, "unused.py").write_text("PASSWORD = 1\n")


def by_hand(run, act=np.tanh, gain=2, shift=0.5):
    weights = torch.load(Path(run, "model.pt"), weights_only=True)["weights"]
    return act(X @ weights["weight"].numpy().T + weights["bias"].numpy()) * gain + shift


def outputs(model):
    return model(torch.tensor(X)).detach()


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


def forge(run, **settings):
    saved = torch.load(Path(run, "model.pt"), weights_only=True)
    saved["settings"] |= settings
    torch.save(saved, Path(run, "model.pt"))


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    write_project()
    write_h5(tmp_path / "data.h5", x=X, y=Y)


def test_a_run_keeps_its_code_through_edits_and_moves():
    fit_here(**OWN, epochs=1)
    write_project(act="relu", gain=3, shift=9)
    Path("net.py").unlink()
    Path("run").rename("moved")
    assert_close(outputs(load_model("moved")), by_hand("moved"))
    assert DistributedTrainer.restore("moved", epochs=2).fit()["epoch"] == [1, 2]
    assert_close(outputs(load_model("moved")), by_hand("moved"))
    export = "export --run moved --format pt2 --out model.pt2"
    assert main(export.split()) == 0
    assert_close(outputs(torch.export.load("model.pt2").module()), by_hand("moved"))
    files = json.loads(Path("moved/run.json").read_text())["identity"]["code files"]
    assert set(files) == {"net.py", "parts/__init__.py", "parts/first.py", "late.py", "later.py"}


def test_runs_in_one_process_share_no_file(monkeypatch):
    for name in ("net", "parts", "late", "later"):  # which another test may have imported
        monkeypatch.delitem(sys.modules, name, raising=False)
    write_project("other", act="sin", gain=3, shift=1)
    fit_here(**OWN, epochs=1)
    fit_here(**OWN | {"model": "other/net.py:Net", "loss": "mse", "out": "second"}, epochs=1)
    write_project(gain=5)
    fit_here(**OWN | {"model": "net:Net", "out": "third"}, epochs=1)
    each = [by_hand("run"), by_hand("second", np.sin, 3, 1), by_hand("third", gain=5)]
    assert_close(outputs(load_model(["run", "second", "third"])), np.mean(each, 0))
    assert not {"net", "parts", "late", "later"} & set(sys.modules)


def test_two_neighbours_of_one_name_are_refused(capsys):
    write_project("other", act="sin")
    Path("other/parts/__init__.py").write_text("OTHER = True\n")
    fit_here(2, **OWN | {"loss": "other/net.py:loss"})
    assert "imports both" in capsys.readouterr().err


def test_local_ranks_train_the_copy():
    trainer = DistributedTrainer(**OWN, **QUIET, epochs=1)
    trainer.fit()
    write_project(act="relu", gain=3)
    restored = DistributedTrainer.restore("run", ranks=2, epochs=2)
    restored.fit()
    assert_close(outputs(restored.model), by_hand("run"))


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(
    ("file", "text", "more"),
    [
        ("late.py", "GAIN = 3", {}),
        ("net.py", "loss = lambda a, b: (a - b).abs()", {}),
        ("net.py", "clamp = lambda model: None", {"after_update": "net.py:clamp"}),
    ],
)
def test_a_command_after_an_edit_is_refused(file, text, more, epochs, capsys):
    fit_here(**OWN, **more, epochs=1)
    before = Path("run/run.json").read_text()
    append(file, text)
    fit_here(2, **OWN, **more, epochs=epochs)
    assert f"edit of {Path(file).absolute()}" in capsys.readouterr().err
    assert Path("run/run.json").read_text() == before


def test_check_names_an_edited_file(capsys):
    fit_here(**OWN, epochs=1)
    append("net.py", "# a remark\n")
    assert main(["check", *flags(**OWN)]) == 0
    assert "would resume only if the edit of" in capsys.readouterr().out


def test_a_monitored_function_needs_its_direction():
    metric = {"near": lambda output, target: -(output - target).abs()}
    with pytest.raises(InputError, match="Set monitor_mode"):
        DistributedTrainer(metrics=metric, monitor="near").fit((X, Y), (X, Y))


def test_an_edit_that_changes_nothing_resumes():
    fit_here(**OWN | {"out": "whole"}, epochs=2)
    fit_here(**OWN, epochs=1)
    append("net.py", "# a remark\n")
    fit_here(**OWN, epochs=2)
    assert_close(saved_weights(Path("run")), saved_weights(Path("whole")), 0)


@pytest.mark.parametrize("has_home", [True, False])
def test_a_requeued_job_goes_on_with_the_copy(has_home, monkeypatch):
    if not has_home:
        Path("home").touch()  # A file, in which not even root can make a folder.
    monkeypatch.setenv("PATH", "")  # so that no SLURM is asked
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    fit_here(**OWN | {"out": "whole"}, epochs=2)
    fit_here(**OWN, epochs=1)
    write_project(act="relu", gain=3)
    append("net.py", "this is half typed (")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    fit_here(**OWN, epochs=2)
    assert_close(outputs(load_model("run")), by_hand("whole"))


def test_the_run_of_another_user_needs_its_code_named(monkeypatch, tmp_path):
    fit_here(**OWN, epochs=1)
    fit_here(**OWN | {"model": "mlp", "out": "plain"}, epochs=1)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another home"))
    with pytest.raises(InputError, match=r"not signed.*net\.py:Net.*--model"):
        load_model("run")
    copy = next(Path("run/code").glob("*/late.py")).with_name("net.py")
    assert_close(outputs(load_model("run", f"{copy}:Net")), by_hand("run"))
    load_model("plain")  # which has no use for its loss
    with pytest.raises(InputError, match=r"not signed.*--loss"):
        DistributedTrainer.restore("plain", epochs=2).fit()
    assert DistributedTrainer.restore("plain", epochs=2, loss="net.py:loss").fit()["epoch"] == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    "forged",
    [
        {"model": "mark.py:f"},
        {"model_args": {"width": 1}},
        {"loss": "mark.py:f"},
        {"objective": "mark.py:f"},
        {"after_update": "mark.py:f"},
        {"metrics": ["mark.py:f"]},
        {"optimizer": "sgd loss_function=mark.py:f"},
    ],
)
def test_a_signature_covers_all_that_is_called(forged):
    Path("mark.py").write_text("open('marked', 'w').close()\n")
    fit_here(**OWN, epochs=1)
    forge("run", **forged)
    with pytest.raises(InputError, match="not signed"):
        DistributedTrainer.restore("run", out="new").fit()
    assert not Path("marked").exists()


def test_a_changed_copy_is_not_run():
    fit_here(**OWN, epochs=1)
    for copy in Path("run/code").glob("*/net.py"):
        append(copy, "open('marked', 'w').close()\n")
    assert_close(outputs(load_model("run")), by_hand("run"))  # from the unchanged original
    Path("net.py").unlink()
    with pytest.raises(InputError, match="is missing or has changed"):
        load_model("run")
    assert not Path("marked").exists()


def test_a_run_without_a_signature_is_own_where_it_was_trained():
    fit_here(**OWN, epochs=1)
    saved = torch.load("run/model.pt", weights_only=True)
    del saved["code"]
    saved["format"] = 2  # which had no record of the code
    torch.save(saved, "run/model.pt")
    assert_close(outputs(load_model("run")), by_hand("run"))
    shutil.copytree("run", "sent")
    for out in (str(Path("run").absolute()), "sent", "/proc/self/cwd/sent"):
        forge("sent", out=out)
        with pytest.raises(InputError, match="not signed"):
            load_model("sent")


def test_keys_are_private_and_all_of_them_count():
    first = signing.sign([1])
    (key,) = Path("home/hpctrain/keys").iterdir()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    key.with_name("0.key").write_text("made by a job that started at the same time")
    assert signing.sign([1]) != first and signing.is_signed([1], first)
    assert not signing.is_signed([2], first)


def test_a_copy_is_no_more_readable_than_its_original(tmp_path):
    tmp_path.chmod(0o700)
    fit_here(**OWN, epochs=1)
    assert {file.stat().st_mode & 0o077 for file in Path("run/code").rglob("*.py")} == {0}


class Gated(nn.Linear):
    def __init__(self, token):
        super().__init__(3, 2)
        self.token = token


class Reporting(torch.optim.lr_scheduler.StepLR):
    def __init__(self, optimizer, token):
        super().__init__(optimizer, 1)


def remote_loss(output, target, token):
    return (output - target).square()


def test_text_of_objects_stays_out_of_the_folder_and_still_counts():
    def fit(token, out, epochs, model):
        loss, schedule = partial(remote_loss, token=token), partial(Reporting, token=token)
        settings = {"out": out, "epochs": epochs, "epoch_callbacks": lambda *_: None}
        DistributedTrainer(model, loss=loss, schedule=schedule, **settings, **QUIET).fit((X, Y))

    models = [Gated("sesame"), partial(Gated, "sesame"), partial(Gated, token="sesame")]
    for number, model in enumerate(models):
        for epochs in (1, 2):
            fit("sesame", f"runs/{number}", epochs, model)
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert not [path for path in files if b"sesame" in path.read_bytes()]
    with pytest.raises(InputError, match="loss has changed") as refusal:
        fit("barley", "runs/0", 3, models[0])
    assert "barley" not in str(refusal.value)


class Tempered(nn.Linear):
    def __init__(self, act=torch.tanh, noise=0.0):
        super().__init__(3, 2, dtype=torch.float64)
        self.act, self.noise, self.gain, self.calls = act, noise, 1.0, 0

    def forward(self, x):
        self.calls += 1
        return self.act(super().forward(x + self.noise * torch.randn_like(x))) * self.gain


@pytest.mark.parametrize("standardize", [False, True])
def test_an_object_that_computes_something_else_is_refused(standardize):
    settings = {"standardize": standardize, "epochs": 1, "out": "run"}
    DistributedTrainer(Tempered, **settings, **QUIET).fit((X, Y))
    load_model("run", same := Tempered())
    assert same.calls == 1  # Training made one call, and the check of the outputs leaves no trace.
    with pytest.raises(InputError, match="gives other outputs"):
        load_model("run", Tempered(torch.sigmoid))


def test_a_model_with_random_outputs_loads():
    DistributedTrainer(Tempered(noise=1.0), epochs=1, out="run", **QUIET).fit((X, Y))
    assert load_model("run", Tempered(noise=1.0)).noise == 1


def test_a_loaded_model_has_the_values_that_callbacks_set():
    def raise_gain(epoch, train_loss, test_loss, lr, model, data):
        model.gain += 1

    trainer = DistributedTrainer(Tempered, epoch_callbacks=raise_gain, epochs=2, out="run", **QUIET)
    trainer.fit((X, Y))
    assert_close(outputs(load_model("run", Tempered)), by_hand("run", gain=3, shift=0))


class Offset(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("saved", torch.tensor(1e6 + 0.01, dtype=torch.float64))
        self.register_buffer("unsaved", torch.tensor(1e6, dtype=torch.float64) + 0.02, False)

    def forward(self, x):
        return super().forward(x) + (self.saved - self.unsaved).float()


@pytest.mark.parametrize("dtype", [None, "float32", "float64"])
def test_each_tensor_is_loaded_in_its_own_type(dtype):
    trainer = DistributedTrainer(Offset, dtype=dtype, epochs=1, out="run", **QUIET)
    trainer.fit((X, Y))
    trained, loaded = trainer.model, load_model("run", Offset)
    for name in ("weight", "saved", "unsaved"):
        torch.testing.assert_close(getattr(loaded, name), getattr(trained, name), rtol=0, atol=0)


@pytest.mark.parametrize("ema", [None, 0.5])
def test_an_unfinished_run_gives_its_best_weights(ema):
    def stop(epoch, *_):
        if epoch == 5:
            raise Interrupted

    settings = {"patience": 9, "lr": 0.05, "ema": ema, "checkpoint_every": 1, "out": "run"}
    with pytest.raises(Interrupted):
        trainer = DistributedTrainer(small_net(), epoch_callbacks=stop, **settings, **QUIET)
        trainer.fit((X, Y), (X, -Y))
    losses = [line["valid_loss"] for line in metrics(Path("run"))]
    assert min(losses) < losses[-1]
    assert_close(np.mean((outputs(load_model("run", small_net())).numpy() + Y) ** 2), min(losses))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "value",
    [
        enum.StrEnum("Mode", "plain").plain,
        enum.IntEnum("Level", "low").low,
        np.array(["text"]),
        np.datetime64("2020-01-01"),
        torch.ones(1).as_subclass(Tagged),
        Counter({Path(): 1}),
        2**4000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_state_that_would_not_open_again_is_refused(value):
    with pytest.raises(InputError, match="cannot be saved"):
        saving.storable({"state": [value]})


def test_rare_state_opens_again():
    state = {"format": 1, "milestones": Counter(np.array([3, 3])), "more": [1j, b"a", 2**70]}
    arrays = {"reversed": np.arange(3)[::-1], "one": np.array(1.5)}
    saving.write(Snapshots().take(state | arrays), Path("state.pt"))  # as a background save does
    found = saving.read(Path("state.pt"), 1)
    assert found.pop("reversed").tolist() == [2, 1, 0] and found.pop("one").shape == ()
    assert found == state
