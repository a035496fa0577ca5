"""Four ranks read the shards in a folder, together and in two groups."""

import sys
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
from mpi4py import MPI

from hpctrain import InputError
from hpctrain.data import ShardedDataset

folder, world = Path(sys.argv[1]), MPI.COMM_WORLD

for comm in (world, world.Split(world.rank == 2)):
    for budget in (2500, "1MiB"):
        data = ShardedDataset(folder, comm=comm, memory_budget=budget)
        alone = ShardedDataset(folder, memory_budget=budget)
        pairs = [(data, alone), *zip(data.split(0.2, comm=comm), alone.split(0.2), strict=True)]
        for together, whole in pairs:
            for mine, expected in zip(together.batches(7), whole.batches(7), strict=True):
                assert np.array_equal(np.concatenate(comm.allgather(mine["x"])), expected["x"])
        assert comm.allreduce(sum(len(shard.rows) for shard in data.shards())) == 60


def bytes_read_by_the_scan(comm):
    before = psutil.Process().io_counters().read_chars
    ShardedDataset(folder, comm=comm, memory_budget=2500)
    return psutil.Process().io_counters().read_chars - before


# All ranks together open no more files than one rank alone.
assert world.allreduce(bytes_read_by_the_scan(world)) < 1.2 * bytes_read_by_the_scan(None)

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    ShardedDataset(folder, comm=world, memory_budget=2500, lanes=1)
told = any("reads the data about 4 times" in str(warning.message) for warning in caught)
assert told == (world.rank == 0)

# One rank scans the damaged file, and all of them hear of it.
files = sorted(folder.iterdir())
world.Barrier()
if world.rank == 2:
    files[-1].write_text("damaged")
world.Barrier()
with pytest.raises(InputError, match=f"{files[-1].name} is not an HDF5 file"):
    ShardedDataset(folder, comm=world)
