"""Every row once, in global batches that no rank or worker count changes."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpctrain import InputError
from hpctrain.data import ShardedDataset, compute_batch_size, compute_local_batch_size
from tests.support import numbered_shards, shared, write_h5

shard_sizes = st.lists(st.integers(0, 70), min_size=1, max_size=5)
# From a single row at a time, through several blocks a round, to all in memory.
budgets = st.sampled_from([1, 700, 3000, "1MiB"])


def global_batches(data, batch_size, size=1, workers=1, **options):
    """Joins the views of all ranks and workers, which must have equal numbers of steps."""
    views = [
        data.batches(batch_size, rank=rank, size=size, worker=worker, workers=workers, **options)
        for rank in range(size)
        for worker in range(workers)
    ]
    steps = []
    for parts in zip(*views, strict=True):
        index = np.concatenate([part.index for part in parts])
        assert np.array_equal(np.concatenate([part["x"][:, 0] for part in parts]), index)
        assert np.array_equal(np.concatenate([part["y"] for part in parts]), -index)
        steps.append(index.tolist())
    return steps


@given(
    sizes=shard_sizes,
    chunk=st.sampled_from([None, 1, 7]),
    budget=budgets,
    lanes=st.none() | st.integers(1, 9),
    batch_size=st.integers(1, 40),
    size=st.integers(1, 7),
    workers=st.integers(1, 3),
    readers=st.integers(0, 2),
    shuffle=st.booleans(),
    start=st.integers(0, 12),
)
@pytest.mark.filterwarnings("ignore:.*will be slow")
def test_any_split_gives_each_row_once_in_the_same_batches(
    scratch, sizes, chunk, budget, lanes, batch_size, size, workers, readers, shuffle, start
):
    folder = numbered_shards(scratch(), sizes, chunk)
    data = ShardedDataset(folder, memory_budget=budget, lanes=lanes)
    alone = global_batches(data, batch_size, shuffle=shuffle, epoch=3, seed=5)
    rows = [row for batch in alone for row in batch]
    assert (sorted(rows) if shuffle else rows) == list(range(sum(sizes)))
    assert all(len(batch) == batch_size for batch in alone[:-1])
    options = {"shuffle": shuffle, "epoch": 3, "seed": 5, "start": start, "readers": readers}
    assert global_batches(data, batch_size, size, workers, **options) == alone[start:]


@given(sizes=shard_sizes, budget=budgets, batch_size=st.integers(1, 90), size=st.integers(1, 4))
def test_a_short_last_batch_is_dropped_or_filled_from_the_first_rows(
    scratch, sizes, budget, batch_size, size
):
    data = ShardedDataset(numbered_shards(scratch(), sizes), memory_budget=budget)
    plain = global_batches(data, batch_size)
    dropped = global_batches(data, batch_size, size, drop_last=True)
    assert dropped == [batch for batch in plain if len(batch) == batch_size]
    filled = global_batches(data, batch_size, size, allow_duplicates=True)
    rows = [row for batch in plain for row in batch]
    assert filled == np.resize(rows, (len(plain), batch_size)).tolist()


@given(
    sizes=shard_sizes.filter(lambda sizes: sum(sizes) > 1),
    budget=budgets,
    fraction=st.floats(0.01, 0.99),
    size=st.integers(1, 3),
)
def test_a_split_is_exact_disjoint_and_independent_of_the_budget(
    scratch, sizes, budget, fraction, size
):
    folder, total = numbered_shards(scratch(), sizes), sum(sizes)
    parts = ShardedDataset(folder, memory_budget=budget).split(fraction, seed=4)
    train, valid = ([row for b in global_batches(part, 8, size) for row in b] for part in parts)
    assert len(valid) == min(max(round(fraction * total), 1), total - 1)
    assert sorted(train + valid) == list(range(total))
    _, in_memory = ShardedDataset(folder).split(fraction, seed=4)
    assert global_batches(in_memory, total, shuffle=False) == [sorted(valid)]
    assert global_batches(parts[0].subset(1, 9), 8, shuffle=False) in ([sorted(train)[1:9]], [])


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
def test_a_large_split_holds_out_runs_all_over_the_data(tmp_path, fraction):
    data = ShardedDataset(numbered_shards(tmp_path, [300_001]))
    first, other = (data.split(fraction, seed)[1] for seed in (0, 1))
    (rows,) = global_batches(first, len(data), shuffle=False)
    assert len(rows) == round(fraction * len(data))
    assert np.histogram(rows, 10)[0] == pytest.approx(len(rows) / 10, rel=0.01)
    assert global_batches(other, len(data), shuffle=False) != [rows]


@pytest.mark.parametrize("budget", [20_000, "1MiB"])
def test_seeds_and_epochs_share_no_order(tmp_path, budget):
    data = ShardedDataset(numbered_shards(tmp_path, [1000]), memory_budget=budget)
    orders = {
        str(global_batches(data, 50, seed=seed, epoch=epoch))
        for seed in range(3)
        for epoch in range(3)
    }
    assert len(orders) == 9


def test_a_streamed_batch_mixes_the_whole_data_set(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [50_000, 50_000]), memory_budget=400_000)
    batches = np.array(global_batches(data, 100))
    # The mean of 100 independent rows deviates by 2,887; that of one block by 28,867.
    assert data.streams and batches.mean(axis=1).std() < 4000


def test_streaming_data_sorted_by_label_trains_as_well_as_a_full_shuffle(tmp_path):
    random = np.random.default_rng(0)
    y = np.repeat(np.arange(10), 4000)
    x = 0.5 * random.normal(size=(10, 16))[y] + random.normal(size=(len(y), 16))
    path = write_h5(tmp_path / "a.h5", x=x, y=y)

    def chances(weights, rows):
        scores = np.exp(rows @ weights[1:] + weights[0])
        return scores / scores.sum(axis=1, keepdims=True)

    def final_loss(data, shuffle=True):
        """Of a softmax regression after SGD at a constant rate, which shows any drift in order."""
        weights = np.zeros((17, 10))
        for batch in (batch for epoch in range(2) for batch in data.batches(64, epoch, shuffle)):
            error = chances(weights, batch["x"]) - np.eye(10)[batch["y"]]
            weights -= 0.2 / len(error) * np.vstack([error.sum(axis=0), batch["x"].T @ error])
        return -np.log(chances(weights, x)[np.arange(len(y)), y]).mean()

    streamed = ShardedDataset(path, memory_budget=(x.nbytes + y.nbytes) // 10)
    full_shuffle = final_loss(ShardedDataset(path))
    assert final_loss(streamed) < 1.05 * full_shuffle
    assert final_loss(streamed, shuffle=False) > 1.5 * full_shuffle


@pytest.mark.parametrize(
    ("budget", "batch"), [("1MiB", [476, 823, 889, 787]), (9_000, [76, 738, 587, 408])]
)
def test_the_order_of_version_1_stays(tmp_path, budget, batch):
    """Checkpoints name a place in this order, so a change to it needs a new ORDER_VERSION."""
    data = ShardedDataset(numbered_shards(tmp_path, [600, 0, 400]), memory_budget=budget)
    assert global_batches(data, 4, epoch=2, seed=7)[100] == batch


def test_three_rows_on_four_ranks_leave_one_idle(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [3]))
    rows = [[len(b.index) for b in data.batches(64, rank=rank, size=4)] for rank in range(4)]
    assert rows == [[1], [1], [1], [0]]


@pytest.mark.parametrize("budget", [200, "1MiB"])
def test_reading_ahead_does_not_move_the_place_to_resume_from(tmp_path, budget):
    data = ShardedDataset(numbered_shards(tmp_path, [10]), memory_budget=budget)
    batches = data.batches(2, readers=2)
    seen = [row for _ in range(2) for row in next(batches).index]
    rest = np.ravel(global_batches(data, 2, size=2, start=2)).tolist()
    assert len(rest) == 6 and sorted(seen + rest) == list(range(10))


def test_two_ranks_with_two_workers_give_eight_rows_once(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [8]))
    assert sorted(np.ravel(global_batches(data, 4, size=2, workers=2))) == list(range(8))


def test_a_worker_that_is_left_with_nothing_ends(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [12]))
    mine = {"rank": 1, "size": 2, "worker": 2, "workers": 3}
    assert [len(batch.index) for batch in data.batches(4, **mine)] == [0, 0, 0]
    assert data.shards(**mine) == []


def test_one_file_is_divided_among_ranks_and_workers_by_rows(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [12]))
    for rank, worker in np.ndindex(2, 3):
        batches = data.batches(6, rank=rank, size=2, worker=worker, workers=3)
        assert [len(batch.index) for batch in batches] == [1, 1]


def test_whole_shards_are_balanced_by_rows(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [8, 1, 7, 0, 2, 6, 3, 5, 4]))
    owned = [data.shards(rank=r, size=2, worker=w, workers=2) for r, w in np.ndindex(2, 2)]
    assert [sum(len(shard.rows) for shard in shards) for shards in owned] == [9, 9, 9, 9]
    shards = [shard for shards in owned for shard in shards]
    assert sorted(shard.path for shard in shards) == sorted(tmp_path.iterdir())
    assert all(shard.read()["x"][:, 0].tolist() == list(shard.rows) for shard in shards)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"batch_size": 2, "rank": 2, "size": 2}, "no rank 2 of 2"),
        ({"batch_size": 2, "start": -1}, "start must be"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        ShardedDataset(numbered_shards(tmp_path, [3])).batches(**options)


def test_moose_batch_sizes():
    tables = json.loads(shared("oracles/moose_batching.json").read_text())
    for case in tables["batch_size"]:
        arguments = case["num_samples"], case["num_batches"]
        if case["num_batches"] == 0:
            with pytest.raises(InputError):
                compute_batch_size(*arguments)
        else:  # MOOSE divides by zero where the oracle has no size.
            assert compute_batch_size(*arguments) == (case["batch_size"] or 1)
    for case in tables["local_batch_size"]:
        arguments = case["batch_size"], case["num_ranks"]
        if "original" in case:
            with pytest.raises(InputError):
                compute_local_batch_size(*arguments)
        else:
            assert compute_local_batch_size(*arguments) == case["local_batch_size"]
