"""Numbered and gathered optimizers in the trainer, against plain PyTorch and numpy."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam

from hpctrain import DistributedTrainer, InputError
from hpctrain.optim import GatheredOptimizer, GatheredSGD, Kalman, register_optimizer
from tests.plain_optimizers import (
    EPOCHS,
    SIZE,
    PlainFilter,
    W,
    X,
    Y,
    plain_filtering,
    plain_halves,
    plain_signs,
    plain_with_everything,
)
from tests.ranks import caught, on_ranks
from tests.support import write_h5
from tests.training import (
    assert_close,
    fit_here,
    flat,
    in_order,
    metrics,
    plain_loop,
    saved_weights,
    small_net,
)

TWO = ["optimizer 1 sgd lr=0.1", "optimizer 2 adam lr=0.01"]
HALVES = {"0": 1, "3": 2}


def trained(model=None, data=(X, Y), **settings):
    model = small_net() if model is None else model
    common = {"batch_size": SIZE, "epochs": EPOCHS, "shuffle": False, "print_loss": False}
    DistributedTrainer(model, **common | settings).fit(data)
    return flat(model)


def marked(first, second):
    model = small_net()
    model[0].optimizer_index, model[3].optimizer_index = first, second
    return model


def test_each_part_gets_its_optimizer_however_that_is_said():
    expected, model = plain_halves(), small_net()
    assert_close(trained(marked(1, 2), optimizer=TWO), expected)
    assert_close(trained(marked(2, 2), optimizer=TWO, optimizer_of=HALVES), expected)
    assert_close(trained(optimizer=TWO, optimizer_of={"*": 1, "3": 2}), expected)
    patterns = {"0.*": 1, "3.weight": 2, "[3].bias": 2}
    assert_close(trained(optimizer=[*TWO, "optimizer 3"], optimizer_of=patterns), expected)
    objects = [SGD(model[0].parameters(), 0.1), Adam(model[3].parameters(), 0.01)]
    assert_close(trained(model, optimizer=objects), expected)
    for first in (GatheredSGD, partial(GatheredSGD, momentum=0), GatheredSGD(lr=0.1), SGD):
        assert_close(trained(marked(1, 2), optimizer=[first, "adam lr=0.01"], lr=0.1), expected)


def test_fit_reads_the_lines_of_a_runner_file(tmp_path):
    (tmp_path / "net.py").write_text("from tests.training import small_net")
    (tmp_path / "input.nn").write_text(
        "epochs 500\nDEFAULT_OPTIMIZER adam lr=1.0d-2 loss_function=mae\n"
        "optimizer 1  sgd lr=0.1 loss_function=huber  # hidden layer\noptimizer 2\n"
    )
    fit_here(
        train=write_h5(tmp_path / "data.h5", x=X, y=Y), out=tmp_path / "run",
        model=f"{tmp_path}/net.py:small_net", optimizer_file=tmp_path / "input.nn",
        optimizer_of=["0=1", "3=2"], batch_size=SIZE, epochs=EPOCHS, shuffle=False,
    )  # fmt: skip
    expected = plain_halves(functional.huber_loss, functional.l1_loss)
    assert_close(saved_weights(tmp_path / "run"), expected)


@register_optimizer("signs")
class Signs(GatheredOptimizer):
    def initialize_defaults(self):
        self.stride = 1.0

    def update(self, parameters, gradients, losses, weights):
        parameters -= self.stride * np.sign(weights @ gradients)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()

    def forward(self, x):
        return self.net(x).unbind(1)


def every_case(folder):
    everything = {
        "data": (X, Y, W), "weights": "w", "clip_grad": 0.3, "lr": 0.05,
        "schedule": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
    }  # fmt: skip
    gathered_first = ["optimizer 1 gathered_sgd lr=0.1 loss_function=mae", TWO[1]]
    heads = {"data": (X, tuple(Y.T), tuple(W.T)), "targets": ["a", "b"], "weights": ["v", "w"]}
    filters = ["optimizer 1 kalman", "optimizer 2 kalman p_initial=2 lambda=0.9"]
    coupled = {"optimizer": filters, "optimizer_of": HALVES, "data": (X, Y, W), "weights": "w"}
    trained(**coupled, out=folder / "coupled", epochs=1, report=False)
    weights = {
        "coupled": trained(**coupled, out=folder / "coupled", report=False),  # resumed
        "decoupled": trained(optimizer=Kalman(decoupled=True)),
        "sgd": trained(optimizer="gathered_sgd momentum=0.9", **everything),
        "adam": trained(optimizer="gathered_adam weight_decay=0.1", **everything),
        "signs": trained(optimizer="signs stride=0.02"),
        "own losses": trained(optimizer=gathered_first, optimizer_of=HALVES),
        "kalman": trained(optimizer="kalman"),
        "capped": trained(optimizer="kalman", parallel_processes=1),
        "accumulated": trained(optimizer="kalman", batch_size=1, step_freq=SIZE),
        "two heads": trained(TwoHeads(), optimizer="kalman", **heads),
        "mixed": trained(optimizer=["optimizer 1 kalman", TWO[1]], optimizer_of=HALVES),
    }
    # The built-in model on shuffled files: straight through, and stopped after two epochs.
    for name, epochs in [("straight", 4), ("resumed", 2), ("resumed", 4)]:
        fit_here(
            train=folder.parent / "data.h5", out=folder / name, epochs=epochs, hidden=6,
            activation="tanh", dtype="float64", batch_size=SIZE, optimizer="kalman",
        )  # fmt: skip
    huge = DistributedTrainer(hidden=[2000, 2000], optimizer="kalman", epochs=1)
    return weights, caught(lambda: huge.fit((X, Y)))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = write_h5(tmp_path_factory.mktemp("optimizers") / "data.h5", x=X, y=Y).parent
    return folder, [every_case(folder / "1")]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_gathered_optimizers_on_any_number_of_ranks(alone, ranks):
    folder, results = alone
    if ranks > 1:
        results = on_ranks(ranks, every_case, folder / str(ranks))
    whole, weighted, mixed, two, blocks = (small_net() for _ in range(5))
    expected = {
        "sgd": plain_with_everything(SGD, momentum=0.9),
        "adam": plain_with_everything(Adam, weight_decay=0.1),
        "signs": plain_signs(),
        "own losses": plain_halves(functional.l1_loss),
        **dict.fromkeys(
            ["kalman", "capped", "accumulated"], plain_filtering(whole, [PlainFilter(whole)])
        ),
        "two heads": plain_filtering(weighted, [PlainFilter(weighted)], weights=W),
        "coupled": plain_filtering(
            two, [PlainFilter(two[0]), PlainFilter(two[3], 2, 0.9)], weights=W
        ),
        "decoupled": plain_filtering(blocks, [PlainFilter(blocks[0]), PlainFilter(blocks[3])]),
        "mixed": plain_filtering(mixed, [PlainFilter(mixed[0])], Adam(mixed[3].parameters(), 0.01)),
    }
    for weights, refusal in results:
        for name, values in expected.items():
            np.testing.assert_allclose(weights[name], values, atol=1e-9, rtol=0, err_msg=name)
        assert refusal.startswith(
            "InputError: The Kalman filter's covariance for 4,014,002 weights"
        )

    first, straight, resumed = (
        folder / "1" / "straight", folder / f"{ranks}" / "straight", folder / f"{ranks}" / "resumed"
    )  # fmt: skip
    np.testing.assert_array_equal(saved_weights(resumed), saved_weights(straight))
    assert_close(saved_weights(straight), saved_weights(first), 1e-9)
    losses = [[epoch["train_loss"] for epoch in metrics(run)] for run in (first, resumed)]
    np.testing.assert_allclose(*losses, rtol=1e-10)


class TanhInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.result = np.tanh(values.detach().numpy())
        return torch.tensor(context.result)

    @staticmethod
    def backward(context, slope):
        return torch.tensor(slope.numpy() * (1 - context.result**2))


@pytest.mark.cpu_only("its model computes in numpy")
def test_the_filter_takes_a_backward_pass_that_cannot_be_batched():
    model, plain = small_net(), small_net()
    model[1].forward = TanhInNumpy.apply
    assert_close(
        trained(model, optimizer="kalman"), plain_filtering(plain, [PlainFilter(plain)]), 1e-9
    )


@pytest.mark.parametrize("optimizer", ["kalman", "gathered_sgd momentum=0.9 weight_decay=0.1"])
def test_a_layer_that_a_callback_freezes_stays(optimizer):
    model, seen = small_net(), []

    def freeze(*_):
        seen.append([flat(model[0].requires_grad_(False)), flat(model[3])])

    trained(model, optimizer=optimizer, epoch_callbacks=freeze)
    np.testing.assert_array_equal(seen[0][0], seen[-1][0])
    assert not np.allclose(seen[0][1], seen[-1][1])


def test_a_layer_that_is_frozen_between_two_fits_stays():
    trained(model := small_net())
    before = flat(model[0].requires_grad_(False))
    trained(model)
    np.testing.assert_array_equal(flat(model[0]), before)


def test_a_part_that_starts_frozen_trains_once_it_is_unfrozen():
    model, plain = marked(1, 2), small_net()
    model[0].requires_grad_(False)
    lines = ["default_optimizer sgd lr=0.1", "optimizer 1", "optimizer 2"]
    found = trained(model, optimizer=lines, epoch_callbacks=lambda *_: model.requires_grad_())
    plain_loop(plain, SGD(plain[3].parameters(), 0.1), in_order((X, Y), SIZE))
    rest = in_order((X, Y), SIZE, EPOCHS - 1)
    assert_close(found, plain_loop(plain, SGD(plain.parameters(), 0.1), rest))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": TWO}, "No optimizer updates 0.weight, 0.bias, 3.weight, 3.bias"),
        ({"optimizer": TWO, "optimizer_of": {"0": 1}}, "No optimizer updates 3.weight, 3.bias"),
        ({"optimizer": TWO, "optimizer_of": {"?": 1, "3.bias": 2}}, "3.bias has optimizers 1, 2"),
        ({"optimizer": TWO, "optimizer_of": {"0": 1, "3": 5}}, "3.weight asks for optimizer 5"),
        ({"optimizer": TWO, "optimizer_of": {"0.wieght": 1}}, "Did you mean 0.weight"),
        ({"optimizer": "kalman", "clip_grad": 1}, "the key clip_norm"),
        ({"optimizer": "kalman", "warmup": 5}, "has no learning rate"),
        ({"optimizer": "kalman", "loss": "bce", "data": (X, Y > 0)}, "squared errors"),
    ],
)
def test_settings_that_do_not_go_together(settings, message):
    with pytest.raises(InputError, match=message):
        trained(**settings)


def test_objects_that_do_not_go_together():
    with pytest.raises(InputError, match="optimizer_index of 3 must be an optimizer's number"):
        trained(marked(1, "2"), optimizer=TWO)
    model = marked(1, 2)
    with pytest.raises(InputError, match=r"3\.weight has optimizers 1, 2"):
        trained(model, optimizer=[lambda _: SGD(model.parameters()), "adam"])
    with pytest.raises(InputError, match=r"No optimizer updates 0\.bias"):
        trained(model, optimizer=[SGD([model[0].weight]), "adam"])
    with pytest.raises(InputError, match="complex: weight, bias"):
        trained(nn.Linear(3, 2, dtype=torch.cdouble), optimizer="gathered_adam")
