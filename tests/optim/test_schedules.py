"""Schedules, accumulation and early stopping, against swak's recorded runs and plain PyTorch."""

import json

import pytest
import torch
from torch.optim import lr_scheduler

import hpctrain.optim
from hpctrain import DistributedTrainer, InputError, TrainDataBase
from hpctrain.optim import LinearCosine, LinearExponential
from hpctrain.optim.factors import parse_schedule
from tests.ranks import on_ranks
from tests.support import shared
from tests.training import assert_close, flat, in_order, plain_loop, regression, small_net


class Line(TrainDataBase):
    def __init__(self, rows=10, slope=2.0, shift=1.0):
        self.x = torch.arange(rows, dtype=torch.float64)[:, None] / 4 - 1
        self.y = slope * self.x + shift

    @property
    def n(self):
        return len(self.x)

    def sample(self, batch_size, max_n=None):
        pieces = (values[:max_n].split(batch_size) for values in (self.x, self.y))
        return (((x,), y) for x, y in zip(*pieces, strict=True))

    def __call__(self, batch_size, step_freq=1, epoch=1):
        rows = self.adjust_n_for(batch_size, step_freq)
        return self.adjust_batches_for(batch_size, step_freq), self.sample(batch_size, rows)


@pytest.fixture(scope="module")
def oracle():
    return json.loads(shared("oracles/swak_schedules.json").read_text())


def zero_line():
    model = torch.nn.Linear(1, 1).double()
    torch.nn.utils.vector_to_parameters(torch.zeros(2).double(), model.parameters())
    return model


def replay(runs):
    found = []
    for run in runs:
        options, model, rates, ending = dict(run["options"]), zero_line(), [], []
        options |= {"epochs": options.pop("max_epochs"), "cb_freq": 1}
        options["max_n"] = run["expected"]["train_rows_evaluated"]
        trainer = DistributedTrainer(
            model, optimizer="sgd", lr=0.1, schedule=LinearExponential(options["warmup"], 0.8),
            step_callbacks=lambda _, lr, __, rates=rates: rates.append(lr), print_loss=False,
            train_callbacks=lambda *numbers, ending=ending: ending.extend(numbers[:4]), **options,
        )  # fmt: skip
        history = trainer.fit(Line(), run["test_data"] and Line(**run["test_data"]))
        found.append((rates, history, ending, flat(model)))
    return found


def test_factors(oracle):
    for case in oracle["schedules"]:
        factor = getattr(hpctrain.optim, case["kind"])(**case["params"])
        assert list(map(factor, oracle["steps"])) == pytest.approx(case["factors"], 1e-12, 1e-15)


def test_a_schedule_reads_numbers_as_an_optimizer_line_does():
    words = "plateau min_lr=1d-6 patience 1_000 cooldown=1e1 threshold=inf"
    expected = {"min_lr": 1e-6, "patience": 1000, "cooldown": 10, "threshold": float("inf")}
    assert parse_schedule(words) == ("plateau", expected)
    for bad in ("cosine cooldown=2.5", "cosine cooldown", "inverse power=2", "plateau factor=1"):
        with pytest.raises(InputError, match="must be a"):
            parse_schedule(bad)


def test_helpers_for_whole_updates(oracle):
    for case in oracle["adjust"]:
        data, arguments = Line(case["n"]), (case["batch_size"], case["step_freq"])
        assert data.adjust_n_for(*arguments) == case["adjust_n_for"]
        assert data.adjust_batches_for(*arguments) == case["adjust_batches_for"]


@pytest.mark.parametrize("ranks", [None, 3])
def test_recorded_runs(oracle, ranks):
    # swak clips after each accumulated batch, and we once. The next test covers that.
    runs = [run for run in oracle["runs"] if run["name"] != "accumulation_with_clipping"]
    found = on_ranks(ranks, replay, runs)[0] if ranks else replay(runs)
    for run, (rates, history, ending, weights) in zip(runs, found, strict=True):
        expected = run["expected"]
        assert_close(rates, expected["lr_of_each_optimizer_step"])
        assert_close(history["lr"], expected["history"]["lr"])
        assert_close(history["train_loss"], expected["history"]["train_loss"])
        assert_close(history["valid_loss"], expected["history"]["test_loss"] or float("nan"))
        names = ("last_epoch", "best_epoch", "best_loss", "max_epochs_reached")
        assert_close(ending, [expected[name] for name in names])
        assert_close(weights, [expected["final_weight"], expected["final_bias"]])


