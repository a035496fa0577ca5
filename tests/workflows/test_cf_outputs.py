"""What `predict` writes as netCDF and Zarr, as xarray and a CF checker read it."""

import stat

import h5py
import numpy as np
import pytest
import xarray as xr
from compliance_checker.base import BaseCheck
from compliance_checker.cf.cf_1_11 import CF1_11Check
from compliance_checker.suite import CheckSuite
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import DistributedTrainer
from hpctrain.base import atomic
from hpctrain.cli.main import main
from tests.training import fit_here, flags
from tests.weather import save, weather

FORECAST = {"inputs": "tas", "targets": "tas", "window": [2, 1], "grid_axes": [-2, -1]}


def regional(steps=10):
    """A rotated grid with all that CF offers, whose times are no exact floats."""
    y, x = np.mgrid[:4, :6].astype(float)
    grid, days = ("rlat", "rlon"), 7300 + (np.arange(steps) + 0.5) / 24
    values = 280 + np.random.default_rng(0).normal(size=(steps, 4, 6)).astype("f4")
    lat, lon = 50 + y + x / 9, x - y / 9
    north = {"standard_name": "latitude", "units": "degrees_north", "bounds": "lat_vertices"}
    east = {"standard_name": "longitude", "units": "degrees_east"}
    up = {"standard_name": "height", "units": "m", "positive": "up"}
    clock = {"standard_name": "time", "units": "days since 2000-01-01", "calendar": "standard"}
    rotated = {"standard_name": "grid_latitude", "units": "degrees", "axis": "Y"}
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
    air = {"standard_name": "air_temperature", "units": "K", "cell_methods": "time: mean"}
    air |= {"grid_mapping": "pole", "coordinates": "lat lon height"}
    rain = {"standard_name": "precipitation_flux", "units": "kg m-2 s-1"}
    rain |= {"grid_mapping": "pole", "coordinates": "lat lon"}
    data = xr.Dataset(
        {
            "tas": (("time", *grid), values, air),
            "pr": (("time", *grid), values / 1e6, rain),
            "pole": ((), np.int32(0), {"grid_mapping_name": "rotated_latitude_longitude", **pole}),
            "lat": (grid, lat, north),
            "lon": (grid, lon, east),
            "height": ((), 2.0, up),
            "time_bnds": (("time", "bnds"), days[:, None] + [-1 / 48, 1 / 48]),
            "rlat_bnds": (("rlat", "bnds"), y[:, :1] + [-0.5, 0.5]),
            "lat_vertices": ((*grid, "vertex"), lat[..., None] + [-0.5, -0.5, 0.5, 0.5]),
        },
        {
            "time": ("time", days, clock | {"axis": "T", "bounds": "time_bnds"}),
            "rlat": ("rlat", y[:, 0], rotated | {"bounds": "rlat_bnds"}),
            "rlon": ("rlon", x[0], rotated | {"standard_name": "grid_longitude", "axis": "X"}),
        },
        {"Conventions": "CF-1.11"},
    )
    for variable in data.variables.values():
        variable.encoding["_FillValue"] = None
    return data


def cf_errors(path):
    suite = CheckSuite()
    suite.checkers = {"cf:1.11": CF1_11Check}
    with suite.load_dataset(str(path)) as file:
        results, crashes = suite.run_all(file, ["cf:1.11"])["cf:1.11"]
    assert results and not crashes
    failed = (one for one in results if one.value[0] < one.value[1])
    return [(one.name, one.msgs) for one in failed if one.weight == BaseCheck.HIGH]


def train(folder, data, **settings):
    fit_here(train=data, epochs=1, hidden=[2], out=folder / "run", **settings)
    return folder / "run"


def predict(run, data, out, status=0, **more):
    assert main(["predict", *flags(run=run, data=data, out=out, **more)]) == status
    return out


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(regional(), tmp_path_factory.mktemp("regional") / "tas.nc")


@pytest.fixture(scope="module")
def run(source):
    return train(source.parent, source, **FORECAST)


