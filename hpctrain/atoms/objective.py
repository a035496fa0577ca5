"""The objective of the built-in potential."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hpctrain.atoms.hdnnp.description import INPUTS
from hpctrain.tasks.objective_terms import Compare


def energy_and_forces(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Compare]:
    """Return the loss terms `energy`, per atom, and `forces` if the batch has forces.

    Their weights cancel in a mean. To a Kalman filter they say how large each kind of error is.
    """
    atoms = batch["numbers:lengths"]
    energy, forces = model(*(batch[name] for name in INPUTS), remember=True)
    of_energy, of_forces = model.typical_errors**-2
    terms = {"energy": Compare(energy / atoms, batch["energy"].flatten() / atoms, of_energy)}
    if "forces" in batch:
        terms["forces"] = Compare(forces, batch["forces"], of_forces)
    return terms
