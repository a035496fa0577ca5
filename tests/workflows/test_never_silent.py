"""Runs that would end with status 0 and a wrong model say so, or are refused."""

import math
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError, load_model
from tests.loaders.test_true_values import Rows
from tests.support import python, write_h5
from tests.training import fit_here, flags, metrics, regression, saved_weights, small_net, summary

X, Y = regression()
QUIET = {"print_loss": False, "report": False}


@pytest.fixture
def data(tmp_path):
    return write_h5(tmp_path / "data.h5", x=X, y=Y, z=X[:, ::-1])


def fit_objects(out, epochs, activation=nn.Tanh, delta=1.0, rate=0.01, decay=0.5, rows=(X, Y)):
    model = nn.Sequential(nn.Linear(3, 8), activation(), nn.Linear(8, 2))
    objects = {
        "loss": nn.HuberLoss(delta=delta),
        "optimizer": torch.optim.SGD([{"params": model.parameters(), "lr": rate}]),
        "schedule": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=decay),
    }
    return DistributedTrainer(model, **objects, out=out, epochs=epochs, **QUIET).fit(rows)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"activation": nn.ReLU}, 'part 1 was "Tanh" and is now "ReLU"'),
        ({"delta": 0.01}, "the loss's delta was 1.0 and is now 0.01"),
        ({"rate": 0.5}, "lr in group 1 was 0.01 and is now 0.5"),
        ({"decay": 0.9}, "gamma"),
    ],
)
def test_a_resume_with_other_objects_is_refused(change, words, tmp_path):
    fit_objects(tmp_path, 1)
    assert fit_objects(tmp_path, 2)["epoch"] == [1, 2]
    with pytest.raises(InputError, match=f"holds another run.*{words}"):
        fit_objects(tmp_path, 3, **change)


class Weighted(nn.Module):
    def __init__(self, weights, log="", cap=math.inf):
        super().__init__()
        self.register_buffer("by_column", torch.tensor(weights))
        self.log, self.cap = log, cap

    def forward(self, output, target):
        return ((output - target).square() * self.by_column).clamp(max=self.cap)


def scaled_by(factor):
    return lambda output, target: factor * (output - target).square()


def falling_by(rate):
    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate**step)


def descending_by(rate):
    return lambda parameters: torch.optim.SGD(parameters, rate)


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(
    ("setting", "first", "second", "words"),
    [
        ("loss", Weighted([1.0, 2.0], "a.log"), Weighted([1.0, 2.0], "b.log"), None),
        ("loss", Weighted([1.0, 2.0]), Weighted([1.0, 9.0]), "by_column was"),
        ("loss", lambda a, b: (a - b).abs(), lambda a, b: (a - b).square(), "something else"),
        ("loss", scaled_by(1), scaled_by(1), None),
        ("loss", scaled_by(1), scaled_by(2), "something else"),
        ("schedule", falling_by(0.9), falling_by(0.9), None),
        ("schedule", falling_by(0.9), falling_by(0.8), "the value of rate"),
        ("schedule", falling_by(np.array(0.9)), falling_by(np.array(0.8)), "factors in group 1"),
        ("optimizer", descending_by(0.1), descending_by(0.1), None),
        ("optimizer", descending_by(0.1), descending_by(0.2), "lr in group 1 was"),
    ],
)
def test_other_objects_resume_only_if_they_do_the_same(
    setting, first, second, words, epochs, tmp_path, capsys
):
    def fit(thing, epochs):
        settings = QUIET | {setting: thing, "out": tmp_path, "epochs": epochs}
        return DistributedTrainer(small_net(), **settings).fit((X, Y))

    fit(first, 1)
    if words:
        with pytest.raises(InputError, match=words):
            fit(second, epochs)
    else:
        assert len(fit(second, epochs)["epoch"]) == epochs
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model, optimizer: optimizer.param_groups[0].update(lr=7), "lr in group 1 was 0.1"),
        (lambda model, optimizer: model[0].requires_grad_(False), "frozen parameters was"),
    ],
)
def test_the_same_objects_resume_unless_the_user_has_changed_them(change, words, tmp_path):
    optimizer = torch.optim.SGD((model := small_net()).parameters(), 0.1)
    settings = QUIET | {"optimizer": optimizer, "schedule": "exponential", "out": tmp_path}
    for epochs in (1, 2):
        DistributedTrainer(model, epochs=epochs, **settings).fit((X, Y))
    change(model, optimizer)
    with pytest.raises(InputError, match=words):
        DistributedTrainer(model, epochs=3, **settings).fit((X, Y))


