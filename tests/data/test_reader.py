"""The reader as a guest: in other programs, on shared file systems, with bad files."""

import fcntl
import multiprocessing
import os
import pickle
import tracemalloc

import h5py
import numpy as np
import psutil
import pytest

from hpctrain import InputError
from hpctrain.data import ShardedDataset
from tests.support import PROGRAMS, numbered_shards, python, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:.*will be slow")


def rows_of(data, **options):
    return [int(x) for batch in data.batches(4, **options) for x in batch["x"][:, 0]]


def test_importing_it_loads_neither_torch_nor_mpi():
    program = "import sys, hpctrain.data; print({'torch', 'mpi4py'} & set(sys.modules))"
    assert python("-c", program).stdout == "set()\n"


def test_ranks_of_any_communicator_share_the_work_and_the_errors(tmp_path):
    numbered_shards(tmp_path, [5, 0, 2, 40, 13], chunk=4)
    python("-m", "mpi4py", PROGRAMS / "read_on_communicators.py", tmp_path, ranks=4, timeout=60)


def test_folders_and_patterns_sort_naturally_and_named_files_keep_their_order(tmp_path):
    names = ["run2.h5", "run10.H5", "run11.0001"]
    files = [write_h5(tmp_path / "a [1]" / name, x=[[i]]) for i, name in enumerate(names)]
    write_h5(tmp_path / "a [1]" / ".unfinished.h5", x=[[9]])
    (tmp_path / "a [1]" / "notes.txt").write_text("not a shard")
    for paths, expected in [
        (tmp_path / "a [1]", [0, 1, 2]),
        (f"{tmp_path}/*/run*", [0, 1, 2]),
        (files[::-1], [2, 1, 0]),
    ]:
        assert rows_of(ShardedDataset(paths, "x"), shuffle=False) == expected


def truncate(path):
    os.truncate(path, path.stat().st_size - 10)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.write_text("a,b\n1,2\n"), "is not an HDF5 file"),
        (lambda path: path.write_text(""), "is not an HDF5 file"),
        (truncate, "is truncated"),
        (write_h5, "there is no field 'x'. The file holds no datasets"),
        (lambda path: write_h5(path, X=np.ones((2, 2)), y=[1, 2]), "Did you mean X"),
        (lambda path: write_h5(path, x=np.ones((3, 2)), y=[1]), "'x' has 3, 'y' has 1"),
        (lambda path: write_h5(path, x=np.ones((2, 5)), y=np.ones(5)), "set row_axis to -1"),
        (lambda path: write_h5(path, x=np.ones((1, 3)), y=[1]), r"shape \(2,\), but .* \(3,\)"),
        (lambda path: write_h5(path, x=np.ones((1, 2)), y=[b"a"]), "holds text"),
        (lambda path: write_h5(path, x=1.0, y=[1]), "is one value, not rows"),
    ],
)
def test_a_bad_shard_is_named_before_any_reading(tmp_path, harm, cause):
    harm(numbered_shards(tmp_path, [5, 3, 2]) / "part1.h5")
    with pytest.raises(InputError, match=cause) as raised:
        ShardedDataset(tmp_path)
    assert "part1.h5" in str(raised.value)


def test_paths_that_lead_nowhere_or_repeat(tmp_path):
    folder = numbered_shards(tmp_path / "shards", [2])
    for paths, cause in [
        (folder / "prat0.h5", r"Did you mean part0\.h5"),
        (tmp_path, r"holds no HDF5 files.*\*\*/\*\.h5"),
        ([folder, folder / "part0.h5"], "is given 2 times"),
        ([], "No data was given"),
    ]:
        with pytest.raises(InputError, match=cause):
            ShardedDataset(paths)


def test_an_empty_shard_may_have_any_shape(tmp_path):
    write_h5(numbered_shards(tmp_path, [5, 0, 2]) / "part1.h5", x=[], y=h5py.Empty("f4"))
    assert rows_of(ShardedDataset(tmp_path), shuffle=False) == list(range(7))


@pytest.mark.parametrize("budget", [2000, "1MiB"])
@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.parametrize(
    ("harm", "what"),
    [(os.remove, "vanished"), (truncate, "changed"), (lambda p: write_h5(p, x=[1]), "changed")],
)
def test_a_file_that_changes_mid_run_is_named(tmp_path, budget, chunk, harm, what):
    data = ShardedDataset(numbered_shards(tmp_path, [50, 50], chunk), memory_budget=budget)
    before = rows_of(data, epoch=1)
    harm(tmp_path / "part1.h5")
    if not data.streams:  # It has its rows, and needs the files no more.
        assert rows_of(data, epoch=1, readers=1) == before
        return
    with pytest.raises(InputError, match=rf"part1\.h5 {what}"):
        rows_of(data, epoch=1, readers=1)


