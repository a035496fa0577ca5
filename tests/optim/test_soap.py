"""soap against a library's SOAP, against a plain loop on 1 and 3 ranks, and through resumes."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer
from hpctrain.base.errors import InputError
from hpctrain.builders.exchanges import _pays_to_divide
from hpctrain.distributed.group import Group
from hpctrain.distributed.startup import join
from hpctrain.optim.soap import Soap
from hpctrain.workflows import fitting
from tests.ranks import on_ranks
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net

# The keywords that leave out all that is not in the paper.
AS_IN_THE_PAPER = {
    "nesterov": 0, "norm_beta": 1, "width": 0, "sample": 1, "ramp": 0, "turn_squares": False,
    "join_bias": False,
}  # fmt: skip
DATA = regression(44)
SETTINGS = {"batch_size": 6, "shuffle": False, "epochs": 2, "print_loss": False, "report": False}


class Awkward(nn.Module):
    """Has covariances without full rank, and weights that are complex, frozen or unused.

    The gradient of the bias before the norm is nothing but rounding, and the two rows of that of
    the softmax's layer are each other's negatives.
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.unused = nn.Linear(3, 96), nn.Linear(4, 4)
        self.convolutions = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.norm, self.frozen = nn.InstanceNorm2d(16), nn.Linear(96, 96).requires_grad_(False)
        self.wide, self.choice, self.last = nn.Linear(96, 96), nn.Linear(96, 2), nn.Linear(2, 2)
        self.double().convolutions.to(memory_format=torch.channels_last)
        self.last.weight.requires_grad_(False)  # and yet it has the state of its bias
        self.phases = nn.Parameter(torch.randn(16, 2, 3, dtype=torch.complex128))

    def forward(self, x):
        x = self.convolutions[0](self.first(x).tanh().view(-1, 16, 2, 3)).tanh()
        real, imaginary = torch.view_as_real(self.phases).unbind(-1)
        x = (self.norm(self.convolutions[1](x)) * real + imaginary).flatten(1)
        return self.last(self.choice(self.wide(self.frozen(x)).tanh()).softmax(1))


def stepped(optimizer, gradients):
    parameters = optimizer.param_groups[0]["params"]
    for some in gradients:
        for parameter, gradient in zip(parameters, some, strict=True):
            parameter.grad = gradient
        optimizer.step()
    return flat(dict(enumerate(parameters)))


def ones(*shapes, dtype=torch.float64):
    return [nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in shapes]


def random_gradients(parameters, steps):
    torch.manual_seed(0)
    return [[torch.randn_like(parameter) for parameter in parameters] for _ in range(steps)]


@pytest.mark.slow
def test_it_follows_the_paper_as_a_library_has_it():
    library = pytest.importorskip("pytorch_optimizer")
    shapes = (6, 6), (6, 6), (5, 7), (3, 12, 11), (4, 30), (4,)
    gradients = random_gradients(ones(*shapes), 34)
    common = {"lr": 0.01, "betas": (0.9, 0.95), "shampoo_beta": 0.9, "weight_decay": 0.0}
    common["eps"] = 1e-14
    theirs = library.SOAP(
        ones(*shapes), **common, precondition_frequency=8, max_precondition_dim=20,
        precondition_1d=True,
    )  # fmt: skip
    # The library spends its first gradient on its first bases. Ours begin as the identity.
    stepped(theirs, [[torch.zeros_like(one) for one in gradients[0]]])
    for state in theirs.state.values():
        state["Q"] = [torch.eye(len(q), dtype=q.dtype) if len(q) else q for q in state["Q"]]
    expected = stepped(theirs, gradients)

    def ours(max_side):
        options = common | AS_IN_THE_PAPER | {"refresh": 8, "max_side": max_side}
        return stepped(Soap(ones(*shapes), **options), gradients)

    assert_close(ours(20), expected, 2e-5)  # The library's QR is in float32.
    assert np.abs(ours(0) - expected).max() > 0.01, "the rotation must matter"


def test_without_rotation_it_is_adamw():
    gradients = random_gradients(ones((3, 4), ()), 10)
    common = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.5}
    ours = Soap(ones((3, 4), ()), **common, **AS_IN_THE_PAPER, max_side=0)
    theirs = torch.optim.AdamW(ones((3, 4), ()), **common)
    assert_close(stepped(ours, gradients), stepped(theirs, gradients))


def test_stacked_tensors_move_as_each_does_alone_also_if_some_miss_steps():
    gradients = random_gradients(ones(*[(5, 4)] * 3), 20)
    for step, number in (0, 0), (5, 1), (6, 1), (9, 2):
        gradients[step][number] = None
    alone = [stepped(Soap(ones((5, 4))), [[some[n]] for some in gradients]) for n in range(3)]
    assert_close(stepped(Soap(ones(*[(5, 4)] * 3)), gradients), np.concatenate(alone), 1e-8)


