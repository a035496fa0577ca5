"""Concatenated rows in the trainer, with Adam's kind of optimizer and with the Kalman filter."""

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from hpctrain import Compare, DistributedTrainer, InputError
from hpctrain.data import ShardWriter
from hpctrain.optim.spec_parser import parse_optimizers, read_optimizer_lines
from tests.atoms.structures import carbon
from tests.ranks import on_ranks
from tests.train.sliced import Pooling, ragged_rows
from tests.training import assert_close, flat, regression

RAGGED = {"inputs": ["x", "x:rows"], "targets": ["total", "each"], "concatenate": ["x", "each"]}
SETTINGS = RAGGED | {"batch_size": 8, "epochs": 2, "shuffle": False, "dtype": "float64"}
WEIGHTS = {"total": 0.1, "each": 2.0}


def write(folder, data):
    with ShardWriter(folder, ragged=["x", "each"], shard_rows=25) as writer:
        writer.append(**data)
    return folder


def batches(data):
    for rows in np.split(np.arange(60), range(8, 60, 8)):
        x, each = (torch.tensor(np.concatenate([data[n][r] for r in rows])) for n in ("x", "each"))
        owners = torch.repeat_interleave(torch.tensor([len(data["x"][row]) for row in rows]))
        yield (x, owners), (torch.tensor(data["total"][rows]), each)


class Linear(Pooling):
    def __init__(self):
        super().__init__()
        self.each = nn.Linear(3, 1, bias=False)
        nn.init.zeros_(self.each.weight)


def terms(model, batch):
    total, each = model(batch["x"], batch["x:rows"])
    return {"total": Compare(total, batch["total"]), "each": Compare(each, batch["each"])}


def trained(folder):
    data, found = ragged_rows(), {}
    items = [{name: values[row] for name, values in data.items()} for row in range(60)]
    sgd = {"optimizer": "sgd", "lr": 0.01, "loss_weights": WEIGHTS}
    exact = {
        "optimizer": "kalman lambda=1 nu=1 p_initial=0.5",
        "epochs": 1,
        "loss_weights": WEIGHTS,
    }
    drawn = {"optimizer": "kalman", "loss_shares": {"each": 0.3}, "shuffle": True}
    for name, (model, rows, settings) in {
        "files": (Pooling(), folder, sgd),
        "arrays": (Pooling(), data, sgd),
        "items": (Pooling(), items, sgd | {"objective": terms}),
        "accumulated": (Pooling(), folder, sgd | {"batch_size": 4, "step_freq": 2}),
        "filter": (Linear(), folder, exact),
        "filter with objective": (Linear(), items, exact | {"objective": terms}),
        "drawn": (Pooling(), folder, drawn | {"objective": terms}),
        "drawn by number": (Pooling(), items, drawn | {"loss_shares": {"each": 4}}),
    }.items():
        DistributedTrainer(model, **SETTINGS | settings).fit(rows)
        found[name] = flat(model)
    for name, line in (("shared", "kalman"), ("decoupled", "kalman decoupled=true p_max=12")):
        trainer = DistributedTrainer(
            hidden=[30, 20],
            optimizer=line,
            epochs=2,
            dtype="float64",
            batch_size=8,
            activation="tanh",
        )
        trainer.fit(regression())
        found[name] = flat(trainer.model)
    return found


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("ragged"), ragged_rows())
    return folder, trained(folder)


def test_every_form_of_data_is_plain_pytorch(alone):
    model = Pooling().double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for inputs, targets in [*batches(ragged_rows())] * 2:
        optimizer.zero_grad()
        losses = map(nn.functional.mse_loss, model(*inputs), targets)
        sum(weight * loss for weight, loss in zip(WEIGHTS.values(), losses, strict=True)).backward()
        optimizer.step()
    for name in ("files", "arrays", "items", "accumulated"):
        assert_close(alone[1][name], flat(model))


def test_the_filter_solves_the_weighted_least_squares(alone):
    data = ragged_rows()
    totals, each = np.array([x.sum(0) for x in data["x"]]), np.concatenate(data["x"])
    matrix = 2 * np.eye(3) + 0.1 * totals.T @ totals + 2 * each.T @ each
    right = 0.1 * totals.T @ data["total"] + 2 * each.T @ np.concatenate(data["each"])
    for name in ("filter", "filter with objective"):
        assert_close(alone[1][name], np.linalg.solve(matrix, right), 1e-8)


def test_a_share_of_the_elements_stands_for_all():
    data, found = ragged_rows(), []
    for shares in ({}, {"each": 0.25}):
        line = "kalman lambda=1 nu=1 p_initial=0.001"  # so sure of its start that the weight shows
        settings = {"optimizer": line, "loss_shares": shares, "loss_weights": {"total": 0}}
        DistributedTrainer(model := Linear(), **SETTINGS | settings).fit(data)
        found.append(flat(model))
    assert 1e-4 < np.abs(found[1] / found[0] - 1).max() < 0.1


