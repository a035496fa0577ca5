"""The line that `inspect` prints trains the right fields of each model's files, or it asks."""

import re
import shlex

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

from hpctrain.cli.main import main
from tests.support import write_h5
from tests.training import summary
from tests.weather import save, weather

STEPS = 8


def noise(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("f4")


def letters(text):
    return np.array(list(text), "S1")


def wrf(folder):
    mass, staggered = (
        ("Time", "south_north", "west_east"),
        ("Time", "south_north", "west_east_stag"),
    )
    latitudes, longitudes = np.meshgrid(np.arange(3.0), np.arange(4.0), indexing="ij")
    for step in range(STEPS):
        with netCDF4.Dataset(folder / f"wrfout_d01_{step}", "w") as file:
            sizes = {"Time": None, "DateStrLen": 19, mass[1]: 3, mass[2]: 4, staggered[2]: 5}
            for name, size in sizes.items():
                file.createDimension(name, size)
            date = letters(f"2020-01-01_{step:02}:00:00")
            file.createVariable("Times", "S1", ["Time", "DateStrLen"])[0] = date
            file.createVariable("ITIMESTEP", "i4", ["Time"])[0] = 20 * step
            file.createVariable("XTIME", "f4", ["Time"])[0] = 60 * step
            file["XTIME"].units = "minutes since 2020-01-01 00:00:00"
            maps = {"XLAT": latitudes, "XLONG": longitudes, "HGT": noise(3, 4)}
            maps |= {"T2": noise(STEPS, 3, 4)[step], "PSFC": noise(9, 3, 4)[step]}
            for name, values in maps.items():
                file.createVariable(name, "f4", mass)[0] = values
                file[name].coordinates = "XLONG XLAT XTIME"
            file.createVariable("U", "f4", staggered)[0] = noise(STEPS, 3, 5)[step]


def nemo(folder):
    seconds, grid = {"units": "seconds since 1900-01-01"}, ("y", "x")
    times, sea = 86400.0 * np.arange(STEPS), noise(STEPS, 3, 4)
    sea[:, 0, 0] = np.nan
    data = xr.Dataset(
        {
            "tos": (("time_counter", *grid), sea),
            "bounds_lon": ((*grid, "nvertex"), noise(3, 4, 4)),
            "time_centered_bounds": (("time_counter", "axis_nbounds"), times[:, None] + [-1, 1]),
            "time_instant": ("time_counter", times, seconds),
        },
        {
            "time_counter": ("time_counter", times, seconds),
            "time_centered": ("time_counter", times, seconds),
            "nav_lat": (grid, noise(3, 4)),
            "nav_lon": (grid, noise(3, 4) + 1),
        },
    )
    data.to_netcdf(folder / "grid_T.nc")


def mpas(folder):
    for month in range(1, STEPS + 1):
        with netCDF4.Dataset(folder / f"{month}.nc", "w", format="NETCDF3_64BIT_OFFSET") as file:
            for name, size in {"Time": None, "nCells": 9, "nVertLevels": 2, "StrLen": 19}.items():
                file.createDimension(name, size)
            date = letters(f"0002-{month:02}-01_00:00:00")
            file.createVariable("xtime", "S1", ["Time", "StrLen"])[0] = date
            file.createVariable("daysSinceStartOfSim", "f8", ["Time"])[0] = 30 * month
            for name in "latCell", "lonCell", "indexToCellID", "bottomDepth":
                file.createVariable(name, "f8", ["nCells"])[:] = np.arange(9) / 9
            layers = file.createVariable("salinity", "f8", ["Time", "nCells", "nVertLevels"])
            layers[0] = noise(9, 9, 2)[month]


def anemoi(folder):
    store = zarr.open_group(folder / "data.zarr", mode="w", zarr_format=2)
    arrays = {
        "data": (noise(STEPS, 3, 1, 9), ["time", "variable", "ensemble", "cell"]),
        "dates": (np.arange(STEPS).astype("M8[h]").astype("M8[s]"), ["time"]),
        "latitudes": (noise(9), ["cell"]),
        "longitudes": (noise(9), ["cell"]),
        "mean": (noise(3), ["variable"]),
    }
    for name, (values, axes) in arrays.items():
        attributes = {"_ARRAY_DIMENSIONS": axes}
        store.create_array(name, data=values, fill_value=None, attributes=attributes)


def by_variable(folder):
    data = weather(STEPS)
    save(data[["t"]].isel(time=slice(3)), folder / "t_1.nc")
    save(data[["t"]].isel(time=slice(3, None)), folder / "t_2.nc")
    save(data[["z"]], folder / "z.zarr")
    save(data[["terrain"]].expand_dims(time=[np.datetime64("1979-01-01")]), folder / "terrain.nc")


def steps_without_times(folder):
    for step in range(STEPS):
        save(weather(STEPS)[["t"]].isel(time=[step]).drop_vars("time"), folder / f"{step}.nc")


def simulations(folder):
    clocks = np.tile(np.arange(STEPS) / 10, (2, 1))
    write_h5(folder / "a.h5", t=clocks, force=noise(2, 3, 3), velocity=noise(2, STEPS, 3, 3, 2))


def simulation_with_a_grid(folder):
    lines = {"time": np.arange(STEPS) / 10, "x": np.arange(3.0), "y": np.arange(3.0)}
    write_h5(folder / "a.h5", **lines, u=noise(STEPS, 3, 3), v=noise(STEPS, 3, 3) + 1)


def table_with_a_clock(folder):
    columns = {"time": np.arange(STEPS, dtype="f4"), "pbc": np.ones((STEPS, 3), bool)}
    write_h5(folder / "a.h5", **columns, a=noise(STEPS, 5), b=noise(STEPS, 2))


@pytest.mark.parametrize(
    ("write", "expected", "rows"),
    [
        (wrf, "--inputs HGT PSFC T2 --targets PSFC T2 --window 2 1 --series true --grid_axes 0", 6),
        (nemo, "--inputs tos --targets tos --window 2 1 --series true --grid_axes 0 1", 6),
        (mpas, "--inputs salinity bottomDepth --targets salinity --constants bottomDepth", 6),
        (anemoi, "--inputs data --targets data --window 2 1 --series true --grid_axes 2", 6),
        (by_variable, "--inputs t z 'terrain[0]' --targets t z --constants 'terrain[0]'", 6),
        (steps_without_times, "--inputs t --targets t --window 2 1 --series true", 6),
        (simulations, "--inputs velocity --targets velocity --trajectory_axis 0 --window 2 1", 6),
        (simulation_with_a_grid, "--targets u v --window 2 1 --series true --grid_axes 0 1", 6),
        (table_with_a_clock, "--inputs a --targets b", STEPS),
    ],
)
def test_the_line_trains_the_fields(tmp_path, capsys, monkeypatch, write, expected, rows):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "data").mkdir()
    write(folder)
    assert main(["inspect", "data"]) == 0
    output = capsys.readouterr().out
    (line,) = re.findall(r"^  hpctrain (fit .*)", output, re.M)
    assert expected in line and "Cannot be read" not in output
    assert main([*shlex.split(line), "--epochs", "1", "--report", "false"]) == 0
    assert summary(tmp_path / "run")["train_rows"] == rows


@pytest.mark.parametrize(
    "arrays",
    [
        {"positions": noise(4, 5, 3), "pbc": np.ones((4, 3), bool), "cell": noise(4, 3, 3)},
        {"x": noise(4, 5), "t": noise(4)},
        {"time": np.arange(4.0), "lat": noise(4)},
    ],
)
def test_it_asks_if_only_coordinates_could_be_the_target(tmp_path, capsys, arrays):
    assert main(["inspect", str(write_h5(tmp_path / "a.h5", **arrays))]) == 0
    output = capsys.readouterr().out
    assert "Give fit --inputs and --targets" in output and "hpctrain fit" not in output


def test_variables_that_cannot_be_joined_get_the_cause_and_a_line_each(tmp_path, capsys):
    for day in range(1, 6):
        save(weather(4, start=f"2020-01-0{day}")[["t"]], tmp_path / f"t_{day}.nc")
    save(weather(start="1990-01-01")[["z"]], tmp_path / "z.nc")
    assert main(["inspect", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "share none with" in output and output.count("hpctrain fit") == 2
    assert f"--train '{tmp_path}/t_*.nc' --inputs t " in output
