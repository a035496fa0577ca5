"""What becomes of the coordinates of snapshots, joined variables and earlier forecasts."""

import shlex

import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain.base.errors import InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from tests.training import fit_here, flags
from tests.weather import everything, save, weather, windows

DATA = weather(8)
PERIOD = {"standard_name": "forecast_period", "units": "hours"}
REFERENCE = {"standard_name": "forecast_reference_time"}


def train(folder, data, fields):
    settings = {"window": [2, 1], "series": True, "grid_axes": [-2, -1]}
    fit_here(
        train=data,
        inputs=fields,
        targets=fields,
        epochs=1,
        out=folder / "run",
        **settings,
    )


def predicted(folder, data):
    out = folder / "out.nc"
    assert main(["predict", *flags(run=folder / "run", data=data, out=out)]) == 0
    return xr.load_dataset(out, decode_timedelta=False)


def save_snapshots(data, folder, ending=".nc"):
    for step in range(data.sizes["time"]):
        save(data.isel(time=step), folder / f"{99 - step}{ending}")
    return folder


def suggested(path, capsys):
    assert main(["inspect", str(path)]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "hpctrain fit" in line]
    return shlex.split(lines[0])[1:] if lines else None


def trains(words, folder):
    return main([*words[:-1], str(folder / "run"), "--epochs", "1", "--report", "false"]) == 0


@pytest.mark.parametrize("ending", [".nc", ".cdf", ".zarr"])
def test_snapshots_are_a_series(tmp_path, ending):
    folder = save_snapshots(DATA, tmp_path, ending)
    expected = {"t": DATA.t, "z": DATA.z, "z[:, 1]": DATA.z[:, 1], "hour": DATA.hour}
    fields = {path: Field(path, steps=range(3)) for path in expected}
    found = everything(ShardedDataset(folder, fields, series=True))
    for path, values in expected.items():
        assert_array_equal(found[path], windows(values, range(6), range(3)))
    with pytest.raises(InputError, match="counts the axes time, level, lat, lon"):
        ShardedDataset(folder, {"z": Field("z[0]", steps=range(2))}, series=True)


def test_snapshots_of_cfgrib_are_forecast_as_one_file_is(tmp_path, capsys):
    whole = save(DATA[["t"]], tmp_path / "all.nc")
    for step in range(8):
        snapshot = DATA[["t"]].isel(time=step).rename(time="valid_time")
        snapshot.valid_time.attrs["standard_name"] = "time"
        scalars = {"time": ((), DATA.time.values[0], REFERENCE), "step": ((), 6 * step, PERIOD)}
        save(
            snapshot.assign_coords(scalars | {"cycle": step, "number": 3}),
            tmp_path / f"steps/{step}.nc",
        )
    assert trains(suggested(tmp_path / "steps", capsys), tmp_path)
    expected, found = predicted(tmp_path, whole), predicted(tmp_path, tmp_path / "steps")
    assert_array_equal(found.t, expected.t)
    assert_array_equal(found.valid_time, DATA.time[1:])
    assert found.number == 3
    assert not {"time", "step", "cycle"} & set(found.coords)
    assert "lack the scalar coordinates 'cycle'" in capsys.readouterr().err


def test_joined_variables_share_the_dimensions_of_the_first_file(tmp_path):
    whole = save(DATA, tmp_path / "all.nc")
    train(tmp_path, whole, ["t", "sun"])
    expected = predicted(tmp_path, whole).isel(lat=slice(None, None, -1))
    save(DATA[["sun"]].isel(lat=slice(None, None, -1)), tmp_path / "apart/a.nc")
    save(DATA[["t"]].roll(lon=3, roll_coords=True).rename(lat="y"), tmp_path / "apart/b.nc")
    found = predicted(tmp_path, tmp_path / "apart")
    assert set(found.dims) == {"time", "lead", "lat", "lon"}
    for name in ("t", "sun", "lat", "lon"):
        assert_allclose(found[name], expected[name], atol=1e-4)


def test_a_forecast_takes_no_period_or_reference_time_of_its_source(tmp_path):
    timing = {"period": ((), 0, PERIOD), "issued": ("time", DATA.time.values, REFERENCE)}
    path = save(DATA[["t"]].assign_coords(timing | {"height": 2.0}), tmp_path / "all.nc")
    train(tmp_path, path, ["t"])
    assert set(predicted(tmp_path, path).coords) == {
        "time",
        "lead",
        "valid_time",
        "lat",
        "lon",
        "height",
    }


@pytest.mark.parametrize("orography", ["terrain", "absent"])
def test_hybrid_levels_keep_their_bounds_formula_and_time(tmp_path, capsys, orography):
    data = DATA[["z", "terrain"]].isel(time=0).set_coords("terrain")
    links = {"bounds": "a_bnds", "formula_terms": f"a: a orog: {orography}"}
    data = data.assign_coords(a=("level", [5.0, 20.0], links), period=((), 6, PERIOD))
    data["a_bnds"] = ("level", "bnds"), [[0.0, 10.0], [10.0, 30.0]]
    path = save(data, tmp_path / "all.nc")
    fit_here(train=path, inputs="z", targets="z", grid_axes=[0, 1], epochs=1, out=tmp_path / "run")
    found = predicted(tmp_path, path)
    assert (found.time, found.period) == (data.time, 6)
    assert_array_equal(found[found.a.bounds], data.a_bnds)
    if orography == "terrain":
        assert found.a.formula_terms == "a: a orog: terrain"
        assert found.a_bnds.formula_terms == "a: a_bnds orog: terrain"
    else:
        assert "formula_terms" not in found.a.attrs
        assert "'a' loses its formula_terms" in capsys.readouterr().err


def test_inspect_takes_no_grid_mapping_for_a_field(tmp_path, capsys):
    path = save(DATA[["t"]], tmp_path / "all.nc")
    with netCDF4.Dataset(path, "a") as file:
        file.createVariable("crs", "i4").grid_mapping_name = "latitude_longitude"
        file["t"].grid_mapping = "crs"
    assert suggested(path, capsys)[3:7] == ["--inputs", "t", "--targets", "t"]


def test_inspect_learns_no_connectivity_of_a_mesh(tmp_path, capsys):
    mesh = {
        "h": ("nMesh_face", np.ones(5)),
        "Mesh_edge_nodes": (("nMesh_edge", "two"), np.ones((9, 2), int)),
    }
    assert suggested(save(xr.Dataset(mesh), tmp_path / "mesh.nc"), capsys) is None


@pytest.mark.parametrize("name", ["hour", "t"])
def test_inspect_leaves_out_the_missing_ends_of_a_series(tmp_path, capsys, name):
    data = weather(80)[[name]]
    data[name][:2] = data[name][66:] = np.nan
    words = suggested(save(data, tmp_path / "all.nc"), capsys)
    at = words.index("--period")
    assert_array_equal(np.array(words[at + 1 : at + 3], "M8[s]"), data.time[[2, 65]])
    assert trains(words, tmp_path)


@pytest.mark.parametrize(("missing", "cause"), [(8, "All targets"), (2, "NaN in its inputs")])
def test_validation_that_gives_no_loss_says_why(tmp_path, capsys, missing, cause):
    data = weather(40)[["hour"]]
    data.hour[-missing:] = np.nan
    given = {"inputs": "hour", "targets": "hour", "window": [1, 1], "series": True, "epochs": 1}
    given |= {"train": save(data, tmp_path / "all.nc"), "out": tmp_path / "run"}
    assert main(["fit", *flags(**given, valid_fraction=0.2, nan_as_missing=True)]) == 1
    assert cause in capsys.readouterr().err
