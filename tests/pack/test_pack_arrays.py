"""NumPy, DeepChem and HDF5 sources."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.packing import as_lists, packing
from tests.support import shared, write_h5

pack = pytest.fixture(packing)

X = np.random.default_rng(0).random((6, 2, 3)).astype("f4")
Y = np.arange(6)


class Trap:
    """Leaves a file behind if it is ever unpickled."""

    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_arrays_of_several_blocks_keep_shape_type_and_values(pack, save, order):
    x = np.random.default_rng(0).integers(0, 9, (700, 30, 40), "u1").copy(order)
    save("source", x)
    fields = pack("source.npy" if save is np.save else "source.npz")
    assert fields.keys() == {"x"}
    assert_array_equal(fields["x"], x, strict=True)


def test_a_matrix_is_a_table_with_numbered_columns(pack):
    np.save("a.npy", np.array([[1, 2, 3]], ">f4"))
    np.save("b.npy", np.array([[0.1, 5, np.nan]]))
    expected = {"x": [[1, 2], [0.1, 5]], "y": [[3], [0]], "w": [[1], [0]]}
    assert as_lists(pack("a.npy", "b.npy")) == expected
    assert as_lists(pack("a.npy", "--inputs", 3, 1, "--ids", 2)) == {"x": [[3, 1]], "ids": [2]}


def test_a_structured_array_is_a_table_with_names(pack):
    np.save("t.npy", np.array([("p", [1, 2], 3)], [("name", "U4"), ("r", "f8", 2), ("e", "i4")]))
    assert as_lists(pack("t.npy")) == {"x": [[1, 2]], "y": [[3]], "ids": ["p"]}


def test_npy_files_side_by_side(pack):
    for name, values in {"X": X, "y": Y, "extra": Y}.items():
        np.save(name, values)
    assert as_lists(pack("X.npy", "y.npy")) == {"x": X.tolist(), "y": Y.tolist()}
    joined = pack("X.npy", "extra.npy", "--inputs", "extra", "X")["x"]
    assert_array_equal(joined, np.column_stack([Y, X.reshape(6, 6)]))
    np.save("images", X)
    assert "--inputs images --targets extra" in pack.refusal("images.npy", "extra.npy")


def test_pickled_arrays_are_named_and_never_loaded(pack):
    np.savez("d.npz", x=X, y=Y, ids=np.array([Trap()] * 6))
    np.save("p.npy", np.array([Trap()]))
    assert pack("d.npz").keys() == {"x", "y"}
    assert "Left out (pickled): ids." in pack.said
    assert "ids cannot be used, since it is pickled" in pack.refusal("d.npz", "--ids", "ids")
    assert "since it is pickled" in pack.refusal("p.npy")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:5]}, "x has 6, y has 5"),
        ({"a": X, "b": Y}, "holds a, b. Say which"),
        ({"x": np.array([[1, 2], [3, np.nan]])}, "row 1: array x is empty or NaN"),
        ({"x": X, "y": Y, "w": -Y}, "row 1: array w is a negative weight"),
        ({"x": X, "y": Y, "w": X}, "6 weights and 1 targets"),
        ({"x": X * 1j}, "neither real numbers nor text"),
        ({"x": X[:0]}, "no rows"),
    ],
)
def test_unfit_arrays(pack, arrays, message):
    np.savez("d.npz", **arrays)
    assert message in pack.refusal("d.npz")


def test_sources_must_agree_in_shape(pack):
    np.savez("a.npz", x=X)
    np.savez("b.npz", x=X[:, 0])
    assert "b.npz: the rows of x have shape (3,)" in pack.refusal("a.npz", "b.npz")


@pytest.mark.parametrize("name", ["d.npy", "d.npz"])
@pytest.mark.parametrize("kept", [0, 20, -30])
def test_truncated_files(pack, name, kept):
    (np.save if name == "d.npy" else np.savez)(name, X)
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    assert f"{name} cannot be read" in pack.refusal(name)


def test_a_deepchem_folder(pack):
    folder = shared("data/deepchem/legacy_dataset_reshard")
    fields = pack(folder)
    for name in ("X", "y", "w"):
        expected = np.concatenate([np.load(folder / f"shard-{i}-{name}.npy") for i in range(10)])
        assert_array_equal(fields[name.lower()], expected, strict=True)
    assert pack.said.count("Left out (pickled): ids.") == 1
    assert list(pack.attrs["y_columns"]) == list("0123456789")


def test_hdf5_gets_chunks_of_whole_rows(pack):
    by_columns = {"chunks": True, "compression": "lzf"}
    write_h5(Path("in/part10.h5"), by_columns, x=X[4:], y=Y[4:], ids=[b"e", b"f"])
    with h5py.File("in/part2.h5", "w") as file:
        file.create_dataset("x", data=X[:4], chunks=(4, 1, 1), compression="gzip")
        file.update(y=Y[:4], ids=[b"a", b"b", b"c", b"d"])
    fields = pack("in")
    assert_array_equal(fields["x"], X, strict=True)
    assert (fields["y"].tolist(), "".join(fields["ids"])) == (Y.tolist(), "abcdef")
    with h5py.File("out/shard-00000-00000.h5") as file:
        assert file["x"].chunks == (6, 2, 3)


def test_hdf5_fields_are_joined_along_another_row_axis(pack):
    u, v = np.arange(12.0).reshape(2, 6), np.arange(18).reshape(3, 6)
    source = write_h5(Path("f.mat"), **{"g/u": u, "g/v": v})
    fields = pack(source, "--inputs", "g/v", "g/u", "--row_axis", 1)
    assert_array_equal(fields["x"], np.hstack([v.T, u.T]))
    assert "g/u" in pack.refusal(source, "--inputs", "g/uu")
