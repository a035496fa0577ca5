"""Last rows that no field has written are left out, and all other unwritten chunks are data."""

import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from hpctrain.data import Field, ShardedDataset
from tests.weather import everything

VALUES = np.arange(1.0, 121).reshape(40, 3)


@pytest.fixture(params=["a.h5", "a.zarr"])
def write(request, tmp_path):
    """Makes arrays of 40 places, each from its chunks, its first values and perhaps a fill."""

    def made(**arrays):
        path = tmp_path / request.param
        root = h5py.File(path, "w") if path.suffix == ".h5" else zarr.open_group(path, mode="w")
        for name, (chunks, values, *fill) in arrays.items():
            options = {"shape": (40, *values.shape[1:]), "dtype": "f8", "chunks": chunks}
            if path.suffix == ".h5":
                array = root.create_dataset(name, fillvalue=sum(fill), **options)
            else:
                array = root.create_array(name, fill_value=sum(fill), **options)
            array[: len(values)] = values
        if path.suffix == ".h5":
            root.close()
        return path

    return made


def cut(path, fields, rows):
    with pytest.warns(UserWarning, match=f"{path.name} were never written.* {rows} are left out"):
        return everything(ShardedDataset(path, fields))


def test_a_killed_simulation_gives_the_rows_that_it_wrote(write):
    x, clock = VALUES[:23], np.arange(40.0)
    path = write(x=((10, 2), x), y=((40,), x[:, 0]), z=((5, 3), x, -9), step=((40,), clock))
    rows = cut(path, ["x", "y", "z"], 17)
    assert_array_equal(rows["x"], x)
    assert_array_equal(rows["z"], x)
    assert_array_equal(cut(path, {"a": "x[:-1]", "b": "x[1:]"}, 17)["b"], x[1:])
    assert_array_equal(cut(path, {"a": "x[::-2]"}, 9)["a"], x[21::-2])
    assert_array_equal(cut(path, {"a": Field("x", steps=range(3))}, 17)["a"][-1], x[-3:])


def test_a_trajectory_that_was_not_finished_is_left_out(write):
    u = np.stack([VALUES[:23]] * 4, 1)
    u[-1, 2:] = 0
    rows = cut(write(u=((1, 1, 3), u)), Field("u", trajectory_axis=0), 18 * 4)
    assert_array_equal(rows["u"], u[:22].reshape(-1, 3))


@pytest.mark.filterwarnings("error")
def test_sparse_arrays_and_missing_values_keep_their_rows(write):
    path = write(x=((10, 3), VALUES[:10]), y=((10,), VALUES[:, 0] % 2 + 1))
    for fields in (["x", "y"], ["x"]):
        rows = everything(ShardedDataset(path, fields))
        assert_array_equal(rows["x"], np.vstack([VALUES[:10], np.zeros((30, 3))]))
    path = write(x=((10, 3), VALUES[:10], np.nan))
    assert np.isnan(everything(ShardedDataset(path, "x"))["x"]).sum() == 90