def test_the_second_stage_of_a_script_resumes_without_the_first(tmp_path):
    DistributedTrainer(first := small_net(dropout=0.5), epochs=1).fit((X, Y))
    for epochs, model in ((1, first), (2, small_net(dropout=0.5))):
        model[2].p = 0.1
        history = DistributedTrainer(model, epochs=epochs, out=tmp_path, **QUIET).fit((X, Y))
    assert history["epoch"] == [1, 2]


def with_one_value_changed(values):
    changed = values.copy()
    changed[len(values) // 2 + 1, 0] += 1
    return changed


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Rows(X, Y), Rows(X, -Y)),
        (Rows(X, Y), Rows(X[::-1].copy(), Y[::-1].copy())),
        (regression(999), (regression(999)[0], with_one_value_changed(regression(999)[1]))),
    ],
)
def test_a_resume_with_other_data_is_refused(first, second, tmp_path):
    fit_objects(tmp_path, 1, rows=first)
    fit_objects(tmp_path, 2, rows=first)
    with pytest.raises(InputError, match=r"holds another run.*training data"):
        fit_objects(tmp_path, 3, rows=second)


class Augmented(Rows):
    generator = np.random.default_rng()

    def __getitem__(self, row):
        return self.x[row] + self.generator.normal(size=3), self.y[row]


def test_data_that_is_drawn_anew_each_time_still_resumes(tmp_path):
    fit_objects(tmp_path, 1, rows=Augmented(X, Y))
    assert fit_objects(tmp_path, 2, rows=Augmented(X, Y))["epoch"] == [1, 2]


def test_a_resume_knows_init_from_by_its_place_or_its_weights(data, tmp_path, capsys):
    common = {"train": data, "epochs": 1}
    for seed, name in enumerate("ab"):
        fit_here(**common, seed=seed, out=tmp_path / name / "run")
    fit_here(**common, init_from=tmp_path / "a" / "run", out=tmp_path / "tuned")
    fit_here(2, **common, init_from=tmp_path / "b" / "run", out=tmp_path / "tuned")
    assert "init_from was" in capsys.readouterr().err
    shutil.move(tmp_path / "a", tmp_path / "moved")
    fit_here(**common, init_from=tmp_path / "moved" / "run", out=tmp_path / "tuned")


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"activation": "relu"}, 2, "trained with activation tanh"),
        ({"inputs": ["z", "x"]}, 2, "the inputs x, z, in that order"),
        ({"standardize": False}, 0, "trained with standardize true"),
    ],
)
def test_init_from_with_other_settings(change, status, words, data, tmp_path, capsys):
    common = {"train": data, "epochs": 1, "activation": "tanh", "inputs": ["x", "z"]}
    fit_here(**common, out=tmp_path / "first")
    fit_here(status, **common | change, init_from=tmp_path / "first", out=tmp_path / "second")
    assert words in capsys.readouterr().err


class Detached(nn.Linear):
    def forward(self, x):
        return super().forward(x).detach()


@pytest.mark.parametrize(
    ("model", "settings", "rows", "why"),
    [
        ("mlp", {"weights": "w"}, (X, Y, np.zeros(40)), "all its weights are 0"),
        ("mlp", {"nan_as_missing": True}, (X, Y * np.nan), "all its targets are missing"),
        (small_net, {"on_nonfinite": "skip"}, (X * np.nan, Y), "no step had a finite loss"),
        (partial(Detached, 3, 2), {}, (X, Y), "the output is not detached"),
    ],
)
def test_a_run_without_any_update_says_so(model, settings, rows, why, capsys):
    DistributedTrainer(model, epochs=2, **settings).fit(rows)
    said = capsys.readouterr().err
    assert why in said
    assert "The run has made no update" in said


