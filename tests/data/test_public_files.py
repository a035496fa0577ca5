"""Files written by other programs give the sums in their manifest, or are refused."""

import json

import h5py
import numpy as np
import pytest

from hpctrain import InputError
from hpctrain.data import Field, ShardedDataset
from tests.reading import read, read_one
from tests.support import shared

pytestmark = pytest.mark.filterwarnings("ignore:.*will be slow")

REFUSED = {
    ("matlab73_array.mat", "/empty"): "empty MATLAB array",
    ("matlab73_array.mat", "/string"): "MATLAB text",
    ("netcdf4_cmip6_noy.nc", "/bnds"): "never written",
    ("pytables_lzo.h5", "/tuple0"): r"filter lzo \(305\)",
    ("nexus_missing_virtual_source.nxs", "/entry/data/data"): r"Therm_6_2_000001\.h5",
}


def test_every_dataset_of_the_public_files():
    folder = shared("data/hdf5")
    files = json.loads((folder / "manifest.json").read_text())["files"]
    assert len(files) == 16
    for file in files:
        path = folder / file["file"]
        for dataset in file["datasets"]:
            name = dataset["path"]
            if cause := REFUSED.get((path.name, name)):
                with pytest.raises(InputError, match=cause):
                    ShardedDataset(path, name)
                continue
            members = {
                f"{name}:{member}": facts for member, facts in dataset.get("fields", {}).items()
            }
            for field, facts in (members or {name: dataset}).items():
                sums = {False: facts["nansum"], True: facts.get("decoded_nansum", facts["nansum"])}
                for decode, total in sums.items():
                    values = read_one(path, Field(field, decode=decode), budget="1MiB")
                    assert list(values.shape) == facts["shape"]
                    assert np.nansum(values, dtype="f8") == pytest.approx(total, rel=1e-9, abs=0)


def test_the_traits_of_the_public_files():
    folder = shared("data/hdf5")
    caffe = read(folder / "caffe_*.h5", ["data", "label"], budget="1MiB")
    assert (caffe["label"].dtype, caffe["label"].sum()) == (np.float32, 110)

    with h5py.File(folder / "spice_ions.hdf5") as file:
        spice = [group["conformations"][()] for group in file.values()]
    got = read_one(folder / "spice_ions.hdf5", "*/conformations", budget="1MiB")
    np.testing.assert_array_equal(got, np.concatenate(spice))
    assert len(ShardedDataset(folder / "spice_ions.hdf5", "[Br-:1].*/conformations")) % 51 == 0

    with h5py.File(folder / "matlab73_array.mat") as file:
        as_matlab_shows_it = file["a2x2"][()].T
    got = read_one(folder / "matlab73_array.mat", Field("a2x2", row_axis=-1))
    np.testing.assert_array_equal(got, as_matlab_shows_it)

    path, record = folder / "openpmd_bmad_particles.h5", "data/00001/particles/weight"
    with h5py.File(path) as file:
        weight = file[record].attrs["value"].item()
    assert read_one(path, record, budget="1MiB").tolist() == [weight] * 10_000
