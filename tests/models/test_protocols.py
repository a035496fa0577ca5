"""Modules, optimizers and losses that have ways of their own."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.nn.utils import parametrizations

from hpctrain import DistributedTrainer, InputError, load_model
from tests.ranks import on_ranks
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net

DATA = regression(12)
X = torch.from_numpy(DATA[0])
QUIET = {"print_loss": False, "shuffle": False, "report": False, "lr": 0.05, "batch_size": 6}


class Folding(nn.Linear):
    """Folds a low-rank update into its weight for evaluation, as LoRA's layers do."""

    def __init__(self):
        super().__init__(3, 2)
        self.requires_grad_(False)
        self.left, self.right = nn.Parameter(torch.rand(2)), nn.Parameter(torch.rand(3))
        self.is_folded = False

    def train(self, mode=True):
        if self.is_folded == mode:
            self.weight.data += (-1 if mode else 1) * self.left.data.outer(self.right.data)
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_folded else (x @ self.right).outer(self.left))


class Described(nn.Linear):
    """Its state dict says how it was built, as that of neuraloperator's models does."""

    def __init__(self):
        super().__init__(3, 2)

    def state_dict(self, *arguments, **keywords):
        state = super().state_dict(*arguments, **keywords)
        state["_metadata"] = {"activation": nn.functional.gelu, "layer": nn.Linear}
        return state

    def load_state_dict(self, state, *arguments, **keywords):
        state = {name: value for name, value in state.items() if name != "_metadata"}
        return super().load_state_dict(state, *arguments, **keywords)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.steps = 0

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (1 + 0.1 * self.steps)


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("mask", None, persistent=False)
        self.register_buffer("shift", torch.tensor([0.5]).double().expand(3))

    def forward(self, x):
        if self.mask is None or self.mask.shape != x.shape:
            self.mask = torch.ones_like(x, dtype=torch.bool)
        return super().forward(x * self.mask + self.shift)


class KeepingItsStatistics(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


class Remembering(nn.Linear):
    def forward(self, x):
        if not hasattr(self, "shift"):
            self.register_buffer("shift", self.bias.detach().clone())
        return super().forward(x) + self.shift


MODELS = {
    "train keeps a part frozen": lambda: KeepingItsStatistics(nn.BatchNorm1d(3), nn.Linear(3, 2)),
    "a buffer that the first call adds": lambda: Remembering(3, 2),
    "train overridden": Folding,
    "a description in the state": Described,
    "extra state": Counting,
    "cached and expanded buffers": Caching,
    "a buffer sized by the first batch": lambda: nn.Sequential(
        PerChannelMinMaxObserver(ch_axis=1), nn.Linear(3, 2)
    ),
    "a part in evaluation mode": lambda: nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Linear(3, 2)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
    "weight norm by a hook": lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def made(name):
    torch.manual_seed(0)
    return MODELS[name]().double()


def outputs_after_a_resume(name, folder):
    for epochs in (2, 4):
        DistributedTrainer(made(name), epochs=epochs, out=folder, **QUIET).fit(DATA, DATA)
    return load_model(folder, made(name))(X).detach().numpy()


def plain_outputs(name):
    model = made(name)
    if name != "a part in evaluation mode":
        model.train()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    plain_loop(model, optimizer, in_order(DATA, 6, epochs=4))
    return model.eval()(X).detach().numpy()


@pytest.mark.parametrize("name", MODELS)
def test_training_saving_and_resuming_equal_plain_pytorch(name, tmp_path):
    assert_close(outputs_after_a_resume(name, tmp_path), plain_outputs(name))


def all_models(folder):
    return [outputs_after_a_resume(name, folder / name) for name in MODELS]


def test_they_do_so_on_ranks_with_uneven_rows(tmp_path):
    for found in on_ranks(4, all_models, tmp_path):
        assert_close(found, list(map(plain_outputs, MODELS)))


def test_a_part_stays_in_evaluation_mode_under_a_lazy_layer():
    model = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.LazyLinear(2))
    DistributedTrainer(model, epochs=2, **QUIET).fit(DATA, DATA)
    assert not model[0].training
    assert not model[0].running_mean.any()


class Averaging(torch.optim.SGD):
    """Swaps averaged weights in for evaluation, as schedule-free optimizers do."""

    def step(self, closure=None):
        assert self.param_groups[0].get("training", True)
        super().step()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["other"] = (state.get("other", parameter.data) + parameter.data) / 2

    def train(self, mode=True):
        group = self.param_groups[0]
        if group.get("training", True) != mode:
            for parameter in filter(self.state.get, group["params"]):
                state = self.state[parameter]
                parameter.data, state["other"] = state["other"], parameter.data
        group["training"] = mode

    def eval(self):
        self.train(False)


def test_an_optimizers_weights_for_evaluation_are_validated_and_saved(tmp_path):
    plain = small_net()
    plain_loop(plain, optimizer := Averaging(plain.parameters(), 0.05), in_order(DATA, 6, 3))
    optimizer.eval()
    for epochs in (2, 3):
        settings = QUIET | {"optimizer": Averaging, "epochs": epochs, "out": tmp_path}
        history = DistributedTrainer(small_net(), **settings).fit(DATA, DATA)
    assert_close(flat(load_model(tmp_path, small_net())), flat(plain))
    assert_close(history["valid_loss"][-1], np.square(plain(X).detach().numpy() - DATA[1]).mean())


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_noise = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, output, target, reduction="none"):
        return (output - target).square() / self.log_noise.exp() + self.log_noise


