"""Digits, masks and padding on the way from the data to the loss."""

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import DistributedTrainer, InputError, load_model
from hpctrain.cli.main import main
from tests.ranks import on_ranks
from tests.support import write_h5
from tests.training import assert_close, fit_here, flags, regression, small_net, summary

SIGNAL = np.random.default_rng(0).normal(size=(256, 1))
LINE = {"hidden": [4], "activation": "linear", "lr": 0.02, "epochs": 25, "print_loss": False}
OFFSETS = {
    "a time stamp": (1e9 + SIGNAL, 2 * SIGNAL),
    "a time stamp in whole numbers": (10**12 + (1000 * SIGNAL).astype(int), 2 * SIGNAL),
    "a total energy": (SIGNAL, -1e5 + 0.005 * SIGNAL),
}


@pytest.mark.parametrize("case", OFFSETS)
def test_a_small_signal_on_a_large_offset_is_learned_in_float32(case, tmp_path, capsys):
    x, y = OFFSETS[case]
    data, run = write_h5(tmp_path / "data.h5", x=x, y=y), tmp_path / "run"
    fit_here(train=data, valid=write_h5(tmp_path / "valid.h5", x=x[:99], y=y[:99]), out=run, **LINE)
    assert main(["predict", *flags(run=run, data=data, out=tmp_path / "out.h5")]) == 0
    with h5py.File(tmp_path / "out.h5") as file:
        errors = file["prediction"][:] - y
    assert np.sqrt(np.square(errors).mean()) < 0.01 * y.std()
    true_rmse = np.sqrt(np.square(errors[:99]).mean())
    assert summary(run)["valid_rmse"] == pytest.approx(true_rmse, rel=0.01, abs=1e-6 * y.std())
    inputs = torch.from_numpy(x.astype("float32") if x is SIGNAL else x)
    loaded = load_model(run)(inputs).detach().numpy()
    assert np.abs(loaded - y - errors).max() < 1e-4 * y.std()
    assert "float64" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "data", [*OFFSETS.values(), (SIGNAL, 1e-46 * SIGNAL), (1e44 * SIGNAL, SIGNAL)]
)
def test_data_that_an_unscaled_model_would_lose_is_refused(data):
    x, y = data
    with pytest.raises(InputError, match=r"round its variation away.*dtype to float64"):
        DistributedTrainer(nn.Linear(1, 1), epochs=1).fit((x.astype(float), y))


