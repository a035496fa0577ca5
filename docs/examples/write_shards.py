"""A simulation in which each rank writes its own shards.

mpirun -n 4 python -m mpi4py write_shards.py FOLDER
"""

import sys

import numpy as np
from mpi4py import MPI

from hpctrain.data import ShardWriter

comm = MPI.COMM_WORLD
random = np.random.default_rng(comm.rank)
state = random.normal(size=(100, 2))  # The position and velocity of 100 damped oscillators.
advance = np.array([[1.0, -0.1], [0.1, 0.98]])

with ShardWriter(sys.argv[1], comm=comm, shard_rows=2000) as writer:
    for _ in range(50):
        following = state @ advance
        writer.append(x=state, y=following)
        state = following
