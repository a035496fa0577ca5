"""Predictions of a model that draws random numbers."""

import h5py
import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import DistributedTrainer, load_model
from tests.support import hpctrain, write_h5
from tests.training import fit_here, flags, regression
from tests.weather import save
from tests.workflows.test_cf_outputs import cf_errors, predict, regional

X, Y = regression(45)
NETS = """import torch

class Noisy(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        return super().forward(x) + torch.randn(len(x), 2, device=x.device)

class Walk(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + 0 * self.unused + torch.randint_like(x, 2) * 2 - 1
"""


def trained(folder, net, data, **settings):
    (folder / "nets.py").write_text(NETS)
    settings = {"epochs": 1, "batch_size": 8, "standardize": False} | settings
    fit_here(train=data, model=f"{folder}/nets.py:{net}", out=folder / "run", **settings)
    return folder / "run", data


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noisy")
    return trained(folder, "Noisy", write_h5(folder / "data.h5", x=X, y=Y), seed=5)


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """A forecaster that adds 1 or -1 to each point."""
    folder = tmp_path_factory.mktemp("walk")
    settings = {"inputs": "tas", "targets": "tas", "window": [1, 1], "grid_axes": [-2, -1]}
    return trained(folder, "Walk", save(regional(), folder / "tas.nc"), **settings)


def read(path):
    with h5py.File(path) as file:
        return {name: values[:] for name, values in file.items()}


def test_members_are_independent_draws_with_numpys_mean_and_deviation(table, tmp_path):
    found = read(predict(*table, tmp_path / "out.h5", members=30))
    assert sorted(found) == ["deviation", "members", "prediction", "y", "y_deviation", "y_members"]
    members, net = found["members"], load_model(table[0])
    assert members.shape == (45, 30, 2)
    assert_allclose(found["prediction"], members.mean(1), atol=1e-5)
    assert_allclose(found["deviation"], members.std(1, ddof=1), atol=1e-5)
    noise = members - (X @ net.weight.numpy(force=True).T + net.bias.numpy(force=True))[:, None]
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 1) < 0.1
    for axis in (0, 1):  # No two rows, and no two members, have the same noise.
        each = np.moveaxis(noise, axis, 0).reshape(noise.shape[axis], -1)
        assert np.triu(np.corrcoef(each), 1).max() < 0.7


def test_the_seed_is_the_runs_unless_given_and_python_draws_the_same(table, tmp_path):
    trainer, state = DistributedTrainer.restore(table[0]), torch.get_rng_state()
    found = trainer.predict(X, members=3)
    assert torch.equal(torch.get_rng_state(), state)
    written = read(predict(*table, tmp_path / "out.h5", members=3, seed=5))
    for name, values in found._asdict().items():
        assert_array_equal(values, written[name])
    assert_array_equal(trainer.predict(X), found.members[:, 0])
    assert_array_equal(trainer.predict(X, members=2).members, found.members[:, :2])
    assert not np.isin(trainer.predict(X, members=3, seed=6).members, found.members).any()


@pytest.mark.parametrize("members", [1, 2])
def test_the_draws_do_not_depend_on_the_ranks(table, tmp_path, members):
    alone = read(predict(*table, tmp_path / "alone.h5", members=members))
    words = flags(run=table[0], data=table[1], members=members, out=tmp_path / "out.h5")
    hpctrain("predict", *words, ranks=4)
    np.testing.assert_equal(read(tmp_path / "out.h5"), alone)


def test_the_members_of_several_runs_are_pooled(table, tmp_path):
    other, _ = trained(tmp_path, "Noisy", table[1], seed=5)  # the same weights and seed
    members = read(predict([table[0], other], table[1], tmp_path / "out.h5", members=2))["members"]
    assert_array_equal(members, DistributedTrainer.restore(other).predict(X, members=4).members)


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_each_member_of_a_forecast_goes_on_from_its_own_outputs(walk, tmp_path, name):
    out = predict(*walk, tmp_path / name, members=4, rollout=3)
    with xr.open_dataset(out) as forecast, xr.open_dataset(walk[1]) as source:
        members = forecast["tas_members"].load()
        assert members.dims == ("time", "realization", "lead", "rlat", "rlon")
        assert members.realization.standard_name == "realization" and members.units == "K"
        assert_array_equal(members.realization, range(4))
        steps = np.diff(members - source["tas"], axis=2, prepend=0)
        assert_allclose(forecast["tas"], members.mean("realization"), rtol=1e-6)
    assert_allclose(abs(steps), 1, atol=1e-3)
    assert abs((steps[:, :, 0] * steps[:, :, 1]).mean()) < 0.2  # Each lead has new draws.
    in_python = DistributedTrainer.restore(walk[0]).predict(walk[1], rollout=3, members=4)
    assert_array_equal(in_python.members, members)
    assert name == "out.zarr" or not cf_errors(out)


def test_members_of_a_model_that_draws_nothing_get_a_warning(table, tmp_path, command):
    fit_here(train=table[1], epochs=1, out=tmp_path / "run")
    words = flags(run=tmp_path / "run", data=table[1], members=2, out=tmp_path / "out.h5")
    assert "draws no random numbers" in command("predict", *words)


def test_the_members_are_the_runs_unless_given(table, tmp_path):
    run, data = trained(tmp_path, "Noisy", table[1], members=3, loss="crps")
    members = read(predict(run, data, tmp_path / "out.h5"))["members"]
    assert members.shape == (45, 3, 2)
    np.testing.assert_equal(
        read(predict(run, data, tmp_path / "out.h5", members=1)), {"prediction": members[:, 0]}
    )
