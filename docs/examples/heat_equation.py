"""A convolutional net learns to advance a temperature field, from shards that the ranks write.

python heat_equation.py FOLDER
mpirun -n 4 python heat_equation.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI
from torch import Tensor, nn

from hpctrain import DistributedTrainer
from hpctrain.data import ShardWriter

FIELDS, SIDE = 512, 16


def simulate(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A random periodic field, and the same after diffusing, with a reaction that saturates."""
    before = after = np.random.default_rng(seed).uniform(-1, 1, (1, SIDE, SIDE)).astype("f4")
    for _ in range(3):
        neighbours = sum(np.roll(after, shift, axis) for shift in (-1, 1) for axis in (1, 2))
        after = after + 0.1 * (neighbours - 4 * after) + 0.1 * (after - after**3)
    return before, after


class Stepper(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.change = nn.Sequential(
            nn.Conv2d(1, channels, 3, padding=1, padding_mode="circular"),
            nn.GELU(),
            nn.Conv2d(channels, 1, 3, padding=1, padding_mode="circular"),
        )

    def forward(self, field: Tensor) -> Tensor:
        return field + self.change(field)


def main(folder: Path) -> None:
    comm, shards = MPI.COMM_WORLD, folder / "shards"
    if not comm.bcast(shards.exists()):
        with ShardWriter(shards, comm=comm) as writer:
            for seed in range(comm.rank, FIELDS, comm.size):
                before, after = simulate(seed)
                writer.append(before=before[None], after=after[None])

    trainer = DistributedTrainer(
        Stepper,
        model_args={"channels": 8},
        inputs="before",
        targets="after",
        valid_fraction=0.125,
        batch_size=32,
        lr=0.02,
        epochs=15,
        print_epoch_loss=5,
        out=folder / "run",  # The same command again resumes.
    )
    history = trainer.fit(shards)
    if trainer.rank == 0:
        print(f"Validation R2: {history['valid_r2'][-1]:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
