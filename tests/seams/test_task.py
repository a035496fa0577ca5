"""The contract of `Task`, which every task keeps, against plain PyTorch."""

import importlib.util
import re
from collections.abc import Callable
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn

import hpctrain
from hpctrain import Compare
from hpctrain.grids.layout import Layout
from hpctrain.grids.rollout import Rollout
from hpctrain.integrations.deepchem.model import DeepChemModel
from hpctrain.integrations.deepchem.task import DeepChemTask
from hpctrain.loaders.batching import Batching
from hpctrain.loaders.indexed import ArrayLoader, whole_arrays
from hpctrain.loaders.micro_batch import Conversion, FieldRoles, MicroBatch
from hpctrain.models.scaled import Scale, ScaledModel
from hpctrain.tasks.forward import Forward
from hpctrain.tasks.losses import Loss
from hpctrain.tasks.members import Members
from hpctrain.tasks.objective import BatchLayout, Objective
from hpctrain.tasks.stepping import BatchOrigin, Stepping
from hpctrain.tasks.supervised import Supervised
from hpctrain.tasks.task import StepIndex, Task
from tests.support import unavailable

CPU, FIRST, ROWS = torch.device("cpu"), StepIndex(1, 1), 7
MEAN, DEVIATION = 3.0, 2.0


class Net(nn.Module):
    """A linear map of the joined inputs, which adds noise if it is told to."""

    def __init__(self, inputs):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.noise = nn.Linear(inputs, 2), 0.0

    def forward(self, *inputs):
        output = self.linear(torch.cat(inputs, -1))
        return output + self.noise * torch.randn_like(output)


class Case(NamedTuple):
    """`predicted` computes the predictions in plain PyTorch. The loss is in units of `unit`."""

    task: Task
    net: Net
    batch: MicroBatch
    predicted: Callable
    unit: float = 1.0

    def plain_loss(self):
        return ((self.predicted() - self.batch.targets[0]) / self.unit).square().mean()

    def predict(self, seed=None, first_row=0):
        roles = FieldRoles(("x", "forcing")[: len(self.batch.inputs)])
        inputs = MicroBatch(self.batch.inputs, (), (), ROWS)
        batching = Batching(roles, Conversion(torch.float32), CPU, size=ROWS, rank=0, working=1)
        loader = ArrayLoader(whole_arrays(inputs), batching, None)
        origin = BatchOrigin(loader, range(first_row, first_row + ROWS))
        each = [one.outputs[0] for one in self.task.predict(inputs, origin, seed)]
        assert len(each) == self.task.applications
        return torch.cat(each, 1)


def values(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return MEAN + DEVIATION * torch.randn(ROWS, *shape, generator=generator)


def scale(*shape):
    return Scale(torch.full(shape, MEAN), torch.full(shape, DEVIATION))


def mse():
    return Loss("mse", "mean", CPU, torch.float32)


def table(net):
    """Return the scaled model, a batch, and the plain predictions for it."""
    x = values(3)
    scaled = ScaledModel(net, [scale(3)], [scale(2)])
    batch = MicroBatch((x,), (values(2),), (None,), ROWS)
    return scaled, batch, lambda: net((x - MEAN) / DEVIATION) * DEVIATION + MEAN


def supervised():
    scaled, batch, predicted = table(net := Net(3))
    task = Supervised(Forward(scaled, CPU), mse(), {}, ["y"], (), 1)
    return Case(task, net, batch, predicted, DEVIATION)


def objective():
    def function(model, batch):
        return Compare(model(batch["x"]), batch["y"])

    scaled, batch, predicted = table(net := Net(3))
    layout = BatchLayout(FieldRoles(("x",), ("y",)), (), False, 1)
    task = Objective(Forward(scaled, CPU, differentiates=True), mse(), {}, function, layout)
    return Case(task, net, batch, predicted)


def rollout():
    """Three applications of a residual model, with one field fed back and one forcing."""
    net, x, forcing = Net(3), values(1, 2), values(3, 1)

    def predicted():
        frames = [x]
        for at in range(3):
            change = net((frames[-1] - MEAN) / DEVIATION, forcing[:, at : at + 1])
            frames.append(frames[-1] + change * DEVIATION)
        return torch.cat(frames[1:], 1)

    scaled = ScaledModel(net, [scale(1, 2), None], [scale(1, 2)], layout=Layout(bases=[0]))
    stepping = Rollout(1, 1, fed={0: 0}, forced=[1], applications=3)
    task = Supervised(Forward(scaled, CPU), mse(), {}, ["x"], (), 2, stepping=stepping)
    batch = MicroBatch((x, forcing), (values(3, 2),), (None,), ROWS)
    return Case(task, net, batch, predicted, DEVIATION)


def members():
    case = rollout()
    return case._replace(task=Members(case.task, 3))


def deepchem():
    if not importlib.util.find_spec("deepchem"):
        unavailable("deepchem is not installed, which needs Python 3.11")
    import deepchem as dc

    net, x = Net(3), values(3)
    model = DeepChemModel(dc.models.TorchModel(net, dc.models.losses.L2Loss(), device=CPU))
    task = DeepChemTask(Forward(ScaledModel(net), CPU, differentiates=True), mse(), model)
    return Case(task, net, MicroBatch((x,), (values(2),), (None,), ROWS), lambda: net(x))


CASES = {
    Supervised: supervised,
    Objective: objective,
    Rollout: rollout,
    Members: members,
    DeepChemTask: deepchem,
}


@pytest.fixture(
    params=[
        pytest.param(make, marks=[pytest.mark.slow] if make is deepchem else [])
        for make in CASES.values()
    ]
)
def case(request):
    return request.param()


def gradient(loss, net):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(net.parameters()))])


