"""Many ranks read streamed data once, and few ranks with the same batch keep to the budget."""

import json
import shutil

import numpy as np
import pytest

from hpctrain import DistributedTrainer
from hpctrain.base.collectives import Alone
from hpctrain.data import ShardedDataset
from hpctrain.data.comparing import in_order
from tests.data.test_budget import BUDGET, compare, short_trajectories, within
from tests.data.test_order import global_batches
from tests.data.test_reader import bytes_read_by
from tests.support import numbered_shards, write_h5

pytestmark = pytest.mark.filterwarnings("error")


def gzipped(folder, rows, chunk, width=4):
    values = np.random.default_rng(0).random((rows, width), "f4")
    options = {"chunks": (chunk, width), "compression": "gzip"}
    return write_h5(folder / "a.h5", options, v=values), values


@pytest.mark.parametrize("ranks", [100, 512])
def test_many_ranks_read_a_share_each(tmp_path, ranks):
    path = write_h5(tmp_path / "a.h5", v=np.zeros((ranks * 64 * 40, 8), "f4"))
    data = ShardedDataset(path, "v", memory_budget=8 * 2**20)
    for rank in (0, ranks // 3, ranks - 1):
        batches = data.batches(64 * ranks, rank=rank, size=ranks)
        assert bytes_read_by(lambda: list(batches)) < 1.05 * path.stat().st_size / ranks  # noqa: B023


@pytest.mark.parametrize("chunk", [None, 100])
def test_a_large_batch_holds_the_same_rows_on_any_ranks(tmp_path, chunk):
    data = ShardedDataset(numbered_shards(tmp_path, [20_000, 9_001], chunk), memory_budget=900_000)
    alone = global_batches(data, 5000)
    assert sorted(np.concatenate(alone)) == list(range(29_001))
    assert global_batches(data, 5000, size=7, readers=1, start=2) == alone[2:]


@pytest.mark.parametrize(("chunk", "decodings"), [(100, 1.2), (300, 2.4)])
def test_one_rank_decodes_chunks_again_only_as_the_budget_forces_it(tmp_path, chunk, decodings):
    path, values = gzipped(tmp_path, 200_000, chunk, width=32)
    data = ShardedDataset(path, "v", memory_budget=4 * BUDGET)
    with within(4 * 1.2):  # The comparison holds a batch of its own.
        assert (compare(data, values, 8192) == 1).all()
    assert bytes_read_by(lambda: list(data.batches(8192))) < decodings * path.stat().st_size


def test_decoding_many_times_over_is_announced(tmp_path):
    data = ShardedDataset(gzipped(tmp_path, 80_000, 2000)[0], "v", memory_budget=BUDGET)
    with pytest.warns(UserWarning, match="reads 128 lanes.*Set lanes to 4 for each rank"):
        next(data.batches(8192))
    next(data.batches(8192, rank=0, size=16))


def test_ranks_that_crowd_the_default_lanes_are_announced(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [30_000]), memory_budget=900_000)
    with pytest.warns(UserWarning, match="512 ranks share 64 lanes"):
        data.batches(4096, rank=0, size=512)
    data.batches(4096, rank=1, size=512)


def test_a_rank_with_one_large_row_does_not_hold_those_of_others(tmp_path):
    values = np.arange(400 * 2**15, dtype="f4").reshape(400, -1)
    data = ShardedDataset(write_h5(tmp_path / "a.h5", v=values), "v", memory_budget=BUDGET)
    assert bytes_read_by(lambda: compare(data, values, 200, rank=7, size=200)) < 3 * 2**17


# Some rows of the second step. Those of version 1 come from the release that had it.
@pytest.mark.parametrize(
    ("batch_size", "version", "rows"),
    [
        (4096, 1, [23983, 17643, 22612, 20516]),
        (4096, 2, [23983, 17643, 22612, 20516]),
        (5000, 1, [10659, 25315, 11322, 23473, 19146]),
        (5000, 2, [23983, 5858, 12038, 19947, 9483]),
    ],
)
def test_the_orders_stay(tmp_path, batch_size, version, rows):
    data = ShardedDataset(numbered_shards(tmp_path, [20_000, 9_001]), memory_budget=900_000)
    batches = global_batches(in_order(data, version, Alone()), batch_size, epoch=2, seed=7)
    assert batches[1][::1100] == rows


def test_version_1_keeps_its_blocks_although_they_exceed_the_budget(tmp_path):
    field, _ = short_trajectories(tmp_path / "a.h5", 17_000)
    data = ShardedDataset(tmp_path / "a.h5", {"v": field}, memory_budget="256KiB")
    rest, _ = in_order(data, 1, Alone()).split(0.1)
    assert next(rest.batches(4)).index.tolist() == [7115, 10760, 14558, 10183]


def test_a_run_keeps_the_order_that_it_began_with(tmp_path):
    """Version 1 is version 2 with 64 lanes here, so a run with those can stand for an old one."""
    shards = numbered_shards(tmp_path / "shards", [20_000, 9_001])
    settings = {"train": shards, "batch_size": 5000, "memory_budget": 900_000, "report": False}

    def losses(out, epochs, **more):
        DistributedTrainer(out=tmp_path / out, epochs=epochs, **settings, **more).fit()
        lines = (tmp_path / out / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["train_loss"] for line in lines]

    losses("old", 1, lanes=64)
    record = shutil.copytree(tmp_path / "old", tmp_path / "resumed") / "run.json"
    stored = json.loads(record.read_text())
    stored["identity"] |= {"lanes": None, "the version of the row order": 1}
    record.write_text(json.dumps(stored))
    losses("resumed", 2)
    assert losses("resumed", 3) == losses("old", 3, lanes=64) != losses("new", 3)
