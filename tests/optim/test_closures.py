"""L-BFGS and other optimizers that take a closure: a plain loop's steps, on any ranks."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import LBFGS, SGD

from hpctrain import DistributedTrainer, InputError, RunError
from hpctrain.builders import full_batch
from hpctrain.distributed.startup import join
from hpctrain.tasks import compiling
from tests.ranks import caught, on_ranks
from tests.support import PROGRAMS, hpctrain
from tests.training import (
    assert_close,
    fit_here,
    flags,
    flat,
    metrics,
    regression,
    saved_weights,
    small_net,
    summary,
    uneven_shards,
)

X, Y = regression(41)
SEARCH = {"line_search_fn": "strong_wolfe", "tolerance_grad": 0, "tolerance_change": 0}


def trained(model, data=(X, Y), **settings):
    usual = {"optimizer": "lbfgs max_iter=4", "epochs": 3, "print_loss": False, "backend": "mpi"}
    DistributedTrainer(model, **usual | settings).fit(data)
    return flat(model)


def plain(model, make=lambda p: LBFGS(p, max_iter=4, **SEARCH), batches=[(X, Y)] * 3):
    optimizer = make(model.parameters())
    for x, y in batches:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = mse_loss(model(torch.tensor(x)), torch.tensor(y))
            loss.backward()
            return loss

        closure()
        optimizer.step(closure)
    return flat(model)


class Sharp(SGD):
    """Sharpness-aware: it uses the gradient that is there, and then calls an optional closure."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr, momentum=0.5)

    def step(self, closure=None):
        moves = {one: 0.05 * one.grad for one in self.param_groups[0]["params"]}
        for one, move in moves.items():
            one.detach().add_(move)
        closure()
        for one, move in moves.items():
            one.detach().sub_(move)
        super().step()


class Broken(SGD):
    def step(self, closure):
        closure()
        raise ValueError("a slip in the optimizer")