def test_three_ranks_agree_with_one(alone):
    for found in on_ranks(3, trained, alone[0]):
        for name, weights in found.items():
            assert_close(weights, alone[1][name], 1e-7)


def test_predictions_for_rows_and_for_elements_also_after_single_ones(tmp_path, command):
    data = ragged_rows()
    data |= {name: [one[:1] for one in data[name][:30]] + data[name][30:] for name in ("x", "each")}
    folder, model = write(tmp_path / "shards", data), f"{Pooling.__module__}:Pooling"
    trainer = DistributedTrainer(model, out=tmp_path / "run", report=False, **SETTINGS)
    trainer.fit(folder)
    with torch.no_grad():
        outputs = zip(*(trainer.model(*inputs) for inputs, _ in batches(data)), strict=True)
        expected = list(map(torch.cat, outputs))
    command("predict", "--run", tmp_path / "run", "--data", folder, "--out", tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert sorted(file) == ["each", "lengths", "prediction", "prediction_2", "total"]
        assert list(file["lengths"]) == list(map(len, data["x"]))
        for name, here, true in zip(
            ("total", "each"), trainer.predict(data), expected, strict=True
        ):
            assert_close(file[name][:], true)
            assert_close(here, true)


def test_the_mlp_maps_elements_with_their_scaling(tmp_path):
    data, names = ragged_rows(), {"inputs": "x", "targets": "each", "dtype": "float64", "epochs": 2}
    ragged = DistributedTrainer(concatenate=["x", "each"], batch_size=60, **names)
    ragged.fit(write(tmp_path, data))
    table = DistributedTrainer(batch_size=10**4, **names)
    table.fit({name: np.concatenate(data[name]) for name in ("x", "each")})
    assert_close(flat(ragged.model.state_dict()), flat(table.model.state_dict()))


def mean_of_all(model, batch):
    return model(batch["x"], batch["x:rows"])[1].square().mean()


def with_a_penalty(model, batch):
    return terms(model, batch) | {"size": model(batch["x"], batch["x:rows"])[1].square()}


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("mlp", {}, "with concatenate it cannot take x:rows, total"),
        (Pooling, {"objective": mean_of_all}, "With concatenate, rows may differ in size"),
        (Pooling, {"objective": with_a_penalty, "optimizer": "kalman"}, "give size as Compare"),
        (Pooling, {"loss_shares": {"eahc": 0.5}, "optimizer": "kalman"}, "Did you mean each"),
    ],
)
def test_mistakes(model, settings, words):
    with pytest.raises(InputError, match=words):
        DistributedTrainer(model, **SETTINGS | settings).fit(ragged_rows())


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        (
            "kalman_lambda_short 0.98d0\nkalman_nue_short 0.9987",
            "kalman form=fading lambda=0.98 nu=0.9987",
        ),
        ("updater_type 1\nkalman_type 1\nkalman_epsilon 0.5", "kalman form=fading p_initial=2"),
        ("updater_type 0\ngradient_type 1\ngradient_adam_eta 0.01", "adam lr=0.01"),
        ("optmode_short_energy 3\nsteepest_descent_step_energy_short 0.1", "sgd lr=0.1"),
        ("kalman_nue_short 0.9\noptimizer 1 sgd", "sgd"),
    ],
)
def test_the_keys_of_n2p2_and_runner_are_an_optimizer_line(tmp_path, keys, line):
    (file := tmp_path / "input.nn").write_text(keys)
    assert parse_optimizers(read_optimizer_lines(file)) == parse_optimizers([line])


def test_a_real_file_sets_up_the_filter():
    line = (
        "kalman form=standard epsilon=0.01 q0=0.01 qtau_per_epoch=2.302 qmin=1e-6 eta=0.001 "
        "etatau_per_epoch=2.302 etamax=1"
    )
    assert parse_optimizers(read_optimizer_lines(carbon())) == parse_optimizers([line])


def test_no_key_about_the_optimizer_is_passed_over_in_silence(tmp_path, caplog):
    (file := tmp_path / "input.nn").write_text(
        "kalman_nue_short 0.9\nkalman_damp_short 1\nelements H"
    )
    DistributedTrainer(optimizer_file=file)
    assert caplog.messages == [f"These keys of {file} are not used: kalman_damp_short."]
    file.write_text("updater_type 2")
    with pytest.raises(InputError, match=r"line 1 .'updater_type 2'.: hpctrain has only 0"):
        DistributedTrainer(optimizer_file=file)
