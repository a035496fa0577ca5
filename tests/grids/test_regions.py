"""Predictions on data that differs from training's in its region, names, gaps or time step."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import DistributedTrainer
from hpctrain.base.errors import InputError
from hpctrain.cli.main import main
from tests.grids.test_gaps import LAND, SEA_MODEL, assert_missing, predicted
from tests.training import fit_here, flags

NET = {"model": "docs/examples/forecaster.py:net", "hidden": None}


def world(steps=12, freq="6h"):
    values = np.random.default_rng(0).normal(size=(4, steps, 4, 6)).astype("f4")
    axes = ("time", "lat", "lon")
    fields = {
        "u": (axes, values[0], {"standard_name": "eastward_wind"}),
        "v": (axes, values[1], {"standard_name": "northward_wind"}),
        "sst": (axes, np.where(LAND, np.nan, values[2])),
        "t": (("level", *axes), values[2:]),
        "sea": (axes[1:], (~LAND).astype("f4")),
    }
    coordinates = {
        "time": pd.date_range("2020", periods=steps, freq=freq),
        "level": [850, 500],
        "lat": ("lat", [60.0, 50, 40, 30], {"units": "degrees_north"}),
        "lon": ("lon", np.arange(6) * 60.0, {"units": "degrees_east"}),
    }
    return xr.Dataset(fields, coordinates).transpose("time", ...)


@pytest.fixture
def save(tmp_path):
    def to_file(data):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.nc"
        data.to_netcdf(path)
        return path

    return to_file


def trained(data, **settings):
    settings = SEA_MODEL | {"grid_axes": [-2, -1], "print_loss": False} | settings
    trainer = DistributedTrainer(**{k: v for k, v in settings.items() if v is not None})
    trainer.fit(data)
    return trainer


@pytest.mark.parametrize("target", [{}, {"targets": "v", "weights": "sea", "constants": "sea"}])
def test_land_follows_the_coordinates_into_any_region(save, target):
    trainer = trained(save(world()), inputs="u", **target)
    assert_missing(trainer.predict(save(world().isel(lat=[1, 2], lon=[2, 3, 4]))), LAND[1:3, 2:5])
    northern = world().assign_coords(lat=[80.0, 70, 60, 50])
    assert_missing(trainer.predict(save(northern)), np.vstack([np.zeros((2, 6)), LAND[:2]]) > 0)


def test_other_quantities_and_fields_at_other_points_are_refused(save, tmp_path, capsys):
    settings = SEA_MODEL | {"inputs": ["u", "v", "sea"], "targets": "u", "constants": "sea"}
    fit_here(train=save(world()), out=tmp_path / "run", **settings)
    data = save(world().rename(u="ua", v="va"))
    for inputs, words in [
        (["va", "ua", "sea"], "has the standard_name 'northward_wind'"),
        (["ua[:, 2:]", "va[:, :2]", "sea[2:]"], "2 values of lat from 60.0 to 50.0, but"),
        (["ua[:, 2:]", "va[:, 2:]", "sea"], "'sea' of shape [2, 6], and the data has [4, 6]"),
    ]:
        given = flags(run=tmp_path / "run", data=data, inputs=inputs, out=tmp_path / "out.nc")
        assert main(["predict", *given])
        assert words in capsys.readouterr().err
    with pytest.raises(InputError, match="must lie at the same points"):
        trained(data, inputs="ua[:, 2:]", targets="va[:, :2]")


def test_a_forecast_ends_where_a_forcing_is_empty_unless_that_is_its_nature(save):
    data = world()
    data.v[::2] = np.nan
    trainer = trained(save(data), inputs=["u", "v", "t", "sst"], targets="u")
    data.t[4, 1] = np.nan
    starts, leads = np.arange(9)[:, None], np.arange(3)
    has_read_it = (starts <= 4) & (starts + 1 + leads >= 4)
    assert_missing(trainer.predict(save(data), rollout=3), has_read_it[..., None, None])
    assert_missing(trainer.predict(save(world().isel(lat=[0])), rollout=2), False)  # all land


def test_windows_with_an_empty_forcing_do_not_count(save):
    data = world()
    trainer = trained(save(data), inputs=["u", "v"], targets="u")
    data.v[5] = np.nan
    pieces = [save(data.isel(time=part)) for part in (slice(6), slice(6, None))]
    assert_allclose(trainer.evaluate(save(data))["rmse"], trainer.evaluate(pieces)["rmse"], 1e-5)


def test_a_region_across_longitude_0_has_one_forecast_in_any_order(save):
    trainer = trained(save(world()), inputs="u", targets="u", **NET)
    forecasts = [
        trainer.predict(save(world().isel(lon=places)))[..., np.argsort(places)]
        for places in ([4, 5, 0, 1], [0, 1, 4, 5], [1, 0, 5, 4])
    ]
    inputs = world().u.isel(lon=[4, 5, 0, 1]).values[None, :2]
    assert_allclose(forecasts[0][:1], trainer.predict(inputs)[..., [2, 3, 0, 1]], atol=1e-5)
    assert_allclose(forecasts[1:], [forecasts[0]] * 2, atol=1e-6)


def test_dilation_takes_finer_data_to_the_time_step_of_training(save, tmp_path):
    fine = world(12, "3h")
    coarse = save(fine.isel(time=slice(None, None, 2)))
    trainer = trained(coarse, inputs="u", targets="u", out=tmp_path / "run")
    expected = trainer.predict(coarse, rollout=2)
    assert_allclose(trainer.predict(save(fine), 2, stride=2, dilation=2), expected, atol=1e-6)
    forecast = predicted(tmp_path / "run", save(fine), rollout=2, stride=2, dilation=2)
    assert_allclose(forecast.u, expected, atol=1e-6)
    assert_array_equal(forecast.time, fine.time[2::2])
    assert_array_equal(forecast.lead, [2, 4])
    assert_array_equal((forecast.valid_time - forecast.time)[0], np.array([6, 12], "m8[h]"))


def test_a_jump_in_joined_files_is_named_by_its_date(save):
    files = [save(world()[["u"]].drop_isel(time=7)), save(world()[["v"]])]
    with pytest.warns(UserWarning) as warned:
        trained(files, inputs=["u", "v"], targets="u", series=True)
    assert any("jumps before 2020-01-03 00:00:00" in str(one.message) for one in warned)
