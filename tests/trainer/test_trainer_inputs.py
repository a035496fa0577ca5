"""Data, losses and objects in the forms that people bring, against plain PyTorch."""

from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR, StepLR

from hpctrain import DistributedTrainer, InputError, TrainDataBase, load_model
from hpctrain.cli.main import main
from hpctrain.optim import DistributedOptimizer, LinearExponential
from tests.support import write_h5
from tests.tasks.test_losses import LABELS, SGD, X, Y, plain, plain_with_scalar_loss, trained
from tests.training import assert_close, fit_here, flags, flat, in_order, saved_weights, small_net


class Table(TrainDataBase):
    def __init__(self, wrap=lambda y: y):
        self.n, self.wrap = len(X), wrap

    def sample(self, batch_size, max_n=None):
        return [((x,), self.wrap(torch.tensor(y))) for x, y in in_order((X, Y), batch_size)]

    def __call__(self, batch_size, step_freq=1, epoch=1):
        return None, self.sample(batch_size)


class Yielding(Table):
    def __call__(self, batch_size, step_freq=1, epoch=1):
        yield from self.sample(batch_size)


class Uncounted(Table):
    def __init__(self):
        pass


def test_n_may_be_set_in_init():
    assert_close(trained(Table()), plain((X, Y), functional.mse_loss))


def test_lists_of_numbers_are_rows():
    trainer = DistributedTrainer(model := small_net(), **SGD)
    trainer.fit((X.tolist(), Y.tolist()))
    assert_close(flat(model), plain((X, Y), functional.mse_loss))
    assert_close(trainer.predict(X[:2].tolist()), model(torch.tensor(X[:2])).detach())


def test_a_target_may_be_a_dict():
    def loss(output, target):
        return functional.mse_loss(output, target["value"])

    trainer = DistributedTrainer(model := small_net(), loss=loss, **SGD)
    history = trainer.fit(data := Table(lambda y: {"value": y}), data)
    assert history["rows"] == [22, 22]
    assert_close(
        history["valid_loss"][-1], np.mean((model(torch.tensor(X)).detach().numpy() - Y) ** 2)
    )


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (partial(functional.mse_loss, reduction="sum"), Y),
        (partial(functional.huber_loss, delta=0.1), Y),
        (partial(functional.cross_entropy, weight=torch.tensor([1.0, 3.0]).double()), LABELS),
        (partial(functional.kl_div, reduction="sum"), np.exp(Y)),
        (nn.KLDivLoss(reduction="batchmean"), np.exp(Y)),
    ],
)
def test_options_of_torchs_losses_count(loss, target):
    assert_close(trained((X, target), loss=loss), plain_with_scalar_loss((X, target), loss))


def test_a_functional_classifier_loss_gives_accuracy():
    trainer = DistributedTrainer(loss=partial(functional.cross_entropy, label_smoothing=0.1), **SGD)
    history = trainer.fit((X, LABELS), (X, LABELS))
    assert_close(history["valid_accuracy"][-1], np.mean(trainer.predict(X).argmax(1) == LABELS))


Gaussian = namedtuple("Gaussian", "mean variance")


class Uncertain(nn.Linear):
    def forward(self, x):
        mean, spread = super().forward(x).chunk(2, 1)
        return Gaussian(mean, spread.exp())


def test_a_loss_gets_the_target_where_it_names_it():
    model, y = Uncertain(3, 4).double(), np.exp(Y)
    mean, variance = model(torch.tensor(X))
    found = DistributedTrainer(model, loss=nn.GaussianNLLLoss()).evaluate((X, y))["loss"]
    assert_close(found, functional.gaussian_nll_loss(mean, torch.tensor(y), variance).item())


def test_mixed_precision_keeps_the_form_of_the_output():
    seen = set()

    def loss(output, target):
        seen.add(output.variance.dtype)
        return (output.mean - target) ** 2

    DistributedTrainer(Uncertain(3, 4), loss=loss, precision="bfloat16").evaluate((X, Y))
    assert seen == {torch.float32}


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("narrow", [(X[:, :1], Y), (X, Y[:, :1])], ids=["inputs", "targets"])
def test_rows_of_another_shape_are_never_broadcast(narrow, standardize):
    trainer = DistributedTrainer(epochs=1, standardize=standardize)
    trainer.fit((X, Y))
    for use in (trainer.evaluate, trainer.fit, partial(trainer.fit, (X, Y))):
        with pytest.raises(InputError, match=r"rows of shape \[\[.]], and the data has \[\[1]]"):
            use(narrow)


def rates(model=None, **settings):
    trainer = DistributedTrainer(model or small_net(), **SGD | {"epochs": 3} | settings)
    return trainer.fit((X, Y))["lr"]


