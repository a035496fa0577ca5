"""Losses and metrics mean what they say: their units, their means, and their sums over parts."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from hpctrain import DistributedTrainer, InputError
from hpctrain.runs import upgrade
from tests.ranks import caught, on_ranks
from tests.support import write_h5

QUIET = {"print_loss": False, "shuffle": False, "epochs": 1}
SPLIT = QUIET | {"optimizer": "sgd lr=1", "batch_size": 4, "step_freq": 2}
DRAW = np.random.default_rng(3)
X = torch.tensor(DRAW.normal(size=(8, 5, 3)))
LABELS = torch.tensor(DRAW.integers(4, size=(8, 5)))
LABELS[torch.arange(5) >= torch.tensor([5, 4, 5, 1, 0, 0, 2, 0])[:, None]] = -100


def tagger():
    torch.manual_seed(1)
    return nn.Linear(3, 4).double()


def token_mean(scores, labels):
    return functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


def assert_one_plain_step(model):
    plain = tagger()
    token_mean(plain(X), LABELS).backward()
    torch.testing.assert_close(model.weight, plain.weight - plain.weight.grad)


@pytest.mark.parametrize("grid_axes", [[], [-1]])
def test_r2_is_from_each_components_mean_and_no_headline_pools_units(grid_axes, tmp_path, capsys):
    fields = {
        "z": np.array([[9000.0], [100.0]]) + 50 * DRAW.normal(size=(20, 2, 3)),
        "q": 1e-3 * DRAW.normal(size=(20, 2, 3)),
    }
    data, names = write_h5(tmp_path / "data.h5", **fields), list(fields)
    trainer = DistributedTrainer(
        inputs=names, targets=names, window=[1, 1], grid_axes=grid_axes, epochs=1, dtype="float64"
    )
    history, expected = trainer.fit(data, data), []
    for (name, values), predicted in zip(fields.items(), trainer.predict(data), strict=True):
        true = values[1:]
        spread = true.var((0, 2) if grid_axes else 0).mean()
        expected.append(1 - np.square(predicted[:19, 0] - true).mean() / spread)
        assert history[f"valid_r2/{name}"][-1] == pytest.approx(expected[-1])
    assert history["valid_r2"][-1] == pytest.approx(np.mean(expected))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "Validation RMSE" in line] == names


@pytest.mark.parametrize(("frames", "rollout"), [(1, 1), (1, 3), (2, 2)])
def test_a_users_loss_is_in_original_units(frames, rollout, tmp_path):
    data = write_h5(tmp_path / "data.h5", n=DRAW.poisson(40, size=(20, 3)).astype(float))
    settings = {"inputs": "n", "targets": "n", "window": [2, frames], "rollout": rollout}

    def loss(output, target):
        assert target.equal(target.round())
        return (output - target).abs()

    history = DistributedTrainer(loss=loss, dtype="float64", **settings, **QUIET).fit(data, data)
    assert history["valid_loss"] == pytest.approx(history["valid_mae"])


def test_a_model_of_an_earlier_release_keeps_its_loss_in_scaled_units(tmp_path):
    x, y = DRAW.normal(size=(16, 1)), 300 + 20 * DRAW.normal(size=(16, 1))
    (code := tmp_path / "own.py").write_text("def loss(a, b):\n    return (a - b).abs()\n")
    out = tmp_path / "run"
    DistributedTrainer(loss=f"{code}:loss", out=out, report=False, **QUIET).fit((x, y))
    scores = DistributedTrainer.restore(out).evaluate((x, y))
    assert scores["loss"] == pytest.approx(scores["mae"], 1e-4)

    saved = torch.load(out / "model.pt", weights_only=True)
    del saved["has_former_scoring"]
    assert upgrade.model(saved | {"format": 2})["has_former_scoring"]
    former = DistributedTrainer.restore(out)
    former._scaled.has_former_scoring = True
    assert former.evaluate((x, y))["loss"] == pytest.approx(scores["mae"] / y.std(ddof=1), 1e-4)


def test_an_output_that_cannot_have_its_targets_units_is_refused():
    trainer = DistributedTrainer(
        nn.Linear(3, 4).double(), loss=lambda a, b: a.sum(1) - b.sum(1), standardize=True, **QUIET
    )
    with pytest.raises(InputError, match="output 1 is scaled like its target"):
        trainer.fit((X[:, 0], X[:, 1]))


@pytest.mark.parametrize(
    "code",
    [{"loss": token_mean}, {"objective": lambda model, b: token_mean(model(b["x"]), b["y"])}],
)
def test_a_mean_over_tokens_is_refused_only_where_batches_are_split(code):
    # In the second order, the mean over two rows without labels is NaN.
    for rows in ([0, 1, 2, 3, 3, 6, 6, 3], [0, 1, 2, 3, 4, 5, 6, 7]):
        with pytest.raises(InputError, match="no mean over the rows"):
            DistributedTrainer(tagger(), **code, **SPLIT).fit((X, LABELS[rows]))
    DistributedTrainer(model := tagger(), **code, **SPLIT | {"batch_size": 8, "step_freq": 1}).fit(
        (X, LABELS)
    )
    assert_one_plain_step(model)


@pytest.mark.parametrize("kind", [torch.as_tensor, int])
def test_a_mean_with_its_count_gives_the_update_of_the_whole_batch(kind):
    def objective(model, batch):
        return token_mean(model(batch["x"]), batch["y"]), kind((batch["y"] >= 0).sum())

    settings = SPLIT | {"batch_size": 2, "step_freq": 4}  # One part has no label at all.
    DistributedTrainer(model := tagger(), objective=objective, **settings).fit((X, LABELS))
    assert_one_plain_step(model)


@pytest.mark.parametrize(
    "layer", [nn.Dropout(), nn.BatchNorm1d(5), nn.BatchNorm1d(5, track_running_stats=False)]
)
@pytest.mark.parametrize("noise", [0, 1])
def test_means_over_rows_are_not_refused_for_chance_or_batch_statistics(layer, noise):
    def objective(model, batch):
        x = batch["x"] + torch.randn_like(batch["x"]) if noise else batch["x"]
        return model(x).square().mean()

    model = nn.Sequential(layer, tagger()).double()
    history = DistributedTrainer(model, objective=objective, **SPLIT).fit((X, LABELS))
    assert np.isfinite(history["train_loss"]).all()


def test_only_the_loss_of_a_models_dict_is_minimized():
    def objective(model, batch):
        logits = model(batch["x"])
        return {"loss": token_mean(logits, batch["y"]), "logits": logits, "cache": None}

    settings = QUIET | {"optimizer": "sgd lr=1"}
    DistributedTrainer(model := tagger(), objective=objective, **settings).fit((X, LABELS))
    assert_one_plain_step(model)

    def with_penalty(model, batch):
        return objective(model, batch) | {"penalty": model.weight.square().sum()}

    with pytest.raises(InputError, match="Name penalty in loss_weights"):
        DistributedTrainer(tagger(), objective=with_penalty, **settings).fit((X, LABELS))


def test_a_users_loss_on_values_beyond_float32_is_refused():
    trainer = DistributedTrainer(loss=lambda a, b: (a - b).abs(), **QUIET)
    with pytest.raises(InputError, match="set dtype to float64"):
        trainer.fit((X.numpy(), 1e-46 * X.numpy()))


def test_a_batch_of_empty_rows_changes_nothing(tmp_path):
    x, weights = DRAW.normal(size=(7, 2)), []
    for name, counts in (("some", [4, 1, 0, 0, 1, 1]), ("none", [4, 1, 1, 1])):
        data = write_h5(tmp_path / f"{name}.h5", x=x, y=x[:, 1:], n=np.array(counts))
        settings = {"lengths": {"x": "n", "y": "n"}, "concatenate": ["x", "y"], "batch_size": 2}
        trainer = DistributedTrainer(**settings, **QUIET)
        trainer.fit(data, data)
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights)


def refusal_of_a_mean_over_tokens():
    trainer = DistributedTrainer(tagger(), loss=token_mean, batch_size=8, **QUIET)
    return caught(lambda: trainer.fit((X, LABELS[[0, 1, 2, 3, 3, 6, 6, 3]])))


def test_all_ranks_refuse_a_mean_over_tokens():
    for message in on_ranks(2, refusal_of_a_mean_over_tokens):
        assert "no mean over the rows" in message
