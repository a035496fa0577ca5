"""The contract of `Update`. Every implementation gives plain PyTorch's weights on any ranks."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD

from hpctrain import DistributedTrainer
from hpctrain.builders import steps
from hpctrain.kalman.update import GatheredUpdate
from hpctrain.loaders.micro_batch import MicroBatch
from hpctrain.tasks.task import StepIndex
from hpctrain.train.closure_step import ClosureStep
from hpctrain.train.policies import Requests
from hpctrain.train.step import Stepper
from hpctrain.train.update import GradientStep, Update
from hpctrain.train.written_out import WrittenOutStep
from tests.plain_optimizers import BATCHES, EPOCHS, SIZE, PlainFilter, X, Y, plain_filtering
from tests.ranks import on_ranks
from tests.training import assert_close, flat, plain_loop, small_net

USUAL = {
    "batch_size": SIZE,
    "epochs": EPOCHS,
    "shuffle": False,
    "standardize": False,
    "print_loss": False,
}
MLP = {"model": "mlp", "hidden": [5], "activation": "tanh", "dtype": "float64"}
MOMENTUM = {"optimizer": "sgd lr=0.1 momentum=0.9", "clip_grad": 0.3}
LONGEST_STEP = 8.0


class LineSearch(Update):
    """Halves a step along the gradient until the loss falls by enough."""

    evaluates_again = True

    def apply(self, loss, evaluate):
        slopes = {p: total * loss.factor for p, total in self.parallel.sums().items()}
        start = {parameter: parameter.detach().clone() for parameter in slopes}
        length = LONGEST_STEP
        while True:
            for parameter, slope in slopes.items():
                parameter.detach().copy_(start[parameter] - length * slope)
            if evaluate().value <= loss.value - 0.1 * length * loss.gradient_norm**2:
                return
            length /= 2


def plain_line_search():
    model, lengths = small_net(), set()
    for x, y in BATCHES:
        x, y = torch.tensor(x), torch.tensor(y)
        loss = mse_loss(model(x), y)
        slope = flat(dict(enumerate(torch.autograd.grad(loss, list(model.parameters())))))
        start = flat(model)
        for length in LONGEST_STEP * 0.5 ** np.arange(50):
            nn.utils.vector_to_parameters(torch.tensor(start - length * slope), model.parameters())
            if mse_loss(model(x), y) <= loss - 0.1 * length * (slope @ slope):
                break
        lengths.add(length)
    assert len(lengths) > 1, "the search must have something to find"
    return flat(model)


def plain_momentum(model):
    return plain_loop(model, SGD(model.parameters(), 0.1, momentum=0.9), BATCHES, clip=0.3)


def plain_descent():
    model = small_net()
    return plain_loop(model, SGD(model.parameters(), 0.1), BATCHES)


def untrained_mlp():
    trainer = DistributedTrainer(**USUAL | MLP, optimizer="sgd lr=0")
    trainer.fit((X, Y))
    return copy.deepcopy(trainer.model).cpu().train()


def plain_filter():
    model = small_net()
    return plain_filtering(model, [PlainFilter(model)])


def plain_filter_beside_sgd():
    model = small_net()
    return plain_filtering(model, [PlainFilter(model[0])], SGD(model[3].parameters(), 0.1))


# For each case: the implementation, the settings that choose it, and the weights that are right.
CASES = {
    "gradient": (GradientStep, MOMENTUM, lambda: plain_momentum(small_net())),
    "written out": (WrittenOutStep, MLP | MOMENTUM, lambda: plain_momentum(untrained_mlp())),
    "mlp that user code can reach": (
        GradientStep,
        MLP | MOMENTUM | {"after_update": lambda model: None},
        lambda: plain_momentum(untrained_mlp()),
    ),
    "filter": (GatheredUpdate, {"optimizer": "kalman"}, plain_filter),
    "gathered gradients": (
        GatheredUpdate,
        MOMENTUM | {"optimizer": "gathered_sgd lr=0.1 momentum=0.9"},
        lambda: plain_momentum(small_net()),
    ),
    "filter beside sgd": (
        GatheredUpdate,
        {
            "optimizer": ["optimizer 1 kalman", "optimizer 2 sgd lr=0.1"],
            "optimizer_of": {"0": 1, "3": 2},
        },
        plain_filter_beside_sgd,
    ),
    "closure": (ClosureStep, {"optimizer": "torch.optim:SGD lr=0.1 closure=true"}, plain_descent),
    "line search": (LineSearch, {}, plain_line_search),
}


@contextmanager
def observed(in_place_of_gradient_step=GradientStep):
    """Give the steppers that are built inside. Each counts its steps and its polls for requests."""
    built = []

    class Counting(Stepper):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.steps = self.polls = 0
            built.append(self)

        def step(self, rows, moment, requests, *others):
            def poll():
                self.polls += 1
                return requests()

            self.steps += 1
            return super().step(rows, moment, poll, *others)

    with patch.multiple(steps, Stepper=Counting, GradientStep=in_place_of_gradient_step):
        yield built


def fit(name, data=(X, Y), **more):
    kind, settings, _ = CASES[name]
    with observed(LineSearch if kind is LineSearch else GradientStep) as built:
        trainer = DistributedTrainer(**USUAL | {"model": small_net()} | settings | more)
        trainer.fit(data)
    (stepper,) = built
    assert type(stepper.update) is kind
    assert stepper.polls == stepper.steps
    return flat(trainer.model), stepper.steps


def fit_after_a_bad_batch(name):
    """Each epoch starts with a batch whose loss overflows, in its last row alone."""
    bad = np.concatenate([Y[: SIZE - 1], np.full((1, 2), 1e200)])
    data = np.concatenate([X[:SIZE], X]), np.concatenate([bad, Y])
    return fit(name, data, on_nonfinite="skip")


class Restless(nn.Module):
    """Draws random numbers, changes a buffer that it uses, and changes its input in place."""

    def __init__(self):
        super().__init__()
        self.net = small_net(dropout=0.3)
        self.register_buffer("calls", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        if self.training:
            self.calls += 1
        return self.net(x.mul_(2)) + 0.01 * self.calls


def repeat_each_evaluation(settings):
    """Return all evaluations, and the model's state with and without the repeated ones."""
    seen, states = [], []

    class Repeating(GradientStep):
        evaluates_again = True

        def apply(self, loss, evaluate):
            seen.append([loss, evaluate(), evaluate()])
            super().apply(loss, evaluate)

    for kind in (Repeating, GradientStep):
        with observed(kind):
            trainer = DistributedTrainer(Restless(), **USUAL | settings)
            losses = trainer.fit((X, Y))["train_loss"]
        states.append([*losses, *flat(dict(trainer.model.state_dict()))])
    return seen, states


