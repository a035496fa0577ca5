"""An analysis without torch: half of the ranks study x, and the other half y.

mpirun -n 4 python -m mpi4py analyse_shards.py FOLDER
"""

import sys

import numpy as np
from mpi4py import MPI

from hpctrain.data import ShardedDataset

half = MPI.COMM_WORLD.rank % 2
comm, field = MPI.COMM_WORLD.Split(half), "xy"[half]

data = ShardedDataset(sys.argv[1], [field], comm=comm)
squares = sum(np.square(batch[field]).sum() for batch in data.batches(4096, shuffle=False))
mean = comm.allreduce(squares) / len(data)
if comm.rank == 0:
    sys.stdout.write(f"{field}: {len(data)} rows, mean square {mean:.9f}\n")