class Cliff(nn.Module):
    """Gives log(w), and so NaN for the negative weights that a line search tries."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5], dtype=torch.float64))

    def forward(self, x):
        return x * self.weight.log()


AT_THE_CLIFF = np.ones((5, 1)), np.full((5, 1), -6.0)
OWN = f"{__name__}:Sharp closure=true lr=0.1"
MINI = {"batch_size": 20, "shuffle": False, "epochs": 1}  # whose last leaves ranks without rows
LIKE_THE_PLAIN_LOOP = {
    "as it is": {"backend": "auto"},
    "slices": {"slices": 4},
    "buckets": {"bucket_size": "64"},
    "idle rank": {"parallel_processes": 2},
    "micro-batches": {"batch_size": 7, "step_freq": 6},
    "named": {
        "optimizer": "torch.optim:LBFGS max_iter=4 line_search_fn=strong_wolfe",
        "lr": 0.001,
    },
}


def resumed(out):
    trained(small_net(), out=out, epochs=1, report=False, epoch_callbacks=lambda *_: None)
    return trained(small_net(), out=out, report=False, epoch_callbacks=lambda *_: None)


def with_own_rows():
    rank, size = join().rank, join().size
    mine = slice(41 * rank**2 // size**2, 41 * (rank + 1) ** 2 // size**2)
    return trained(small_net(), (X[mine], Y[mine]), per_rank=True)


def run_everything(out):
    found = {name: trained(small_net(), **more) for name, more in LIKE_THE_PLAIN_LOOP.items()}
    return found | {
        "resumed": resumed(out),
        "own rows": with_own_rows(),
        "sharp": trained(small_net(), optimizer=OWN, **MINI),
        "cliff": trained(Cliff(), AT_THE_CLIFF, optimizer="lbfgs"),
        "noisy": trained(
            nn.Sequential(nn.BatchNorm1d(3, momentum=1).double(), small_net(dropout=0.2)), slices=3
        ),
        "broken": caught(lambda: trained(small_net(), optimizer=Broken)),
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    alone, together = map(tmp_path_factory.mktemp, ("alone", "together"))
    return [run_everything(alone), *on_ranks(3, run_everything, together)]


@pytest.mark.main_on_ranks
@pytest.mark.parametrize("name", [*LIKE_THE_PLAIN_LOOP, "resumed", "own rows"])
def test_lbfgs_takes_the_steps_of_a_plain_loop_on_1_and_3_ranks(results, name):
    expected = plain(small_net())
    for result in results:
        assert_close(result[name], expected, 1e-8)


def test_an_optimizer_whose_closure_is_optional_gets_one_on_request(results):
    batches = [(X[start : start + 20], Y[start : start + 20]) for start in (0, 20, 40)]
    expected = plain(small_net(), lambda parameters: Sharp(parameters, 0.1), batches)
    for result in results:
        assert_close(result["sharp"], expected)


class Curious(SGD):
    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        torch.autograd.grad([one.grad.sum() for one in weights], weights)


class Slipping(SGD):
    def step(self, closure=None):
        raise KeyError("a slip")


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("Sharp", InputError, "Sharp cannot step: .* add the word closure=true"),
        ("Curious", InputError, "Curious cannot step: .* differentiates the gradient again"),
        ("Slipping", KeyError, "a slip"),
    ],
)
def test_a_step_that_wants_more_than_a_gradient_says_what_to_do(name, error, words):
    with pytest.raises(error, match=words):
        trained(small_net(), optimizer=f"{__name__}:{name} lr=0.1")


def test_the_search_steps_back_from_a_loss_that_is_not_finite(results):
    for result in results:
        np.testing.assert_allclose(result["cliff"], np.exp(-6), rtol=1e-6)
    batches = [AT_THE_CLIFF]
    assert np.isnan(plain(Cliff(), LBFGS, batches)).all(), "the cliff must be in the way"


@pytest.mark.main_on_ranks
def test_dropout_and_batch_norm_give_the_same_bits_with_slices(results):
    for result in results[1:]:
        np.testing.assert_array_equal(result["noisy"], results[0]["noisy"])


def test_an_error_in_the_optimizer_reaches_all_ranks(results):
    assert all("a slip in the optimizer" in result["broken"] for result in results)


def test_an_optimizer_that_stays_where_the_loss_is_not_finite_ends_the_run():
    model = Cliff()
    with pytest.raises(RunError, match="Give it a line search"):
        trained(model, AT_THE_CLIFF, optimizer="lbfgs line_search_fn=none")
    assert flat(model) == [0.5]


def test_an_object_keeps_its_own_options_and_gets_the_full_batch():
    data, model = regression(100), small_net()
    found = trained(model, data, optimizer=LBFGS(model.parameters(), lr=0.5, max_iter=3))
    assert_close(found, plain(small_net(), lambda p: LBFGS(p, 0.5, max_iter=3), [data] * 3), 1e-8)


def test_a_small_loss_falls_as_a_large_one_does():
    """On a linear fit, which torch's own class leaves as soon as steps gain less than 1e-10."""
    x = np.random.default_rng(0).normal(size=(30, 6)) * np.logspace(0, -2, 6)
    data, model = (x, x.sum(1, keepdims=True)), nn.Linear(6, 1, bias=False).double()
    nn.init.constant_(model.weight, 1 + 1e-5)
    of_torch = plain(copy.deepcopy(model), lambda p: LBFGS(p, **SEARCH), [data] * 3)
    assert np.abs(of_torch - 1).max() > 1e-6
    assert np.abs(trained(model, data, optimizer="lbfgs") - 1).max() < 1e-10


def test_magnifying_the_loss_changes_no_step(monkeypatch):
    factors = iter([1.0, 2.0**20, 2.0**3])
    monkeypatch.setattr("hpctrain.optim.lbfgs._magnification", lambda _: next(factors))
    assert_close(trained(small_net()), plain(small_net()), 1e-8)


def test_the_full_batch_goes_through_the_model_in_parts(monkeypatch, capsys):
    monkeypatch.setattr(full_batch, "_MOST_ROWS", 16)
    model, sizes = small_net(), set()
    model.register_forward_pre_hook(lambda m, x: sizes.add(len(x[0])) if m.training else None)
    assert_close(trained(model), plain(small_net()), 1e-8)
    assert 13 in sizes and 41 not in sizes
    assert "Batch: 41 " in capsys.readouterr().out
    monkeypatch.setattr(full_batch, "available_memory", lambda: 1000)
    with pytest.raises(InputError, match=r"keeps all 41 rows in memory.*set batch_size"):
        trained(small_net())