def test_a_complex_weight_moves_as_its_pairs_do():
    weights = [nn.Parameter(torch.full((4, 3), 1 + 1j, dtype=torch.complex128))]
    gradients = random_gradients(weights, 10)
    pairs = [[torch.view_as_real(one)] for (one,) in gradients]
    assert_close(stepped(Soap(weights), gradients), stepped(Soap(ones((4, 3, 2))), pairs))


def test_a_bias_moves_as_one_more_column_of_its_weight():
    gradients = random_gradients(ones((4, 3), (4,)), 10)
    columns = [[torch.column_stack(pair)] for pair in gradients]
    stepped(Soap(apart := ones((4, 3), (4,))), gradients)
    assert_close(torch.column_stack(apart).detach().flatten(), stepped(Soap(ones((4, 4))), columns))


def test_the_scale_of_the_loss_does_not_matter_and_zeros_move_nothing():
    gradients = random_gradients(ones((5, 4)), 10)
    small, same, zero = (
        stepped(Soap(ones((5, 4))), [[scale * one] for (one,) in gradients])
        for scale in (1e-4, 1, 0)
    )
    assert_close(small, same, 1e-6)
    assert (zero == 1).all()


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e12, 1e25])
def test_a_loss_in_any_units_trains_alike_in_float32(scale):
    gradients = random_gradients(ones((5, 4), dtype=torch.float32), 10)
    found, expected = (
        stepped(Soap(ones((5, 4), dtype=torch.float32)), [[by * one] for (one,) in gradients])
        for by in (scale, 1)
    )
    assert_close(found, expected, 1e-2)
    assert np.abs(expected - 1).max() > 0.1


def test_weights_that_never_have_a_gradient_stay_where_they_are():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 4, padding_idx=2), nn.Linear(4, 4))
    model[1].weight.register_hook(torch.tril)
    start = [one.detach().clone() for one in model.parameters()]
    optimizer, tokens = Soap(model.parameters()), torch.arange(6)
    for _ in range(40):
        optimizer.zero_grad()
        (model(tokens) - tokens[:, None]).square().mean().backward()
        optimizer.step()
    table, weight, _ = (
        now != before for now, before in zip(model.parameters(), start, strict=True)
    )
    assert table.all(1).tolist() == [True, True, False, True, True, True] and not table[2].any()
    assert torch.equal(weight, torch.ones(4, 4, dtype=torch.bool).tril())


@pytest.mark.parametrize(
    ("given", "rate"),
    [({}, 0.05), ({"lr": 0.001}, 0.001), ({"optimizer": "soap lr=0.2"}, 0.2)],
)
def test_soap_has_its_own_rate_unless_one_is_given(given, rate, tmp_path, caplog):
    data, settings = (torch.ones(4, 2), torch.ones(4, 1)), {"epochs": 1, "optimizer": "soap"}
    assert DistributedTrainer(**settings | given, out=tmp_path).fit(data)["lr"] == [rate]
    assert DistributedTrainer(**settings, init_from=tmp_path).fit(data)["lr"] == [0.001]
    assert "no effect" not in caplog.text


def test_the_high_default_rate_asks_for_a_schedule(capsys):
    data, settings = (torch.ones(40, 2), torch.ones(40, 1)), {"epochs": 4, "batch_size": 2}
    DistributedTrainer(optimizer="soap", **settings).fit(data)
    printed = capsys.readouterr()
    assert "Optimizer: soap lr=0.05" in printed.out and "--warmup 4." in printed.err
    advised = {"schedule": "cosine cooldown=all", "batch_step": True, "warmup": 4}
    DistributedTrainer(optimizer="soap", **settings, **advised).fit(data)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("optimizer", "learns"), [("adam", False), ("adam eps=1e-30", True), ("soap", True)]
)
def test_a_tiny_loss_is_learned_or_warned_of(optimizer, learns, capsys):
    settings = SETTINGS | {"optimizer": optimizer, "lr": 0.01, "epochs": 5}
    trainer = DistributedTrainer(small_net(), loss=lambda x, y: 1e-14 * (x - y) ** 2, **settings)
    first, *_, last = trainer.fit(DATA)["train_loss"]
    assert (last < 0.9 * first) == learns
    assert ("will hardly learn" in capsys.readouterr().err) != learns


def test_long_axes_get_no_basis():
    optimizer = Soap(parameters := ones((2000, 40), (300,), (300, 2), (0, 3), dtype=torch.float32))
    stepped(optimizer, random_gradients(parameters, 2))
    bases = [v for state in optimizer.state.values() for k, v in state.items() if "basis" in k]
    assert [len(basis) for basis in bases] == [40, 2]


def test_a_state_that_is_loaded_keeps_its_digits_beside_weights_in_bfloat16():
    first = Soap(parameters := ones((5, 4), (5, 4), dtype=torch.bfloat16))
    gradients = random_gradients(parameters, 12)
    stepped(first, gradients[:5])
    second = Soap(copy.deepcopy(parameters))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    np.testing.assert_array_equal(stepped(second, gradients[5:]), stepped(first, gradients[5:]))


def trained(model, data=DATA, **settings):
    DistributedTrainer(model, **{"optimizer": "soap lr=0.01"} | SETTINGS | settings).fit(data)
    return flat(model)