@pytest.mark.parametrize(("rows", "lr"), [((X * 0, Y * 0), 0.1), ((X, Y), 0)])
def test_gradients_and_rates_of_zero_are_legal(rows, lr, capsys):
    DistributedTrainer(nn.Linear(3, 2, bias=False), epochs=2, lr=lr).fit(rows)
    assert not capsys.readouterr().err


def test_settings_without_an_effect_get_a_warning_in_python_too(capsys):
    lines = ["optimizer 1 adam", "optimizer 2 sgd"]
    settings = {"optimizer": lines, "optimizer_of": {"*": 1}, "split_seed": 4, "epochs": 1}
    DistributedTrainer(**settings).fit((X, Y))
    said = capsys.readouterr().err
    assert "split_seed has no effect without valid_fraction" in said
    assert "Optimizer 2 has no parameters" in said


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    "damage", [cut_short, lambda p: p.unlink(), lambda p: p.write_text("[1]\n")]
)
@pytest.mark.parametrize("name", ["model.pt", "metrics.jsonl", "config.yaml"])
def test_the_same_command_repairs_a_finished_run(name, damage, data, tmp_path):
    run = tmp_path / "run"
    fit_here(train=data, out=run, epochs=3)
    before = saved_weights(run), metrics(run), (run / "config.yaml").read_text()
    damage(run / name)
    fit_here(train=data, out=run, epochs=3)
    np.testing.assert_equal(
        (saved_weights(run), metrics(run), (run / "config.yaml").read_text()), before
    )
    assert summary(run)["status"] == "finished"


def test_a_damaged_model_is_refused_with_the_way_to_repair_it(data, tmp_path):
    fit_here(train=data, out=tmp_path / "run", epochs=1)
    cut_short(tmp_path / "run" / "model.pt")
    with pytest.raises(InputError, match=r"damaged or cut short.*given again, repairs it"):
        load_model(tmp_path / "run")


def test_a_resume_needs_no_more_memory_than_the_first_run(data, tmp_path):
    script = (
        "import resource, sys; from hpctrain.cli.main import main; main(sys.argv[1:]);"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"
    )
    words = "fit", *flags(train=data, out=tmp_path / "run", hidden=[3000, 3000], report=False)
    first, resumed = (
        int(python("-c", script, *words, "--epochs", epochs).stdout.split()[-1])
        for epochs in (1, 2)
    )
    assert resumed < first + 3000 * 3000 * 4 / 2


@pytest.mark.parametrize(
    ("model", "settings", "rows", "words"),
    [
        (small_net, {}, ((X, X), Y), r"does not take 2 input\(s\)"),
        (small_net, {}, (X[:, :2], Y), r"does not fit its inputs, float64 \[rows, 2\]"),
        (small_net, {}, (X.astype(int), Y), r"does not fit its inputs, int64"),
        ("mlp", {"hidden": [64, 10**13]}, (X, Y), "Make it narrower"),
        (partial(nn.LayerNorm, 5), {}, (X, X), "does not fit its inputs"),
        (partial(nn.BatchNorm1d, 5), {}, (X, X), "does not fit its inputs"),
        (partial(nn.Embedding, 5, 2), {}, (np.arange(40), Y), "index out of range"),
        (small_net, {"loss": lambda output: output}, (X, Y), r"loss must take \(output, target\)"),
        (small_net, {"after_update": lambda: None}, (X, Y), r"must take \(model\)"),
        ("mlp", {"hidden": [10**30]}, (X, Y), "hidden"),
        ("mlp", {"loss": "cross_entropy"}, (X, np.r_[np.nan, np.arange(39) % 3]), "A label is NaN"),
    ],
)
def test_ordinary_mistakes_get_a_message(model, settings, rows, words):
    with pytest.raises(InputError, match=words):
        DistributedTrainer(model, epochs=1, **settings).fit(rows)
