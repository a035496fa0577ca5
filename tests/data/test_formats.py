"""Files as other programs write them give h5py's values, or a message with the cause."""

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctrain import InputError
from hpctrain.data import Field, ShardedDataset
from tests.reading import read, read_one
from tests.support import write_h5

pytestmark = pytest.mark.filterwarnings("ignore:.*will be slow")

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "fletcher32": True},
    {"compression": "lzf"},
    {"shuffle": True},
    *map(dict, [hdf5plugin.Zstd(), hdf5plugin.LZ4(), hdf5plugin.Blosc(), hdf5plugin.BZip2()]),
]
TYPES = ["<f4", ">f4", ">f8", "<f2", ">i2", "u1", "<i8", "?", "<c8"]


@given(st.data())
def test_values_equal_h5pys_for_any_layout(scratch, data):
    row_shape = data.draw(st.lists(st.integers(1, 5), max_size=3))
    axis = data.draw(st.integers(-1, len(row_shape)))
    folder, expected = scratch(), []
    for number in range(data.draw(st.integers(1, 3))):
        shape = (data.draw(st.integers(1, 40)), *row_shape)
        values = np.random.default_rng(number).uniform(0, 100, shape)
        values = np.moveaxis(values.astype(data.draw(st.sampled_from(TYPES))), 0, axis)
        options = {}
        if data.draw(st.booleans()):
            chunks = tuple(data.draw(st.integers(1, length)) for length in values.shape)
            options = {"chunks": chunks, **data.draw(st.sampled_from(FILTERS))}
        with h5py.File(write_h5(folder / f"{number}.h5", options, v=values)) as file:
            expected.append(np.moveaxis(file["v"][()], axis, 0))
    budget = data.draw(st.sampled_from([600, 20_000, "1MiB"]))
    got = read_one(folder, Field("v", row_axis=axis), budget=budget)
    assert got.dtype.isnative and got.dtype == np.result_type(*(v.dtype.type for v in expected))
    np.testing.assert_array_equal(got, np.concatenate(expected))


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "szip"},
        {"scaleoffset": 2},
        hdf5plugin.Blosc2(),
        hdf5plugin.Bitshuffle(),
        hdf5plugin.Zfp(accuracy=0.01),
        hdf5plugin.SZ3(absolute=0.01),
    ],
)
def test_further_filters(tmp_path, options):
    values = np.random.default_rng(0).normal(size=(64, 32)).astype("f4")
    path = write_h5(tmp_path / "a.h5", {"chunks": (16, 32), **options}, v=values)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(read_one(path, "v"), file["v"][()])


def test_chunks_that_are_unwritten_or_stored_unfiltered(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "v", (12,), "f4", chunks=(4,), compression="gzip", fillvalue=7
        )
        dataset[:4] = 1
        dataset.id.write_direct_chunk((8,), np.full(4, 2, "f4").tobytes(), filter_mask=1)
    assert read_one(tmp_path, "v").tolist() == [1] * 4 + [7] * 4 + [2] * 4


def test_numbers_that_are_not_stored_as_numpy_stores_them(tmp_path):
    twelve_bits = h5py.h5t.STD_I16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"v", twelve_bits, h5py.h5s.create_simple((3,)))
        file["v"][:] = [-5, 0, 9]
    assert read_one(tmp_path, "v").tolist() == [-5, 0, 9]


def test_text_of_fixed_and_variable_length(tmp_path):
    write_h5(tmp_path / "1.h5", ids=np.array([b"ab", "é".encode()]))
    write_h5(tmp_path / "2.h5", ids=np.array(["a longer one", ""], h5py.string_dtype()))
    assert read_one(tmp_path, "ids").tolist() == ["ab", "é", "a longer one", ""]


def test_compound_members_and_names_with_punctuation(tmp_path):
    point = np.dtype([("x", ">f4"), ("y", "f4", (2,))])
    table = np.zeros(9, [("r", point), ("r.old", "i2"), ("name", "S4")])
    table["r"]["x"], table["r"]["y"], table["r.old"] = range(9), [1, 2], 5
    write_h5(tmp_path / "a.h5", {"compression": "gzip"}, table=table, **{"table:name": np.ones(9)})
    got = read(tmp_path, ["table:r.x", "table:r.y", "table:r.old", "table:name"])
    assert got["table:r.x"].tolist() == list(range(9))
    assert got["table:r.y"].tolist() == [[1, 2]] * 9
    assert got["table:r.old"].tolist() == [5] * 9
    assert got["table:name"].tolist() == [1] * 9  # The path that exists as written wins.
    with pytest.raises(InputError, match=r"is compound.*r, r\.old, name"):
        read(tmp_path, "table")
    with pytest.raises(InputError, match=r"no member 'z'.*x, y"):
        read(tmp_path, "table:r.z")


def test_links_are_followed_and_a_broken_one_is_named(tmp_path):
    target = write_h5(tmp_path / "far" / "t.h5", pad=np.zeros(99), v=np.arange(5.0))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["outer"] = h5py.ExternalLink("far/t.h5", "/v")
        file["soft"] = h5py.SoftLink("/outer")
    assert read_one(tmp_path, "soft").tolist() == [0, 1, 2, 3, 4]
    target.unlink()
    with pytest.raises(InputError, match=r"/outer is a link to /v in the file far/t\.h5"):
        read(tmp_path, "outer")


