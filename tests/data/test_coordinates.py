"""Coordinates are found as CF says, and where well-known models keep them."""

import json
import pickle

import cftime
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from hpctrain import InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.reader.timeline import frame_times
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.scan import scan_files
from hpctrain.data.sources.times import TimeStep, advanced, converted, dates_of, step_of

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")

FORMS = ["a.nc", "a.cdf", "a.zarr2", "a.zarr"]


def save(data, path):
    if path.suffix.startswith(".zarr"):
        data.to_zarr(path, zarr_format=2 if path.suffix == ".zarr2" else 3, consolidated=False)
    else:
        data.to_netcdf(path, format="NETCDF3_64BIT" if path.suffix == ".cdf" else "NETCDF4")
    return str(path)


def column_of(path, field):
    return scan_files([str(path)], [Field(field)])[0].groups[0].columns[0]


def auxiliary_of(column):
    return {one.name: one for one in column.coordinates.auxiliary}


def windows_of(paths, field="u", **options):
    data = ShardedDataset(paths, {"u": Field(field, steps=range(2))}, **options)
    rows = next(iter(data.batches(99, shuffle=False)))["u"]
    return data.reader.windows.catalog, rows.reshape(len(rows), 2, -1)[..., 0].tolist()


def iso(axis):
    return [date and date.isoformat() for date in dates_of(axis)]


def hourly(hours, units="hours since 2020-01-01"):
    return xr.Dataset(
        {"u": ("time", np.float32(hours))}, {"time": ("time", hours, {"units": units})}
    )


def rotated(rows=3, columns=4):
    y, x = np.mgrid[:rows, :columns].astype(float)
    pole = {"grid_mapping_name": "rotated_latitude_longitude", "grid_north_pole_latitude": 39.25}
    said = {"grid_mapping": "pole", "standard_name": "air_temperature"}
    return xr.Dataset(
        {
            "u": (("time", "kind", "y", "x"), np.ones((2, 2, rows, columns), "f4"), said),
            "pole": ((), 0, pole),
            "y_edges": (("y", "two"), np.c_[y[:, 0] - 0.5, y[:, 0] + 0.5]),
            "corners": (("y", "x", "four"), y[..., None] + np.arange(4)),
        },
        {
            "kind": ["wet", "dry bulb"],
            "y": ("y", y[:, 0], {"bounds": "y_edges"}),
            "lat": (("y", "x"), 50 + y + x / 9, {"units": "degrees_north", "bounds": "corners"}),
            "code": ("kind", ["w", "d"]),
            "height": 2.0,
            "place": "Kew",
        },
    )


@pytest.mark.parametrize("name", FORMS)
def test_a_field_has_the_coordinates_that_xarray_gives_it(tmp_path, name):
    source = rotated()
    column = column_of(save(source, tmp_path / name), "u[:, :, ::-1, 2]")
    wanted, auxiliary = source.u[:, :, ::-1, 2], auxiliary_of(column)
    found = {axis.name: axis for axis in column.axes if axis.values is not None} | auxiliary
    assert {name: one.values.tolist() for name, one in found.items()} == {
        name: one.values.tolist() for name, one in wanted.coords.items()
    }
    assert all(one.axes == wanted[name].dims for name, one in auxiliary.items())
    assert np.array_equal(found["y"].bounds, source.y_edges[::-1])
    assert np.array_equal(found["lat"].bounds.values, source.corners[::-1, 2])
    assert column.coordinates.grid_mappings[0].attributes == source.pole.attrs
    assert column.coordinates.attributes == source.u.attrs
    assert not column.coordinates.problems


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_coordinates_are_found_in_a_parent_group(tmp_path, name):
    root = xr.Dataset(coords={"lat": [30.0, 20.0], "area": ("lat", [5.0, 6.0])})
    below = xr.Dataset({"u": (("time", "lat"), np.ones((3, 2)), {"coordinates": "area"})})
    tree = xr.DataTree.from_dict({"/": root, "/air/surface": below})
    (tree.to_netcdf if name == "a.nc" else tree.to_zarr)(tmp_path / name)
    column = column_of(tmp_path / name, "air/surface/u")
    assert column.axes[1].values.tolist() == [30, 20]
    assert auxiliary_of(column)["area"].values.tolist() == [5, 6]


def test_a_large_coordinate_is_not_held_for_each_file(tmp_path):
    grids = [rotated(600, 500).drop_vars("corners") for _ in range(3)]
    grids[2]["lat"] = grids[2].lat.copy(data=grids[2].lat.values[::-1])
    paths = [save(grid, tmp_path / f"{n}.nc") for n, grid in enumerate(grids)]
    files = scan_files(paths, [Field("u")])
    assert len(pickle.dumps(files)) < grids[0].lat.nbytes / 20
    first, same, flipped = (auxiliary_of(file.groups[0].columns[0])["lat"] for file in files)
    assert first.key == same.key != flipped.key
    assert np.array_equal(first.values, grids[0].lat)
    assert np.array_equal(flipped.values, grids[2].lat)


