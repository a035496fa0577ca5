"""A trained potential as a calculator for the Atomic Simulation Environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpctrain.atoms.chemistry import IN_ANGSTROMS, IN_ELECTRONVOLTS, VOIGT
from hpctrain.atoms.units import unit_of
from hpctrain.base.errors import InputError, listing
from hpctrain.base.extras import require_extra
from hpctrain.base.log import logger
from hpctrain.builders.runtime import device_setting
from hpctrain.cluster.device import choose_device
from hpctrain.data.fields import lengths_name, rows_name
from hpctrain.models.protocols import rows_outside_training_range
from hpctrain.models.scaled import as_tuple, dtype_of
from hpctrain.settings.checking import make_settings
from hpctrain.trainer import Model
from hpctrain.workflows.loading import Predictor, Runs, load_runs

__all__ = ["Calculator"]

_calculators: Any = require_extra("ase.calculators.calculator", "atoms", "The calculator")
_LENGTHS = ["positions", "cell"]  # what a strain changes
_NO_STRESS = (
    "The run's model gives no stress, and autograd cannot differentiate its energy by the "
    "positions and the cell. Let it return an output named stress, or detach neither, and take "
    "its forces with retain_graph=True."
)


class Calculator(_calculators.Calculator):
    """Gives energies in eV and forces in eV per angstrom, whatever the run was trained in.

    The model's inputs must be among the fields that `pack` gives a structure. It returns the
    energy, and may add the forces and an output named `stress`. Autograd gives what it leaves out.

    Args:
        run: A run folder, or several. Those give their mean, and in `results` also
            `energy_deviation`, `forces_deviation` and `stress_deviation`.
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
        trained = first.spec.settings, first.scaled
        self._energy = _size_of(
            "energy", energy_unit or unit_of("energy", *trained), IN_ELECTRONVOLTS
        )
        self._length = _size_of(
            "length", length_unit or unit_of("positions", *trained), IN_ANGSTROMS
        )
        self._inputs = first.spec.settings.inputs[: len(first.scaled.columns) or None]
        self._has_warned = self._was_asked_for_stress = False

    def calculate(
        self, atoms: Any = None, properties: Sequence[str] = ("energy",), system_changes: Any = ()
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        has_volume, is_asked = self.atoms.cell.volume > 0, "stress" in properties
        if is_asked and not has_volume:
            raise _calculators.PropertyNotImplementedError("A stress needs a cell with a volume.")
        # Who has asked for a stress once will ask at each step, just after the forces.
        with_stress = has_volume and (is_asked or self._was_asked_for_stress)
        fields = self._fields(self.atoms)
        each = [self._of_member(one, fields, with_stress) for one in self._predictors]
        self._was_asked_for_stress |= is_asked
        self.results = results = _Results()
        for name, power in (("energy", 0), ("forces", 1), ("stress", 3)):
            if all(name in one for one in each) and (has_volume or name != "stress"):
                values = np.array([one[name] for one in each], float)
                values *= self._energy / self._length**power
                results[name] = values.mean(0)
                if len(each) > 1:
                    results.further[f"{name}_deviation"] = values.std(0, ddof=1)
        results["energy"] = results["free_energy"] = float(results["energy"])
        results.further["outside_training_range"] = self._warn_of_extrapolation()

    def _fields(self, atoms: Any) -> dict[str, np.ndarray]:
        """Return the model's inputs by name, in the units of its training."""
        fields = {
            "numbers": atoms.numbers,
            "positions": atoms.positions / self._length,
            "cell": atoms.cell.array[None] / self._length,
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
        return fields

    def _of_member(
        self, predictor: Predictor, fields: Mapping[str, np.ndarray], with_stress: bool
    ) -> dict[str, np.ndarray]:
        """Return what the model gives, and from autograd what it does not."""
        dtype = dtype_of(predictor.scaled.model)
        inputs: dict[str, Tensor] = {
            name: torch.tensor(
                fields[name], dtype=dtype if fields[name].dtype.kind == "f" else None
            ).to(self._device)
            for name in self._inputs
        }
        lengths = {n: inputs[n].requires_grad_() for n in _LENGTHS if n in inputs}
        with torch.enable_grad():
            given = _properties_in(predictor.scaled(*inputs.values()), len(fields["numbers"]))
            found = {name: values.numpy(force=True) for name, values in given.items()}
            lacks_stress = with_stress and "stress" not in found
            if lacks_stress or "forces" not in found:
                slopes = _slopes(given["energy"], lengths, "forces" in found)
                found.setdefault("forces", -slopes["positions"])
                if lacks_stress and fields["pbc"].any() and slopes.keys() != lengths.keys():
                    raise _calculators.PropertyNotImplementedError(_NO_STRESS)
                if lacks_stress:
                    found["stress"] = _stress(slopes, fields)
        return found

    def _warn_of_extrapolation(self) -> bool:
        outside = any(rows_outside_training_range(one.scaled.model) for one in self._predictors)
        if outside and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A structure lies outside the range of the training data. For later ones, see "
                "results['outside_training_range']."
            )
        return outside


class _Results(dict[str, Any]):
    """ASE's properties. The `further` results can be looked up, but are not listed.

    ASE refuses unknown names where it goes through a calculator's results.
    """

    def __init__(self) -> None:
        self.further: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        return self.further[name]

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self.further.get(name, default))