def test_a_losss_own_parameters_are_trained_and_saved(tmp_path):
    plain, plain_loss = small_net(), Gaussian()
    optimizer = torch.optim.Adam([*plain.parameters(), plain_loss.log_noise], 0.05)
    plain_loop(plain, optimizer, in_order(DATA, 6, epochs=4), plain_loss)
    for epochs in (2, 4):
        model, loss = small_net(), Gaussian()
        DistributedTrainer(model, loss=loss, epochs=epochs, out=tmp_path, **QUIET).fit(DATA)
    assert_close([*flat(model), *flat(loss)], [*flat(plain), *flat(plain_loss)])


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(2, 4)

    def forward(self, output, target):
        return (self.features(output) - self.features(target)).square()


def test_a_network_inside_a_loss_is_left_alone_with_a_warning(capsys):
    loss = Perceptual().double()
    before = copy.deepcopy(loss)
    DistributedTrainer(small_net(), loss=loss, epochs=1, **QUIET).fit(DATA)
    assert_close(flat(loss), flat(before))
    assert "no optimizer updates: loss.features.weight" in capsys.readouterr().err


def test_init_from_names_that_the_module_itself_translates(tmp_path):
    torch.save((old := made("weight norm by a hook")).state_dict(), tmp_path / "old.pt")
    new = parametrizations.weight_norm(nn.Linear(3, 2)).double()
    DistributedTrainer(new, init_from=tmp_path / "old.pt", epochs=0).fit(DATA)
    assert_close(new(X).detach(), old(X).detach())


def test_weights_in_a_module_with_another_activation_only_start_a_run(tmp_path, capsys):
    DistributedTrainer(small_net(), epochs=1, out=tmp_path, **QUIET).fit(DATA)
    other = small_net()
    other[1] = nn.ReLU()
    with pytest.raises(InputError, match="1 was Tanh and is now ReLU"):
        load_model(tmp_path, other)
    DistributedTrainer(other, init_from=tmp_path, epochs=0).fit(DATA)
    assert capsys.readouterr().err.count("1 was Tanh and is now ReLU") == 1


def test_backward_hooks_on_modules_get_a_warning(capsys):
    (model := small_net())[3].register_full_backward_hook(lambda *_: None)
    DistributedTrainer(model, epochs=1).fit(DATA)
    assert "Backward hooks on modules" in capsys.readouterr().err
