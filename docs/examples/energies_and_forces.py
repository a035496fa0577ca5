"""A pair potential for small clusters, trained on energies and on forces, its own derivative.

python energies_and_forces.py
mpirun -n 4 python energies_and_forces.py
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hpctrain import DistributedTrainer

TETRAHEDRON = torch.tensor([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / 8**0.5


class PairPotential(nn.Module):
    """Takes positions [clusters, atoms, 3], and gives energies and forces."""

    def __init__(self, pair_energy: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.pair_energy = pair_energy

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        pairs = torch.triu_indices(positions.shape[1], positions.shape[1], 1)
        offsets = positions[:, pairs[0]] - positions[:, pairs[1]]
        distances = torch.linalg.vector_norm(offsets, dim=2, keepdim=True)
        energies = self.pair_energy(4 * (distances - 1)).sum((1, 2))
        # Training differentiates the forces once more, by the weights. Validation does not.
        slopes = torch.autograd.grad([energies.sum()], [positions], create_graph=self.training)[0]
        assert slopes is not None  # With this and the lists, it exports to TorchScript.
        return energies, -slopes


def morse(stretch: Tensor) -> Tensor:
    return (1 - torch.exp(-stretch / 2)) ** 2 - 1


def clusters(count: int, seed: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Shaken tetrahedra with their true energies and forces, the same on every rank."""
    noise = torch.rand(count, 4, 3, generator=torch.Generator().manual_seed(seed))
    positions = TETRAHEDRON + 0.3 * (noise - 0.5)
    energies, forces = PairPotential(morse).eval()(positions)
    return positions, (energies.detach(), forces)


def network() -> PairPotential:
    return PairPotential(nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)))


def main() -> None:
    # Scaling each target by itself would break the tie between them, so standardize stays off.
    trainer = DistributedTrainer(network, batch_size=32, lr=0.03, epochs=30, print_epoch_loss=10)
    trainer.fit(clusters(512, seed=0), valid=clusters(128, seed=1))

    positions, truths = clusters(128, seed=2)
    predictions = trainer.predict(positions)
    for name, predicted, true in zip(("Energy", "Force"), predictions, truths, strict=True):
        error = (torch.from_numpy(predicted) - true).square().mean() / true.var()
        if trainer.rank == 0:
            print(f"{name} R2: {1 - error:.4f}")


if __name__ == "__main__":
    main()