def test_a_smaller_batch_is_taken_with_a_warning(capsys):
    batches = [(X[start : start + 20], Y[start : start + 20]) for start in (0, 20, 40)]
    assert_close(trained(small_net(), **MINI), plain(small_net(), batches=batches), 1e-8)
    assert "only 20 of the 41 rows" in capsys.readouterr().err


def test_a_schedule_acts_between_whole_steps():
    model, steps = small_net(), []
    optimizer = LBFGS(model.parameters(), max_iter=4, **SEARCH)
    for lr in (1, 0.5, 0.25):
        optimizer.param_groups[0]["lr"] = lr
        steps.append(plain(model, lambda _: optimizer, [(X, Y)]))
    settings = {"schedule": "exponential gamma=0.5"}
    assert_close(trained(small_net(), **settings), steps[-1], 1e-8)


def test_weights_in_channels_last_are_trained():
    data = np.random.default_rng(0).normal(size=(2, 6, 2, 4, 4))
    model = nn.Conv2d(2, 2, 3, padding=1).double()
    expected = plain(copy.deepcopy(model), batches=[data] * 3)
    assert_close(trained(model.to(memory_format=torch.channels_last), tuple(data)), expected, 1e-8)


@pytest.mark.cpu_only("the simulation has no torch.compile")
def test_a_compiled_model_takes_the_same_steps(monkeypatch):
    monkeypatch.setattr(compiling, "compile_graph", lambda graph, *_: graph)
    assert_close(trained(small_net(), compile=True), plain(small_net()), 1e-8)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"clip_grad": 1}, "clip_grad"),
        ({"precision": "float16"}, "precision float16"),
        ({"precision": "bfloat16"}, "precision bfloat16"),
        ({"compression": "float16"}, "precision bfloat16 or compression"),
        ({"shard_optimizer": True}, "shard_optimizer"),
        ({"shard_model": ["Linear"]}, "shard_optimizer or a sharded model"),
        ({"optimizer": "lbfgs loss_function=mae", "loss": "huber"}, "a loss_function"),
        (
            {"optimizer": ["optimizer 1 lbfgs", "optimizer 2"], "optimizer_of": {"0": 1, "*": 2}},
            "other optimizers",
        ),
    ],
)
def test_what_would_spoil_the_closure_is_refused(settings, words):
    with pytest.raises(InputError, match=f"LBFGS evaluates the loss itself.*go with {words}"):
        trained(small_net().float(), **settings)


def test_averages_that_would_lag_behind_lbfgs_are_refused():
    with pytest.raises(InputError, match="go with ema"):
        trained(small_net(), ema=0.99)
    model = nn.Sequential(nn.BatchNorm1d(3).double(), small_net())
    with pytest.raises(InputError, match=r"Call eval\(\) on those layers"):
        trained(model)
    model[0].eval()
    trained(model)
    assert not model[0].running_mean.any()


def test_one_flag_finishes_a_run(tmp_path):
    settings = {"train": uneven_shards(tmp_path / "data", (60, 50)), "activation": "tanh"}
    settings |= {"hidden": [8], "epochs": 5}
    fit_here(**settings, out=tmp_path / "adam", lr=0.03)
    fit_here(**settings, out=tmp_path / "end", init_from=tmp_path / "adam", optimizer="lbfgs")
    assert [summary(tmp_path / "end")[name] for name in ("step", "batch_size")] == [5, 110]
    losses = [metrics(tmp_path / name)[-1]["train_loss"] for name in ("adam", "end")]
    assert losses[1] < losses[0] / 20


def test_a_signal_in_a_search_waits_for_the_step_and_other_ranks_resume(tmp_path):
    settings = {
        "train": uneven_shards(tmp_path / "data"), "model": f"{PROGRAMS}/models.py:eventful",
        "optimizer": "lbfgs max_iter=4", "epochs": 4, "slices": 2, "report": False,
    }  # fmt: skip
    words = flags(**settings, out=tmp_path / "run")
    hpctrain("fit", *words, ranks=2, env={"EVENTS": "1:train:3:TERM"}, status=75)
    assert summary(tmp_path / "run")["step"] == 2
    fit_here(**settings, out=tmp_path / "run")
    fit_here(**settings, out=tmp_path / "whole")
    np.testing.assert_array_equal(
        saved_weights(tmp_path / "run"), saved_weights(tmp_path / "whole")
    )
