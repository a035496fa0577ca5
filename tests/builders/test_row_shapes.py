"""Rows that are not simply slices of one dataset: groups, uneven lengths and windows."""

import h5py
import numpy as np
import pytest

from hpctrain import InputError
from hpctrain.data import Field, ShardedDataset
from tests.reading import read, read_one
from tests.support import write_h5

pytestmark = pytest.mark.filterwarnings("ignore:.*will be slow")


def molecules(path):
    with h5py.File(path, "w") as file:
        for name, frames, atoms in [("mol10", 1, 1), ("mol2", 2, 3)]:
            file[f"{name}/xyz"] = np.full((frames, atoms, 3), atoms, "f4")
            file[f"{name}/energy"] = np.arange(frames) + atoms
            file[f"{name}/z"] = np.arange(atoms) + 1
        file["about/author"] = "someone"
    return path


def test_a_group_per_molecule_is_padded_with_lengths(tmp_path):
    got = read(molecules(tmp_path / "a.h5"), ["*/xyz", "*/energy", Field("*/z", constant=True)])
    assert got["*/xyz"][:, :, 0].tolist() == [[3, 3, 3], [3, 3, 3], [1, 0, 0]]
    assert got["*/xyz:lengths"].tolist() == [3, 3, 1]
    assert got["*/energy"].tolist() == [3, 4, 1]
    assert got["*/z"].tolist() == [[1, 2, 3], [1, 2, 3], [1, 0, 0]]


def test_a_group_that_lacks_one_field_is_named(tmp_path):
    with h5py.File(molecules(tmp_path / "a.h5"), "a") as file:
        del file["mol2/energy"]
    with pytest.raises(InputError, match=r"group 'mol2' has no '\*/energy'"):
        read(tmp_path, ["*/xyz", "*/energy"])


def test_three_ways_to_store_rows_of_different_lengths(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 5, 9000)
    rows = [np.arange(length, dtype="f4") + i for i, length in enumerate(lengths)]
    expected = np.array([np.pad(row, (0, 4 - len(row))) for row in rows])
    with h5py.File(write_h5(tmp_path / "a.h5", flat=np.concatenate(rows), n=lengths), "a") as file:
        file.create_dataset("vlen", data=np.array(rows, object), dtype=h5py.vlen_dtype("f4"))
    got = read(tmp_path, ["vlen", Field("flat", lengths="n")], budget=400_000)
    for name in ("vlen", "flat"):
        np.testing.assert_array_equal(got[name], expected)
        np.testing.assert_array_equal(got[f"{name}:lengths"], lengths)

    files = [write_h5(tmp_path / f"{n}.h5", v=np.ones((1, n))) for n in (1, 2)]
    with pytest.raises(InputError, match=r"shape \(1,\).*have \(2,\).*pad the field"):
        read(files, "v")
    assert read_one(files, Field("v", pad=3)).tolist() == [[1, 0, 0], [1, 1, 0]]
    with pytest.raises(InputError, match="length 2, which is more than the 1"):
        read(files, Field("v", pad=1))


@pytest.mark.parametrize("layout", ["files", "groups", "axis"])
def test_windows_stay_within_trajectories(tmp_path, layout):
    lengths = [7] * 4 if layout == "axis" else [7, 2, 5, 9]
    series = [100 * i + np.arange(length * 2.0).reshape(-1, 2) for i, length in enumerate(lengths)]
    path, options = "u", {}
    if layout == "files":
        for i, values in enumerate(series):
            write_h5(tmp_path / f"{i}.h5", u=values)
    elif layout == "groups":
        path = "run*/u"
        write_h5(tmp_path / "a.h5", **{f"run{i}/u": values for i, values in enumerate(series)})
    else:
        options = {"trajectory_axis": 0}
        write_h5(tmp_path / "a.h5", u=series)
    steps = {"x": range(3), "y": range(3, 5)}
    fields = {name: Field(path, steps=steps[name], **options) for name in steps}
    windows = np.array([u[t : t + 5] for u in series for t in range(len(u) - 4)])
    got = read(tmp_path, fields, budget=700)
    np.testing.assert_array_equal(got["x"], windows[:, :3])
    np.testing.assert_array_equal(got["y"], windows[:, 3:])

    train, valid = (
        set(next(part.batches(99))["x"][:, 0, 0] // 100)
        for part in ShardedDataset(tmp_path, fields).split(0.3)
    )
    assert len(valid) == 1 and not train & valid
    with pytest.raises(InputError, match="window of 20 steps is longer"):
        ShardedDataset(tmp_path, Field(path, steps=range(20), **options))
