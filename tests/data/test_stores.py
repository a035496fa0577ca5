"""Zarr stores in their several forms, and netCDF-3's attributes, read as their libraries do."""

import os
import shutil
import time

import netCDF4
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from zarr import codecs

from hpctrain import InputError
from hpctrain.data import ShardedDataset
from tests.weather import everything

RAIN = np.maximum(np.random.default_rng(0).normal(size=(11, 4, 5)), 0).astype("f4")
AXES = {"_ARRAY_DIMENSIONS": ["time", "y", "x"]}
ENCODINGS = {
    "zstd": {},
    "plain": {"compressors": None, "chunk_key_encoding": {"name": "v2", "separator": "."}},
    "big-endian gzip": {
        "serializer": codecs.BytesCodec(endian="big"),
        "compressors": [codecs.BloscCodec(), codecs.GzipCodec()],
    },
    "checksum": {"compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()]},
    "transposed": {"filters": [codecs.TransposeCodec(order=(2, 0, 1))]},
    "sharded": {"shards": (8, 3, 4)},
    "2, blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc(), "dtype": ">f4"},
    "2, by columns": {"zarr_format": 2, "order": "F"},
    "2, nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
}


def values_of(path, field="rain"):
    return everything(ShardedDataset(path, field))[field]


def test_every_encoding_gives_its_values_from_a_folder_and_from_zip_files(tmp_path):
    rain = RAIN.copy()
    rain[4:8] = 0  # These chunks are not stored.
    for number, options in enumerate(ENCODINGS.values()):
        path, options = tmp_path / f"{number}.zarr", {"dtype": "f4", "zarr_format": 3} | options
        group = zarr.open_group(path, mode="w", zarr_format=options.pop("zarr_format"))
        array = group.create_array(
            "a/rain", shape=rain.shape, chunks=(4, 3, 2), attributes=AXES, **options
        )
        array[:] = rain
        at_top = shutil.make_archive(path, "zip", path)
        in_folder = shutil.make_archive(tmp_path / f"in{number}", "zip", tmp_path, path.name)
        for store in (path, at_top, in_folder):
            assert_array_equal(values_of(store, "a/rain"), rain)
        assert_array_equal(values_of(path, "a/rain[1:, ::-2, 3]"), rain[1:, ::-2, 3])


def test_zero_marks_missing_values_where_they_are_packed(tmp_path):
    data = xr.Dataset({"rain": (("time", "y", "x"), np.where(RAIN > 0, RAIN + 1, np.nan))})
    packed = {"dtype": "u1", "scale_factor": 0.125, "_FillValue": 0}
    data.to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={"rain": packed})
    assert_array_equal(values_of(tmp_path / "a.zarr"), xr.load_dataset(tmp_path / "a.zarr").rain)


@pytest.mark.parametrize("fill", [np.nan, -1, None])
def test_stores_of_the_netcdf_library_have_its_gaps(tmp_path, fill):
    with netCDF4.Dataset(f"{tmp_path.as_uri()}/a.zarr#mode=nczarr,file", "w") as store:
        for name, length in zip("tyx", RAIN.shape, strict=True):
            store.createDimension(name, length)
        rain = store.createVariable("rain", "f4", list("tyx"), fill_value=fill)
        rain[:] = np.ma.masked_greater(RAIN, 1)
    assert_array_equal(values_of(tmp_path / "a.zarr"), np.where(RAIN > 1, np.nan, RAIN))


@pytest.mark.parametrize("shards", [None, (200, 64)])
@pytest.mark.parametrize("change", ["deleted", "rewritten", "touched"])
def test_a_store_that_changes_in_use_is_noticed(tmp_path, change, shards):
    path = tmp_path / "x.zarr"
    array = zarr.create_array(path, data=np.ones((2000, 64)), chunks=(100, 64), shards=shards)
    data = ShardedDataset(path, "x", memory_budget="700KiB")
    assert data.streams
    data.fingerprint()  # as a run does, which lets it tell a touch from a change
    time.sleep(0.02)  # The times of files advance in ticks.
    if change == "touched":
        os.utime(path / "c/3/0")
        assert (everything(data)["x"] == 1).all()
        return
    if change == "deleted":
        shutil.rmtree(path / "c/3")
    else:
        array[700] = 2
    with pytest.raises(InputError, match=r"x\.zarr changed while it was in use"):
        everything(data)
    assert len(values_of(path, "x")) == 2000


def test_attributes_of_netcdf3_may_have_any_name(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", 11)
        rain = file.createVariable("rain", "f4", ["time"])
        rain[:] = RAIN[:, 0, 0]
        for name in ("mode", "variables", "dimensions", "data", "fp", "attributes"):
            file.setncattr(name, "words")
            rain.setncattr(name, "words")
    assert_array_equal(values_of(tmp_path / "a.nc"), RAIN[:, 0, 0])
