"""A Behler-Parrinello potential: one small network for each element, summed over the atoms.

It is trained with one Kalman filter for all weights, and then with one for each element.

python behler_parrinello.py
mpirun -n 4 python behler_parrinello.py
"""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpctrain import DistributedTrainer

ELEMENTS = ("H", "O")
SITES = np.array(list(product((0.0, 1.2), repeat=3)))  # the corners of a cube
CUTOFF, CENTRES = 3.0, np.linspace(0.8, 2.4, 6)
DEPTH, BOND = np.array([[0.2, 1.0], [1.0, 0.5]]), np.array([[1.1, 1.2], [1.2, 1.35]])


def structures(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Symmetry functions, elements, and energies from a Morse potential. The same on all ranks."""
    random = np.random.default_rng(0)
    positions = SITES + random.uniform(-0.1, 0.1, (count, *SITES.shape))
    elements = random.integers(len(ELEMENTS), size=(count, len(SITES)))
    distances = np.linalg.norm(positions[:, :, None] - positions[:, None], axis=3)
    fading = np.cos(np.pi / 2 * distances / CUTOFF) ** 2 * (distances > 0) * (distances < CUTOFF)

    pairs = elements[:, :, None], elements[:, None]
    morse = DEPTH[pairs] * ((1 - np.exp(-1.5 * (distances - BOND[pairs]))) ** 2 - 1)
    energies = (morse * fading).sum((1, 2)) / 2

    # Each atom's radial functions: Gaussians summed over its neighbours of each element.
    shells = np.exp(-6 * (distances[..., None] - CENTRES) ** 2) * fading[..., None]
    functions = np.einsum("sijc,sje->siec", shells, np.eye(len(ELEMENTS))[elements])
    functions = functions.reshape(count, len(SITES), -1)
    # One scale for all atoms, since `standardize` would give each place in a row its own.
    return (functions - functions.mean((0, 1))) / functions.std((0, 1)), elements, energies


class Potential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = len(ELEMENTS) * len(CENTRES)
        self.networks = nn.ModuleDict(
            {
                name: nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 1))
                for name in ELEMENTS
            }
        )

    def forward(self, functions: Tensor, elements: Tensor) -> Tensor:
        energies = torch.cat([network(functions) for network in self.networks.values()], dim=2)
        return energies.gather(2, elements[..., None]).sum((1, 2))


def main() -> None:
    functions, elements, energies = structures(1200)
    choices: dict[str, dict[str, Any]] = {
        "one optimizer": {"optimizer": "kalman"},
        "one for each element": {
            "optimizer": ["default_optimizer kalman", "optimizer 1", "optimizer 2"],
            "optimizer_of": {"networks.H": 1, "networks.O": 2},
        },
    }
    for name, settings in choices.items():
        trainer = DistributedTrainer(
            Potential, dtype="float64", valid_fraction=0.2, batch_size=16, epochs=5, **settings
        )
        history = trainer.fit(((functions, elements), energies))
        if trainer.rank == 0:
            print(f"With {name}, validation R2: {history['valid_r2'][-1]:.6f}")


if __name__ == "__main__":
    main()
