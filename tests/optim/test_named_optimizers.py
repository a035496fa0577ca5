"""Optimizers that a line names as code, and `muon`."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError
from hpctrain.cli.main import main
from hpctrain.optim.spec_parser import parse_optimizers, with_option
from tests.ranks import on_ranks
from tests.training import (
    assert_close,
    fit_here,
    flat,
    in_order,
    plain_loop,
    regression,
    saved_weights,
    small_net,
    uneven_shards,
)

DATA = regression(20)
BATCHES = in_order(DATA, 8, epochs=2)
SOURCE = """
from pathlib import Path

import torch

from hpctrain.optim import GatheredSGD


def Heavy(parameters, lr, Mass=0.9):
    Path("called").touch()
    return torch.optim.SGD(parameters, lr, momentum=Mass)


class Gathered(GatheredSGD):
    pass
"""
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


def trained(model, data=DATA, **settings):
    usual = {"batch_size": 8, "epochs": 2, "shuffle": False, "print_loss": False}
    DistributedTrainer(model, **usual | settings).fit(data)
    return flat(model)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Settings for a folder whose name, like that of its file, is awkward in a line."""
    folder = tmp_path / "my project #1"
    uneven_shards(folder / "data")
    (folder / "optimizer.py").write_text(SOURCE)
    monkeypatch.chdir(folder)
    return {"train": "data", "hidden": [4], "optimizer": ["optimizer.py:Heavy", "Mass=0.5"]}


def test_values_are_parsed_and_never_evaluated():
    words = "a=3 B=1d-3 c=True d=none e=(0.9, 0.99) f=1,x g=Text h='7' i=__import__ j=[2] k=2**3"
    (line,) = parse_optimizers(f"my.Package:Class {words}")
    assert line.kind == "my.Package:Class"
    assert repr(list(line.options.items())) == repr(
        [("a", 3), ("B", 0.001), ("c", True), ("d", None), ("e", (0.9, 0.99)), ("f", (1, "x")),
         ("g", "Text"), ("h", "7"), ("i", "__import__"), ("j", (2,)), ("k", "2**3")]
    )  # fmt: skip
    assert parse_optimizers(str(line)) == [line]
    with pytest.raises(InputError, match="no number, word or flat list"):
        parse_optimizers("a:B x=open('file')")


def test_the_default_line_passes_its_own_keywords_only_to_its_own_code():
    lines = ["default_optimizer a:B lr=0.1 eps=2", "optimizer 1", "optimizer 2 c:D"]
    assert [one.options for one in parse_optimizers(lines)] == [{"lr": 0.1, "eps": 2}, {"lr": 0.1}]


def test_a_sweep_sets_keywords():
    lines = ["optimizer 1 a:B K=1", "optimizer 2 sgd"]
    assert with_option(lines, "k", 2) == ["optimizer 1 a:B K=2", "optimizer 2 sgd"]
    assert with_option(lines, "c", [0.5, 1])[0] == "optimizer 1 a:B K=1 c=(0.5,1)"


def test_a_class_gets_its_keywords_and_the_setting_lr():
    model = small_net()
    expected = plain_loop(model, torch.optim.NAdam(model.parameters(), 0.05, (0.8, 0.9)), BATCHES)
    assert_close(
        trained(small_net(), optimizer="torch.optim:NAdam betas=0.8,0.9", lr=0.05), expected
    )


@pytest.mark.parametrize(
    ("words", "more", "warns"), [("", {}, True), (" lr=0.001", {}, False), ("", {"lr": 0.1}, False)]
)
def test_a_default_rate_that_replaces_the_codes_own_is_pointed_out(words, more, warns, capsys):
    trained(small_net(), optimizer=f"torch.optim:Adadelta{words}", **more)
    printed = capsys.readouterr()
    assert ("its own default is 1" in printed.err) == warns
    assert f"Adadelta lr={more.get('lr', 0.001)}" in printed.out


@pytest.mark.parametrize("name", ["Heavy Mass=0.5", "Gathered momentum=0.5"])
def test_a_part_of_the_model_gets_an_optimizer_from_a_file(project, name):
    lines = [f"optimizer 1 optimizer.py:{name}", "optimizer 2 sgd lr=0.2"]
    model = small_net()
    groups = [
        {"params": model[0].parameters(), "momentum": 0.5},
        {"params": model[3].parameters(), "lr": 0.2},
    ]
    found = trained(small_net(), optimizer=lines, optimizer_of={"0": 1, "3": 2}, lr=0.1)
    assert_close(found, plain_loop(model, torch.optim.SGD(groups, 0.1), BATCHES))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("torch.optim:NAdam beta=0.9", "Cannot make the optimizer torch.optim:NAdam.*'beta'"),
        ("torch.optim:NAdan", "has no 'NAdan' for optimizer"),
        ("absent.py:Lion", "There is no file"),
        ("builtins:len", "must give a torch optimizer"),
        ("lion", "torch.optim:NAdam"),
    ],
)
def test_mistakes_are_named(line, words):
    with pytest.raises(InputError, match=words):
        trained(small_net(), optimizer=line)


