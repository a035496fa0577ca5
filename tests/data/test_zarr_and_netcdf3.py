"""The formats that are not HDF5 give what xarray reads from them."""

import json
import sys

import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from hpctrain import InputError
from hpctrain.cli.main import main
from hpctrain.data import Field, ShardedDataset
from tests.support import python, shared
from tests.weather import FORMATS, everything, save, save_pieces, weather, windows

FIELDS = {
    "x": Field("t", steps=range(2)),
    "y": Field("z[:, 1, ::2]", steps=range(2, 3)),
    "gaps": Field("sun", steps=range(1)),
    "map": Field("terrain", constant=True),
}
PACKED = {
    "t": {"dtype": "int16", "scale_factor": -0.01, "add_offset": 280.0, "_FillValue": -32767},
    "sun": {"_FillValue": -999.0},
}


@pytest.mark.parametrize("budget", ["1MB", "12kB"])
@pytest.mark.filterwarnings("ignore:.*chunks of")
def test_every_format_gives_the_same_batches(tmp_path, budget):
    whole, found = weather(), {}
    whole["sun"] = whole.sun.where(whole.sun > 20)
    for ending in FORMATS:
        folder = save_pieces(whole, tmp_path / ending[1:], [11, 12], ending, PACKED)
        data = ShardedDataset(folder, FIELDS, series=True, memory_budget=budget)
        found[ending] = everything(data, shuffle=budget == "1MB")
    for other in found.values():
        np.testing.assert_equal(other, found[".nc"])
    rows = found[".nc"]
    assert_allclose(rows["x"], windows(whole.t, rows["index"], range(2)), atol=0.0051)
    assert_array_equal(rows["y"], windows(whole.z[:, 1, ::2], rows["index"], [2]))
    assert_array_equal(rows["gaps"], windows(whole.sun, rows["index"], [0]))


@pytest.mark.filterwarnings("ignore:variable")
def test_the_real_netcdf3_file_is_read_and_packed(tmp_path):
    path = shared("data/fields/netcdf3_erainterim_uvz.nc")
    assert main(["pack", str(path), "--inputs", "z", "--targets", "u", "--out", str(tmp_path)]) == 0
    expected = xr.load_dataset(path)
    for data in (ShardedDataset(path, {"x": "z", "y": "u"}), ShardedDataset(tmp_path)):
        assert_allclose(everything(data)["x"], expected.z, rtol=1e-12)
        assert_allclose(everything(data)["y"], expected.u, rtol=1e-12)


@pytest.mark.parametrize("version", [2, 3])
def test_plain_stores_keep_their_zeros_and_match_patterns(tmp_path, version):
    group = zarr.open_group(tmp_path / "runs", mode="w", zarr_format=version)
    for number in (10, 2):
        group.create_array(f"run{number}/u", data=np.array([0, number]))
    zarr.create_array(tmp_path / "v.zarr", data=np.arange(3.0), zarr_format=version)
    assert everything(ShardedDataset(tmp_path / "runs", "run*/u"))["run*/u"].tolist() == [
        0,
        2,
        0,
        10,
    ]
    assert everything(ShardedDataset(tmp_path / "v.zarr", "v"))["v"].tolist() == [0, 1, 2]


def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, monkeypatch):
    whole = save(weather(), tmp_path / "a.cdf").read_bytes()
    (tmp_path / "short.nc").write_bytes(whole[:5000])
    (tmp_path / "five.nc").write_bytes(b"CDF\x05" + whole[4:])
    description = save(weather(), tmp_path / "pickled.zarr2") / "t" / ".zarray"
    (tmp_path / "pickled.zarr2" / ".zmetadata").unlink()
    description.write_text(
        json.dumps(json.loads(description.read_text()) | {"compressor": {"id": "pickle"}})
    )
    (save(weather(), tmp_path / "broken.zarr") / "t/c/0/0/0").write_text("broken")
    for name, words in {
        "short.nc": "truncated or damaged",
        "five.nc": "CDF-5.*nccopy",
        "pickled.zarr2": "pickle",
        "broken.zarr": "rows 0 to 29 of 't' cannot be read",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{words}"):
            everything(ShardedDataset(tmp_path / name, "t"))
    with pytest.raises(InputError, match=r"no field 'sum'. Did you mean sun"):
        ShardedDataset(tmp_path / "a.cdf", "sum")
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(InputError, match=r"hpctrain\[zarr\]"):
        ShardedDataset(tmp_path / "broken.zarr", "t")


def test_reading_them_loads_neither_torch_nor_mpi(tmp_path):
    save(weather(), tmp_path / "a.cdf"), save(weather(start="2021-01-01"), tmp_path / "b.zarr")
    python(
        "-c",
        "import sys; from hpctrain.data import *;"
        "list(ShardedDataset(sys.argv[1], Field('t', steps=range(2)), series=True).batches(4));"
        "assert not {'torch', 'mpi4py'} & set(sys.modules)",
        tmp_path,
    )