def plain(**options):
    model = Awkward()
    return plain_loop(model, Soap(model.parameters(), lr=0.01), in_order(DATA, 6, 2), **options)


LIKE_THE_PLAIN_LOOP = {
    "whole": {"shard_optimizer": False},
    "divided": {"shard_optimizer": True, "clip_grad": 0.5},
    "tiny loss": {"shard_optimizer": True, "loss": lambda x, y: 2.0**-50 * (x - y).square()},
    "called back": {
        "shard_optimizer": True, "bucket_size": "64KiB", "epoch_callbacks": lambda *_: None,
    },
}  # fmt: skip
SLICED = {
    "slices": 3,
    "batch_size": 15,
    "epochs": 3,
    "shard_optimizer": True,
    "ema": 0.9,
    "clip_grad": 0.5,
}


def run_everything(folder, resumes):
    found = {name: trained(Awkward(), **more) for name, more in LIKE_THE_PLAIN_LOOP.items()}
    found["sliced"] = trained(Awkward(), **SLICED)

    optimizer, held = Soap((model := Awkward()).parameters()), []
    count = lambda _: held.append(len(optimizer.state))  # noqa: E731
    trained(model, optimizer=optimizer, epochs=1, shard_optimizer=True, after_update=count)
    found["held"] = held[-1], len(optimizer.state)

    with pytest.MonkeyPatch.context() as patch:
        for name, least in ("gathered", fitting.LARGE_BYTES), ("in shares", 0):
            patch.setattr(fitting, "LARGE_BYTES", least)
            for epochs in resumes:
                found[name] = trained(Awkward(), **SLICED | {"epochs": epochs}, out=folder / name)
    found["has shares"] = join().size > 1 and any((folder / "in shares").glob("shares/*"))
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Two runs go from 1 rank to 3, are resumed on 3, and end on 1."""
    folder = tmp_path_factory.mktemp("soap")
    alone = run_everything(folder, [1])
    together = on_ranks(3, run_everything, folder, [2, 3])
    for name in "gathered", "in shares":
        alone[name] = trained(Awkward(), **SLICED | {"epochs": 4}, out=folder / name)
    return [alone, *together]


@pytest.mark.main_on_ranks
@pytest.mark.parametrize("name", LIKE_THE_PLAIN_LOOP)
def test_1_and_3_ranks_take_the_steps_of_a_plain_loop(results, name):
    expected = plain(clip=LIKE_THE_PLAIN_LOOP[name].get("clip_grad"))
    for result in results:
        assert_close(result[name], expected, 1e-8)


@pytest.mark.main_on_ranks
def test_slices_give_the_same_bits_on_1_and_3_ranks(results):
    for result in results[1:]:
        np.testing.assert_array_equal(result["sliced"], results[0]["sliced"])


@pytest.mark.main_on_ranks
@pytest.mark.parametrize("name", ["gathered", "in shares"])
def test_a_run_resumes_exactly_on_other_ranks(results, name):
    assert results[1]["has shares"]
    np.testing.assert_array_equal(results[1][name], results[0]["sliced"])
    np.testing.assert_array_equal(results[0][name], trained(Awkward(), **SLICED | {"epochs": 4}))


@pytest.mark.main_on_ranks
def test_ranks_divide_the_state_and_give_it_back_whole(results):
    (everything, _), *others = (result["held"] for result in results)
    assert sum(held for held, _ in others) == everything == 9
    assert all(held and given_back == everything for held, given_back in others)


def test_auto_divides_only_where_the_work_outweighs_the_exchange():
    def pays(*shapes):
        group, parameters = Group(), ones(*shapes, dtype=torch.float32)
        group.size = 2
        return _pays_to_divide(parameters, [Soap(parameters)], group)

    assert pays(*[(512, 512)] * 2)
    assert not pays((512, 512), (512,))
    assert not pays(*[(64, 64)] * 4)


@pytest.mark.parametrize("precision", [None, "bfloat16", "float16"])
def test_its_defaults_beat_adam_on_a_smooth_fit(precision):
    data = [values.astype(np.float32) for values in regression(256)]
    settings = {"batch_size": 32, "epochs": 10, "schedule": "cosine cooldown=all"}
    settings |= {"batch_step": True, "precision": precision, "print_loss": False}

    def last_loss(optimizer):
        trainer = DistributedTrainer(small_net().float(), optimizer=optimizer, **settings)
        return trainer.fit(tuple(data))["train_loss"][-1]

    assert last_loss("soap") < last_loss("adam lr=0.05") / 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"shard_model": "wide"}, "cannot go with soap"),
        ({"optimizer": "soap refresh=0"}, "refresh"),
        (
            {
                "optimizer": ["soap", partial(torch.optim.SGD, lr=0.1)],
                "optimizer_of": {"wide": 1, "*": 2},
                "shard_optimizer": True,
            },
            "needs soap alone",
        ),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(InputError, match=words):
        trained(Awkward(), **settings)