def test_every_task_in_the_package_is_in_this_suite():
    names = "|".join(kind.__name__ for kind in (Task, Stepping, *CASES))
    derived = re.compile(rf"^class (\w+)\((?:{names})\)", re.MULTILINE)
    sources = Path(hpctrain.__file__).parent.rglob("*.py")
    found = {name for path in sources for name in derived.findall(path.read_text())}
    assert found == {kind.__name__ for kind in CASES}


@pytest.mark.parametrize("cuts", [[0, ROWS], [0, 1, 5, ROWS]])
def test_the_terms_of_any_parts_give_the_loss_and_gradient_of_the_whole(case, cuts):
    total = weight = 0
    for start, stop in pairwise(cuts):
        part = case.batch.map(itemgetter(slice(start, stop)), stop - start)
        (term,) = case.task.run(part, FIRST).terms.values()
        total, weight = total + term.total, weight + term.weight
    expected = case.plain_loss()
    torch.testing.assert_close(total / weight, expected)
    torch.testing.assert_close(gradient(total / weight, case.net), gradient(expected, case.net))


def test_comparisons_are_in_original_units(case):
    task, batch = case.task, case.batch
    with task.evaluating():
        (comparison,) = task.compare(task.run(batch, FIRST), batch, batch.targets).values()
    torch.testing.assert_close(comparison.predicted, case.predicted())
    assert comparison.true.equal(batch.targets[0])
    assert not comparison.predicted.requires_grad


def test_predictions_need_no_targets_and_are_in_original_units(case):
    torch.testing.assert_close(case.predict(), case.predicted())


def test_the_model_predicts_in_evaluation_mode_and_returns_to_training(case):
    modes = []
    case.net.register_forward_pre_hook(lambda net, _: modes.append(net.training))
    case.predict()
    assert modes == [False] * case.task.applications
    assert case.net.training


def test_the_seed_and_the_first_row_decide_the_draws_of_a_prediction(case):
    case.net.noise = 1.0
    first = case.predict(seed=1)
    assert case.predict(seed=1).equal(first)
    assert not case.predict(seed=2).equal(first)
    assert not case.predict(seed=1, first_row=ROWS).equal(first)
    assert not case.predict().equal(case.predict())


def test_the_batch_and_the_weights_stay_as_they_were(case):
    tensors = [*case.batch.members(), *case.net.parameters()]
    before = [tensor.clone() for tensor in tensors]
    case.task.compare(case.task.run(case.batch, FIRST), case.batch, case.batch.targets)
    case.predict()
    assert all(map(torch.equal, tensors, before))


def test_initializing_gives_lazy_layers_their_sizes(case):
    case.net.linear = nn.LazyLinear(2)
    inputs = case.task.model_inputs(case.batch) or case.batch.inputs
    case.task.initialize(case.batch._replace(inputs=inputs))
    assert case.net.linear.weight.shape == (2, 3)