def test_accumulation_clips_once_and_equals_the_larger_batch():
    data, model, reference = regression(41), small_net(), small_net()
    settings = {"optimizer": "sgd", "lr": 0.1, "shuffle": False, "epochs": 2, "clip_grad": 0.2}
    DistributedTrainer(model, batch_size=3, step_freq=4, **settings).fit(data)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    assert_close(flat(model), plain_loop(reference, optimizer, in_order(data, 12, 2), clip=0.2))


def rates_of(**settings):
    rates = []
    trainer = DistributedTrainer(
        **{"model": small_net(), "optimizer": "sgd", "lr": 0.1, "epochs": 4} | settings,
        batch_size=20, step_callbacks=[lambda _, lr, __: rates.append(lr)],
    )  # fmt: skip
    trainer.fit(regression(40))
    return rates


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ({"schedule": "exponential gamma=0.5"}, [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125]),
        (
            {"schedule": "Inverse power = 1", "batch_step": True},
            [1, 1, *(1 / k for k in range(2, 8))],
        ),
        ({"schedule": LinearCosine(2, 2)}, [0.5, 1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]),
        ({"schedule": lambda o: lr_scheduler.StepLR(o, 2, 0.1)}, [1] * 4 + [0.1] * 4),
        # No epoch improves on the one before by 99%, so the rate halves after each.
        (
            {"schedule": "plateau factor=0.5 patience=0 threshold=0.99", "warmup": 2},
            [0.5, 1, 1, 1, 0.5, 0.5, 0.25, 0.25],
        ),
    ],
)
def test_when_schedules_step(settings, factors):
    assert rates_of(**settings) == pytest.approx([0.1 * factor for factor in factors])


def test_a_scheduler_object_steers_each_parameter_group():
    model = small_net()
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 1.0}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    scheduler = lr_scheduler.LambdaLR(optimizer, LinearExponential(2, 0.5))
    rates = rates_of(model=model, optimizer=optimizer, schedule=scheduler, epochs=2)
    assert rates == pytest.approx([0.05, 0.1, 0.05, 0.05])
    assert optimizer.param_groups[1]["lr"] == pytest.approx(0.25)


def test_a_scheduler_of_another_optimizer_is_refused():
    other = torch.optim.SGD(small_net().parameters())
    with pytest.raises(InputError, match="steers another optimizer"):
        rates_of(schedule=lr_scheduler.StepLR(other, 1))


@pytest.mark.parametrize("keep_best", ["memory", "disk"])
def test_patience_ends_with_the_best_weights_and_checkpoints_keep_the_last(keep_best, tmp_path):
    model, seen = small_net(), []
    x, y = regression()
    trainer = DistributedTrainer(
        model, lr=0.05, patience=3, keep_best=keep_best, out=tmp_path, report=False,
        epoch_callbacks=lambda *arguments: seen.append(flat(arguments[4])),
    )  # fmt: skip
    losses = trainer.fit((x, y), (x, y / 3))["valid_loss"]
    best = losses.index(min(losses))
    assert len(losses) == best + 4 < 100
    assert_close(flat(model), seen[best], 0)
    (last,) = (tmp_path / "checkpoints").iterdir()
    assert_close(flat(torch.load(last, weights_only=True)["model"]["weights"]), seen[-1], 0)


def test_rel_loss_tol_stops_at_the_first_epoch_below_it():
    losses = DistributedTrainer(rel_loss_tol=0.2, lr=0.01).fit(regression())["train_loss"]
    assert losses[-1] <= 0.2 * losses[0] < min(losses[:-1])
