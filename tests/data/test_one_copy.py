"""The ranks of a node hold data that fits the budget once between them."""

import multiprocessing
import os
import pickle
import re
import resource
from pathlib import Path

import h5py
import numpy as np
import pytest

from hpctrain import DistributedTrainer
from hpctrain.data import ShardedDataset
from tests.ranks import caught, on_ranks
from tests.support import numbered_shards, python_on, start, unavailable, write_h5

ROWS = 4096
VALUES = np.arange(ROWS * 256, dtype="f4").reshape(ROWS, 256)
TEXTS = np.array([f"row {row}" for row in range(ROWS)], object)


@pytest.fixture
def shard(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"chunks": True, "compression": "gzip"}, x=VALUES)
    with h5py.File(path, "a") as file:
        file["y"] = VALUES[:, 0]
        file.create_dataset("name", data=TEXTS, dtype=h5py.string_dtype())
    return path


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def copies():
    """The kernel's account of each large nameless file here: its inode, and how many share it."""
    pattern = r" (\d+) +/(?:memfd:hpctrain|dev/shm/#)\d* \(deleted\)\n"
    pattern += r"[\s\S]*?\nRss: +(\d+) kB\nPss: +(\d+) kB"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text())
    return [(inode, round(int(rss) / int(pss))) for inode, rss, pss in found if int(rss) > 1000]


def is_right(data):
    """Also spoils every batch, which must harm nobody."""
    rows = []
    for batch in data.batches(100, rank=0, size=1):
        expected = {"x": VALUES[batch.index], "name": TEXTS[batch.index]}
        if not all(np.array_equal(batch[name], expected[name]) for name in batch):
            return False
        rows += batch.index.tolist()
        batch["x"][...], batch.index[...] = -1, -1
    return len(set(rows)) == len(data)


def exit_unless_right(data):
    os._exit(not is_right(data))


def held(path, comm, fields=("x", "name")):
    data = ShardedDataset(path, fields, comm, memory_budget="8MiB")
    assert all(comm.allgather(is_right(data))) and all(comm.allgather(is_right(data)))
    return comm.allgather(copies())  # None lets go before all have looked.


def on_one_node(path):
    comm, found = world(), {}
    found["all"], found["numbers"] = held(path, comm), held(path, comm, ["x"])
    found["two of three"] = held(path, comm.Split(comm.rank == 1))

    data = ShardedDataset(path, ["x", "name"], comm)
    assert all(map(is_right, [*data.split(0.2, comm=comm), pickle.loads(pickle.dumps(data))]))
    child = multiprocessing.get_context("fork").Process(target=exit_unless_right, args=[data])
    child.start()
    child.join(60)
    assert child.exitcode == 0
    del data, child
    found["afterwards"] = copies()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    found["no room"] = held(path, comm)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    del os.memfd_create  # as in conda's Python
    found["no memfd"] = held(path, comm)
    return found


def test_ranks_share_pages_and_nothing_else(shard):
    found = on_ranks(3, on_one_node, shard, timeout=90)[0]
    for case in ("all", "numbers", "no memfd"):
        [(inode, _)] = found[case][0]
        assert found[case] == [[(inode, 3)]] * 3
    assert [sharers for [(_, sharers)] in found["two of three"]] == [2, 2]
    assert found["afterwards"] == [] and found["no room"] == [[], [], []]


def on_hosts(path):
    return held(path, world())


def test_each_host_has_its_own_copy(shard):
    if start("unshare", "--uts", "true").wait(60):
        unavailable("this user may not give processes another host name")
    name_host = 'hostname "host$((OMPI_COMM_WORLD_RANK % 3))" && exec "$@"'
    *launcher, python = python_on(5)
    launcher += ["unshare", "--uts", "sh", "-c", name_host, "sh", python]
    found, *_ = on_ranks(5, on_hosts, shard, launcher=launcher, timeout=90)
    assert found[0] == found[3] != found[1] == found[4] and found[2] == []
    assert [sharers for [(_, sharers)] in found[:2]] == [2, 2]


def train_then_fail(path, damaged):
    def look(batch):
        seen.update(inode for inode, _ in copies())
        return batch

    seen = set()
    DistributedTrainer(train=path, epochs=1, batch_size=1024, backend="mpi", transform=look).fit()
    return seen, caught(lambda: ShardedDataset(damaged, comm=world()))


def test_the_trainer_shares_too_and_one_rank_fails_for_all(shard, tmp_path):
    damaged = numbered_shards(tmp_path / "damaged", [100, 100], chunk=50)
    with h5py.File(damaged / "part1.h5", "a") as file:
        file["x"].id.write_direct_chunk((50, 0), b"not deflate")
    (seen, error), (theirs, others) = on_ranks(2, train_then_fail, shard, damaged, timeout=90)
    assert len(seen) == 1 and seen == theirs
    assert "part1.h5" in error and error == others
