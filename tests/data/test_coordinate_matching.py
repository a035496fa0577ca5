"""Files are matched by the values of their coordinates. xarray gives the expected values."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from hpctrain import InputError
from hpctrain.data import Field, ShardedDataset, ShardWriter
from hpctrain.data.sources.units import are_same_unit
from tests.weather import everything, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HPA, EAST = {"units": "hPa"}, {"units": "degrees_east"}
VALUES = np.random.default_rng(0).normal(size=(4, 3, 4, 6))
FIRST = xr.Dataset(
    {"z": (("time", "level", "lat", "lon"), VALUES)},
    {
        "time": xr.date_range("2020-01-01", periods=4, freq="6h"),
        "level": ("level", [500, 700, 850], HPA),
        "lat": np.linspace(50.1, 50.4, 4),
        "lon": ("lon", np.arange(6) * 60.0, EAST),
    },
)
FORMS = {
    "shuffled": lambda d: d.isel(level=[1, 0, 2], lat=[2, 0, 3, 1]),
    "renamed": lambda d: d.isel(level=[2, 1, 0]).rename(level="pressure_level", lon="x"),
    "pascals": lambda d: d.assign_coords(level=("level", d.level.data * 100, {"units": "Pa"})),
    "float32": lambda d: d.assign_coords(lat=d.lat.astype("f4")).isel(lat=[1, 0, 2, 3]),
    "western": lambda d: d.assign_coords(lon=("lon", (d.lon.data + 180) % 360 - 180)).sortby("lon"),
    "more levels": lambda d: d.reindex(level=[1000, 850, 700, 600, 500]),
    "transposed": lambda d: d.isel(lon=[5, 0, 1, 2, 3, 4]).transpose("time", "lon", "level", "lat"),
}


def both(folder, first, second, fields, ending=".nc", **options):
    paths = [save(first, folder / "a.nc"), save(second, folder / f"b{ending}")]
    return everything(ShardedDataset(paths, fields, **options))


@pytest.mark.parametrize(("ending", "budget"), [(".nc", "1MiB"), (".cdf", 6000)])
@pytest.mark.parametrize("form", FORMS)
def test_equivalent_files_give_the_same_rows(tmp_path, form, ending, budget):
    fields = {"z": "z", "pairs": Field("z", steps=range(2))}
    found = both(tmp_path, FIRST, FORMS[form](FIRST), fields, ending, memory_budget=budget)
    assert_array_equal(found["z"], np.concatenate([VALUES[:3]] * 2))


@pytest.mark.parametrize("form", ["shuffled", "renamed", "pascals", "more levels"])
def test_a_slice_stands_for_the_values_that_it_took_first(tmp_path, form):
    fields = {"one": "z[:, 0]", "two": "z[:, 1:]"}
    found = both(tmp_path, FIRST, FORMS[form](FIRST), fields)
    assert_array_equal(found["one"][4:], FIRST.z.sel(level=500))
    assert_array_equal(found["two"][4:], FIRST.z.sel(level=[700, 850]))


def test_a_slice_of_a_table_stands_for_its_column(tmp_path):
    for rank, names in enumerate(["abc", "cab"]):
        with ShardWriter(tmp_path, rank=rank, attrs={"x_columns": list(names)}) as writer:
            writer.append(x=[list(names.encode())])
    assert everything(ShardedDataset(tmp_path, {"b": "x[:, 1]"}))["b"].tolist() == list(b"bb")


@pytest.mark.parametrize("field", ["z", "z[:, 1]"])
def test_other_levels_are_refused_with_both_sides(tmp_path, field):
    other = FIRST.assign_coords(level=("level", [500, 600, 850], HPA))
    with pytest.raises(InputError, match=r"b\.nc has the level .*600.*a\.nc has the level .*700"):
        both(tmp_path, FIRST, other, field)


def test_files_of_other_regions_are_only_turned(tmp_path):
    other = FIRST.assign_coords(lat=FIRST.lat + 0.1).isel(lat=slice(None, None, -1))
    assert_array_equal(both(tmp_path, FIRST, other, "z")["z"][4:], VALUES)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("m s**-1", "m.s-1", True),
        ("kg m-2 s-1", "kg/(m2 s)", True),
        ("m2 s-2", "J kg-1", True),
        ("degC", "degrees Celsius", True),
        ("millibars", "hPa", True),
        ("Metres", "m", True),
        ("eV/Å", "eV/angstrom", True),
        ("1e-3", "g kg-1", True),
        ("psu", "psu", True),
        ("mm/day", "kg m-2 s-1", False),
        ("kcal/mol", "eV", False),
        ("bar", "Pa", False),
        ("%", "1", False),
        ("psu", "1", False),
        ("9**9**9**9", "1", False),
    ],
)
def test_spellings_of_units(first, second, is_same):
    assert are_same_unit(first, second) == are_same_unit(second, first) == is_same