def test_a_forecast_says_where_and_when_it_is(run, source, tmp_path):
    out = predict(run, source, tmp_path / "out.nc", rollout=3)
    forecast, truth = xr.load_dataset(out), xr.load_dataset(source)
    assert cf_errors(source) == cf_errors(out) == []
    assert forecast.tas.dims == ("time", "lead", "rlat", "rlon")
    assert truth.tas.attrs.items() <= forecast.tas.attrs.items()
    assert forecast.pole.attrs == truth.pole.attrs
    for name in ("lat", "lon", "height", "rlat", "rlon", "rlat_bnds", "lat_vertices"):
        assert_array_equal(forecast[name], truth[name])
        assert forecast[name].attrs == truth[name].attrs
    assert {"lat", "lon", "height", "valid_time"} <= set(forecast.tas.coords)
    assert_array_equal(forecast.time, truth.time[1:])
    assert_array_equal(forecast.valid_time[:-3, 2], truth.time[4:])
    assert_array_equal(forecast.valid_time_bnds[:-3, 2], truth.time_bnds[4:])
    later = forecast.tas.sel(lead=3)
    assert (later.assign_coords(time=later.valid_time) - truth.tas).shape == (6, 4, 6)
    hours = (forecast.valid_time[-1] - truth.time.values[-1]) / np.timedelta64(1, "h")
    assert_allclose(hours, [1, 2, 3])


def test_the_checker_finds_errors(tmp_path):
    data = regional()
    data.tas.attrs["units"] = "m"
    assert cf_errors(save(data, tmp_path / "wrong.nc"))


def test_zarr_holds_what_netcdf_holds(run, source, tmp_path):
    outs = (predict(run, source, tmp_path / n, rollout=3) for n in ("out.nc", "out.zarr"))
    netcdf, zarr = map(xr.load_dataset, outs)
    for one in (netcdf, zarr):
        del one.attrs["hpctrain_predictions"]
    xr.testing.assert_identical(netcdf, zarr)
    assert_allclose(zarr.tas, DistributedTrainer.restore(run).predict(source, rollout=3))


def test_a_target_that_the_data_lacks_lies_on_the_grid_and_times_of_the_inputs(source, tmp_path):
    run = train(tmp_path, source, inputs="pr", targets="tas", grid_axes=[0, 1])
    rain = save(regional().drop_vars(["tas", "height"]), tmp_path / "pr.nc")
    out = predict(run, rain, tmp_path / "out.nc")
    found, truth = xr.load_dataset(out), xr.load_dataset(source)
    assert cf_errors(out) == []
    assert (found.tas - truth.tas).shape == truth.tas.shape
    assert truth.tas.attrs.items() <= found.tas.attrs.items()
    assert found.height == 2 and found.height.units == "m"
    for name in ("time", "time_bnds", "lat"):
        assert_array_equal(found[name], truth[name])


@pytest.mark.parametrize(
    ("times", "attributes", "following"),
    [
        (np.arange(6), {"units": "milliseconds since 2024-05-01 12:00"}, [6, 7]),
        (2**60 + np.arange(6), {"units": "nanoseconds since 1970-01-01"}, [2**60 + 6, 2**60 + 7]),
        (np.array([0, 31, 59, 90, 120, 151]), {"units": "days since 2001-01-01"}, [181, 212]),
    ],
)
def test_times_are_exact_and_go_on_past_the_data(tmp_path, times, attributes, following):
    values = np.random.default_rng(0).normal(size=(6, 3))
    data = xr.Dataset({"p": (("time", "x"), values)}, {"time": ("time", times, attributes)})
    path = save(data, tmp_path / "p.nc")
    run = train(tmp_path, path, inputs="p", targets="p", window=[1, 1])
    found = xr.load_dataset(predict(run, path, tmp_path / "out.nc", rollout=2), decode_times=False)
    assert found.time.values.tolist() == times.tolist()
    assert found.valid_time.values[:, 0].tolist() == [*times[1:], following[0]]
    assert found.valid_time.values[-1].tolist() == following


def test_levels_that_slices_took_are_coordinates(tmp_path):
    path, fields = save(weather(6), tmp_path / "a.nc"), ["z[:, 1]", "z[:, 0]"]
    run = train(tmp_path, path, **FORECAST | {"inputs": fields, "targets": fields})
    found = xr.load_dataset(predict(run, path, tmp_path / "out.zarr"), decode_coords=False)
    for name, level in zip(fields, (500, 850), strict=True):
        scalars = [found[one] for one in found[name].attrs["coordinates"].split()]
        assert [one.item() for one in scalars if not one.ndim] == [level]


