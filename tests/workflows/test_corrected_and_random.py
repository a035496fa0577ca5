"""What a constraint or a model's noise does to the data, to `init_from` and to exports."""

import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, load_model
from hpctrain.cli.main import main
from tests.support import write_h5
from tests.training import assert_close, fit_here

HERE = "tests.workflows.test_corrected_and_random"
X = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))
DATA = {"x": X, "y": X.sum(1, keepdim=True)}


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        y = x @ self.weight.T + self.bias
        return y + torch.randn_like(y)


def positive(outputs, inputs):
    return {"y": outputs["y"].clamp(min=0)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noisy")
    code = {"model": f"{HERE}:Noisy", "constraint": f"{HERE}:positive"}
    fit_here(train=write_h5(folder / "data.h5", **DATA), out=folder / "run", epochs=1, **code)
    return folder / "run"


def test_a_constraint_may_change_its_inputs_in_place():
    def doubling(outputs, inputs):
        return {"y": outputs["y"] + inputs["x"].mul_(2)[:, :1]}

    trainer = DistributedTrainer(net := nn.Linear(2, 1), constraint=doubling, epochs=2)
    trainer.fit(DATA)
    assert_close(trainer.model(x := X.clone()).detach(), (net(X) + 2 * X[:, :1]).detach())
    assert x.equal(X)


@pytest.mark.parametrize("constraint", [None, positive])
def test_init_from_says_that_its_constraint_is_left_behind(run, constraint, capsys):
    DistributedTrainer(Noisy(), init_from=run, constraint=constraint, epochs=1).fit(DATA)
    assert ("this run has none" in capsys.readouterr().err) == (constraint is None)


@pytest.mark.parametrize("kind", ["torchscript", "pt2"])
def test_an_export_draws_as_its_model_does(run, kind, tmp_path):
    out = tmp_path / "model.pt2"
    assert main(["export", "--run", str(run), "--format", kind, "--out", str(out)]) == 0
    module = torch.export.load(out).module() if kind == "pt2" else torch.jit.load(out)
    net = load_model(run).model
    for seed in (5, 6):
        torch.manual_seed(seed)
        expected = (X @ net.weight.T + net.bias + torch.randn(12, 1)).clamp(min=0)
        torch.manual_seed(seed)
        assert_close(module(X).detach(), expected.detach())


def test_onnx_is_refused_for_the_noise(run, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    assert main(["export", "--run", str(run), "--format", "onnx", "--out", str(tmp_path / "m")])
    assert "draws random numbers" in capsys.readouterr().err
