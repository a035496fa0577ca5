"""The setting compile: eager training's results, few compiles, and clear refusals."""

import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer
from hpctrain.base.errors import InputError
from hpctrain.cli.main import main
from hpctrain.tasks import compiling
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import assert_close, flags, flat, regression, small_net

pytestmark = pytest.mark.cpu_only("the simulation has no torch.compile")

X, Y = regression(22)  # With batches of 8, the last is short.
FIELD = np.random.default_rng(0).normal(size=(13, 2, 4, 4))


@contextmanager
def counting_graphs():
    from torch._dynamo.utils import counters

    before, found = counters["stats"]["unique_graphs"], []
    yield found
    found.append(counters["stats"]["unique_graphs"] - before)


def trained(model, data=(X, Y), **settings):
    """The weights, and how many graphs torch has compiled for them."""
    settings = {"batch_size": 8, "epochs": 2, "lr": 0.05, "threads": 1, "report": False} | settings
    with counting_graphs() as graphs:
        DistributedTrainer(model, print_loss=False, **settings).fit(data)
    return flat(model), *graphs


@pytest.fixture
def without_kernels(monkeypatch):
    """Trace both passes as torch.compile does, but spare the test the C++ compiler's minutes."""
    from torch._dynamo import lookup_backend

    traced = lookup_backend("aot_eager")
    monkeypatch.setattr(compiling, "compile_graph", lambda graph, inputs, _: traced(graph, inputs))


def eager_compiled_and_resumed(folder):
    def run(name, **settings):
        shared = {"standardize": True, "valid_fraction": 0.1, "checkpoint_every": 2, "epochs": 3}
        shared |= {"shard_optimizer": True, "bucket_size": "64"}
        return trained(small_net(dropout=0.2), out=folder / name, **shared | settings)

    run("resumed", compile=True, epochs=1)
    run("switched", epochs=1)
    whole = run("eager"), run("compiled", compile=True)
    return *whole, run("resumed", compile=True), run("switched", compile="graphs")


@pytest.mark.parametrize("ranks", [1, 2])
def test_results_are_the_eager_ones_and_only_a_short_batch_compiles_again(tmp_path, ranks):
    for results in on_ranks(ranks, eager_compiled_and_resumed, tmp_path, timeout=400):
        (eager, compiled, resumed, switched), graphs = zip(*results, strict=True)
        assert abs(eager - flat(small_net())).max() > 0.1
        assert_close(compiled, eager)
        assert_close(switched, eager)
        np.testing.assert_array_equal(resumed, compiled)
        # On two ranks, the short batch is just rank 0's usual share.
        assert graphs == ((0, 2, 2, 2) if ranks == 1 else (0, 1, 1, 1))


def two_terms(model, batch):
    output = model(batch["x"])
    return {"fit": (output - batch["y"]) ** 2, "size": output.abs()}


def forecast_error(model, batch, rollout):
    return (rollout()["u"] - batch["u (next)"]) ** 2


def not_negative(outputs, inputs):
    return {name: values.clamp(min=-0.1) for name, values in outputs.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": two_terms},
        {"members": 2, "loss": "crps", "step_freq": 2},
        {"constraint": not_negative, "standardize": True},
        {"loss": "cross_entropy", "data": (X, (X[:, 0] > 0).astype(int))},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_it_goes_with_other_ways_to_call_the_model(without_kernels, settings):
    eager, _ = trained(small_net(dropout=0.2), **settings)
    compiled, graphs = trained(small_net(dropout=0.2), compile=True, **settings)
    assert_close(compiled, eager)
    assert graphs == 2


@pytest.mark.parametrize("objective", [None, forecast_error])
def test_a_rollout_is_not_compiled_for_each_step(without_kernels, tmp_path, objective):
    def run(**settings):
        torch.manual_seed(0)
        settings |= {"inputs": "u", "targets": "u", "window": [1, 1], "grid_axes": [1, 2]}
        settings |= {"rollout": 5, "residual": True, "batch_size": 4, "objective": objective}
        return trained(nn.Conv2d(2, 2, 1).double(), path, **settings)

    path = write_h5(tmp_path / "field.h5", u=FIELD)
    compiled, graphs = run(compile=True)
    assert_close(compiled, run()[0])
    assert graphs == 2  # Only the first application's input needs no gradient.


def test_ever_new_sizes_share_one_graph(without_kernels):
    def growing(model, batch, step):
        return model(batch["x"].repeat(step, 1)).square().mean()

    compiled, graphs = trained(small_net(), objective=growing, compile=True, epochs=3)
    assert_close(compiled, trained(small_net(), objective=growing, epochs=3)[0])
    assert graphs == 3


NET = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return torch.tanh(super().forward(x))
"""


def test_check_times_a_compiled_model_from_a_file(without_kernels, tmp_path, capsys):
    (tmp_path / "net.py").write_text(NET)
    model = {"model": tmp_path / "net.py:Net", "model_args": ["in_features=3", "out_features=2"]}
    given = flags(train=write_h5(tmp_path / "rows.h5", x=X, y=Y), dtype="float64", **model)
    with counting_graphs() as graphs:
        assert main(["check", *given, "--compile"]) == 0
    assert re.search(r"--compile true: \S+ ms a step, after \d+ s of comp", capsys.readouterr().out)
    assert graphs == [2]  # one for the rehearsal, and one for the trial


def slope(model, batch):
    x = batch["x"].requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] ** 2


class Forces(nn.Linear):
    def forward(self, x):
        energy = super().forward(x.requires_grad_()).tanh().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0][:, :2]


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        (small_net, {"objective": slope}, "cannot train on a model's derivatives"),
        (lambda: Forces(3, 1).double(), {}, "cannot train on a model's derivatives"),
        (small_net, {"objective": lambda model, batch: model[0](batch["x"])}, "without compile"),
        (small_net, {"optimizer": "kalman"}, "takes Jacobians"),
        (small_net, {"slices": 2}, "slices cannot go with compile"),
    ],
)
def test_what_cannot_be_compiled_is_refused(without_kernels, model, settings, words):
    with pytest.raises(InputError, match=words):
        trained(model(), compile=True, **settings)


def test_a_missing_compiler_is_named_before_any_work(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(InputError, match=r"needs a C\+\+ compiler .* absent\+\+ is not found"):
        trained(small_net(), compile=True)


def test_a_failure_of_the_compiler_is_one_sentence(monkeypatch):
    def fail(*_):
        raise RuntimeError("Triton is missing.\nA long trace follows.")

    monkeypatch.setattr(compiling, "compile_graph", fail)
    with pytest.raises(InputError, match=r"RuntimeError: Triton is missing\. Set compile to false"):
        trained(small_net(), compile=True)


def test_so_is_a_failure_to_compile_the_backward_pass(monkeypatch):
    from torch._dynamo.exc import TorchDynamoException

    def fail(_):
        raise TorchDynamoException("No kernel.")

    def failing_later(graph, *_):
        def run(*inputs):
            outputs = graph(*inputs)
            next(one for one in outputs if one.requires_grad).register_hook(fail)
            return outputs

        return run

    monkeypatch.setattr(compiling, "compile_graph", failing_later)
    with pytest.raises(InputError, match=r"No kernel\. Set compile to false"):
        trained(small_net(), compile=True)
