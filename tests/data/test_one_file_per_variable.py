"""Archives that keep each variable in files of its own give what the merged file gives."""

import os
import warnings
from itertools import pairwise

import numpy as np
import pytest
import xarray as xr

from hpctrain.base.collectives import Alone
from hpctrain.base.errors import DataChanged, InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.splits import groups_by_field
from tests.ranks import on_ranks
from tests.training import fit_here, flags, summary
from tests.weather import everything, save, weather, windows

DATA = weather()
WINDOWS = [Field("t", steps=range(3)), Field("z", steps=range(3)), Field("terrain", constant=True)]


def archive(folder, data=DATA, **edges):
    """Cut each named variable at its own edges, under names that sort against their times."""
    endings = {"z": ".zarr", "sun": ".cdf"}
    for name, cuts in edges.items():
        for start, stop in pairwise(cuts):
            piece = data[[name]].isel(time=slice(start, stop))
            save(piece, folder / f"{name}_{99 - start}{endings.get(name, '.nc')}")
    save(data[["terrain"]], folder / "static.nc")
    return folder


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    return archive(folder, t=[0, 13, 30], z=[0, 4, 20, 30], sun=[0, 30], hour=[0, 7, 30])


@pytest.mark.parametrize("budget", ["1MiB", "8KiB"])
def test_windows_cross_the_files_of_every_variable_in_any_format(mixed, budget):
    fields = [*WINDOWS, Field("sun[:, 1:3]", steps=range(3))]
    with warnings.catch_warnings(action="ignore"):  # of chunks that are large for the budget
        data = ShardedDataset(mixed, fields, series=True, memory_budget=budget)
    found = everything(data, shuffle=True)
    assert sorted(found["index"]) == list(range(28))
    for name, values in {"t": DATA.t, "z": DATA.z, "sun[:, 1:3]": DATA.sun[:, 1:3]}.items():
        np.testing.assert_array_equal(found[name], windows(values, found["index"], range(3)))
    assert (found["terrain"] == DATA.terrain.values).all()


def test_a_split_holds_out_the_same_end_as_in_the_merged_file(mixed, tmp_path):
    paths = mixed, save(DATA, tmp_path / "merged.nc")
    ours, merged = (ShardedDataset(path, WINDOWS, series=True).split(0.3) for path in paths)
    for part, expected in zip(ours, merged, strict=True):
        np.testing.assert_array_equal(everything(part)["z"], everything(expected)["z"])


def test_plain_rows_are_paired_by_time_and_grouped_by_a_label_from_other_files(mixed):
    data = ShardedDataset(mixed, ["t", "sun"])
    found = everything(data)
    steps = [*range(13, 30), *range(13)]  # Without series, files keep the order of their names.
    np.testing.assert_array_equal(found["t"], DATA.t[steps])
    np.testing.assert_array_equal(found["sun"], DATA.sun[steps])
    groups_by_field(data, Field("sun"), Alone())


def test_one_variable_of_an_archive_is_read_alone(mixed):
    np.testing.assert_array_equal(everything(ShardedDataset(mixed, "sun"))["sun"], DATA.sun)


@pytest.mark.parametrize("steps", [slice(5, 22), slice(1, None, 4), [0, 1, 2, 3, 9, 10, 11]])
def test_only_the_times_of_all_fields_are_used_and_that_is_said(tmp_path, steps):
    archive(tmp_path, t=[0, 10, 30])
    save(DATA[["z"]].isel(time=steps), tmp_path / "z.nc")
    expected = xr.merge([DATA.t, DATA.z.isel(time=steps)], join="inner")
    count = expected.sizes["time"]
    with pytest.warns(UserWarning, match=f"Only the {count} steps .* {30 - count} of 't'"):
        found = everything(ShardedDataset(sorted(tmp_path.iterdir())[::-1], ["t", "z"]))
    np.testing.assert_array_equal(found["t"], expected.t)
    np.testing.assert_array_equal(found["z"], expected.z)


def test_a_variable_whose_places_are_in_another_order_is_rearranged(tmp_path):
    archive(tmp_path, t=[0, 10, 30])
    other = DATA[["z"]].isel(lat=slice(None, None, -1)).roll(lon=3, roll_coords=True)
    save(other.assign_coords(lon=other.lon - 360 * (other.lon > 11)), tmp_path / "z.nc")
    found = everything(ShardedDataset(tmp_path, WINDOWS, series=True))
    np.testing.assert_array_equal(found["z"], windows(DATA.z, range(28), range(3)))


