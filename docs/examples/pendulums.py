"""An MPI simulation that writes shards as it goes, and tries the model that is trained on them.

mpirun -n 2 python -m mpi4py pendulums.py SHARDS RUN [ROUNDS [SECONDS_PER_ROUND]]
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from mpi4py import MPI

from hpctrain import InputError, load_model
from hpctrain.data import ShardWriter

PENDULUMS = 50  # on each rank, in each round


def swing(start: np.ndarray) -> np.ndarray:
    """The angle and speed after one second, from the angle, speed and damping at the start."""
    angle, speed, damping = start.T.copy()
    for _ in range(1000):
        speed -= 1e-3 * (np.sin(angle) + damping * speed)
        angle += 1e-3 * speed
    return np.stack([angle, speed], 1)


def newest_model(run: Path, comm: MPI.Comm) -> torch.nn.Module | None:
    """One rank reads the model, so that all ranks have the same."""
    try:
        model = load_model(run) if comm.rank == 0 else None
    except InputError:  # Training has not saved one yet.
        model = None
    return comm.bcast(model)


def main(shards: Path, run: Path, rounds: int, seconds_per_round: float) -> None:
    comm = MPI.COMM_WORLD
    with ShardWriter(shards, comm=comm) as writer:
        # Each round is one shard of each rank. So a requeued job knows where to go on.
        written = len(list(shards.glob(f"shard-{comm.rank:05}-*.h5")))
        for number in range(comm.allreduce(written, MPI.MIN), rounds):
            random = np.random.default_rng([number, comm.rank])
            start = random.uniform([-3, -1, 0], [3, 1, 1], (PENDULUMS, 3))
            end = swing(start)
            time.sleep(seconds_per_round)  # stands for a costly simulation
            if number >= written:
                writer.append(x=start, y=end)
                writer.flush()

            if (model := newest_model(run, comm)) is not None:
                inputs = torch.from_numpy(start).to(next(model.parameters()).dtype)
                with torch.no_grad():
                    error = comm.allreduce(np.abs(model(inputs).numpy() - end).max(), MPI.MAX)
                if comm.rank == 0:
                    print(f"Round {number}: the model's largest error is {error:.3g}", flush=True)


if __name__ == "__main__":
    shards, run, rounds, seconds = [*sys.argv[1:], *["20", "0.5"][len(sys.argv) - 3 :]]
    main(Path(shards), Path(run), int(rounds), float(seconds))
