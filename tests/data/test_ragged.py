"""Rows of different lengths, end to end."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from hpctrain import InputError
from hpctrain.data import Field, ShardedDataset, ShardWriter
from tests.support import ROOT, shared

FIELDS = {"x": Field("x", concatenate=True), "y": "y"}


def rows_of(lengths):
    return [
        row + np.arange(2.0 * length).reshape(-1, 2) / 1000 for row, length in enumerate(lengths)
    ]


def written(folder, lengths, **options):
    rows = rows_of(lengths)
    with ShardWriter(folder, ragged=["x"], **options) as writer:
        for start in range(0, len(rows), 7):
            writer.append(x=rows[start : start + 7], y=np.arange(len(rows))[start : start + 7])
    return rows


def assert_holds(batch, rows):
    mine = [rows[row] for row in batch.index]
    assert_array_equal(batch["x"], np.concatenate([np.empty((0, 2)), *mine]))
    assert list(batch["x:lengths"]) == list(map(len, mine))
    assert_array_equal(batch["y"][batch["x:rows"]], np.floor(batch["x"][:, 0]))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=60), st.integers(1, 20), st.integers(1, 4))
def test_ranks_together_get_the_batch_of_one(scratch, lengths, batch_size, ranks):
    rows = written(folder := scratch(), lengths, shard_size="4KiB")
    data = ShardedDataset(folder, FIELDS)
    whole = list(data.batches(batch_size, 3))
    assert sorted(np.concatenate([batch.index for batch in whole])) == list(range(len(rows)))
    each = [data.batches(batch_size, 3, rank=rank, size=ranks) for rank in range(ranks)]
    for batch, *parts in zip(whole, *each, strict=True):
        assert_array_equal(np.concatenate([part.index for part in parts]), batch.index)
        for one in (batch, *parts):
            assert_holds(one, rows)


def test_ranks_get_about_equally_many_elements(tmp_path):
    written(tmp_path, lengths := np.random.default_rng(0).choice([2, 20], 256))
    data = ShardedDataset(tmp_path, FIELDS)
    for parts in zip(*(data.batches(64, rank=rank, size=4) for rank in range(4)), strict=True):
        counts = np.array([len(part["x"]) for part in parts])
        assert np.abs(counts - counts.mean()).max() <= lengths.max()


@pytest.mark.filterwarnings("ignore:.*memory_budget")
def test_streamed_rows_come_once_each(tmp_path):
    rows = written(tmp_path, np.random.default_rng(0).integers(1, 400, 1500), shard_size="1MiB")
    data, seen = ShardedDataset(tmp_path, FIELDS, memory_budget="2MiB"), []
    assert data.streams
    for rank in range(2):
        for batch in data.batches(32, rank=rank, size=2):
            assert_holds(batch, rows)
            seen += list(batch.index)
    assert sorted(seen) == list(range(len(rows)))


def test_a_group_for_each_molecule_is_concatenated():
    path = shared("data/hdf5/spice_ions.hdf5")
    data = ShardedDataset(path, {"x": Field("*/conformations", concatenate=True)})
    (batch,) = data.batches(len(data), shuffle=False)
    with h5py.File(path) as file:
        expected = np.concatenate(
            [group["conformations"][:].reshape(-1, 3) for group in file.values()]
        )
    assert_array_equal(np.sort(batch["x"], 0), np.sort(expected, 0))


def test_the_writer_refuses_rows_that_do_not_fit(tmp_path):
    with ShardWriter(tmp_path, ragged=["x"]) as writer:
        with pytest.raises(InputError, match="may differ only along their first axis"):
            writer.append(x=[np.ones((2, 2)), np.ones((2, 3))])
        with pytest.raises(InputError, match="x has 1, y has 2"):
            writer.append(x=[np.ones((2, 2))], y=[1, 2])


def test_shards_of_version_2_open():
    folder = ROOT / "tests" / "formats" / "2"
    (batch,) = ShardedDataset(folder / "ragged", FIELDS).batches(9, shuffle=False)
    assert_holds(batch, rows_of([3, 1, 0, 4]))
