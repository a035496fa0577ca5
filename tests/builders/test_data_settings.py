"""`fit` and `predict` reach the reader's features through settings.

Each case writes awkward files, and says with numpy alone which rows they hold. Training on the
files must then equal plain PyTorch on those rows.
"""

import h5py
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from hpctrain import DistributedTrainer
from hpctrain.cli.main import main
from tests.support import write_h5
from tests.training import assert_close, fit_here, flags, saved_weights


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def padded(rows, length):
    return np.stack([np.pad(row, [(0, length - len(row)), (0, 0)]) for row in rows])


def ragged(lengths, width):
    return np.split(normal(sum(lengths), width), np.cumsum(lengths)[:-1])


def columns_first(folder):
    x, y = normal(9, 3), normal(9)
    write_h5(folder / "a.h5", x=x.T, y=y)
    return {"row_axis": -1}, [x], y, None


def trajectories_with_constants(folder):
    u, viscosity = normal(3, 6, 2), normal(3)
    write_h5(folder / "a.h5", u=u, viscosity=viscosity)
    settings = {"inputs": ["u", "viscosity"], "targets": "u", "constants": "viscosity"}
    windows = sliding_window_view(u, 3, axis=1).swapaxes(2, 3).reshape(-1, 3, 2)
    starts = sliding_window_view(u, 2, axis=1).swapaxes(2, 3).reshape(-1, 2, 2)
    return (
        settings | {"trajectory_axis": 0, "window": [2, 1]},
        [windows[:, :2], viscosity.repeat(4)], windows[:, 2:], None,
        [starts, viscosity.repeat(5)],  # to predict, a window needs no steps after it
    )  # fmt: skip


def groups_by_pattern(folder):
    xs, ys = [normal(4, 3), normal(5, 3)], [normal(4), normal(5)]
    write_h5(folder / "a.h5", **{"m2/r": xs[0], "m2/e": ys[0], "m10/r": xs[1], "m10/e": ys[1]})
    return {"inputs": "*/r", "targets": "*/e"}, [np.concatenate(xs)], np.concatenate(ys), None


def compound_members(folder):
    table = np.zeros(7, [("r", [("x", ">f8"), ("y", "f8")]), ("e", "f8"), ("w", "i4")])
    table["r"]["x"], table["r"]["y"], table["e"] = normal(3, 7)
    table["w"] = np.arange(7)
    write_h5(folder / "a.h5", table=table)
    settings = {"inputs": ["table:r.x", "table:r.y"], "targets": "table:e", "weights": "table:w"}
    return settings, [table["r"]["x"], table["r"]["y"]], table["e"], table["w"]


def packed(folder, decode=True):
    x, y = normal(6, 2), np.array([3, -9, 5, 1, -9, 2], "i2")
    with h5py.File(write_h5(folder / "a.h5", x=x, y=y), "a") as file:
        file["y"].attrs.update(scale_factor=0.5, add_offset=1.0, _FillValue=np.int16(-9))
    if decode:
        return {"nan_as_missing": True}, [x], y * 0.5 + 1, y != -9
    return {"decode": False}, [x], y, None


def packed_as_stored(folder):
    return packed(folder, decode=False)


def padded_between_files(folder):
    xs, ys = [normal(3, 2, 2), normal(2, 4, 2)], [normal(3, 2, 1), normal(2, 4, 1)]
    for name, x, y in zip("ab", xs, ys, strict=True):
        write_h5(folder / f"{name}.h5", x=x, y=y)
    lengths = np.array([2, 2, 2, 4, 4])
    x, y = (padded([*a, *b], 4) for a, b in (xs, ys))
    settings = {"inputs": ["x", "x:lengths"], "pad": ["x", "y"]}
    return settings, [x, lengths], y, (np.arange(4) < lengths[:, None])[..., None]


def end_to_end(folder, lengths=(2, 5, 1, 3), longest=5):
    x, y, w = ragged(lengths, 2), ragged(lengths, 3), np.arange(1.0, len(lengths) + 1)
    write_h5(folder / "a.h5", x=np.concatenate(x), y=np.concatenate(y), atoms=lengths, w=w)
    settings = {"inputs": ["x", "x:lengths"], "lengths": ["x=atoms", "y=atoms"], "weights": "w"}
    weights = (np.arange(longest) < np.array(lengths)[:, None]) * w[:, None]
    return settings, [padded(x, longest), np.array(lengths)], padded(y, longest), weights[..., None]


