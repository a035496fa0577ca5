"""Three ranks read the shards in a folder, together and in two groups."""

import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

from hpctrain import InputError
from hpctrain.data import ShardedDataset

folder, world = Path(sys.argv[1]), MPI.COMM_WORLD

for comm in (world, world.Split(world.rank % 2)):
    for budget in (2500, "1MiB"):
        data = ShardedDataset(folder, comm=comm, memory_budget=budget)
        alone = ShardedDataset(folder, memory_budget=budget)
        pairs = [(data, alone), *zip(data.split(0.2, comm=comm), alone.split(0.2), strict=True)]
        for together, whole in pairs:
            for mine, expected in zip(together.batches(7), whole.batches(7), strict=True):
                assert np.array_equal(np.concatenate(comm.allgather(mine["x"])), expected["x"])
        assert comm.allreduce(sum(len(shard.rows) for shard in data.shards())) == 60

# One rank scans the damaged file, and all of them hear of it.
files = sorted(folder.iterdir())
world.Barrier()
if world.rank == 2:
    files[-1].write_text("damaged")
world.Barrier()
with pytest.raises(InputError, match=f"{files[-1].name} is not an HDF5 file"):
    ShardedDataset(folder, comm=world)
