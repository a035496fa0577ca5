"""Forecasts from an analysis whose forcing lies in other files, and their coordinates."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain.cli.main import main
from tests.training import fit_here, flags
from tests.weather import save, weather

DATA = weather(16).assign_coords(cycle=("time", np.arange(16) + 100))


def train(folder, data=DATA, **settings):
    given = {"inputs": ["t", "sun", "time:day"], "targets": ["t"], "window": [2, 1]} | settings
    path = save(data, folder / "all.nc")
    fit_here(train=path, grid_axes=[0, 1], epochs=1, out=folder / "run", **given)
    return path


def forecast(folder, data, **options):
    out = folder / "out.nc"
    assert main(["predict", *flags(run=folder / "run", data=data, out=out, **options)]) == 0
    return xr.load_dataset(out)


@pytest.mark.parametrize(("frames", "series"), [(2, False), (1, False), (2, True)])
def test_a_forcing_may_run_further_than_the_analysis(tmp_path, capsys, frames, series):
    whole = train(tmp_path, window=[frames, 1], series=series)
    expected = forecast(tmp_path, whole, rollout=4).sel(time=DATA.time[[5]])
    analysis = DATA[["t"]].isel(time=slice(6 - frames, 6), lat=slice(None, None, -1))
    files = [save(analysis, tmp_path / "now.nc")]
    sun = DATA[["sun"]].assign_coords(orbit=("time", np.arange(16)))
    for part in [slice(0, 7), slice(7, None)] if series else [slice(2, None)]:
        files.append(save(sun.isel(time=part), tmp_path / f"sun{part.start}.nc"))
    capsys.readouterr()
    found = forecast(tmp_path, files, rollout=4).sortby("lat", ascending=False)
    assert "warning" not in capsys.readouterr().err
    assert_allclose(found.t, expected.t, atol=1e-4)
    assert_array_equal(found.valid_time[0], DATA.time[6:10])
    assert found.cycle.values.tolist() == [105]
    assert found.orbit.values.tolist() == [5]


def test_no_forecast_spans_a_gap_in_the_forcing(tmp_path):
    train(tmp_path)
    now = save(DATA[["t"]].isel(time=slice(2, 6)), tmp_path / "now.nc")
    sun = save(DATA[["sun"]].drop_isel(time=7), tmp_path / "sun.nc")
    assert_array_equal(forecast(tmp_path, [now, sun], rollout=3).time, DATA.time[3:5])


def test_a_region_takes_the_name_of_its_variable(tmp_path):
    whole = train(tmp_path)
    found = forecast(tmp_path, whole, inputs=["t[:, :3]", "sun[:, :3]", "time:day"])
    assert set(found.data_vars) == {"prediction", "t"}
    assert_array_equal(found.lat, DATA.lat[:3])
    assert_array_equal(found.cycle, DATA.cycle[1:])


def test_the_forecasts_of_members_keep_their_labels(tmp_path):
    members = DATA[["t"]].expand_dims(member=[7, 3])
    whole = train(tmp_path, members, inputs=["t"], trajectory_axis=0, row_axis=0)
    found = forecast(tmp_path, whole)
    assert found.member.values.tolist() == [7] * 15 + [3] * 15
    assert_array_equal(found.cycle, np.tile(DATA.cycle[1:], 2))


def test_a_period_picks_the_newest_start_of_a_packed_level(tmp_path):
    train(tmp_path, inputs=["z[:, 1]", "sun"], targets=["z[:, 1]"], series=True, residual=True)
    packed = {"z": {"dtype": "i4", "scale_factor": 1e-5, "_FillValue": -1}}
    now = save(DATA[["z"]].isel(time=slice(6), level=[1, 0]), tmp_path / "now.nc", packed)
    files = [now, save(DATA[["sun"]], tmp_path / "sun.zarr")]
    options = {"rollout": 4, "period": ["2020-01-02T06"] * 2}
    expected = forecast(tmp_path, tmp_path / "all.nc", **options)
    found = forecast(tmp_path, files, **options)
    assert_allclose(found.prediction, expected.prediction, atol=1e-3)
    assert_array_equal(found.valid_time[0], DATA.time[6:10])
