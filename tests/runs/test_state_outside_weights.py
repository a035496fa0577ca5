"""What a model depends on besides its weights: plain values, the files that it reads, its code."""

import copy
import importlib
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError, load_model
from tests.support import ROOT

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
DATA = X, X.sum(1, keepdim=True)
QUIET = {"print_loss": False, "report": False, "lr": 0.05, "batch_size": 8, "standardize": False}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def fit(model, epochs=1, out="run", **settings):
    trainer = DistributedTrainer(model, epochs=epochs, out=out, **QUIET | settings)
    trainer.fit(DATA, DATA)
    return trainer.model.eval()


def stored_bytes():
    return b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * min(1, self.steps / 20)


class CountingBesideACache(Counting):
    length = 0

    def forward(self, x):
        if self.length != len(x):
            self.length, self.ones = len(x), torch.ones(len(x), 1, device=x.device)
        return super().forward(x) * self.ones


@pytest.mark.parametrize("kind", [Counting, CountingBesideACache])
def test_a_counter_of_the_model_is_resumed_and_loaded(kind):
    whole = fit(kind, 4, out="whole")
    fit(kind, 2)
    assert torch.equal(fit(kind, 4)(X), whole(X))
    loaded = load_model("run", kind)
    assert loaded.steps == 12 and torch.equal(loaded(X), whole(X))
    DistributedTrainer.restore("run", kind, out="next", epochs=1).fit(DATA)
    assert load_model("next", kind).steps == 15


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.temperature, self.mode, self.token, self.made = 1.0, "plain", "", time.time()

    def forward(self, x):
        return super().forward(x) * (
            -self.temperature if self.mode == "flipped" else self.temperature
        )


def test_the_best_weights_keep_the_values_that_they_were_validated_with():
    def heat(epoch, *others):
        if epoch >= 2:
            others[3].temperature *= 50

    settings = {"patience": 3, "epoch_callbacks": heat}
    for epochs in (3, 5):
        assert fit(Tempered, epochs, **settings).temperature == 1
        assert load_model("run", Tempered).temperature == 1
    Path("run/model.pt").unlink()
    assert load_model("run", Tempered).temperature == 1


def test_text_from_a_callback_is_stored_only_if_the_code_spells_it_out():
    def refresh(epoch, *others):
        others[3].token, others[3].mode = "hf_SECRET", "flipped"

    fit(Tempered, 3, patience=3, epoch_callbacks=refresh)
    assert b"hf_SECRET" not in stored_bytes()
    fit(Tempered, 2, out="last", epoch_callbacks=refresh)
    assert load_model("last", Tempered).mode == "flipped"