def test_rounding_that_does_no_harm_is_let_be(capsys):
    profiles = np.tanh(np.linspace(-12, 0, 5) + SIGNAL), np.exp(-(np.arange(5) ** 4) + SIGNAL)
    DistributedTrainer(nn.Linear(5, 5), epochs=1).fit(profiles)
    bursts = 1.7e9 + np.arange(256.0) + 1e6 * (np.arange(256) // 64)  # close only at the start
    DistributedTrainer(nn.Linear(1, 1), epochs=1, lr=0, shuffle=False).fit(
        (bursts[:, None], SIGNAL)
    )
    assert "float64" not in capsys.readouterr().err


def refusals_of_lost_digits():
    found = []
    for per_rank in (False, True):
        with pytest.raises(InputError) as refusal:
            DistributedTrainer(nn.Linear(1, 1), per_rank=per_rank).fit(OFFSETS["a time stamp"])
        found.append(str(refusal.value))
    return found


def test_all_ranks_refuse_lost_digits_together():
    for messages in on_ranks(2, refusals_of_lost_digits):
        assert all("input 'x' is too large, too small or too close" in one for one in messages)


def test_metrics_are_against_the_true_values_and_not_rounded_ones():
    x, y = OFFSETS["a total energy"]
    model = nn.Linear(1, 1).requires_grad_(False)
    model.weight.zero_(), model.bias.fill_(-1e5)
    found = DistributedTrainer(model).evaluate((x, y))
    assert_close(found["rmse"], np.sqrt(np.square(y + 1e5).mean()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["torchscript", "pt2", "onnx"])
@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_an_export_keeps_the_digits_and_the_range_of_the_run(kind, tmp_path, capsys):
    x, y = np.hstack([1e9 + SIGNAL, 1e44 * SIGNAL]), np.hstack([1e-46 * SIGNAL, SIGNAL - 1e7])
    fit_here(train=write_h5(tmp_path / "data.h5", x=x, y=y), out=tmp_path / "run", **LINE)
    out = tmp_path / "model.pt2"
    assert main(["export", *flags(run=tmp_path / "run", format=kind, out=out)]) == 0
    assert "x: float64 [rows, 2]\n  prediction: float64" in capsys.readouterr().out
    if kind == "onnx":
        import onnxruntime

        (predicted,) = onnxruntime.InferenceSession(out).run(None, {"x": x})
    else:
        model = torch.export.load(out).module() if kind == "pt2" else torch.jit.load(out)
        predicted = model(torch.from_numpy(x)).detach().numpy()
    assert (np.abs(predicted - y) < 0.05 * y.std(0)).all()


@pytest.mark.parametrize("case", ["a time stamp", "a total energy"])
def test_an_export_in_float32_that_rounds_the_signal_away_is_refused(case, tmp_path, capsys):
    runs = [tmp_path / "a", tmp_path / "b"]
    for seed, run in enumerate(runs):
        DistributedTrainer(out=run, epochs=1, seed=seed, report=False).fit(OFFSETS[case])
    for run in (runs[0], runs):
        words = ["export", *flags(run=run, format="torchscript", out=tmp_path / "out.pt")]
        assert main([*words, "--dtype", "float32"]) == 2
        assert "Try --dtype float64" in capsys.readouterr().err
        assert main([*words, "--dtype", "float64"]) == main(words) == 0


class Rows(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: {"x": x, "y": y}, Rows])
@pytest.mark.parametrize("dtype", [float, "int16"])
def test_masked_values_are_missing(form, dtype):
    x, y = regression()
    y = np.ma.masked_equal(np.where(x[:, :2] > 0.5, -9999, 5 * y).astype(dtype), -9999)
    model = small_net()
    expected = ((y - model(torch.from_numpy(x)).detach().numpy()) ** 2).mean()
    history = DistributedTrainer(model, nan_as_missing=True, epochs=1).fit(form(x, y))
    assert_close(history["train_loss"], [expected])


class Level(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.level = steps, nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, u):
        return self.level * torch.ones_like(u[:, : self.steps])


def trajectories(folder, *cells):
    runs = [5 + np.random.default_rng(n).normal(size=(10, n)) for n in cells]
    return runs, [write_h5(folder / f"run{u.shape[1]}.h5", u=u) for u in runs]


@pytest.mark.parametrize("steps", [1, 2])
def test_the_padding_of_a_window_has_no_weight(steps, tmp_path):
    runs, files = trajectories(tmp_path, 2, 6)
    targets = [u[first : first + steps].ravel() for u in runs for first in range(2, 11 - steps)]
    settings = {"inputs": "u", "targets": "u", "window": [2, steps], "pad": "u", "epochs": 1}
    history = DistributedTrainer(Level(steps), **settings).fit(files)
    assert_close(history["train_loss"], [np.square(np.concatenate(targets) - 1).mean()])


def test_other_windows_are_padded_to_the_length_in_training(tmp_path):
    _, files = trajectories(tmp_path, 3, 6, 4)
    trainer = DistributedTrainer(inputs="u", targets="u", window=[2, 1], pad="u", epochs=1)
    history = trainer.fit(files[:2], files[2])
    assert trainer.evaluate(files[2])["rmse"] == pytest.approx(history["valid_rmse"][0])
    assert trainer.predict(files[2]).shape == (9, 1, 6)


@pytest.mark.parametrize("labels", [[0, 1], [-1, 1], [0, 1, 2], [0.1, 0.9]])
def test_a_users_loss_gets_labels_as_they_are_stored(labels):
    seen = set()

    def loss(output, target):
        seen.update(target.flatten().tolist())
        return (output - target).square()

    y = np.resize(np.array(labels, float), (40, 1))
    DistributedTrainer(loss=loss, epochs=1, dtype="float64").fit((regression()[0], y))
    assert seen == set(labels)


@pytest.mark.parametrize("y", [60 + (9 * SIGNAL).round(), 0.9 + 1e-4 * SIGNAL])
def test_values_far_from_zero_are_learned_with_a_users_loss(y):
    trainer = DistributedTrainer(loss=lambda output, target: (output - target) ** 2, **LINE)
    assert trainer.fit((SIGNAL, y), (SIGNAL, y))["valid_r2"][-1] > 0.99


@pytest.mark.parametrize(("size", "dtype"), [(1e-46, "f8"), (1e44, "f8"), (9e37, "f4")])
def test_values_at_and_beyond_the_ends_of_float32_are_learned(size, dtype, tmp_path):
    x, y = ((size * values).astype(dtype) for values in (SIGNAL, -SIGNAL))
    history = DistributedTrainer(out=tmp_path, report=False, **LINE).fit((x, y), (x, y))
    errors = DistributedTrainer.restore(tmp_path).predict(x) / size + SIGNAL
    assert np.abs(errors).max() < 0.05
    assert history["valid_rmse"][-1] / size == pytest.approx(np.sqrt(np.square(errors).mean()), 0.1)


@pytest.mark.parametrize("size", [1e-46, 1, 1e44])
def test_steady_changes_and_fields_at_rest_are_forecast(size, tmp_path):
    u = size * (np.arange(30)[:, None] + np.linspace(0, 1, 4))
    fields = {"u": u, "calm": np.zeros_like(u), "relief": np.broadcast_to(u[0], u.shape)}
    data, names = write_h5(tmp_path / "data.h5", **fields), list(fields)
    settings = {"window": [1, 1], "grid_axes": [-1], "rollout": 2, "residual": True}
    trainer = DistributedTrainer(inputs=names, targets=names, **settings, **LINE | {"epochs": 80})
    trainer.fit(data)
    for predicted, true in zip(trainer.predict(data), fields.values(), strict=True):
        assert np.abs(predicted[:-1, 0] - true[1:]).max() < 0.1 * size


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_values_whose_squares_exceed_float64_are_refused(size):
    with pytest.raises(InputError, match="target 1 are too large or too small for float64"):
        DistributedTrainer(epochs=1).fit((SIGNAL, size * SIGNAL))


def test_an_objective_on_values_beyond_float32_is_refused():
    def objective(model, batch):
        return (model(batch["x"]) - batch["y"]).square()

    with pytest.raises(InputError, match="set dtype to float64"):
        DistributedTrainer(objective=objective, epochs=1).fit((SIGNAL, 1e-46 * SIGNAL))


@pytest.mark.parametrize("value", [0, 3e-12, 300.123456789])
def test_a_target_that_never_varies_comes_back_as_well_as_its_neighbours(value):
    varying, constant = 1e-8 * SIGNAL, np.full_like(SIGNAL, value)
    for y in (np.hstack([varying, constant]), (varying, constant)):
        trainer = DistributedTrainer(**LINE)
        assert trainer.fit((SIGNAL, y), (SIGNAL, y))["valid_r2"][-1] > 0.99
        predicted = trainer.predict(SIGNAL)
        predicted = predicted[1] if isinstance(y, tuple) else predicted[:, 1]
        assert np.abs(predicted - value).max() < 1e-9


@pytest.mark.parametrize("value", [0, 3e-12, 1e44])
def test_targets_of_which_none_varies_come_back_as_they_are(value):
    trainer = DistributedTrainer(**LINE)
    trainer.fit((SIGNAL, np.full_like(SIGNAL, value)))
    assert np.abs(trainer.predict(SIGNAL) - value).max() < 1e-7 * (value or 1)


@pytest.mark.parametrize("value", [1e10, 1e44])
def test_a_small_change_of_an_input_that_never_varied_has_a_small_effect(value):
    trainer = DistributedTrainer(**LINE)
    trainer.fit((np.hstack([SIGNAL, np.full_like(SIGNAL, value)]), SIGNAL))
    predicted = trainer.predict(np.hstack([SIGNAL, np.full_like(SIGNAL, 1.001 * value)]))
    assert np.abs(predicted - SIGNAL).max() < 0.05


def test_an_input_of_booleans_is_scaled():
    trainer = DistributedTrainer(**LINE)
    trainer.fit((SIGNAL > 0, np.sign(SIGNAL)))
    assert np.abs(trainer.predict(SIGNAL > 0) - np.sign(SIGNAL)).max() < 0.05