def _properties_in(output: Any, atoms: int) -> dict[str, Tensor]:
    """Return a model's energy, and its forces and stress if it gives them.

    A stress must have that name, since a virial or a polarizability has the same shape.
    """
    if isinstance(output, Mapping):
        named = dict(output)
    else:
        named = dict(zip(getattr(output, "_fields", ()), as_tuple(output), strict=False))
        if "energy" not in named:
            named |= dict(zip(("energy", "forces"), as_tuple(output), strict=False))
    energy, forces, stress = (named.get(name) for name in ("energy", "forces", "stress"))
    if not (isinstance(energy, Tensor) and energy.numel() == 1) or not (
        forces is None or forces.shape == (atoms, 3)
    ):
        raise InputError("The run's model must return a structure's energy, and then its forces.")
    found = {"energy": energy.reshape(())} | ({} if forces is None else {"forces": forces})
    if stress is None:
        return found
    if stress.numel() not in (6, 9):
        raise InputError(
            "The model's stress must be 6 values in ASE's order or a 3 by 3 matrix, and has the "
            f"shape {list(stress.shape)}."
        )
    return found | {"stress": stress.flatten()[VOIGT if stress.numel() == 9 else slice(None)]}


def _slopes(
    energy: Tensor, lengths: Mapping[str, Tensor], has_forces: bool
) -> dict[str, np.ndarray]:
    """Return the energy's gradients by the positions, and by the cell if it depends on that."""
    try:
        by_positions, *others = torch.autograd.grad(
            energy, list(lengths.values()), allow_unused=True
        )
        if by_positions is None:
            raise RuntimeError("It does not depend on the positions that the model was given.")
    except RuntimeError as error:
        if has_forces:
            raise _calculators.PropertyNotImplementedError(_NO_STRESS) from error
        raise InputError(
            f"The run's model gives no forces, and its energy has no gradient. {error}"
        ) from error
    slopes = zip(lengths, (by_positions, *others), strict=True)
    return {name: one.numpy(force=True) for name, one in slopes if one is not None}


def _stress(slopes: Mapping[str, np.ndarray], fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the energy's slope by a strain of the positions and the cell, for each volume."""
    virial = sum(fields[name].reshape(-1, 3).T @ slopes[name].reshape(-1, 3) for name in slopes)
    volume = abs(np.linalg.det(fields["cell"][0]))
    return (virial + np.transpose(virial)).ravel()[VOIGT] / (2 * volume)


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
