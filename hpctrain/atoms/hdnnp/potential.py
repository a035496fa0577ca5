"""The potential as a torch module."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpctrain.atoms.chemistry import SYMBOLS
from hpctrain.atoms.hdnnp.cache import DescriptorCache
from hpctrain.atoms.hdnnp.chain_rule import by_positions
from hpctrain.atoms.hdnnp.description import INPUTS, read_description
from hpctrain.atoms.hdnnp.element import ElementNetwork
from hpctrain.atoms.hdnnp.neighbours import Structure
from hpctrain.atoms.hdnnp.statistics import DataStatistics
from hpctrain.atoms.hdnnp.symmetry import Descriptors, SymmetryFunctions
from hpctrain.base.errors import InputError, listing
from hpctrain.base.units import parse_size

# These two values worked well both for a solid and for molecules.
_TYPICAL_LENGTH = 0.1  # of the cutoff
_TYPICAL_ERROR = 1 / 3  # of the forces' deviation
_TYPICAL_AREA = 1 / 3  # of the cutoff's square. A larger one made a metal's stress no better.


class Prediction(NamedTuple):
    """The potential's output, whose names become those of the datasets that `predict` writes."""

    energy: Tensor  # of each structure
    forces: Tensor  # on each atom, end to end
    stress: Tensor  # [structures, 6], in ASE's sign and order; NaN if the cell has no volume


