"""Losses, weights, scaling and metrics against plain PyTorch and numpy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from hpctrain import DistributedTrainer, InputError
from hpctrain.base.moments import Moments
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net

X, Y = regression(22)
LABELS = np.arange(22) % 2
OF_ROWS = np.arange(22) % 3 + 0.5
OF_ELEMENTS = np.random.default_rng(0).integers(0, 3, (22, 2)).astype(float)
SGD = {"optimizer": "sgd", "lr": 0.1, "shuffle": False, "epochs": 2, "batch_size": 5}


def trained(data, **settings):
    model = small_net()
    DistributedTrainer(model, **SGD | settings).fit(data)
    return flat(model)


def plain(data, loss):
    model = small_net()
    return plain_loop(model, torch.optim.SGD(model.parameters(), 0.1), in_order(data, 5, 2), loss)


def plain_with_scalar_loss(data, loss):
    return plain(data, lambda output, target, reduction: loss(output, target).reshape(1))


def quartic(output, target, reduction=None):
    return (output - target) ** 4


@pytest.mark.parametrize("weights", [(), (OF_ROWS,), (OF_ELEMENTS,)], ids=["none", "rows", "all"])
@pytest.mark.parametrize(
    ("loss", "function", "target"),
    [
        ("mse", functional.mse_loss, Y),
        ("mae", functional.l1_loss, Y),
        ("huber", functional.huber_loss, 4 * Y),
        ("bce", functional.binary_cross_entropy_with_logits, (Y > 0) * 1.0),
        ("tests.tasks.test_losses:quartic", quartic, Y),
        (nn.L1Loss, functional.l1_loss, Y),
        (functional.smooth_l1_loss, functional.smooth_l1_loss, Y),
    ],
)
def test_losses_per_element(loss, function, target, weights):
    data = (X, target, *weights)
    assert_close(trained(data, loss=loss, weights=["w"] * len(weights)), plain(data, function))


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None] * 1.0, np.eye(2)[LABELS]])
def test_cross_entropy_takes_labels_as_they_are_stored(labels):
    found = trained((X, labels, OF_ROWS), loss="cross_entropy", weights="w")
    assert_close(found, plain((X, LABELS, OF_ROWS), functional.cross_entropy))


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (nn.MSELoss(reduction="sum"), Y),
        (
            nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]).double()),
            np.where(X[:, 0] > 1, -100, LABELS),
        ),
        (lambda output, target: (output - target).abs().sum(1).mean(), Y),
    ],
)
def test_loss_objects_keep_their_own_reduction_when_batches_are_split(loss, target):
    found = trained((X, target), loss=loss, batch_size=1, step_freq=5)
    assert_close(found, plain_with_scalar_loss((X, target), loss))


def test_nan_targets_may_be_missing():
    holes = np.where(OF_ELEMENTS > 0, Y, np.nan)
    expected = plain((X, Y, (OF_ELEMENTS > 0) * 1.0), functional.mse_loss)
    assert_close(trained((X, holes), nan_as_missing=True), expected)
    assert_close(trained((X, holes, OF_ELEMENTS > 0), weights="w"), expected)


def test_a_batch_without_weight_makes_no_update():
    model, weights = small_net(), np.r_[np.ones(5), np.zeros(17)]
    settings = SGD | {"optimizer": "sgd momentum=0.9 weight_decay=0.1", "epochs": 1}
    DistributedTrainer(model, weights="w", **settings).fit((X, Y, weights))
    assert_close(flat(model), trained((X[:5], Y[:5]), **settings))


class TwoOfEach(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, a, b):
        values = self.net(torch.cat([a, b], 1))
        return values[:, 0], values[:, 1:]


@pytest.mark.parametrize(
    "loss",
    ["mse", lambda a, b, ya, yb: (a - ya).square().mean() / 2 + (b - yb).square().mean() / 2],
)
def test_several_inputs_and_outputs(loss):
    inputs, trainer = (X[:, :1], X[:, 1:]), DistributedTrainer(TwoOfEach(), loss=loss, **SGD)
    trainer.fit((inputs, (Y[:, 0], Y[:, 1:])))
    assert_close(flat(trainer.model), plain((X, Y), functional.mse_loss))
    assert [values.shape for values in trainer.predict(inputs)] == [(22,), (22, 1)]


def test_scaling_and_metrics_in_original_units():
    x, y = np.c_[X * [1, 1e3, 1e-3] + 1e4, np.full(22, 0.1)], Y * [100, 1] + 7
    trainer = DistributedTrainer(dtype="float64", **SGD)
    history = trainer.fit((x, y), (x[:9], y[:9]))
    (of_x,), (of_y,) = trainer.model.input_scales, trainer.model.target_scales
    assert_close(of_x.mean, x.mean(0))
    assert_close(of_x.deviation, [*x[:, :3].std(0, ddof=1), 1], 1e-8)
    errors = trainer.predict(x[:9]) - y[:9]
    expected = {
        "loss": np.mean((errors / y.std(0, ddof=1)) ** 2),
        "rows": 9,
        "rmse": np.sqrt(np.mean(errors**2)),
        "mae": np.abs(errors).mean(),
        "r2": 1 - np.sum(errors**2) / np.sum((y[:9] - y[:9].mean(0)) ** 2),
    }
    assert_close(of_y.mean, y.mean(0))
    assert trainer.evaluate((x[:9], y[:9])) == pytest.approx(expected)
    assert {name: history[f"valid_{name}"][-1] for name in expected} == pytest.approx(expected)


def test_the_mlp_finds_its_classes_and_reports_accuracy():
    labels = X.argmax(1)
    trainer = DistributedTrainer(loss="cross_entropy", lr=0.01, epochs=8)
    trainer.fit((X, labels))
    scores = trainer.predict(X)
    assert scores.shape == (22, 3)
    assert trainer.evaluate((X, labels))["accuracy"] == np.mean(scores.argmax(1) == labels) > 0.7


@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=30), st.data())
def test_moments_do_not_depend_on_the_split(values, data):
    values, cut = np.array(values)[:, None] + 1e6, data.draw(st.integers(1, len(values) - 1))
    with_hole = np.r_[values[cut:], [[np.nan]]]
    total = Moments.of(values[:cut]) + Moments.of(with_hole)
    assert_close(total.mean, values.mean(0))
    np.testing.assert_allclose(total.squares / len(values), values.var(0), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ((X, Y[:, :1]), {}, r"output has shape \[rows, 2\] but the target has \[rows, 1\]"),
        ((X, Y[:, 0]), {"model": nn.Linear(3, 1)}, r"\[rows, 1\] but the target has \[rows\]"),
        ((X, Y[:, 0]), {"model": nn.Linear(3, 1), "loss": quartic}, r"the target has \[rows\]"),
        ((X, np.r_[LABELS[:-1], 2]), {"loss": "cross_entropy"}, "label 2 is out of range"),
        ((X, LABELS - 1), {"loss": "cross_entropy"}, "out of range: they run from -1 to 0"),
        ((X, Y), {"loss": "bce"}, "must lie between 0 and 1"),
        ((X, Y, -OF_ROWS), {"weights": "w"}, "weight is negative"),
        ((X, Y, X**2), {"weights": "w"}, r"Weights of shape \[rows, 3\] do not fit"),
        ((X, Y, OF_ROWS), {"weights": "w", "loss": lambda a, b: a.sum()}, "one value per element"),
        ((X, Y, OF_ROWS), {}, "set weights='w'"),
        ((X, Y[:5]), {}, "equally many rows, and they have 22, 5"),
        ((X, (Y, Y)), {}, r"returns \(Tensor\) for 2 target"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_first_update(data, settings, message):
    settings = {"model": small_net()} | SGD | settings
    before = flat(settings["model"])
    with pytest.raises(InputError, match=message):
        DistributedTrainer(**settings).fit(data)
    assert_close(flat(settings["model"]), before, 0)
