"""Any changed value is noticed, and a file that was only touched is not."""

import hashlib
import os
import shutil
import zlib

import h5py
import numpy as np
import pytest

from hpctrain.base.collectives import Alone
from hpctrain.base.errors import DataChanged
from hpctrain.data import Field, ShardedDataset
from hpctrain.data.comparing import matched
from hpctrain.data.forecasting import cropped
from hpctrain.data.grids import Crop, Grid
from hpctrain.data.reader import checksums
from hpctrain.data.reader.digests import DIGEST_KEY, checksum
from tests.support import write_h5

ROWS = 40_000
WINDOWS = {"x": Field("x", steps=range(2)), "y": Field("x", steps=range(2, 3))}


@pytest.fixture
def path(tmp_path):
    return write_h5(tmp_path / "data.h5", x=np.arange(ROWS * 4.0).reshape(ROWS, 4))


def edit(path, row=3001, value=-1):
    """One value, far from the rows that are sampled. The file keeps its size."""
    with h5py.File(path, "r+") as file:
        file["x"][row, 2] = value
    os.utime(path, (row, row))


def total(data):
    return sum(batch["x"].sum() for batch in data.batches(4096))


def digest_of(path, fields="x", budget="400KiB"):
    return ShardedDataset(path, fields, memory_budget=budget).fingerprint()[DIGEST_KEY]


def test_a_checksum_is_that_of_the_values_in_row_order():
    values = np.arange(300_000.0).reshape(-1, 3)
    for layout in (values, np.asfortranarray(values), values.astype(">f8")):
        assert checksum(layout) == zlib.crc32(values.astype("<f8").tobytes())
    assert checksum(np.array(["ab", "c"], object)) != checksum(np.array(["a", "bc"], object))


def test_the_digests_that_runs_have_stored_stay_the_same(path):
    def expected(*parts):
        sums = b"".join(zlib.crc32(part.tobytes()).to_bytes(4, "little") for part in parts)
        return hashlib.sha256(sums).hexdigest()[:16]

    values, block = np.arange(ROWS * 4.0).reshape(ROWS, 4), 2**28 // 3 // (32 + 24) // 128
    assert digest_of(path, budget="10MiB") == expected(values)
    blocks = np.split(values, range(block, ROWS, block))
    assert digest_of(path, budget="100KiB") == digest_of(path) == expected(*blocks)


@pytest.mark.parametrize("budget", ["400KiB", "10MiB"])
@pytest.mark.parametrize("fields", ["x", WINDOWS])
def test_one_changed_value_changes_the_digest_and_a_copy_does_not(path, fields, budget):
    before = digest_of(path, fields, budget)
    assert digest_of(shutil.copy(path, path.with_name("copy.h5")), fields, budget) == before
    edit(path)
    assert digest_of(path, fields, budget) != before


@pytest.mark.parametrize("fields", ["x", WINDOWS])
def test_data_that_streams_outlives_a_touch_but_not_a_change(path, fields):
    data = ShardedDataset(path, fields, memory_budget="400KiB", series=fields != "x")
    parts = data.split(0.4)
    for part in parts:
        part.reader.pin_values(Alone(), checksums.ChecksumPass())
    parts = [matched(part, {"x": {"units": "m"}}, "a model", Alone()) for part in parts]
    before = list(map(total, parts))
    os.utime(path, (0, 0))
    assert all(part.streams for part in parts) and list(map(total, parts)) == before
    edit(path)
    with pytest.raises(DataChanged, match=r"data\.h5 changed while it was in use"):
        list(map(total, parts))
    with pytest.raises(DataChanged):
        [part.fingerprint() for part in parts]


def test_patches_outlive_a_touch_but_not_a_change(tmp_path):
    path = write_h5(tmp_path / "maps.h5", x=np.ones((12, 64, 64)))
    data = ShardedDataset(path, WINDOWS, memory_budget="100KiB")
    data.reader.pin_values(Alone(), checksums.ChecksumPass())
    patches = cropped(data, Crop(Grid(shape=(64, 64), axes=dict.fromkeys("xy", (0, 1))), (4, 4)))
    os.utime(path, (0, 0))
    assert total(patches) == 10 * 2 * 4 * 4
    edit(path, row=5)
    with pytest.raises(DataChanged):
        total(patches)


def test_a_later_start_reads_only_the_files_that_were_written_to(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "FEWEST_CACHED_BYTES", 0)
    rows_read = []

    def counting(values, before):
        rows_read.append(len(values))
        return checksum(values, before)

    def start():
        rows_read.clear()
        return digest_of(paths), sum(rows_read)

    monkeypatch.setattr(checksums, "checksum", counting)
    paths = [write_h5(tmp_path / f"{n}.h5", x=np.zeros((n, 4))) for n in (6000, 7000)]
    digest, rows = start()
    assert rows == 13_000 and start() == (digest, 0)
    os.utime(paths[0], (3001, 3001))
    assert start() == (digest, 6000)
    edit(paths[0])  # which leaves the size and the time as they were
    edited, rows = start()
    assert edited != digest and rows == 6000
    for kept in (tmp_path / "cache").rglob("*.npz"):
        kept.write_bytes(kept.read_bytes()[:100])
    assert start() == (edited, 13_000)


def test_a_rewritten_chunk_of_a_store_is_not_taken_from_the_cache(tmp_path, monkeypatch):
    zarr = pytest.importorskip("zarr")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "FEWEST_CACHED_BYTES", 0)
    store = zarr.open_group(tmp_path / "a.zarr", mode="w")
    array = store.create_array("x", data=np.ones((9000, 4)), chunks=(300, 4))
    before = digest_of(tmp_path / "a.zarr")
    array[3001, 2] = 5
    assert digest_of(tmp_path / "a.zarr") != before