REPEATS = {"plain": {}, "slices": {"slices": 4}, "micro-batches": {"batch_size": 4, "step_freq": 2}}


def run_everything():
    return {
        "clean": {name: fit(name) for name in CASES},
        "skipping": {name: fit_after_a_bad_batch(name) for name in CASES},
        "repeats": {name: repeat_each_evaluation(more) for name, more in REPEATS.items()},
    }


@pytest.fixture(scope="module", params=[None, 3])
def results(request):
    """What each rank has found. Of three ranks, one has no row of an epoch's last batch."""
    return on_ranks(request.param, run_everything) if request.param else [run_everything()]


@pytest.mark.parametrize("name", CASES)
def test_an_update_gives_the_plain_weights_in_one_step_for_each_batch(results, name):
    expected = CASES[name][2]()
    for found in results:
        weights, step_count = found["clean"][name]
        assert_close(weights, expected, 1e-8)
        assert np.array_equal(weights, results[0]["clean"][name][0])
        assert step_count == len(BATCHES)


@pytest.mark.parametrize("name", CASES)
def test_a_skipped_step_leaves_no_trace(results, name):
    for found in results:
        weights, step_count = found["skipping"][name]
        assert np.array_equal(weights, found["clean"][name][0])
        assert step_count == len(BATCHES) + EPOCHS


@pytest.mark.parametrize("name", REPEATS)
def test_every_evaluation_has_the_same_rows_draws_and_buffers(results, name):
    for found in results:
        seen, (repeated, once) = found["repeats"][name]
        assert seen
        assert seen == results[0]["repeats"][name][0]
        for first, *others in seen:
            assert others == [first, first]
        assert repeated == once


def test_a_request_to_stop_waits_until_the_line_search_has_ended():
    with observed(LineSearch) as built:
        DistributedTrainer(small_net(), **USUAL | {"epochs": 1}).fit((X, Y))
    (stepper,) = built
    model = stepper.update.backpropagation.task.forward.scaled.model
    x, y = (torch.tensor(values, device=model[0].bias.device) for values in (X, Y))
    before = mse_loss(model(x), y).item()
    rows = iter([[MicroBatch((x,), (y,), (None,), len(x))]])
    outcome = stepper.step(rows, StepIndex(2, 5), lambda: Requests(end=1))
    assert outcome.sums.end == 1
    assert outcome.sums.loss / outcome.sums.weight == pytest.approx(before)
    assert mse_loss(model(x), y).item() < before


def test_every_implementation_is_among_the_cases():
    def descendants(kind):
        return {one for child in kind.__subclasses__() for one in (child, *descendants(child))}

    ours = {kind for kind in descendants(Update) if kind.__module__.startswith("hpctrain.")}
    assert ours <= {kind for kind, _, _ in CASES.values()}
