"""A message-passing potential for molecules of any size, on batches without padding.

docs/atoms.md has the command that trains it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hpctrain import Compare

ELEMENTS = 20  # up to potassium


class Net(nn.Module):
    """Atoms exchange messages with those within `cutoff`, filtered by their distance."""

    reference: Tensor

    def __init__(self, cutoff: float = 6.0, width: int = 32, rounds: int = 2) -> None:
        super().__init__()
        self.cutoff, self.embedding = cutoff, nn.Embedding(ELEMENTS, width)
        self.filters = nn.ModuleList(nn.Linear(16, width, bias=False) for _ in range(rounds))
        self.updates = nn.ModuleList(_dense(width, width) for _ in range(rounds))
        self.readout = _dense(width, 1)
        self.register_buffer("reference", torch.zeros(ELEMENTS))

    def forward(self, numbers: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        """`rows` says which molecule each atom belongs to. Gives each molecule's energy."""
        is_near = (torch.cdist(positions, positions) < self.cutoff) & (rows[:, None] == rows)
        to, source = is_near.fill_diagonal_(False).nonzero().T
        reach = (positions[to] - positions[source]).norm(dim=1, keepdim=True) / self.cutoff
        shells = torch.exp(-((15 * reach - torch.arange(16).to(reach)) ** 2))
        shells = shells * torch.cos(torch.pi / 2 * reach) ** 2
        state = self.embedding(numbers)
        for by_distance, update in zip(self.filters, self.updates, strict=True):
            messages = state[source] * by_distance(shells)
            state = state + update(torch.zeros_like(state).index_add(0, to, messages))
        energies = self.readout(state)[:, 0] + self.reference[numbers]
        return energies.new_zeros(int(rows[-1]) + 1).index_add(0, rows, energies)

    def measure_data(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The normal equations for each element's energy, which add up over the batches."""
        energies, atoms = batch["energy"], nn.functional.one_hot(batch["numbers"], ELEMENTS)
        counts = energies.new_zeros(len(energies), ELEMENTS)
        counts.index_add_(0, batch["numbers:rows"], atoms.to(counts))
        return counts.T @ torch.column_stack([counts, energies])

    def adapt_to_data(self, equations: Tensor) -> None:
        self.reference.copy_(equations[:, :-1].pinverse(1e-10) @ equations[:, -1])


def _dense(width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, outputs))


def terms(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Compare]:
    positions, rows = batch["positions"].requires_grad_(), batch["numbers:rows"]
    energies, atoms = model(batch["numbers"], positions, rows), rows.bincount()
    (slope,) = torch.autograd.grad(energies.sum(), positions, create_graph=model.training)
    return {
        "energy": Compare(energies / atoms, batch["energy"] / atoms),
        "forces": Compare(-slope, batch["forces"]),
    }