def virtual(folder, rows=6):
    layout = h5py.VirtualLayout((rows, 2), "f8")
    for i in range(2):
        write_h5(folder / f"source{i}.h5", v=np.full((3, 2), i + 1.0))
        layout[3 * i : 3 * i + 3] = h5py.VirtualSource(f"source{i}.h5", "v", (3, 2))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    return folder / "all.h5"


def test_a_virtual_dataset_reads_its_sources(tmp_path):
    assert read_one(virtual(tmp_path), "v")[:, 0].tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.unlink(), r"source file source1\.h5 is missing"),
        (lambda path: write_h5(path, other=[1]), r"source1\.h5: there is no field 'v'"),
        (lambda path: write_h5(path, v=np.ones((2, 2))), r"source1\.h5: .*does not fit"),
    ],
)
def test_a_virtual_dataset_never_gives_fill_values(tmp_path, harm, cause):
    path = virtual(tmp_path)
    opened_before = ShardedDataset(path, "v", memory_budget=100)
    harm(tmp_path / "source1.h5")
    with pytest.raises(InputError, match=cause):
        ShardedDataset(path, "v")
    with pytest.raises(InputError, match=r"source1\.h5 (vanished|changed)"):
        next(opened_before.batches(6))


def test_virtual_rows_without_a_source_are_refused(tmp_path):
    with pytest.raises(InputError, match="row 6 has no source"):
        ShardedDataset(virtual(tmp_path, rows=8), "v")


def test_netcdf_packing_may_differ_between_shards(tmp_path):
    for number, scale in enumerate([0.5, 2.0]):
        with h5py.File(write_h5(tmp_path / f"{number}.nc", t=np.int16([1, -9, 3])), "a") as file:
            file["t"].attrs.update(scale_factor=scale, add_offset=10.0, _FillValue=np.int16(-9))
    np.testing.assert_array_equal(read_one(tmp_path, "t"), [10.5, np.nan, 11.5, 12, np.nan, 16])
    assert read_one(tmp_path, Field("t", decode=False)).tolist() == [1, -9, 3] * 2


def test_netcdfs_default_fill_and_unsigned_bytes(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("t", (2,), "f4", fillvalue=9.969209968386869e36)[0] = 1
        file["t"].attrs["units"] = "K"
        file["b"] = np.int8([-1, 1])
        file["b"].attrs["_Unsigned"] = np.bytes_("true")
    got = read(tmp_path, ["t", "b"])
    np.testing.assert_array_equal(got["t"], [1, np.nan])
    assert got["b"].tolist() == [255, 1]


@given(st.data())
def test_large_rows_reach_their_places_whatever_their_layout(scratch, data):
    """Rows of 4 KiB and more are read straight into their batches."""
    folder, expected = scratch(), []
    for number in range(data.draw(st.integers(1, 2))):
        values = np.random.default_rng(number).random((data.draw(st.integers(20, 150)), 2, 520))
        values = values.astype(data.draw(st.sampled_from(["<f4", "<f4", ">f4"])))
        chunked = [{"chunks": (3, 2, 520), **options} for options in FILTERS[:2]]
        options = data.draw(st.sampled_from([{}, {}, *chunked]))
        write_h5(folder / f"{number}.h5", options, v=values)
        with h5py.File(folder / f"{number}.h5", "a") as file:
            file["first"] = values[:, 0, 0]
        expected.append(values)
    expected = np.concatenate(expected)
    budget = data.draw(st.sampled_from([1, 60_000, 400_000]))
    rows = ShardedDataset(folder, ["v", "first"], memory_budget=budget)
    if data.draw(st.booleans()):
        rows = rows.split(0.3)[0]
    size = data.draw(st.integers(1, 3))
    options = {
        "batch_size": data.draw(st.integers(1, 30)),
        "shuffle": data.draw(st.booleans()),
        "readers": data.draw(st.integers(0, 2)),
        "start": data.draw(st.integers(0, 2)),
    }
    kept, count = [], 0
    for rank in range(size):
        for step, batch in enumerate(rows.batches(rank=rank, size=size, **options)):
            assert list(batch) == ["v", "first"]
            assert np.array_equal(batch["v"], expected[batch.index])
            assert np.array_equal(batch["first"], expected[batch.index, 0, 0])
            count += len(batch.index)
            if step % 5 == 0:  # Other batches' memory is used again, but not this view's.
                kept.append((batch["v"][:, 1], batch.index))
    assert count == max(0, len(rows) - options["start"] * options["batch_size"])
    assert all(np.array_equal(view, expected[index, 1]) for view, index in kept)


def test_shards_that_differ_only_in_their_attributes_or_text_encoding(tmp_path):
    for number, encoding in enumerate(["ascii", "utf-8", "ascii"]):
        ids = np.array([b"ab"], h5py.string_dtype(encoding, 2))
        path = write_h5(tmp_path / f"{number}.h5", {"chunks": (1,)}, t=np.float32([3]), ids=ids)
        if number == 1:
            with h5py.File(path, "a") as file:
                file["t"].attrs["scale_factor"] = np.float32(2)
    got = read(tmp_path, ["t", "ids"])
    assert (got["t"].tolist(), got["ids"].tolist()) == ([3, 6, 3], ["ab"] * 3)