def test_a_run_resumes_after_a_move_but_not_after_an_edit(project, monkeypatch, capsys):
    fit_here(**project, out="whole", epochs=2)
    fit_here(**project, out="run", epochs=1)
    assert [path.read_text() for path in Path("run/code").rglob("*.py")] == [SOURCE]
    monkeypatch.chdir(shutil.copytree(Path.cwd(), Path.cwd().with_name("moved")))
    fit_here(**project, out="run", epochs=2)
    np.testing.assert_array_equal(saved_weights(Path("run")), saved_weights(Path("whole")))
    Path("optimizer.py").write_text(SOURCE.replace("=Mass", "=Mass / 2"))
    fit_here(2, **project, out="run", epochs=3)
    assert "before the edit of" in capsys.readouterr().err


@pytest.mark.parametrize("forgery", ["other user", "other keywords"])
def test_a_folder_cannot_make_anyone_call_its_optimizer(project, monkeypatch, tmp_path, forgery):
    fit_here(**project, out="run", epochs=1)
    Path("optimizer.py").rename("mine.py")
    DistributedTrainer.restore("run", epochs=2).fit()  # from the run's own copy
    Path("called").unlink()
    if forgery == "other user":
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "elsewhere"))
    else:
        saved = torch.load("run/model.pt", weights_only=True)
        saved["settings"]["optimizer"] = saved["settings"]["optimizer"].replace("0.5", "0.1")
        torch.save(saved, "run/model.pt")
    trainer = DistributedTrainer.restore("run", epochs=3)
    assert trainer.evaluate("data")["rows"] == 47
    with pytest.raises(InputError, match=r"not signed as your own.*Mass=0\..*--optimizer"):
        trainer.fit()
    assert not Path("called").exists()


def test_a_sweep_tries_its_keywords(project):
    Path("sweep.yaml").write_text(
        "{train: data, hidden: [4], epochs: 1, valid_fraction: 0.2, out: trials,"
        " optimizer: 'optimizer.py:Heavy Mass=0', sweep: {optimizer.Mass: [0.5, 0.7]}}"
    )
    assert main(["sweep", "run", "sweep.yaml", "--index", "1"]) == 0
    settings = {"optimizer": "sgd momentum=0.7", "valid_fraction": 0.2}
    fit_here(**project | settings, epochs=1, out="run")
    assert_close(saved_weights(Path("trials/trial-0001")), saved_weights(Path("run")), 1e-6)


class Flattened(nn.Module):
    """A convolution that holds its weight as the matrix which torch's Muon takes."""

    def __init__(self, layer):
        super().__init__()
        self.shape = layer.weight.shape
        self.weight = nn.Parameter(layer.weight.detach().flatten(1).clone())
        self.bias = nn.Parameter(layer.bias.detach().clone())

    def forward(self, x):
        return nn.functional.conv2d(x, self.weight.view(self.shape), self.bias)


IMAGES = np.random.default_rng(0).normal(size=(20, 2, 3, 3)), DATA[1][:, :1]
MUON = {"optimizer": "muon lr=0.02 momentum=0.9 beta2=0.99", "clip_grad": 0.5, "warmup": 1}


def conv_net():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 1)
    return nn.Sequential(*layers).double()


def with_muon(**settings):
    return trained(conv_net().to(memory_format=torch.channels_last), IMAGES, **MUON | settings)


@needs_muon
def test_muon_is_torchs_muon_beside_adamw_on_any_ranks(tmp_path):
    model = copy.deepcopy(conv_net())
    model[0] = Flattened(model[0])
    matrices = [model[0].weight, model[2].weight]
    others = [model[0].bias, model[2].bias, *model[4].parameters()]
    muon = torch.optim.Muon(matrices, 0.02, 0.01, 0.9, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, 0.02, (0.9, 0.99))
    muon.register_step_post_hook(lambda *_: (adamw.step(), adamw.zero_grad()))
    expected = plain_loop(model, muon, in_order(IMAGES, 8, epochs=2), clip=0.5)
    with_muon(out=tmp_path, epochs=1, report=False)
    for found in (with_muon(out=tmp_path, report=False), *on_ranks(2, with_muon)):
        assert_close(found, expected, 1e-8)


@needs_muon
def test_muon_refuses_to_be_divided():
    with pytest.raises(InputError, match="cannot divide this Muon"):
        with_muon(shard_optimizer=True)
    with pytest.raises(InputError, match="muon, which needs each matrix whole"):
        trained(small_net(), optimizer="muon", shard_model=["Linear"])


def test_muon_is_refused_on_a_torch_without_it(monkeypatch):
    monkeypatch.delattr(torch.optim, "Muon", raising=False)
    with pytest.raises(InputError, match=r"muon needs torch 2\.9"):
        trained(small_net(), optimizer="muon")