def tensor(values):
    return torch.from_numpy(np.array(values, float))


def joined(inputs):
    return torch.cat([tensor(values).reshape(len(values), -1) for values in inputs], 1)


def loss_of(layer, inputs, target, weights):
    errors = layer(joined(inputs)).reshape(target.shape) - tensor(target)
    weights = tensor(1 if weights is None else weights).expand_as(errors)
    return (weights * errors**2).sum() / weights.sum()


LINEAR = {"hidden": [], "standardize": False, "dtype": "float64", "optimizer": "sgd", "lr": 0.01}


def plain_training(inputs, target, weights, epochs=3):
    torch.manual_seed(0)
    layer = torch.nn.Linear(joined(inputs).shape[1], np.size(target[0])).double()
    optimizer = torch.optim.SGD(layer.parameters(), LINEAR["lr"])
    for _ in range(epochs):
        optimizer.zero_grad()
        loss_of(layer, inputs, target, weights).backward()
        optimizer.step()
    return layer


def predicted(run, data):
    assert main(["predict", *flags(run=run, data=data, out=run / "out.h5")]) == 0
    with h5py.File(run / "out.h5") as file:
        return file["prediction"][:]


@pytest.mark.parametrize(
    "case",
    [
        columns_first, trajectories_with_constants, groups_by_pattern, compound_members, packed,
        packed_as_stored, padded_between_files, end_to_end,
    ],
)  # fmt: skip
def test_files_train_and_predict_like_their_rows(tmp_path, case):
    data, run = tmp_path / "data", tmp_path / "run"
    settings, inputs, target, weights, *to_predict = case(data)
    fit_here(train=data, out=run, epochs=3, **LINEAR, **settings)
    layer = plain_training(inputs, target, weights)
    assert_close(saved_weights(run), torch.nn.utils.parameters_to_vector(layer.parameters()).data)
    expected = layer(joined(*to_predict or [inputs])).detach().reshape(-1, *target.shape[1:])
    assert_close(predicted(run, data), expected)


def test_shorter_rows_are_padded_to_the_length_of_training(tmp_path, capsys):
    settings, *training = end_to_end(tmp_path / "train")
    _, inputs, target, weights = end_to_end(tmp_path / "short", (3, 1, 2))
    run, short = tmp_path / "run", tmp_path / "short"
    fit_here(train=tmp_path / "train", valid=short, out=run, epochs=3, **LINEAR, **settings)
    layer = plain_training(*training)
    assert_close(predicted(run, short), layer(joined(inputs)).detach().reshape(target.shape))
    loss = DistributedTrainer.restore(run).evaluate(short)["loss"]
    assert loss == pytest.approx(loss_of(layer, inputs, target, weights).item())

    end_to_end(tmp_path / "long", (6, 1), longest=6)
    assert main(["predict", *flags(run=run, data=tmp_path / "long", out=run / "long.h5")]) == 2
    assert "has a row of length 6, which is more than the 5" in capsys.readouterr().err


class SumOverAtoms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.atom = torch.nn.Linear(3, 1).double()

    def forward(self, positions, lengths):
        real = torch.arange(positions.shape[1], device=lengths.device) < lengths[:, None]
        return (self.atom(positions)[..., 0] * real).sum(1)


def test_a_model_gets_lengths_even_where_no_rows_differ(tmp_path):
    model, larger = SumOverAtoms(), normal(2, 7, 3)
    groups = {"a/r": normal(4, 2, 3), "a/e": normal(4), "b/r": normal(3, 5, 3), "b/e": normal(3)}
    trainer = DistributedTrainer(model, inputs=["*/r", "*/r:lengths"], targets="*/e", epochs=1)
    trainer.fit(write_h5(tmp_path / "train.h5", **groups))
    found = trainer.predict(write_h5(tmp_path / "one.h5", **{"c/r": larger}))
    assert_close(found, model.atom(tensor(larger)).sum((1, 2)).detach())


def test_padding_is_left_out_of_the_targets_scaling(tmp_path):
    settings, _, target, weights = end_to_end(tmp_path / "data")
    fit_here(train=tmp_path / "data", out=tmp_path / "run", epochs=1, dtype="float64", **settings)
    (scale,) = torch.load(tmp_path / "run" / "model.pt", weights_only=True)["target_scales"]
    assert_close(scale["mean"], np.nanmean(np.where(weights > 0, target, np.nan), 0))
