"""Files as other programs write them give h5py's values, or a message with the cause."""

import json

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctrain import InputError
from hpctrain.data import Field, ShardedDataset
from tests.support import shared, write_h5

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


def read(paths, fields, budget=2000, **options):
    """Every field in row order, put together from the shuffled batches of two ranks."""
    data = ShardedDataset(paths, fields, memory_budget=budget, **options)
    batches = [batch for rank in range(2) for batch in data.batches(7, rank=rank, size=2)]
    order = np.argsort(np.concatenate([batch.index for batch in batches]))
    assert len(order) == len(data)
    return {name: np.concatenate([batch[name] for batch in batches])[order] for name in data.shapes}


def read_one(paths, field, **options):
    return next(iter(read(paths, [field], **options).values()))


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
        dataset.id.write_direct_chunk((4,), np.full(4, 2, "f4").tobytes(), filter_mask=1)
    assert read_one(tmp_path, "v").tolist() == [1] * 4 + [2] * 4 + [7] * 4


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