def test_coordinates_that_cannot_be_read_are_named_and_their_field_is_read(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("row", 3)
        file.createDimension("level", 2)
        file.createVariable("level", "f4", ["level"])
        file.createVariable("crs", "i4").grid_mapping_name = "latitude_longitude"
        u = file.createVariable("u", "f4", ["row", "level"])
        u[:], u.coordinates, u.grid_mapping = 7, "gone", "crs"
    with pytest.warns(UserWarning, match="a.nc, the coordinate") as warned:
        data = ShardedDataset(tmp_path / "a.nc", ["u"])
    said = " ".join(str(warning.message) for warning in warned)
    assert "'level' was never written" in said and "'gone'" in said and "crs" not in said
    assert (next(iter(data.batches(3)))["u"] == 7).all()


def test_a_damaged_coordinate_in_zarr_is_named_and_its_field_is_read(tmp_path):
    store = save(rotated(), tmp_path / "a.zarr")
    (tmp_path / "a.zarr/y/c/0").write_text("broken")
    with pytest.warns(UserWarning, match="the coordinate 'y' is damaged"):
        assert len(ShardedDataset(store, ["u"])) == 2


@pytest.mark.parametrize("written", [[0, 1, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5]])
def test_a_missing_time_leaves_the_others_in_force(tmp_path, written):
    hours = np.array([0, 1, 2, 3, 50, 51, 52])
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("u", "f4", ["time"])[:] = hours
        time = file.createVariable("time", "i4", ["time"])
        time.units, time[written] = "hours since 2020-01-01", hours[written]
    with pytest.warns(UserWarning):
        _, windows = windows_of(tmp_path / "a.nc")
    assert windows == [[hour, hour + 1] for hour in hours[written] if hour + 1 in hours[written]]


def write_model_output(path, name, dates, form, **attributes):
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.setncatts(attributes)
        for axis, size in {"Time": None, "StrLen": 24, "nCells": 2}.items():
            file.createDimension(axis, size)
        letters = np.array([list(date.ljust(24)) for date in dates], "S1")
        file.createVariable(name, "S1", ["Time", "StrLen"])[: len(dates)] = letters
        file.createVariable("latCell", "f4", ["nCells"])[:] = [0.25, 0.5]
        file.createVariable("XLAT", "f4", ["Time", "nCells"])[:] = [[48, 49]] * len(dates)
        u = file.createVariable("u", "f4", ["Time", "nCells"])
        u[:], u.coordinates = [[int(date[8:10])] * 2 for date in dates], "XLAT"


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_64BIT_OFFSET"])
@pytest.mark.parametrize("name", ["Times", "xtime", "xtime_startDaily"])
def test_dates_in_text_order_the_files_of_wrf_and_mpas(tmp_path, name, form):
    days = {"a.nc": ["0004-03-01", "0004-03-02"], "b.nc": ["0004-02-27", "0004-02-28"]}
    for file, dates in days.items():
        texts = [f"{date}_06:00:00" for date in dates]
        write_model_output(
            tmp_path / file, name, texts, form, config_calendar_type="gregorian_noleap"
        )
    catalog, windows = windows_of(tmp_path, series=True)
    assert windows == [[27, 28], [28, 1], [1, 2]]
    assert iso(frame_times(catalog.groups)) == [
        f"{d}T06:00:00" for d in days["b.nc"] + days["a.nc"]
    ]
    assert str(catalog.timeline.step) == "1 day"
    auxiliary = auxiliary_of(catalog.groups[0][1].columns[0])
    assert (auxiliary["XLAT"].axes, auxiliary["XLAT"].values.tolist()) == (("nCells",), [48, 49])
    assert auxiliary["latCell"].values.tolist() == [0.25, 0.5]


@pytest.mark.parametrize(
    ("axis", "name", "counts"),
    [("Time", "XTIME", False), ("time_counter", "time_centered", True), ("record", "time", False)],
)
def test_an_auxiliary_coordinate_gives_the_times(tmp_path, axis, name, counts):
    minutes = np.float32([0, 60, 120, 7200, 7260])
    coordinates = {name: (axis, minutes, {"units": "minutes since 2010-06-01 00:00:00"})}
    if counts:
        coordinates[axis] = np.arange(5)
    path = save(xr.Dataset({"u": (axis, minutes)}, coordinates), tmp_path / "a.nc")
    with pytest.warns(UserWarning, match="time jumps before step 3"):
        catalog, windows = windows_of(path)
    assert windows == [[0, 60], [60, 120], [7200, 7260]]
    wanted = xr.load_dataset(path)[name].values.astype("M8[s]").astype(str).tolist()
    assert iso(frame_times(catalog.groups)) == wanted


@pytest.mark.parametrize("names_axes", [True, False])
def test_an_anemoi_store_has_dates_positions_and_variables(tmp_path, names_axes):
    dates = np.datetime64("2020-02-28T18", "s") + np.arange(3) * np.timedelta64(6, "h")
    store = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    store.attrs.update(
        {"variables": ["2t", "msl"]} if names_axes else {"name_to_index": {"msl": 1, "2t": 0}}
    )
    for name, values, axes in [
        ("data", np.ones((3, 2, 1, 2), "f4"), ["time", "variable", "ensemble", "cell"]),
        ("dates", dates, ["time"]),
        ("latitudes", np.array([0.0, 10]), ["cell"]),
        ("longitudes", np.array([5.0, 0]), ["cell"]),
    ]:
        store.create_array(
            name, data=values, attributes={"_ARRAY_DIMENSIONS": axes} if names_axes else {}
        )
    column = column_of(tmp_path / "a.zarr", "data")
    assert iso(column.time) == dates.astype(str).tolist()
    assert column.axes[1].values.tolist() == ["2t", "msl"]
    positions = {name: one.values.tolist() for name, one in auxiliary_of(column).items()}
    assert positions == {"latitudes": [0, 10], "longitudes": [5, 0]}


@pytest.mark.parametrize(
    ("units", "numbers", "dates", "following"),
    [
        ("day as %Y%m%d.%f", [20000131.5, 20000201.5], ["01-31T12", "02-01T12"], "02-02T12"),
        ("month as %Y%m.%f", [200001.5, 200002.5], ["01-16T12", "02-15T12"], "03-16T12"),
    ],
)
def test_an_absolute_time_axis_gives_dates(tmp_path, units, numbers, dates, following):
    time = column_of(save(hourly(numbers, units), tmp_path / "a.nc"), "u").time
    assert iso(time) == [f"2000-{date}:00:00" for date in dates]
    later = time._replace(values=advanced(time, step_of(time), 1))
    assert iso(later)[-1] == f"2000-{following}:00:00"


@pytest.mark.parametrize("series", [False, True])
def test_files_with_other_time_steps_are_refused_by_name(tmp_path, series):
    first = save(hourly(np.arange(4)), tmp_path / "a.nc")
    same = save(hourly(np.arange(4, 8) / 24, "days since 2020-01-01"), tmp_path / "b.nc")
    other = save(hourly(np.arange(12, 36, 6)), tmp_path / "c.nc")
    assert windows_of([first, same], series=series)[0].timeline.step == TimeStep(3600, "seconds")
    with pytest.raises(InputError, match=r"c\.nc is 6 hours, but that of .*a\.nc is 1 hour"):
        windows_of([first, same, other], series=series)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("frequency", ["6h", "30D", "MS", "ME", "QS", "YS", "middle"])
def test_times_go_on_past_their_end_as_xarray_continues_them(calendar, frequency):
    options = {"periods": 30, "calendar": calendar, "use_cftime": True}
    dates = xr.date_range("2003-11-07", freq=frequency.replace("middle", "MS"), **options).values
    if frequency == "middle":
        dates = dates[:-1] + np.diff(dates) / 2
    said = {"units": "days since 1850-01-01", "calendar": calendar}
    time = Axis("time", "time", cftime.date2num(dates[:6], **said), said)
    ahead = advanced(time.part(slice(5, 6)), step_of(time), np.arange(len(dates) - 5))
    assert dates_of(time._replace(values=ahead)).tolist() == dates[5:].tolist()


def test_whole_times_are_never_rounded():
    ticks = np.datetime64("2024-05-01T12", "ns").astype(np.int64) + np.arange(0, 9, 3)
    fine = Axis("time", "time", ticks, {"units": "nanoseconds since 1970-01-01"})
    assert advanced(fine, step_of(fine), 5).tolist() == (ticks + 15).tolist()
    coarse = Axis(
        "time", "time", np.int32([0, 1]), {"units": "milliseconds since 2024-05-01 12:00"}
    )
    assert converted(coarse, fine).tolist() == [ticks[0], ticks[0] + 10**6]


def test_a_run_that_overlooked_the_times_is_refused_with_the_cause(tmp_path, capsys):
    minutes = np.float32([0, 60, 120, 7200, 7260])
    time = ("Time", minutes, {"units": "minutes since 2010-06-01"})
    data = xr.Dataset({"u": ("Time", minutes)}, {"XTIME": time})
    path, run = tmp_path / "a.nc", tmp_path / "run"
    fit = f"fit --train {path} --inputs u --targets u --window 1 1 --report false --out {run}"
    save(data.drop_vars("XTIME"), path)  # which gives the windows that the releases found
    assert main([*fit.split(), "--epochs", "1"]) == 0
    stored = json.loads((run / "run.json").read_text())
    del stored["identity"]["code files"]  # which the releases did not record
    (run / "run.json").write_text(json.dumps(stored))
    save(data, path)
    assert main([*fit.split(), "--epochs", "2"]) == 2
    assert "overlooked some times" in capsys.readouterr().err
