"""The objective of the built-in potential."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hpctrain.atoms.chemistry import VOIGT
from hpctrain.atoms.hdnnp.description import INPUTS
from hpctrain.base.errors import InputError
from hpctrain.tasks.objective_terms import Compare


def energy_and_forces(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Compare]:
    """Return the loss terms `energy`, per atom, and `forces` and `stress` if the batch has them.

    Their weights cancel in a mean. To a Kalman filter they say how large each kind of error is.
    """
    atoms = batch["numbers:lengths"]
    energy, forces, stress = model(*(batch[name] for name in INPUTS), remember=True)
    of_energy, of_forces = model.typical_errors**-2
    terms = {"energy": Compare(energy / atoms, batch["energy"].flatten() / atoms, of_energy)}
    if "forces" in batch:
        terms["forces"] = Compare(forces, batch["forces"], of_forces)
    if "stress" in batch:
        terms["stress"] = _stress_term(stress, batch["stress"], model.typical_stress_error**-2)
    return terms


def _stress_term(predicted: Tensor, target: Tensor, weight: Tensor) -> Compare:
    """Compare six components for each structure whose cell has a volume."""
    if target.shape[1:] not in ((6,), (9,), (3, 3)):
        raise InputError(
            "A structure's stress must be 6 values in ASE's order or a 3 by 3 matrix, and has the "
            f"shape {list(target.shape[1:])}. Pack it so, or take stress out of targets."
        )
    target = target if target.shape[1] == 6 else target.flatten(1)[:, VOIGT]
    has_volume = ~predicted.isnan()
    return Compare(predicted.where(has_volume, 0), target, weight * has_volume)
