"""Files that netCDF4, pandas and anndata write read as those libraries read them."""

import resource

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from hpctrain import InputError
from hpctrain.cli.main import main
from hpctrain.data import ShardedDataset, ShardWriter
from tests.packing import packing
from tests.reading import read, read_one
from tests.support import write_h5

pytestmark = pytest.mark.filterwarnings("ignore:.*will be slow")


def netcdf(path, dtype, attributes, written=6, fill_value=None):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("row", 8)
        variable = file.createVariable("v", dtype, ["row"], fill_value=fill_value)
        variable.setncatts(attributes)
        variable.set_auto_maskandscale(False)
        variable[:written] = np.array([0, 5, 20, 100, 120, -7, 1, 2])[:written].astype(dtype)
    return path


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "f4", "f8"])
@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"scale_factor": 0.5, "add_offset": 3.0},
        {"valid_range": [5, 100]},
        {"valid_range": [5, 100], "valid_max": 20, "scale_factor": 0.5},
        {"valid_min": 5},
        {"valid_max": 100, "missing_value": 20},
    ],
    ids=lambda attributes: "+".join(attributes),
)
@pytest.mark.parametrize("fill_value", [None, 120])
def test_what_netcdf4_masks_is_nan(tmp_path, dtype, attributes, fill_value):
    typed = {k: v if isinstance(v, float) else np.array(v, dtype) for k, v in attributes.items()}
    path = netcdf(tmp_path / "a.nc", dtype, typed, fill_value=fill_value)
    with netCDF4.Dataset(path) as file:
        expected = file["v"][:].astype(float).filled(np.nan)
    assert np.isnan(expected[6:]).all()
    assert_array_equal(read_one(path, "v"), expected)


def test_whole_numbers_stay_whole_if_none_is_missing(tmp_path):
    labels = read_one(netcdf(tmp_path / "a.nc", "i4", {"valid_max": np.int32(200)}, 8), "v")
    assert labels.dtype == "i4" and labels.tolist() == [0, 5, 20, 100, 120, -7, 1, 2]


def test_netcdfs_default_fill_is_data_in_other_files(tmp_path):
    assert read_one(write_h5(tmp_path / "a.h5", v=np.uint16([1, 65535])), "v")[1] == 65535


def test_the_writer_stores_masked_values_as_nan(tmp_path):
    values = np.ma.masked_equal([[1.0, -9], [-9, 4]], -9)
    with ShardWriter(tmp_path) as writer:
        writer.append(v=values)
        writer.append(v=list(values))
    assert_array_equal(read_one(tmp_path, "v"), [[1, np.nan], [np.nan, 4]] * 2)
    with pytest.raises(InputError, match="n has masked values"), ShardWriter(tmp_path) as writer:
        writer.append(n=values.astype(int))


def frame(rows=30):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "speed": random.random(rows),
            "cycles": random.integers(0, 9, rows),
            "tørque": random.random(rows).astype("f4"),
            "wear": random.random(rows),
        }
    )


@pytest.fixture(
    params=[{"format": "fixed"}, {"format": "table"}, {"format": "table", "data_columns": ["wear"]}]
)
def stored(request):
    return request.param


def test_pandas_columns_are_read_by_name_in_any_order(tmp_path, stored):
    table = frame()
    table.to_hdf(tmp_path / "a.h5", key="df", **stored)
    table[table.columns[::-1]].to_hdf(tmp_path / "b.h5", key="df", complevel=3, **stored)
    found = read(tmp_path, {name: f"df:{name}" for name in table})
    for name, column in pd.concat([table, table]).items():
        assert found[name].dtype == column.dtype
        assert_array_equal(found[name], column)
    with pytest.raises(InputError, match=r"no column 'sped'\. Did you mean speed"):
        ShardedDataset(tmp_path, "df:sped")


def test_pandas_tables_are_inspected_and_packed_by_name(tmp_path, monkeypatch, capsys, stored):
    pack, table = packing(tmp_path, monkeypatch, capsys), frame()
    table.to_hdf("a.h5", key="df", **stored)
    assert main(["inspect", "a.h5"]) == 0
    assert "--inputs df:speed df:cycles 'df:tørque' --targets df:wear" in capsys.readouterr().out
    found = pack("a.h5", "--targets", "speed")
    assert_array_equal(found["x"], table.drop(columns="speed"))
    assert_array_equal(found["y"], table[["speed"]])


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
def test_pickles_in_a_pandas_table_are_never_loaded(tmp_path):
    path, trace = tmp_path / "a.h5", tmp_path / "trace"
    frame().assign(note=[{"a": 1}] * 30).to_hdf(path, key="df")
    assert_array_equal(read_one(path, "df:wear"), frame()["wear"])
    with pytest.raises(InputError, match="pickled objects, which are never loaded"):
        ShardedDataset(path, "df:note")
    frame().to_hdf(path := tmp_path / "b.h5", key="df", format="table")
    with h5py.File(path, "a") as file:
        file["df"].attrs["values_cols"] = np.bytes_(f"cos\nmkdir\n(V{trace}\ntR.")
    with pytest.raises(InputError, match="pickled objects, which are never loaded"):
        ShardedDataset(path, "df:wear")
    assert not trace.exists()


def test_categories_must_have_the_same_codes(tmp_path):
    for name, kinds in {"a": ["ash", None], "b": ["ash", "elm"], "c": ["elm", "oak"]}.items():
        table = pd.DataFrame({"kind": pd.Categorical(kinds)})
        table.to_hdf(tmp_path / f"{name}.h5", key="df", format="table")
    assert_array_equal(read_one(tmp_path / "[ab].h5", "df:kind"), [0, np.nan, 0, 1])
    with pytest.raises(InputError, match=r"c\.h5 has the categories oak, elm, but .*b\.h5 has ash"):
        ShardedDataset(tmp_path, "df:kind")


@pytest.mark.parametrize("matrix", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_anndata_matrices_are_dense_rows_with_genes_matched(tmp_path, capsys, matrix, compression):
    dense = sparse.random(60, 7, 0.3, dtype="f4", random_state=0).toarray()
    genes, order = np.array(list("abcdefg")), [3, 0, 6, 1, 2, 5, 4]
    for name, columns in {"a": slice(None), "b": order}.items():
        cells = anndata.AnnData(matrix(dense[:, columns]), obs={"age": np.arange(60.0)})
        cells.var_names = genes[columns].tolist()
        cells.write_h5ad(tmp_path / f"{name}.h5ad", compression=compression)
    assert_array_equal(read_one(tmp_path, "X"), np.vstack([dense, dense]))
    assert main(["inspect", str(tmp_path)]) == 0
    assert "--inputs X --targets obs/age" in capsys.readouterr().out


@pytest.fixture
def few_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    yield 128
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_virtual_dataset_has_more_sources_than_may_be_open(tmp_path, few_open_files, axis):
    values = np.arange(1.0, 4 * few_open_files + 1).reshape(-1, 2)
    expected = np.moveaxis(values, 0, axis)
    layout = h5py.VirtualLayout(expected.shape, "f8")
    for number, line in enumerate(values):
        source = h5py.VirtualSource(write_h5(tmp_path / f"{number}.h5", v=line), "v", (2,))
        layout[(slice(None), number) if axis else number] = source
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    assert_array_equal(read_one(tmp_path / "all.h5", "v", budget="1MiB"), expected)