@pytest.mark.parametrize("settings", [{"inputs": "z", "window": [1, 1]}, {"inputs": ["t", "sun"]}])
def test_points_are_written_in_the_order_of_their_file(tmp_path, settings):
    data = weather(5)
    path = save(data, tmp_path / "a.nc")
    run = train(tmp_path, path, targets="z", grid_axes=[-2, -1], **settings)
    moved = data.isel(lat=slice(None, None, -1), level=[1, 0]).roll(lon=3, roll_coords=True)
    other = save(moved, tmp_path / "b.nc")
    usual = xr.load_dataset(predict(run, path, tmp_path / "usual.nc")).z
    found = xr.load_dataset(predict(run, other, tmp_path / "out.nc")).z
    assert_array_equal(found.lat, moved.lat)
    assert_array_equal(found.lon, moved.lon)
    # Levels that no input has stay as they were in training.
    assert_array_equal(found.level, moved.level if "window" in settings else data.level)
    xr.testing.assert_equal(found, usual.reindex_like(found))
    with h5py.File(predict(run, other, tmp_path / "out.h5")) as file:
        assert_array_equal(file["z"], found)
    assert_array_equal(DistributedTrainer.restore(run).predict(other), found)


@pytest.mark.parametrize(("inputs", "steps"), [(["t"], [3]), (["time:day", "t"], [2, 3])])
def test_the_newest_analysis_alone_gives_a_dated_forecast(tmp_path, inputs, steps):
    data, fields = weather(6), {"inputs": inputs, "targets": "t", "window": [len(steps), 1]}
    run = train(tmp_path, save(data, tmp_path / "a.nc"), **FORECAST | fields)
    newest = save(data.isel(time=steps), tmp_path / "b.nc")
    found = xr.load_dataset(predict(run, newest, tmp_path / "out.nc", rollout=2))
    assert_array_equal(found.valid_time, [data.time[4:]])


def test_files_on_different_grids_lend_no_coordinates_in_space(tmp_path, capsys):
    data = weather(4)
    path = save(data, tmp_path / "a.nc")
    run = train(tmp_path, path, inputs="sun", targets="t", grid_axes=[0, 1])
    east = save(data.assign_coords(lon=data.lon + 100), tmp_path / "b.nc")
    found = xr.load_dataset(predict(run, [path, east], tmp_path / "out.nc"))
    assert found.t.dims == ("row", "lat", "lon") and set(found.coords) == {"time"}
    assert "no coordinates in space" in capsys.readouterr().err


def test_rows_keep_their_own_coordinates_and_ids(tmp_path):
    values = np.random.default_rng(0).normal(size=(5, 3))
    data = xr.Dataset(
        {"x": (("station", "sensor"), values), "y": ("station", values.sum(1))},
        {"station": [3, 5, 8, 13, 21], "town": ("station", list("abcde"))},
    )
    path = save(data, tmp_path / "a.nc")
    run = train(tmp_path, path)
    for name in ("out.nc", "out.zarr"):
        found = xr.load_dataset(predict(run, path, tmp_path / name, ids="town"))
        assert found.y.dims == ("station",) and found.station.values.tolist() == [3, 5, 8, 13, 21]
        assert found.y.town.values.tolist() == found.ids.values.tolist() == list("abcde")


@pytest.mark.parametrize("can_swap", [True, False])
def test_an_earlier_store_is_replaced_whole(run, source, tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(atomic, "_swap", lambda *names: False)
    out = predict(run, source, tmp_path / "out.zarr", rollout=3)
    out.chmod(0o750)
    predict(run, source, out)
    assert xr.load_dataset(out).sizes["lead"] == 1 and stat.S_IMODE(out.stat().st_mode) == 0o750
    assert list(tmp_path.iterdir()) == [out] and not (out / "tas/c/0/1").exists()


def test_no_other_folder_is_replaced(run, source, tmp_path, capsys):
    extended, noted = (predict(run, source, tmp_path / name) for name in ("a.zarr", "b.zarr"))
    xr.Dataset({"mine": ("n", [1])}).to_zarr(extended, mode="a", consolidated=False)
    (noted / "tas" / "notes.txt").write_text("mine")
    outs = [extended, noted, save(weather(4), tmp_path / "data.zarr")]
    before = set(tmp_path.rglob("*"))
    for out in outs:
        predict(run, source, out, status=2)
        assert "not known to be an earlier store" in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_an_output_without_the_mark_is_known_by_its_content(run, source, tmp_path):
    starts = ("time", np.arange(2))
    earlier = {"prediction": (("time", "lead"), np.ones((2, 1)))}
    valid = {"time": starts, "valid_time": (("time", "lead"), [[1], [2]])}
    xr.Dataset(earlier, valid).to_netcdf(tmp_path / "out.nc", engine="h5netcdf")
    with h5py.File(tmp_path / "out.h5", "w") as file:
        file["prediction"] = np.ones(2)
        file["tas"] = file["prediction"]
    for name in ("out.nc", "out.h5"):
        with h5py.File(predict(run, source, tmp_path / name)) as file:
            assert len(file["prediction"]) == 9