class HDNNP(nn.Module):
    """Sums an energy for each atom, which its element's network gives for its surroundings.

    Args:
        input_nn: The path of an input.nn, or its lines.
        cache: How much disk each node may fill with the symmetry functions of training data, or 0.

    Attributes:
        atom_energies: Each element's energy, which is added to its network's output.
        output_scale: The energy that an output of 1 stands for.
        typical_errors: The errors of energy per atom and of force that a filter weighs alike.
        outside_training_range: A boolean for each structure of the last call in evaluation mode.
    """

    atom_energies: Tensor
    output_scale: Tensor
    typical_errors: Tensor

    def __init__(
        self, input_nn: str | os.PathLike[str] | Sequence[str], cache: int | str = "2GiB"
    ) -> None:
        super().__init__()
        description = read_description(input_nn)
        self.elements = list(description.functions)
        self._networks = {n: ElementNetwork(description, n) for n in self.elements}
        self.networks = nn.ModuleDict({SYMBOLS[n]: one for n, one in self._networks.items()})
        self._functions = SymmetryFunctions(description)
        self._typical_area = _TYPICAL_AREA * self._functions.cutoff**2
        self._cache = DescriptorCache(
            self._functions, 0 if str(cache) == "0" else parse_size(cache)
        )
        energies = list(description.atom_energies.values())
        for name, values in {
            "atom_energies": energies,
            "output_scale": 1,
            "typical_errors": [1, 1],
        }.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))
        self.outside_training_range: Tensor | None = None

    @property
    def by_element(self) -> Mapping[int, ElementNetwork]:
        """The networks by atomic number, from the lowest."""
        return self._networks

    def forward(
        self,
        numbers: Tensor,
        positions: Tensor,
        cell: Tensor,
        pbc: Tensor,
        lengths: Tensor,
        remember: bool = False,
    ) -> Prediction:
        """Return energies, forces and stresses for structures whose atoms lie end to end.

        `remember` caches the descriptors, which pays for structures that will come again.
        """
        found = self._descriptors(numbers, positions, cell, pbc, lengths, remember=remember)
        device, dtype = self.output_scale.device, self.output_scale.dtype
        values, by_strain, slopes = (torch.from_numpy(one).to(device, dtype) for one in found[:3])
        centre, moved = (torch.from_numpy(one).to(device) for one in found[3:])
        owners = torch.repeat_interleave(lengths)
        energy, outside = (
            values.new_zeros(len(lengths)),
            torch.zeros_like(lengths, dtype=torch.bool),
        )
        trains = self.training and torch.is_grad_enabled()
        with torch.enable_grad():
            values.requires_grad_()
            for (number, network), offset in zip(
                self._networks.items(), self.atom_energies, strict=True
            ):
                atoms = (numbers == number).nonzero()[:, 0]
                own = values[:, : network.width].index_select(0, atoms)
                energy = energy.index_add(
                    0, owners[atoms], network(own) * self.output_scale + offset
                )
                if not self.training:
                    outside[owners[atoms[network.is_outside(own.detach())]]] = True
            (slope,) = torch.autograd.grad(energy.sum(), values, create_graph=trains)
        self.outside_training_range = None if self.training else outside
        forces = -by_positions(slope, slopes, centre, moved)
        of_atoms = (by_strain * slope[:, None]).sum(2)
        stress = _per_volume(of_atoms.new_zeros(len(cell), 6).index_add(0, owners, of_atoms), cell)
        return Prediction(energy if trains else energy.detach(), forces, stress)

    @property
    def typical_stress_error(self) -> Tensor:
        """The error of stress that a filter weighs like `typical_errors`."""
        return self.typical_errors[1] / self._typical_area

    def share_on_node(self, allgather: Callable[[Any], list[Any]]) -> None:
        self._cache.share(allgather)

    def measure_data(self, batch: Mapping[str, Tensor]) -> DataStatistics:
        values = self._descriptors(*(batch[name] for name in INPUTS), remember=True).values
        widths = {number: network.width for number, network in self._networks.items()}
        return DataStatistics.of(batch, values, widths, self.atom_energies.numpy(force=True))

    def adapt_to_data(self, statistics: DataStatistics) -> None:
        """Set the scaling and the atoms' energies, so that training is the same in any units."""
        self.output_scale.fill_(self._take_typical_errors(statistics))
        for network, spread in zip(self._networks.values(), statistics.functions, strict=True):
            network.adapt(spread)
        corrections, _ = statistics.fitted_energies()
        self.atom_energies += torch.from_numpy(corrections).to(self.atom_energies)

    @torch.no_grad()
    def readapt_to_data(self, statistics: DataStatistics) -> None:
        """Take the range and the scaling of a new run, while the weights keep the function."""
        scale, networks = self._take_typical_errors(statistics), self._networks.values()
        for network, spread in zip(networks, statistics.functions, strict=True):
            network.readapt(spread)
        if all(network.ends_linear for network in networks):
            for network in networks:
                network.multiply_output(self.output_scale / scale)
            self.output_scale.fill_(scale)

    def _take_typical_errors(self, statistics: DataStatistics) -> float:
        """Set `typical_errors`, and return the energy that an output of 1 should stand for."""
        if not statistics.structures:
            raise InputError("All training targets are NaN or have a weight of 0.")
        if not any(spread.highest.max() > 0 for spread in statistics.functions):
            raise InputError(
                "No atom has a neighbour within the cutoff. Are the data and input.nn "
                "in the same units?"
            )
        _, of_energies = statistics.fitted_energies()
        length = _TYPICAL_LENGTH * self._functions.cutoff
        # Perfect crystals have no forces, and their stress shows how steep the energy is.
        of_stress = statistics.stress.deviation.item() * self._typical_area
        of_forces = max(statistics.forces.deviation.item(), of_stress)
        scale = of_forces * length or of_energies or 1.0
        # An error in a structure's energy counts as much as one in a force does over that length.
        atoms = sum(spread.count for spread in statistics.functions) / statistics.structures
        self.typical_errors[0] = _TYPICAL_ERROR * scale / atoms
        self.typical_errors[1] = _TYPICAL_ERROR * scale / length
        return scale

    def _descriptors(self, *inputs: Tensor, remember: bool) -> Descriptors:
        structures = self._structures(*(values.numpy(force=True) for values in inputs))
        found = list(map(self._cache if remember else self._functions, structures))
        if len(found) == 1:
            return found[0]
        starts = accumulate((len(one.values) for one in found), initial=0)
        shifted = (
            (*one[:3], one.centre + start, one.moved + start)
            for one, start in zip(found, starts, strict=False)
        )
        return Descriptors(*map(np.concatenate, zip(*shifted, strict=True)))

    def _structures(
        self,
        numbers: np.ndarray,
        positions: np.ndarray,
        cell: np.ndarray,
        pbc: np.ndarray,
        lengths: np.ndarray,
    ) -> list[Structure]:
        rows, atoms = len(lengths), int(lengths.sum())
        shapes = [array.shape for array in (numbers, positions, cell, pbc)]
        if shapes != [(atoms,), (atoms, 3), (rows, 3, 3), (rows, 3)] or not (
            rows and lengths.all()
        ):
            raise InputError(
                "hdnnp takes numbers [atoms], positions [atoms, 3], cell [structures, 3, 3] and "
                f"pbc [structures, 3], with an atom in each structure, and not {shapes}."
            )
        if foreign := sorted(set(numbers.tolist()) - set(self.elements)):
            names = (SYMBOLS[int(n)] if n in range(len(SYMBOLS)) else n for n in foreign)
            raise InputError(
                f"A structure has {listing(names)}, and the elements of input.nn are "
                f"{listing(self.networks)}."
            )
        cuts = lengths.cumsum()[:-1]
        per_atom = (
            np.split(v, cuts) for v in (numbers.astype(np.int64), positions.astype(np.float64))
        )
        return list(map(Structure, *per_atom, cell.astype(np.float64), pbc.astype(bool)))


def _per_volume(values: Tensor, cell: Tensor) -> Tensor:
    """Divide each structure's row by its volume. Without one it is NaN, and has no gradient."""
    volume = torch.from_numpy(np.abs(np.linalg.det(cell.numpy(force=True)))[:, None]).to(values)
    return (values / volume.where(volume > 0, 1)).where(volume > 0, torch.nan)