class Projecting(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        drawn = torch.tensor(np.random.default_rng().normal(size=(3, 3))).float()
        self.register_buffer("projection", drawn, persistent=False)

    def forward(self, x):
        return super().forward(x @ self.projection)


def test_an_unseeded_buffer_outside_the_state_dict_is_kept():
    trained = fit(Projecting)
    assert torch.equal(load_model("run", Projecting())(X), trained(X))
    assert torch.equal(fit(Projecting, 2).projection, trained.projection)


CONFIGURED = """
import json, torch
GAIN = json.load(open("early.json"))["secret_gain"]
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.cap = json.load(open("late.json"))["secret_gain"]
        self.load_state_dict(torch.load("pretrained.pt"))
        open("log.txt", "a").write("built")
        open("log.txt").read()
    def forward(self, x):
        return super().forward(x.clamp(max=self.cap)) * GAIN
"""


@pytest.mark.parametrize("name", ["early.json", "late.json"])
def test_a_file_that_the_code_reads_must_stay_as_it_was(name):
    Path("net.py").write_text(CONFIGURED)
    torch.save(nn.Linear(3, 1).state_dict(), "pretrained.pt")
    for one in ("early.json", "late.json"):
        Path(one).write_text('{"secret_gain": 100, "note": "private"}')
    trained = fit("net.py:Net")
    assert b"private" not in stored_bytes()
    kept = Path(name).read_text()
    for spoil in (lambda file: file.write_text('{"secret_gain": 100.1}'), Path.unlink):
        spoil(Path(name))
        for use in (lambda: load_model("run"), lambda: fit("net.py:Net", 2)):
            with pytest.raises(InputError, match=f"{name}, which (has changed|is missing)"):
                use()
    Path(name).write_text(kept)
    torch.save(nn.Linear(3, 1).state_dict(), "pretrained.pt")
    assert torch.equal(load_model("run")(X), trained(X))


def test_files_are_recorded_when_an_installed_program_starts_the_run():
    Path("net.py").write_text(CONFIGURED)
    torch.save(nn.Linear(3, 1).state_dict(), "pretrained.pt")
    for one in ("early.json", "late.json"):
        Path(one).write_text('{"secret_gain": 100}')
    worker = compile("fit('net.py:Net')", "/lib/site-packages/worker.py", "exec")
    exec(worker, {"__name__": "worker", "fit": fit})
    Path("late.json").write_text('{"secret_gain": 101}')
    with pytest.raises(InputError, match=r"late\.json, which has changed"):
        load_model("run")


def script(text):
    exec("import torch\n" + text, names := {})
    return names["loss"]


RARE = """
WEIGHT, EPOCHS, DEVICE, TOKEN = {}, {}, {!r}, {!r}
def loss(output, target):
    {}
    assert EPOCHS and DEVICE and TOKEN
    return (output - target).square() * torch.where(target > {}, WEIGHT, 1.0)
"""


def test_an_edit_that_few_rows_show_is_refused_and_a_harmless_one_resumes(monkeypatch):
    fit("mlp", 1, loss=script(RARE.format(2.0, 1, "cpu", "hf_SECRET", "", 99)))
    assert b"hf_SECRET" not in stored_bytes()
    for weight, limit, what in ((50.0, 99, "the value of WEIGHT"), (2.0, 98, "the code of loss")):
        edited = script(RARE.format(weight, 1, "cpu", "hf_SECRET", "", limit))
        with pytest.raises(InputError, match=what):
            fit("mlp", 1, loss=edited)
    fit("mlp", 2, loss=script(RARE.format(2.0, 2, "cuda:0", "new", '"""Words."""\n\n', 99)))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("hpctrain.cluster.slurm.seconds_left", lambda: None)
    fit("mlp", 3, loss=edited)


NET = """
import torch
from torch import {} as activation
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
    def forward(self, x):
        return activation(super().forward(x))
"""


def test_a_model_has_the_scripts_class_unless_its_file_has_changed(monkeypatch):
    Path("scripts_net.py").write_text(NET.format("tanh"))
    monkeypatch.setitem(sys.modules, "scripts_net", importlib.import_module("scripts_net"))
    kind = sys.modules["scripts_net"].Net
    assert isinstance(fit("scripts_net:Net"), kind)
    Path("scripts_net.py").write_text(NET.format("sigmoid"))
    edited = fit("scripts_net:Net", out="edited")
    assert not isinstance(edited, kind)
    assert torch.equal(edited(X), nn.Linear.forward(edited, X).sigmoid())
    assert torch.equal(load_model("run")(X), fit(kind, out="again")(X))


def test_a_whole_model_is_pickled_for_another_process():
    Path("net.py").write_text(NET.format("tanh"))
    trained = fit("net.py:Net")
    assert torch.equal(copy.deepcopy(trained)(X), pickle.loads(pickle.dumps(trained))(X))
    torch.save([trained, load_model("run"), X, trained(X)], "whole.pt")
    check = (
        f"import sys, torch; sys.path.insert(0, {str(ROOT)!r})\n"
        "*models, x, y = torch.load('whole.pt', weights_only=False)\n"
        "assert all(torch.equal(model(x), y) for model in models)"
    )
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120)


def test_a_file_in_a_package_may_import_relatively():
    Path("pk/nets").mkdir(parents=True)
    Path("pk/blocks.py").write_text("from torch import tanh")
    Path("pk/nets/net.py").write_text(NET.format("tanh").replace("from torch", "from ..blocks"))
    trained = fit("pk/nets/net.py:Net")
    Path("pk/blocks.py").unlink()
    assert torch.equal(load_model("run")(X), trained(X))
    with pytest.raises(InputError, match=r"No module named 'pk\.blocks'"):
        fit("pk/nets/net.py:Net", out="other")
