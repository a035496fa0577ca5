"""A trained potential as a calculator for the Atomic Simulation Environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpctrain.atoms.chemistry import IN_ANGSTROMS, IN_ELECTRONVOLTS
from hpctrain.base.errors import InputError, listing
from hpctrain.base.extras import require_extra
from hpctrain.base.log import logger
from hpctrain.builders.runtime import device_setting
from hpctrain.cluster.device import choose_device
from hpctrain.data.fields import lengths_name, rows_name
from hpctrain.loaders.schema import place_of
from hpctrain.models.protocols import rows_outside_training_range
from hpctrain.models.scaled import as_tuple, dtype_of
from hpctrain.settings.checking import make_settings
from hpctrain.trainer import Model
from hpctrain.workflows.loading import Predictor, Runs, load_runs

__all__ = ["Calculator"]

_calculators: Any = require_extra("ase.calculators.calculator", "atoms", "The calculator")


class Calculator(_calculators.Calculator):
    """Gives energies in eV and forces in eV per angstrom, whatever the run was trained in.

    The model's inputs must be among the fields that `pack` gives a structure. It returns the
    energy and the forces, or only an energy that autograd can differentiate.

    Args:
        run: A run folder, or several. Those give their mean, and in `results` also
            `energy_deviation` and `forces_deviation`.
        model: As in `load_model`.
        energy_unit: If the training files did not say it: eV, hartree, kcal/mol or kJ/mol.
        length_unit: Likewise: angstrom, bohr or nm.
        device: Where the model computes, as in the setting `device`.
    """

    implemented_properties = ("energy", "free_energy", "forces", "stress")

    def __init__(
        self,
        run: Runs,
        model: Model | None = None,
        *,
        energy_unit: str | None = None,
        length_unit: str | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__()
        given = {} if model is None else {"model": model}
        self._predictors = load_runs(run, given)
        first = self._predictors[0]
        asked = first.spec.changed(device=make_settings({"device": device}).device)
        self._device = choose_device(device_setting(asked.settings), None).torch_device
        for predictor in self._predictors:
            predictor.scaled.to(self._device)
        self._energy = _size_of(
            "energy", energy_unit or _unit_of(first, "energy"), IN_ELECTRONVOLTS
        )
        self._length = _size_of("length", length_unit or _unit_of(first, "positions"), IN_ANGSTROMS)
        self._inputs = first.spec.settings.inputs[: len(first.scaled.columns) or None]
        self._has_warned = False

    def calculate(
        self, atoms: Any = None, properties: Sequence[str] = ("energy",), system_changes: Any = ()
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        atoms = self.atoms
        energies, forces = self._of_members(atoms, atoms.positions, atoms.cell.array)
        energy = float(energies.mean())
        self.results = {"energy": energy, "free_energy": energy, "forces": forces.mean(0)}
        if len(energies) > 1:
            self.results["energy_deviation"] = float(energies.std(ddof=1))
            self.results["forces_deviation"] = forces.std(0, ddof=1)
        self._warn_of_extrapolation()
        if "stress" in properties:
            self.results["stress"] = self._stress(atoms)

    def _of_members(
        self, atoms: Any, positions: np.ndarray, cell: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        fields = {
            "numbers": atoms.numbers,
            "positions": positions / self._length,
            "cell": cell[None] / self._length,
            "pbc": atoms.pbc[None],
        }
        for name in ("numbers", "positions"):
            fields[lengths_name(name)] = np.array([len(atoms)])
            fields[rows_name(name)] = np.zeros(len(atoms), np.int64)
        if "positions" not in self._inputs or set(self._inputs) - fields.keys():
            raise InputError(
                f"The run's model takes {listing(self._inputs)}, and a calculator "
                f"has {listing(fields)}."
            )
        each = [self._energy_and_forces(one, fields) for one in self._predictors]
        energies, forces = (np.array(values, float) for values in zip(*each, strict=True))
        return energies * self._energy, forces * (self._energy / self._length)

    def _energy_and_forces(
        self, predictor: Predictor, fields: Mapping[str, np.ndarray]
    ) -> tuple[float, np.ndarray]:
        dtype = dtype_of(predictor.scaled.model)
        inputs: dict[str, Tensor] = {
            name: torch.tensor(
                fields[name], dtype=dtype if fields[name].dtype.kind == "f" else None
            ).to(self._device)
            for name in self._inputs
        }
        positions = inputs["positions"].requires_grad_()
        with torch.enable_grad():
            energy, *others = as_tuple(predictor.scaled(*inputs.values()))
            forces = others[0] if others else -torch.autograd.grad(energy.sum(), positions)[0]
        if energy.numel() != 1 or forces.shape != positions.shape:
            raise InputError(
                "The run's model must return a structure's energy, and then its forces."
            )
        return energy.item(), forces.numpy(force=True)

    def _stress(self, atoms: Any, step: float = 1e-5) -> np.ndarray:
        """Compute the stress by central differences, which works for any model."""
        if not atoms.pbc.all():
            raise _calculators.PropertyNotImplementedError("A stress needs a periodic cell.")
        stress = []
        for one, other in ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)):
            strain = np.zeros((3, 3))
            strain[one, other] = step
            ends = [np.eye(3) + sign * (strain + strain.T) / 2 for sign in (1, -1)]
            above, below = (
                self._of_members(atoms, atoms.positions @ e, atoms.cell.array @ e)[0] for e in ends
            )
            stress.append((above - below).mean() / (2 * step * atoms.get_volume()))
        return np.array(stress)

    def _warn_of_extrapolation(self) -> None:
        outside = any(rows_outside_training_range(one.scaled.model) for one in self._predictors)
        self.results["outside_training_range"] = outside
        if outside and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A structure lies outside the range of the training data. For later ones, see "
                "results['outside_training_range']."
            )


def _unit_of(predictor: Predictor, field: str) -> str | None:
    settings = predictor.spec.settings
    for role, names in (("input", settings.inputs), ("target", settings.targets)):
        if field in names:
            return predictor.scaled.fields.get(place_of(role, names.index(field)), {}).get("units")
    return None


def _size_of(quantity: str, unit: str | None, sizes: Mapping[str, float]) -> float:
    for name, size in sizes.items():
        if unit and name.lower() == unit.lower():
            return size
    problem = (
        f"The unit {unit!r} is not known"
        if unit
        else f"The run does not know its unit of {quantity}"
    )
    raise InputError(f"{problem}. Give the calculator {quantity}_unit: {listing(sizes)}.")