def test_a_damaged_chunk_is_named(tmp_path):
    path = numbered_shards(tmp_path, [100], chunk=50) / "part0.h5"
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((50, 0), b"not deflate")
    with pytest.raises(InputError, match=r"part0\.h5, rows .* of 'x' cannot be read"):
        rows_of(ShardedDataset(path))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_reader_that_has_been_used_works_in_child_processes(tmp_path, method):
    data = ShardedDataset(numbered_shards(tmp_path, [60, 40], chunk=2), memory_budget=2000)
    unfinished = data.batches(4)
    next(unfinished)
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map_async(rows_of, [data, data]).get(60) == [rows_of(data)] * 2
    assert rows_of(pickle.loads(pickle.dumps(data))) == rows_of(data)


def test_200_shards_are_read_with_few_handles(tmp_path):
    program = (
        "import resource, sys; from hpctrain.data import ShardedDataset\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))\n"
        "data = ShardedDataset(sys.argv[1], memory_budget=9000)\n"
        "print(sum(len(batch.index) for batch in data.batches(64, readers=2)))"
    )
    assert python("-c", program, numbered_shards(tmp_path, [1] * 200, chunk=1)).stdout == "200\n"


def test_reading_takes_no_lock_and_leaves_nothing_open(tmp_path):
    path = numbered_shards(tmp_path, [100], chunk=2) / "part0.h5"
    with path.open() as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="lock"):
            h5py.File(path)
        batches = ShardedDataset(path, memory_budget=2000).batches(4)
        next(batches)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_a_file_that_the_host_program_has_open(tmp_path):
    with h5py.File(numbered_shards(tmp_path, [9], chunk=2) / "part0.h5"):
        assert sorted(rows_of(ShardedDataset(tmp_path))) == list(range(9))


def bytes_read_by(work):
    before = psutil.Process().io_counters().read_chars
    work()
    return psutil.Process().io_counters().read_chars - before


def test_large_chunks_are_announced_and_decoded_a_few_times(tmp_path):
    values = np.random.default_rng(0).random((10_000, 300), "f4")
    path = write_h5(tmp_path / "a.h5", {"chunks": (1000, 300), "compression": "gzip"}, x=values)
    with pytest.warns(UserWarning, match="chunks of 1,000 rows.*slow.*hpctrain pack"):
        data = ShardedDataset(path, "x", memory_budget="4MiB")
    assert bytes_read_by(lambda: rows_of(data)) < 5 * path.stat().st_size


def test_eight_ranks_together_read_the_data_about_once(tmp_path):
    values = np.random.default_rng(0).random((200_000, 16), "f4")
    path = write_h5(tmp_path / "a.h5", {"chunks": (200, 16), "compression": "gzip"}, x=values)
    data = ShardedDataset(path, "x", memory_budget="4MiB")
    read = bytes_read_by(lambda: [list(data.batches(256, rank=r, size=8)) for r in range(8)])
    assert path.stat().st_size * 0.95 < read < path.stat().st_size * 1.3


def test_plain_chunks_are_read_once(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"chunks": (4096, 16)}, x=np.ones((200_000, 16), "f4"))
    data = ShardedDataset(path, "x", memory_budget="4MiB")
    assert bytes_read_by(lambda: list(data.batches(256))) < 1.1 * path.stat().st_size


@pytest.mark.parametrize(("width", "chunks"), [(16, None), (16, (100, 16)), (1024, None)])
def test_streaming_keeps_to_the_budget(tmp_path, width, chunks):
    options = {"chunks": chunks, "compression": chunks and "gzip"}
    path = write_h5(tmp_path / "a.h5", options, x=np.ones(6_400_000, "f4").reshape(-1, width))
    data = ShardedDataset(path, "x", memory_budget=3_000_000)
    tracemalloc.start()
    total = sum(batch["x"].sum() for batch in data.batches(4096 // width, readers=1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 6_400_000 and peak < 3_000_000


@pytest.mark.parametrize("budget", [2000, "1MiB"])
def test_batches_stay_valid_and_changing_one_changes_nothing_else(tmp_path, budget):
    data = ShardedDataset(numbered_shards(tmp_path, [90]), memory_budget=budget)
    for batch in list(data.batches(4)):
        assert np.array_equal(batch["x"][:, 0], batch.index)
        batch["x"][:] = -1
    assert rows_of(data, shuffle=False) == list(range(90))


def test_locate_names_the_file_and_row(tmp_path):
    data = ShardedDataset(numbered_shards(tmp_path, [5, 0, 2]))
    assert data.locate(5) == (tmp_path / "part2.h5", 0)


@pytest.mark.parametrize(
    "odd", [{"x": np.ones((4, 2), "i8")}, {"x": np.ones((4, 2), ">f8")}, {"z": np.ones((4, 2))}]
)
def test_a_shard_of_the_same_size_and_another_layout_is_noticed(tmp_path, odd):
    files = [write_h5(tmp_path / f"{number}.h5", x=np.ones((4, 2))) for number in range(5)]
    assert write_h5(files[3], **odd).stat().st_size == files[0].stat().st_size
    if "x" in odd:
        assert rows_of(ShardedDataset(tmp_path, "x")) == [1] * 20
    else:
        with pytest.raises(InputError, match=r"3\.h5, there is no field 'x'"):
            ShardedDataset(tmp_path, "x")
