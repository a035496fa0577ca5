"""Names at the model's boundary, constraints and members, against plain PyTorch."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import Compare, DistributedTrainer, InputError, load_model
from hpctrain.cli.main import main
from tests.support import write_h5
from tests.training import assert_close, fit_here, flat

HERE = "tests.tasks.test_calling"
DRAWS = torch.Generator().manual_seed(0)
A, B = 5 + 3 * torch.randn(2, 12, 1, generator=DRAWS, dtype=torch.float64)
DATA = {"a": A, "b": 100 * B, "p": A - B, "q": 7 * A + B}
FIELDS = {"inputs": ["a", "b"], "targets": ["p", "q"]}
ONE_STEP = {"epochs": 1, "optimizer": "sgd", "lr": 0.1, "print_loss": False}


@dataclass(frozen=True)
class Frozen:
    q: torch.Tensor
    p: torch.Tensor


FORMS = {"dict": dict, "dataclass": Frozen, "tuple": namedtuple("Pair", "q p")}


class Net(nn.Module):
    def __init__(self, form="dict"):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.form = nn.Linear(2, 2).double(), form

    def forward(self, b, a, level=0.0):
        p, q = (self.layer(torch.cat([a, b], 1)) + level).split(1, 1)
        return FORMS[self.form](q=q, p=p)


def scaled(name):
    return (DATA[name] - DATA[name].mean()) / DATA[name].std()


def by_hand(layer, level=0.0):
    output = layer(torch.cat([scaled("a"), scaled("b")], 1)) + level
    pairs = zip("pq", output.split(1, 1), strict=True)
    return {n: v * DATA[n].std() + DATA[n].mean() for n, v in pairs}


def stepped(layer, loss):
    loss.backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    return flat(layer)


def positive(outputs, inputs):
    outputs["p"].clamp_(min=0)
    return outputs


def logarithm(output, targets):
    assert output["p"].min() == 0  # and not a rounding error below it
    return (output["p"].log1p() - targets[0].abs().log1p()).square()


@pytest.mark.parametrize("form", FORMS)
def test_inputs_and_outputs_are_matched_by_name(form):
    trainer = DistributedTrainer(net := Net(form), standardize=True, **FIELDS, **ONE_STEP)
    trainer.fit(DATA)
    layer = Net().layer
    errors = [(v - DATA[n]) / DATA[n].std() for n, v in by_hand(layer).items()]
    assert_close(flat(net), stepped(layer, torch.cat(errors).square().mean()))
    expected, found, called = by_hand(layer), trainer.predict(DATA), trainer.model(b=100 * B, a=A)
    assert isinstance(called, FORMS[form])
    for name in "pq":
        assert_close(found[name], expected[name].detach())
        values = called[name] if form == "dict" else getattr(called, name)
        assert_close(values.detach(), expected[name].detach())


@pytest.mark.parametrize("by_name", [True, False])
def test_an_objectives_further_argument_is_not_scaled(by_name):
    def objective(model, batch):
        a, b, level = batch["a"], batch["b"], torch.full_like(batch["a"], 0.5)
        output = model(level=level, a=a, b=b) if by_name else model(b, a, level)
        return Compare(output["p"], batch["p"])

    settings = {"objective": objective, "standardize": True}
    DistributedTrainer(net := Net(), **settings, **FIELDS, **ONE_STEP).fit(DATA)
    layer = Net().layer
    loss = (by_hand(layer, 0.5)["p"] - DATA["p"]).square().mean()
    assert_close(flat(net), stepped(layer, loss))


def test_a_users_loss_gets_exactly_what_the_constraint_gave():
    settings = {"loss": logarithm, "constraint": positive, "standardize": True}
    DistributedTrainer(net := Net(), **settings, **FIELDS, **ONE_STEP).fit(DATA)
    layer = Net().layer
    loss = logarithm({"p": by_hand(layer)["p"].clamp(min=0)}, [DATA["p"]]).mean()
    assert_close(flat(net), stepped(layer, loss))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    code = {"model": f"{HERE}:Net", "constraint": f"{HERE}:positive", "standardize": True}
    fit_here(
        train=write_h5(folder / "data.h5", **DATA), out=folder / "run", **code, **FIELDS, **ONE_STEP
    )
    return folder / "run"


@pytest.mark.parametrize("kind", ["torchscript", "pt2"])
def test_an_export_has_the_names_and_the_constraint(run, kind, tmp_path, capsys):
    out = tmp_path / "model.pt2"
    assert main(["export", "--run", str(run), "--format", kind, "--out", str(out)]) == 0
    assert "\n  p: float64 [rows, 1]\n  q: float64" in capsys.readouterr().out
    module = torch.export.load(out).module() if kind == "pt2" else torch.jit.load(out)
    expected = by_hand(load_model(run).model.layer)
    assert expected["p"].min() < 0
    p, q = module(DATA["a"], DATA["b"])
    assert_close(p.detach(), expected["p"].detach().clamp(min=0))
    assert_close(q.detach(), expected["q"].detach())


def test_inputs_that_go_by_name_cannot_be_swapped_in_predict(run, capsys):
    words = "--run", run, "--data", run.parent / "data.h5", "--out", run.parent / "swapped.h5"
    assert main(["predict", *map(str, words), "--inputs", "b", "a"]) != 0
    assert "in the order a b" in capsys.readouterr().err


def test_a_run_from_before_keywords_passes_its_inputs_in_order(run, tmp_path):
    saved = torch.load(run / "model.pt", weights_only=True)
    del saved["keywords"]
    torch.save(saved | {"format": 3}, tmp_path / "model.pt")
    settings = {"init_from": tmp_path / "model.pt", "standardize": True, "epochs": 0}
    trainer = DistributedTrainer(net := Net(), **settings, **FIELDS)
    trainer.fit(DATA)
    swapped = net.layer(torch.cat([scaled("b"), scaled("a")], 1))[:, 1:].detach()
    assert_close(trainer.predict(DATA)["q"], swapped * DATA["q"].std() + DATA["q"].mean())


class Noisy(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(1, 1, dtype=torch.float64)
        self.draws = []

    def forward(self, x):
        self.draws.append(torch.randn_like(x))
        return super().forward(x + self.draws[-1])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("loss", ["crps", "mse"])
def test_each_member_has_its_own_draws_and_rows_keep_their_weights(loss, reduction):
    net, weights = Noisy(), torch.arange(12.0).double()
    layer = copy.deepcopy(net)
    settings = {"members": 3, "loss": loss, "reduction": reduction, "shuffle": False}
    DistributedTrainer(net, weights="w", **settings, **ONE_STEP).fit((A, B, weights))
    assert len(net.draws[0].unique()) == 36
    x = nn.Linear.forward(layer, A[:, None] + net.draws[0].cpu().view(12, 3, 1))[..., 0]
    losses = (x - B).square().mean(1)
    if loss == "crps":
        losses = (x - B).abs().mean(1) - (x[:, None] - x[..., None]).abs().sum((1, 2)) / 12
    total = (weights * losses).sum() / (weights.sum() if reduction == "mean" else 1)
    assert_close(flat(net), stepped(layer, total))


def one_call(model, batch):
    return Compare(model(batch["u"]), batch["u (next)"][:, :1])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"inputs": ["level", "c"]}, "level has the name of a parameter"),
        ({"targets": ["p", "c"]}, "nothing by the name of the target c"),
        ({"targets": ["c", "level"], "standardize": True}, "Name them c, level"),
        ({"loss": "crps"}, "Set members to 2"),
        ({"constraint": lambda outputs, inputs: outputs["p"]}, "must return a dict"),
        ({"constraint": lambda outputs, inputs: {"r": A}}, "outputs p, q, and it returns r"),
        ({"constraint": lambda outputs, inputs: {"p": A[:, 0]}}, "Keep the shape"),
        ({"constraint": lambda outputs, inputs: inputs["z"]}, "constraint asks for 'z'"),
        ({"constraint": lambda outputs: outputs}, r"must take \(outputs, inputs\)"),
        ({"constraint": nn.Bilinear(1, 1, 1)}, "neither trained nor saved"),
        ({"objective": lambda model, batch, rollout: rollout(2)}, "the batch holds 1"),
    ],
)
def test_mistakes_are_named(changes, words):
    with pytest.raises(InputError, match=words):
        DistributedTrainer(Net(), **FIELDS | ONE_STEP | changes).fit(DATA | {"c": A, "level": B})


def test_an_objective_that_ignores_the_rollout_is_refused(tmp_path):
    path = write_h5(tmp_path / "u.h5", u=np.arange(24.0).reshape(8, 3))
    settings = {"inputs": "u", "targets": "u", "window": [1, 1], "objective": one_call}
    with pytest.raises(InputError, match=r"calls the model 1 time\(s\). Give it the parameter"):
        DistributedTrainer(nn.Linear(3, 3), rollout=2, **settings).fit(path)


@pytest.mark.cpu_only("DataParallel asks for properties that the simulated GPU lacks")
def test_a_model_that_was_trained_inside_a_wrapper_opens(run, tmp_path):
    saved = torch.load(run / "model.pt", weights_only=True)
    saved["weights"] = {f"module.{name}": values for name, values in saved["weights"].items()}
    torch.save(saved | {"format": 3}, tmp_path / "model.pt")
    settings = {"init_from": tmp_path / "model.pt", "standardize": True, "epochs": 0}
    DistributedTrainer(nn.DataParallel(net := Net()), **settings, **FIELDS).fit(DATA)
    assert_close(flat(net), flat(saved["weights"]), 0)