Z = DATA[["z"]]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([Z.assign_coords(time=Z.time + np.timedelta64(3, "h"))], "share none with"),
        ([Z.assign_coords(lon=Z.lon + 1)], r"the lon of \S+ is"),
        ([Z.isel(lat=slice(1, None))], r"the lat of \S+ is"),
        ([Z.convert_calendar("noleap")], "noleap"),
        ([Z.drop_vars("time")], r"rows of 'z' in \S+other0.nc have none"),
        ([Z, Z + 1], r"other0.nc and \S+other1.nc overlap"),
        ([Z, DATA[["terrain"]]], "'terrain' lies in several files"),
        ([Z.rename(z="zg")], "None of the files has a field 'z'.*zg"),
    ],
)
def test_what_cannot_be_joined_is_refused_with_the_cause(tmp_path, files, cause):
    archive(tmp_path, t=[0, 10, 30])
    for number, data in enumerate(files):
        save(data, tmp_path / f"other{number}.nc")
    with pytest.raises(InputError, match=cause):
        ShardedDataset(tmp_path, WINDOWS, series=True)


@pytest.mark.parametrize(
    ("second", "fields"),
    [
        (DATA[["t"]].isel(time=slice(15, None)), ["t", "z"]),
        (DATA[["t"]], ["t", "z"]),
        (DATA[["t"]], ["z"]),
        (DATA[["z"]].isel(time=slice(15, None)).rename(z="zg"), ["z"]),
        (xr.Dataset(), ["z"]),
    ],
)
def test_a_shard_that_lacks_a_field_is_reported_by_name(tmp_path, second, fields):
    save(DATA[["t", "z"]].isel(time=slice(15)), tmp_path / "a.nc")
    save(second, tmp_path / "b.nc")
    with pytest.raises(InputError, match=r"b\.nc, there is no field 'z'"):
        ShardedDataset(tmp_path, fields)


def test_a_change_to_the_file_of_any_variable_is_noticed(tmp_path):
    archive(tmp_path, t=[0, 10, 30])
    path = save(Z, tmp_path / "z.nc")

    def opened():
        return ShardedDataset(tmp_path, WINDOWS, series=True, memory_budget="16KiB")

    data = opened()
    assert data.streams
    before = data.fingerprint()
    os.utime(path, (1, 1))
    assert len(everything(data)["index"]) == 28
    save(Z + 1, path)
    with pytest.raises(DataChanged, match=r"z\.nc"):
        everything(data)
    assert opened().fingerprint() != before


def test_training_and_forecasts_are_those_of_the_merged_files(tmp_path):
    archive(tmp_path / "apart", t=[0, 9, 20, 30], z=[0, 14, 20, 30])
    save(DATA.isel(time=slice(20)), tmp_path / "merged/first.nc")
    save(DATA.isel(time=slice(20, None)), tmp_path / "merged/part_79.nc")
    static = {"apart": [tmp_path / "apart/static.nc"], "merged": []}
    found = []
    for name, others in static.items():
        train, run, out = tmp_path / name, tmp_path / f"run_{name}", tmp_path / f"{name}.nc"
        fit_here(
            train=train,
            valid=[train / "*_79.*", *others],
            inputs=["t", "z", "terrain", "time:day"],
            targets=["t", "z"],
            constants="terrain",
            window=[2, 1],
            series=True,
            grid_axes=[-2, -1],
            crop=[4, 4],
            epochs=1,
            out=run,
        )
        period = ["2020-01-02", "2020-01-06"]
        assert (
            main(["predict", *flags(run=run, data=train, rollout=2, period=period, out=out)]) == 0
        )
        found.append((summary(run), xr.load_dataset(out)))
    (ours, forecast), (merged, expected) = found
    assert (ours["train_rows"], ours["valid_rows"]) == (18, 8)
    assert ours["valid_loss"] == pytest.approx(merged["valid_loss"], rel=1e-5)
    xr.testing.assert_allclose(forecast, expected)


def joined_on_ranks(folder, broken):
    from mpi4py import MPI

    data = ShardedDataset(folder, WINDOWS, MPI.COMM_WORLD, series=True)
    with pytest.raises(InputError, match=r"b\.nc, there is no field 'z'"):
        ShardedDataset(broken, ["t", "z"], MPI.COMM_WORLD)
    return everything(data, size=9)


def test_ranks_share_the_scan_and_fail_together(mixed, tmp_path):
    save(DATA[["t", "z"]], tmp_path / "a.nc")
    save(DATA[["t"]], tmp_path / "b.nc")
    found = on_ranks(3, joined_on_ranks, mixed, tmp_path)
    assert sorted(np.concatenate([rows["index"] for rows in found])) == list(range(28))
    for rows in found:
        np.testing.assert_array_equal(rows["z"], windows(DATA.z, rows["index"], range(3)))
