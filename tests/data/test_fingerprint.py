"""The fingerprint follows the data, and not its place."""

import json
import shutil

import h5py
import numpy as np
import pytest

from hpctrain.data import Field, ShardedDataset
from tests.support import numbered_shards, write_h5

DIGEST = "digest of the values"
VALUES = {"sampled values", "digests of the fields", DIGEST}


def differences(first, second):
    first, second = first.fingerprint(), second.fingerprint()
    return {key for key in first if first[key] != second[key]}


@pytest.mark.parametrize("budget", ["100KiB", "10MiB"])
def test_it_survives_moving_reading_and_json(tmp_path, budget):
    folder = numbered_shards(tmp_path / "here", [20_000, 0, 9000])
    data = ShardedDataset(folder, memory_budget=budget)
    saved = json.dumps(data.fingerprint())
    next(data.batches(8))
    copy = ShardedDataset(shutil.copytree(folder, tmp_path / "there"), memory_budget=budget)
    assert data.fingerprint() == copy.fingerprint() == json.loads(saved)


def test_it_names_what_changed(tmp_path):
    folder = numbered_shards(tmp_path / "a", [30] * 3)
    data, files = ShardedDataset(folder), sorted(folder.iterdir())
    assert differences(data, ShardedDataset(files[::-1])) == {"file order", *VALUES}
    recut = ShardedDataset(numbered_shards(tmp_path / "b", [30, 29, 31]))
    assert differences(data, recut) == {"rows per file"}
    assert differences(data, ShardedDataset(folder, "x")) == {"fields", *VALUES}
    held_out = [data.split(0.2, seed)[1] for seed in (0, 1)]
    assert differences(*held_out) == {"selected rows", *VALUES}
    assert "rows" in differences(data, data.subset(0, 89))
    with h5py.File(files[1], "a") as file:  # `data` keeps the rows that it has read.
        file["y"][7] = 1
    assert differences(data, ShardedDataset(folder)) == VALUES


def test_rechunking_counts_only_where_it_changes_the_order(tmp_path):
    folders = [numbered_shards(tmp_path / str(chunk), [5000], chunk) for chunk in (10, 25)]
    streaming = (ShardedDataset(folder, memory_budget="100KiB") for folder in folders)
    assert differences(*streaming) - {DIGEST} == {"blocks"}
    assert not differences(*map(ShardedDataset, folders))


def test_text_and_padded_fields(tmp_path):
    fields = ["ids", Field("v", pad=3)]
    first, second = (
        ShardedDataset(write_h5(tmp_path / name, ids=[name.encode()], v=np.ones((1, 2))), fields)
        for name in "ab"
    )
    assert differences(first, second) == VALUES
    assert first.fingerprint()["fields"] == "ids text (), v float64 (3,), v:lengths int64 ()"
    assert first.fields["v"] == fields[1] and list(first.fields) == list(first.shapes)