def test_lr_reaches_a_partial_optimizer_that_has_none():
    assert rates(optimizer=partial(torch.optim.Adam, weight_decay=0.1)) == [0.1] * 3
    assert rates(optimizer=partial(torch.optim.Adam, lr=0.2)) == [0.2] * 3


def test_schedules_as_a_class_a_list_or_around_a_wrapped_optimizer():
    assert_close(rates(schedule=LinearExponential), [0.1, 0.095, 0.09025])
    model = small_net()
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    both = [ExponentialLR(optimizer, 0.5), StepLR(optimizer, 2)]
    assert_close(rates(model, optimizer=optimizer, schedule=both), [0.1, 0.05, 0.0025])


def test_one_cycle_goes_on_after_a_resume(tmp_path):
    schedule = partial(OneCycleLR, max_lr=0.1, total_steps=15)
    settings = {"schedule": schedule, "batch_step": True, "out": tmp_path, "report": False}
    rates(epochs=1, optimizer="adam", **settings)
    scheduler = schedule(optimizer := torch.optim.Adam(small_net().parameters()))
    expected = [
        (optimizer.step(), scheduler.step(), *scheduler.get_last_lr())[2] for _ in range(15)
    ]
    assert_close(rates(optimizer="adam", **settings), expected[4::5])


def test_model_args_take_tuples_and_numpys_numbers():
    def make(shape):
        return nn.Linear(*shape)

    trainer = DistributedTrainer(make, model_args={"shape": (np.int64(3), 2)}, epochs=1)
    trainer.fit((X, Y))
    assert trainer.model.weight.shape == (2, 3)


def compiled_net():
    return torch.compile(small_net(), backend="aot_eager")


@pytest.mark.slow
def test_a_compiled_model_resumes_loads_as_a_plain_one_and_exports(tmp_path):
    settings = SGD | {"model": f"{__name__}:compiled_net", "out": tmp_path, "report": False}
    for epochs in (1, 2):
        DistributedTrainer(**settings | {"epochs": epochs}).fit((X, Y))
    assert_close(flat(load_model(tmp_path, small_net())), plain((X, Y), functional.mse_loss))
    assert main(["export", *flags(run=tmp_path, format="torchscript", out=tmp_path / "m.pt")]) == 0


def test_hidden_none_is_a_linear_model(tmp_path):
    path = write_h5(tmp_path / "data.h5", x=X, y=Y)
    fit_here(train=path, out=tmp_path / "run", hidden="none", epochs=1)
    assert len(saved_weights(tmp_path / "run")) == 3 * 2 + 2


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (Uncounted(), {}, "needs n"),
        (Yielding(), {}, "must return .the number of batches"),
        (X, {}, r"as in fit\(\(x, y\)\)"),
        ((X, LABELS.astype(str)), {}, "convert text"),
        ((X, Y), {"loss": lambda o, y: (o - y, o + y)}, r"returns \(Tensor, Tensor\)"),
        ((X, Y), {"loss": lambda o, y: {"all": (o - y).sum()}}, r"returns \(dict\)"),
        ((X, Y), {"loss": lambda o, y, w: o - y}, r"takes \(o, y, w\)"),
        ((X, LABELS), {"model": nn.Linear(3, 1), "loss": lambda o, y: o - y}, "has shape"),
        ((X, LABELS), {"loss": nn.NLLLoss()}, "The mlp gives logits"),
        ((X, Y[:, 0]), {"model": Squeezing(3, 1), "batch_size": 7}, "give squeeze its axis"),
        ((X, X), {"model": nn.BatchNorm1d(3), "batch_size": 7}, "BatchNorm.*Set drop_last"),
        ((X, Y), {"schedule": StepLR}, "makes no scheduler.*step_size"),
        ((X, Y), {"schedule": lambda step: 0.5**step}, "makes no scheduler"),
        ((X, Y), {"schedule": {"name": "cosine"}}, "There is no schedule"),
        ((X, Y), {"epoch_callbacks": "print"}, "must be functions"),
        ((X, Y), {"model": small_net, "model_args": {"seed": print}}, "takes plain values"),
    ],
)
def test_what_cannot_work_gets_a_message(data, settings, message):
    with pytest.raises(InputError, match=message):
        DistributedTrainer(**SGD | settings).fit(data)


def test_init_from_is_not_ignored_before_fit():
    with pytest.raises(InputError, match="Call fit, or use restore"):
        DistributedTrainer(small_net(), init_from="earlier").predict(X)


def test_the_wrapper_wants_named_parameters():
    model = small_net()
    with pytest.raises(InputError, match="named_parameters"):
        DistributedOptimizer(torch.optim.Adam(model.parameters()), model.parameters())
