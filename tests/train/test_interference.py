"""Whatever a callback does to a model, the run goes on as a plain PyTorch loop would."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from hpctrain import Compare, DistributedTrainer, RunError, load_model
from tests.ranks import caught, on_ranks
from tests.train.interference import DATA, EDITS, plan_for, trained_by_hpctrain, trained_by_pytorch
from tests.training import assert_close, flat, in_order, plain_loop, small_net

SEEDS = range(60)
QUIET = {"print_loss": False, "shuffle": False, "report": False, "lr": 0.05, "batch_size": 5}


def all_plans():
    return [trained_by_hpctrain(plan_for(seed)) for seed in SEEDS]


@pytest.fixture(scope="module")
def expected():
    return [trained_by_pytorch(plan_for(seed)) for seed in SEEDS]


def assert_all_agree(found, expected):
    for seed in SEEDS:
        np.testing.assert_allclose(
            found[seed], expected[seed], 0, 1e-8, err_msg=str(plan_for(seed))
        )


def test_random_interference_on_one_rank(expected):
    assert_all_agree(all_plans(), expected)


@pytest.mark.long
def test_random_interference_on_three_ranks(expected):
    for found in on_ranks(3, all_plans):
        assert_all_agree(found, expected)


def test_the_plans_do_every_edit_to_the_fast_path():
    plans = [plan for plan in map(plan_for, SEEDS) if plan.is_builtin and plan.activation != "gelu"]
    assert {edit for plan in plans for edits in plan.edits[:-1] for edit, _ in edits} == set(EDITS)


class Bounded(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.3, 0.3)
        return super().forward(x)


def test_a_model_that_repoints_its_weights_in_each_call():
    ours, plain = (Bounded(3, 2).double() for _ in range(2))
    ours.load_state_dict(plain.state_dict())
    DistributedTrainer(ours, epochs=4, **QUIET).fit(DATA)
    optimizer = torch.optim.Adam(plain.parameters(), 0.05)
    assert_close(flat(ours), plain_loop(plain, optimizer, in_order(DATA, 5, epochs=4)))


def prune_once(epoch, *arguments):
    if epoch == 1:
        prune.l1_unstructured(arguments[3][0], "weight", 0.5)


def test_a_pruned_run_resumes_and_loads(tmp_path):
    whole, x = small_net(), torch.from_numpy(DATA[0])
    DistributedTrainer(whole, epochs=4, epoch_callbacks=prune_once, **QUIET).fit(DATA)
    for epochs in (2, 4):
        settings = QUIET | {"epochs": epochs, "epoch_callbacks": prune_once, "out": tmp_path}
        DistributedTrainer(small_net(), **settings).fit(DATA)
    assert_close(load_model(tmp_path, small_net())(x).detach(), whole(x).detach())


def test_parameters_that_take_the_place_of_trained_ones_stop_the_run():
    def normalize(*arguments):
        nn.utils.parametrizations.weight_norm(arguments[4][0])

    with pytest.raises(RunError, match=r"added or reshaped the parameter 0\.parametrizations"):
        DistributedTrainer(small_net(), epochs=2, epoch_callbacks=normalize, **QUIET).fit(DATA)


def test_a_copy_that_a_callback_attaches_only_gets_a_warning(capsys):
    def keep_a_copy(*arguments):
        arguments[4][0].teacher = copy.deepcopy(arguments[4][3])

    DistributedTrainer(small_net(), epochs=2, epoch_callbacks=keep_a_copy, **QUIET).fit(DATA)
    assert capsys.readouterr().err.count("No optimizer holds 0.teacher.weight") == 1


class Knobs:
    power = 2.0

    def __call__(self, output, target):
        return (output - target).abs() ** self.power


class Config:
    def __init__(self):
        self.gain = 1.0


class Configured(nn.Linear):
    def forward(self, x):
        return self.config.gain * super().forward(x)


def with_state_outside_the_modules():
    torch.manual_seed(0)
    model, knobs, state = Configured(3, 2).double(), Knobs(), {"weight": 1.0}
    model.config, optimizer = Config(), torch.optim.Adam(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def objective(model, batch):
        output = model(batch["x"])
        return {"fit": Compare(output, batch["y"]), "size": state["weight"] * output.square()}

    def turn(*_):
        knobs.power += 0.5
        state["weight"] *= 3
        model.config.gain *= 1.2
        scheduler.gamma *= 0.5
        optimizer.state.clear()

    objects = {"objective": objective, "loss": knobs, "optimizer": optimizer, "schedule": scheduler}
    DistributedTrainer(model, epochs=4, epoch_callbacks=turn, **objects, **QUIET).fit(DATA)
    return flat(model)


class Annealed(nn.Linear):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


def annealed():
    torch.manual_seed(0)
    model = Annealed(3, 2).double()
    model.bias.requires_grad_(False)
    return model, torch.optim.SGD([model.weight], 0.1)


def anneal(model, optimizer):
    model.temperature *= 2
    optimizer.param_groups[0]["lr"] *= 0.5
    if len(optimizer.param_groups) == 1:
        optimizer.add_param_group({"params": [model.bias.requires_grad_()], "lr": 0.3})


class Drifting(nn.Linear):
    def forward(self, x):
        self.bias.data += x.sum() * self.training
        return super().forward(x)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.centre = nn.Parameter(torch.zeros(3))
        self.register_buffer("has_started", torch.tensor(False))

    def forward(self, x):
        if self.training and not self.has_started:
            self.centre.data.copy_(x.mean(0))
            self.has_started.fill_(True)
        return super().forward(x - self.centre)


def cases_on_ranks(folder):
    found = {}
    model, optimizer = annealed()
    callback = {"epoch_callbacks": lambda *_: anneal(model, optimizer)}
    DistributedTrainer(model, optimizer=optimizer, epochs=3, **callback, **QUIET).fit(DATA)
    found["annealed"] = flat(model)

    model = small_net()
    callback = {"step_callbacks": lambda *_: model[0].weight.data.clamp_(-0.2, 0.2)}
    DistributedTrainer(model, epochs=2, **callback, **QUIET).fit(DATA)
    found["clipped after each step"] = flat(model)

    found["drift"] = caught(lambda: DistributedTrainer(Drifting(3, 2), **QUIET).fit(DATA))
    saving = DistributedTrainer(Drifting(3, 2), out=folder, checkpoint_every=2, **QUIET)
    found["drift at a save"] = caught(lambda: saving.fit(DATA))

    DistributedTrainer(model := Centred(), epochs=2, **QUIET).fit(DATA)
    found["centred"] = flat(model)
    found["outside"] = with_state_outside_the_modules()
    return found


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return on_ranks(2, cases_on_ranks, folder), folder


def test_attributes_rates_and_new_groups_reach_all_ranks(on_two_ranks):
    model, optimizer = annealed()
    for _ in range(3):
        plain_loop(model, optimizer, in_order(DATA, 5))
        anneal(model, optimizer)
    for found in on_two_ranks[0]:
        assert_close(found["annealed"], flat(model))


def test_so_does_the_state_of_losses_objectives_optimizers_and_schedulers(on_two_ranks):
    for found in on_two_ranks[0]:
        assert_close(found["outside"], with_state_outside_the_modules())


def test_what_a_step_callback_does_reaches_all_ranks(on_two_ranks):
    model = small_net()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for batch in in_order(DATA, 5, epochs=2):
        plain_loop(model, optimizer, [batch])
        model[0].weight.data.clamp_(-0.2, 0.2)
    for found in on_two_ranks[0]:
        assert_close(found["clipped after each step"], flat(model))


def test_ranks_that_drift_apart_stop_before_anything_is_saved(on_two_ranks):
    of_ranks, folder = on_two_ranks
    for found in of_ranks:
        for case in ("drift", "drift at a save"):
            assert found[case].startswith(
                "RunError: The ranks' weights have drifted apart, in bias"
            )
    assert not list(folder.glob("checkpoints/*"))


def test_a_layer_that_starts_from_its_first_batch_is_the_same_on_all_ranks(on_two_ranks):
    first, second = on_two_ranks[0]
    np.testing.assert_array_equal(first["centred"], second["centred"])
