"""The probe leaves no trace, and what callbacks change survives a resume or is noticed."""

import resource

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError
from hpctrain.train.best import BestOnDisk
from hpctrain.train.probe import agree, vouches
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net

DATA = regression(12)
QUIET = {"print_loss": False, "shuffle": False, "report": False, "lr": 0.05, "batch_size": 4}
GAINS = {"output": 1.0}


def fit(model, **settings):
    DistributedTrainer(model, **QUIET | settings).fit(DATA)
    return flat(model)


def last_probe(run):
    return torch.load(max(run.glob("checkpoints/*.pt")), weights_only=True)["probe"]


class Restless(nn.Linear):
    """Each call changes a weight, a buffer, a counter, a list and two generators."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 2, dtype=torch.float64)
        self.register_buffer("seen", torch.zeros(()))
        self.calls, self.log = 0, []
        self.generators = torch.Generator().manual_seed(1), np.random.default_rng(2)

    def forward(self, x):
        self.weight.data.mul_(0.99)
        self.seen += len(x)
        self.calls += 1
        self.log.append(len(x))
        noise = torch.rand((), generator=self.generators[0]) + self.generators[1].random()
        return super().forward(x) * noise + self.seen / (self.calls + len(self.log))


def test_saving_after_each_step_leaves_stateful_code_as_plain_pytorch_does(tmp_path):
    plain = Restless()
    expected = plain_loop(plain, torch.optim.Adam(plain.parameters(), 0.05), in_order(DATA, 4, 2))
    assert_close(fit(model := Restless(), epochs=2, out=tmp_path, checkpoint_every=1), expected)
    assert model.log == plain.log
    assert last_probe(tmp_path) is None


class Slope(nn.Linear):
    def forward(self, x):
        energy = super().forward(x.requires_grad_()).square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0][:, :2]


def test_the_probe_is_the_loss_of_the_first_rows_through_the_transform(tmp_path):
    model = Slope(3, 1).double()
    fit(model, epochs=1, out=tmp_path, transform=lambda batch: ((2 * batch[0][0],), batch[1]))
    x, y = (torch.tensor(values[:4]) for values in DATA)
    assert_close(last_probe(tmp_path)["terms"][""], (model.cpu()(2 * x) - y).square().mean().item())


def test_a_built_in_model_takes_no_probe(tmp_path):
    DistributedTrainer(epochs=1, out=tmp_path, **QUIET).fit(DATA)
    assert last_probe(tmp_path) is None


def test_readings_allow_for_another_device(tmp_path):
    fit(small_net(dropout=0.5), epochs=1, out=tmp_path)
    drawn = last_probe(tmp_path)
    assert drawn["draws"]
    saved = drawn | {"draws": False}

    def reading(factor, **more):
        return saved | {"terms": {"": factor * saved["terms"][""]}} | more

    assert vouches(saved, reading(1 + 1e-15))
    assert not agree(saved, reading(1 + 1e-9))
    assert agree(saved, reading(1.01, arithmetic="a GPU"))
    assert not agree(saved, reading(2, arithmetic="a GPU"))
    assert agree(drawn, reading(2, arithmetic="a GPU"))
    assert not vouches(drawn, reading(1, arithmetic="a GPU"))


class Tuned(nn.Sequential):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) * GAINS["output"] / self.temperature


def tuned_run(kind, **settings):
    GAINS["output"] = Tuned.temperature = 1.0
    model, shift = Tuned(*small_net(dropout=0.5)), 0.0

    def transform(batch):
        return (batch[0][0] + shift,), batch[1]

    def turn(*_):
        nonlocal shift
        shift += 0.1
        model[2].p *= 0.5
        GAINS["output"] *= 1.2
        Tuned.temperature += np.float64(0.5)

    return fit(model, transform=transform, **{kind: turn}, **settings)


@pytest.mark.parametrize("kind", ["epoch_callbacks", "step_callbacks"])
def test_plain_values_that_a_callback_sets_survive_resumes(kind, tmp_path):
    resumed = [tuned_run(kind, epochs=epochs, out=tmp_path) for epochs in (1, 2, 3)]
    np.testing.assert_array_equal(resumed[-1], tuned_run(kind, epochs=3))


def test_a_resume_without_a_callbacks_hook_is_refused(tmp_path):
    def halve(model):
        model[0].register_forward_hook(lambda _, __, output: output / 2)

    def halve_once(epoch, *arguments):
        if epoch == 1:
            halve(arguments[3])

    settings = {"epoch_callbacks": halve_once, "out": tmp_path}
    fit(small_net(), epochs=2, **settings)
    with pytest.raises(InputError, match="callback"):
        fit(small_net(), epochs=3, **settings)
    halve(model := small_net())
    whole = fit(small_net(), epochs=3, epoch_callbacks=halve_once)
    np.testing.assert_array_equal(fit(model, epochs=3, **settings), whole)


def hooked(change):
    model = small_net()
    model[3].register_full_backward_hook(lambda _, gradients, __: (change(gradients[0]),))
    return model


@pytest.mark.cpu_only("the simulation aborts on an error in the backward pass")
def test_a_modules_backward_hook_may_reverse_gradients_and_not_clip_them():
    plain = hooked(torch.neg)
    expected = plain_loop(plain, torch.optim.SGD(plain.parameters(), 0.05), in_order(DATA, 4))
    assert_close(fit(hooked(torch.neg), epochs=1, optimizer="sgd"), expected)
    with pytest.raises(InputError, match="backward hook on a Linear changes gradients by their"):
        fit(hooked(lambda gradient: gradient.clamp(-0.01, 0.01)), epochs=1)


def test_the_best_weights_on_disk_may_have_extra_state(tmp_path):
    best = BestOnDisk(tmp_path)
    best.keep({"_extra_state": np.arange(2), "weight": torch.ones(1)})
    kept = {name: values.tolist() for name, values in best.weights().items()}
    assert kept == {"_extra_state": [0, 1], "weight": [1]}


def test_the_best_weights_stay_in_memory_if_the_disk_is_full(tmp_path):
    best, limits = BestOnDisk(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    best.keep({"weight": torch.zeros(3)})
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        best.keep({"weight": torch.ones(3)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert best.weights()["weight"].tolist() == [1, 1, 1]
